"""The two claims behind N-VR-PG: a smaller estimation error, and bounded importance weights."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

import occupax as ox
from benchmarks.support.lakes import CoveredLake, iterates, print_table
from occupax import estimators
from occupax.pytrees import combine, pytree, tree_norm, tree_zeros_like


@pytree
class InstrumentedNVRPG(ox.NVRPG):
    """N-VR-PG that records diagnostics. With a `learning_rate` its step is not normalised."""

    learning_rate: float | None = None

    def init(self, task, params, key):
        diagnostics = {"plain": tree_zeros_like(params), "averaged": tree_zeros_like(params)}
        diagnostics |= {"largest": jnp.ones(()), "lengths": jnp.zeros(())}
        return super().init(task, params, key), diagnostics

    def request(self, task, state):
        return super().request(task, state[0])

    def step(self, task, state, trajectory):
        previous_state, diagnostics = state
        next_state = super().step(task, previous_state, trajectory)
        if self.learning_rate is not None:
            next_state = replace(
                next_state,
                params=combine(
                    (1, previous_state.params), (self.learning_rate, next_state.direction)
                ),
            )
        weights = estimators.importance_weights(
            task, trajectory, previous_state.previous_params, previous_state.params
        )
        reinforce_gradient = estimators.gradient(
            task, trajectory, previous_state.params, next_state.previous_utility_gradient
        )
        eta = jnp.minimum(1, (2 / (previous_state.update_count + 1)) ** (2 / 3))
        return next_state, {
            "plain": reinforce_gradient,
            "averaged": combine((1 - eta, diagnostics["averaged"]), (eta, reinforce_gradient)),
            "largest": jnp.fmax(diagnostics["largest"], weights.max()),
            "lengths": diagnostics["lengths"] + tree_norm(next_state.direction),
        }


def compute_squared_errors(lake, episodes, seed):
    """Return the squared gradient and each estimate's squared error, at 100 iterates."""
    states = [
        train_state.algorithm_state
        for _, train_state in iterates(lake.problem, InstrumentedNVRPG(), episodes, seed)
    ]
    exact = lake.gradients([state.previous_params for state, _ in states])
    estimates = [
        (0 * diagnostics["plain"], diagnostics["plain"], diagnostics["averaged"], state.direction)
        for state, diagnostics in states
    ]
    return ((np.array(estimates) - exact[:, None]) ** 2).sum(axis=(2, 3))


def collect_final_diagnostics(lake, algorithm, episodes, seed):
    *_, (_, train_state) = iterates(lake.problem, algorithm, episodes, seed)
    return train_state.algorithm_state[1]


def main(quick):
    lake = CoveredLake("FrozenLake8x8-v1", 0.95)
    episodes, seeds = (1_000, range(2)) if quick else (20_000, range(10))
    print(f"{lake.problem}: {episodes:,} episodes, {len(seeds)} seeds\n")

    errors = np.array([compute_squared_errors(lake, episodes, seed) for seed in seeds])
    rows = [["Episodes", "‖∇F‖", "Error of REINFORCE", "Of momentum alone", "Of N-VR-PG"]]
    for start, stop in [(0, 10), (10, 50), (50, 100)]:
        sizes = np.sqrt(errors[:, start:stop].mean(axis=(0, 1)))
        span = f"{start * episodes // 100:,} to {stop * episodes // 100:,}"
        rows.append([span, *(f"{size:.3g}" for size in sizes)])
    print_table(rows)

    rows = [["α", "Largest weight, normalised", "Not normalised", "Bound, exp(2Hα)"]]
    for alpha in (0.004, 0.04, 0.4):
        settings = InstrumentedNVRPG(step_size=alpha, rollout_length=200)
        normalized = [collect_final_diagnostics(lake, settings, episodes, seed) for seed in seeds]
        # The fixed rate that would give the normalised run's directions the same mean length.
        rate = alpha * episodes / np.median([diagnostics["lengths"] for diagnostics in normalized])
        settings = replace(settings, learning_rate=float(rate))
        unnormalized = [collect_final_diagnostics(lake, settings, episodes, seed) for seed in seeds]
        max_weights = [
            max(float(diagnostics["largest"]) for diagnostics in runs)
            for runs in (normalized, unnormalized)
        ]
        rows.append([alpha, *(f"{weight:.3g}" for weight in (*max_weights, np.exp(400 * alpha)))])
    print_table(rows)
