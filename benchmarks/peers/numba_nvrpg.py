"""N-VR-PG on a table with `LogCoverage`, written by hand for numba: the baseline for speed."""

import numba
import numpy as np

SIGMA = 0.125


@numba.njit(inline="always")
def _compute_softmax(logits, state, out):
    max_logit = logits[state, 0]
    total = 0.0
    for a in range(1, len(out)):
        max_logit = max(max_logit, logits[state, a])
    for a in range(len(out)):
        out[a] = np.exp(logits[state, a] - max_logit)
        total += out[a]
    for a in range(len(out)):
        out[a] /= total


@numba.njit
def _train(table, shape, start, gamma, alpha, length, batch_size, use_baseline, episodes, seed):
    first_row, cumulative, next_state, terminated = table
    state_count, action_count = shape
    np.random.seed(seed)
    theta = np.zeros(shape)
    old_theta = np.zeros(shape)
    d = np.zeros(shape)
    g = np.zeros(shape)
    old_g = np.zeros(shape)
    lam = np.zeros(state_count)
    visits = np.zeros(state_count)
    u = np.zeros(state_count)
    r = np.ones(state_count)
    old_r = np.zeros(state_count)
    new_r = np.zeros(state_count)
    visited_states = np.zeros(length, np.int64)
    taken_actions = np.zeros(length, np.int64)
    p = np.zeros((length, action_count))
    old_p = np.zeros((length, action_count))
    means = np.zeros(length)
    counts = np.zeros(length)
    errors = np.zeros(length)
    batch_counts = np.zeros(length)
    powers = gamma ** np.arange(length + 1) / batch_size
    steps = 0
    for t in range(episodes // batch_size):
        visits[:] = 0
        u[:] = 0
        g[:] = 0
        old_g[:] = 0
        max_length = 0
        for _ in range(batch_size):
            state = start
            n = 0
            is_terminated = False
            w = 1.0
            while n < length and not is_terminated:
                _compute_softmax(theta, state, p[n])
                _compute_softmax(old_theta, state, old_p[n])
                draw = np.random.random()
                a = 0
                while a < action_count - 1 and draw >= p[n, a]:
                    draw -= p[n, a]
                    a += 1
                draw = np.random.random()
                row = first_row[state * action_count + a]
                while cumulative[row] <= draw:
                    row += 1
                visited_states[n] = state
                taken_actions[n] = a
                w *= old_p[n, a] / p[n, a]
                state = next_state[row]
                is_terminated = terminated[row]
                n = n + 1
            steps = steps + n
            max_length = max(max_length, n)
            absorbing_mass = is_terminated * powers[n] / (1 - gamma)
            visits[state] += absorbing_mass
            u[state] += absorbing_mass * (1 - w)
            return_to_go = absorbing_mass * r[state]
            old_return_to_go = absorbing_mass * old_r[state]
            for h in range(n - 1, -1, -1):
                s = visited_states[h]
                b = means[h]
                visits[s] += powers[h]
                u[s] += powers[h] * (1 - w)
                return_to_go += powers[h] * r[s]
                old_return_to_go += powers[h] * old_r[s]
                for a in range(action_count):
                    g[s, a] += (return_to_go - b) * ((a == taken_actions[h]) - p[h, a])
                    old_g[s, a] += (
                        w * (old_return_to_go - b) * ((a == taken_actions[h]) - old_p[h, a])
                    )
                errors[h] += return_to_go - b
                batch_counts[h] += 1
        for h in range(max_length * use_baseline):
            counts[h] = min(counts[h], 20) + batch_counts[h]
            means[h] += errors[h] / counts[h]
            errors[h] = 0
            batch_counts[h] = 0
        eta = min(1.0, (2 / (t + 1)) ** (2 / 3))
        norm = 0.0
        for s in range(state_count):
            lam[s] = eta * visits[s] + (1 - eta) * (lam[s] + u[s])
            new_r[s] = 1 / (max(lam[s], 0.0) + SIGMA)
            for a in range(action_count):
                d[s, a] = eta * g[s, a] + (1 - eta) * (d[s, a] + g[s, a] - old_g[s, a])
                norm += d[s, a] ** 2
        step_scale = alpha / np.sqrt(norm) if norm > 0 else 0.0
        for s in range(state_count):
            for a in range(action_count):
                old_theta[s, a] = theta[s, a]
                theta[s, a] += step_scale * d[s, a]
        # Rotate the three buffers without allocating.
        unused_r = old_r
        old_r = r
        r = new_r
        new_r = unused_r
    return theta, steps


def train(model, gamma, settings, episodes, seed):
    """Return the policy table and the steps taken, with the settings that occupax reported."""
    first_row = np.searchsorted(model.pair, np.arange(model.has_outcomes.size + 1))
    cumulative_total = np.cumsum(model.probability)
    cumulative = cumulative_total - (cumulative_total - model.probability)[first_row[model.pair]]
    cumulative[first_row[1:] - 1] = 2
    table = first_row, cumulative, model.next_state, model.terminated
    theta, steps = _train(
        table,
        model.shape,
        int(model.start.argmax()),
        gamma,
        settings["step_size"],
        settings["rollout_length"],
        settings["batch_size"],
        settings["baseline"],
        episodes,
        seed,
    )
    return np.exp(theta) / np.exp(theta).sum(axis=1, keepdims=True), steps
