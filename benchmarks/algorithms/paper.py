"""Both experiments of the N-VR-PG paper, with our figures beside the published ones.

Every tuned method gets the same number of trials on the same tuning seeds, and is ranked by the
area under its curve. The figures come from other seeds.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import qmc

import occupax as ox
from benchmarks.support.lakes import SIGMA, CoveredLake, iterates, print_table, save_figure

ROLLOUT_LENGTH = 200
# Read off the paper's figure: episodes to the threshold, and the mean at the end.
PUBLISHED_CARTPOLE = {"N-VR-PG": (328, 187), "TSIVR-PG": (488, 192), "REINFORCE": (1_172, 194)}
PUBLISHED_LAKE = {"N-VR-PG": (2_300, -78.2), "TSIVR-PG": (10_200, -77.1), "MaxEnt": (7_900, -77.8)}


def map_to_log_range(u, low, high):
    return float(f"{low * (high / low) ** u:.2g}")


def map_to_option(u, *options):
    return options[int(u * len(options))]


# Each maps a point of the unit cube to settings. `scale` adapts the ranges to the architecture.
def configure_nvrpg(u, scale):
    size = map_to_log_range(u[0], 5e-4, 0.05) * scale
    batch = map_to_option(u[1], 1, 4, 16)
    schedule = map_to_option(u[2], "general", "concave")
    return ox.NVRPG(size, rollout_length=ROLLOUT_LENGTH, batch_size=batch, schedule=schedule)


def configure_tsivr_pg(u, scale):
    rate = map_to_log_range(u[1], 3e-5, 0.01) * scale
    radius = map_to_log_range(u[0], 5e-3, 0.5) * scale
    large = map_to_option(u[2], 4, 9, 16, 36)
    return ox.TSIVRPG(
        learning_rate=rate, rollout_length=ROLLOUT_LENGTH, radius=radius, large_batch=large
    )


def configure_reinforce(u, scale, batch=None):
    rate = map_to_log_range(u[0], 1e-5, 0.01) * scale
    batch = batch or map_to_option(u[1], 1, 4, 16)
    return ox.Reinforce(learning_rate=rate, rollout_length=ROLLOUT_LENGTH, batch_size=batch)


def configure_maxent(u, scale):
    return ox.MaxEnt(
        rounds=map_to_option(u[1], 10, 20, 30, 40), step_size=map_to_log_range(u[0], 0.03, 1)
    )


def add_baseline(search_space):
    return lambda u, scale: replace(search_space(u, scale), baseline=True)


def tune_settings(search_space, scale, compute_curve, trials):
    points = qmc.Halton(3, seed=0).random(trials)
    candidates = [search_space(u, scale) for u in points]
    return max(
        candidates,
        key=lambda candidate: np.mean([compute_curve(candidate, seed) for seed in (1000, 1001)]),
    )


def compute_cartpole_curve(algorithm, seed, episodes):
    """Return, after each episode, the mean length of the last 50."""
    *_, (_, final_state) = iterates(ox.Problem("CartPole-v1"), algorithm, episodes, seed)
    history = final_state.history
    episode_counts = np.arange(episodes + 1)
    steps = np.interp(episode_counts, [0, *history["episodes"]], [0, *history["steps"]])
    return (steps - steps[np.maximum(episode_counts - 50, 0)])[1:] / np.minimum(
        episode_counts[1:], 50
    )


@jax.jit
def compute_single_episode_utility(key, logits, weights, transitions, discount):
    """Return the mean of F(λ(τ)) over 200 episodes. `transitions` omits terminating steps."""
    state_count = len(transitions)
    cumulative_transitions = transitions.cumsum(axis=-1)

    def simulate_episode(key):
        member_key, rollout_key = jax.random.split(key)
        table = jax.nn.softmax(logits[jax.random.categorical(member_key, jnp.log(weights))]).cumsum(
            -1
        )

        def step(state, u):
            action = jnp.minimum((u[0] > table[state]).sum(), 3)
            next_state = (u[1] > cumulative_transitions[state, action]).sum()
            return jnp.where(state < state_count, next_state, state_count), state

        _, path = jax.lax.scan(step, 0, jax.random.uniform(rollout_key, (ROLLOUT_LENGTH, 2)))
        occupancy = (
            jnp.zeros(state_count).at[path].add(discount ** jnp.arange(ROLLOUT_LENGTH), mode="drop")
        )
        return CoveredLake.compute_utility(occupancy)

    return jax.vmap(simulate_episode)(jax.random.split(key, 200)).mean()


def evaluate_on_single_episodes(lake, policy, seed):
    members = policy.members
    capacity = 1 if policy.weights is None else 41
    logits = np.zeros((capacity, 64, 4))
    weights = np.zeros(capacity)
    logits[: len(members)] = [np.log(member.table() + 1e-30) for member in members]
    weights[: len(members)] = 1 if policy.weights is None else policy.weights
    transitions = lake.transitions.astype(np.float32)
    return float(
        compute_single_episode_utility(
            jax.random.key(seed), logits, weights, transitions, lake.discount
        )
    )


def compute_lake_curve(
    algorithm, seed, episodes, lake, episode_counts, policy=None, include_single_episodes=False
):
    """Return F(λ) of the policy at each episode count, and optionally its mean F of one episode."""
    sampled_episodes = [0]
    values = []
    policies = [ox.evaluate(lake.problem, "uniform").policy]
    for trainer, train_state in iterates(lake.problem, algorithm, episodes, seed, policy):
        policies.append(
            ox.Policy(
                trainer.task.policy_spec,
                *trainer.algorithm.answer(trainer.task, train_state.algorithm_state),
            )
        )
        sampled_episodes.append(train_state.episode_count)
    for index, episode_count in enumerate(episode_counts):
        current_policy = policies[
            np.searchsorted(sampled_episodes, episode_count, side="right") - 1
        ]
        occupancy = lake.visits_of(
            [np.log(member.table() + 1e-30) for member in current_policy.members]
        )
        mixture_occupancy = (
            occupancy[0] if current_policy.weights is None else current_policy.weights @ occupancy
        )
        single_episode_values = (
            [evaluate_on_single_episodes(lake, current_policy, 1000 * seed + index)]
            if include_single_episodes
            else []
        )
        values.append([np.log(mixture_occupancy + SIGMA).sum(), *single_episode_values])
    return np.transpose(values)


def format_first_crossing(episode_counts, curve, threshold):
    """Format the interpolated episode count at which `curve` first reaches `threshold`."""
    if curve.max() < threshold:
        return "never"
    index = int(np.argmax(curve >= threshold))
    neighbors = slice(max(index - 1, 0), index + 1)
    return f"{np.interp(threshold, curve[neighbors], episode_counts[neighbors]):,.0f}"


def format_quartiles(final_values, digits):
    """Format the median over seeds, with its quartiles."""
    return "{1:.{3}f} ({0:.{3}f} to {2:.{3}f})".format(
        *np.percentile(final_values, [25, 50, 75]), digits
    )


def plot_curves(axes, episode_counts, curves, label):
    low, middle, high = np.percentile(curves, [25, 50, 75], axis=0)
    (line,) = axes.plot(episode_counts, middle, "--" if "," in label else "-", label=label)
    axes.fill_between(episode_counts, low, high, color=line.get_color(), alpha=0.12, linewidth=0)


def print_settings(label, algorithm):
    omitted_names = ("rollout_length", "baseline")
    description = ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in algorithm.settings.items()
        if name not in omitted_names
    )
    print(f"{label}: {description}", flush=True)


def print_step_size_sensitivity(tuned_algorithms, episodes, seeds):
    """Print how the episodes to 175 change when a tuned method's steps are scaled."""
    factors = (0.25, 0.5, 2, 4)
    episode_counts = np.arange(1, episodes + 1)
    rows = [["Episodes to 175 (collapsed seeds)", *(f"Steps × {factor}" for factor in factors)]]
    for label in PUBLISHED_CARTPOLE:
        rows.append([label])
        step_size_names = ("step_size", "learning_rate", "radius")
        sizes = {
            name: size
            for name, size in tuned_algorithms[label].settings.items()
            if name in step_size_names
        }
        for factor in factors:
            scaled = replace(
                tuned_algorithms[label], **{name: size * factor for name, size in sizes.items()}
            )
            curves = np.array([compute_cartpole_curve(scaled, seed, episodes) for seed in seeds])
            crossing = format_first_crossing(episode_counts, np.median(curves, axis=0), 175)
            rows[-1].append(f"{crossing} ({(curves[:, -1] < 20).sum()})")
    print_table(rows)


def run_cartpole_experiment(axes, episodes, seeds, trials):
    search_spaces = {
        "N-VR-PG": configure_nvrpg,
        "TSIVR-PG": configure_tsivr_pg,
        "REINFORCE": configure_reinforce,
    }
    search_spaces |= {
        f"{name}, baseline": add_baseline(search_space)
        for name, search_space in search_spaces.items()
    }
    search_spaces["REINFORCE, batches of 25"] = partial(configure_reinforce, batch=25)
    compute_curve = partial(compute_cartpole_curve, episodes=episodes)
    episode_counts = np.arange(1, episodes + 1)
    rows = [["CartPole", "Episodes to 175", "Published", "Mean of the last quarter", "Published"]]
    tuned_algorithms = {
        label: tune_settings(search_space, 1, compute_curve, trials)
        for label, search_space in search_spaces.items()
    }
    for label, algorithm in tuned_algorithms.items():
        print_settings(label, algorithm)
        curves = np.array([compute_curve(algorithm, seed) for seed in seeds])
        published_episodes, published_value = PUBLISHED_CARTPOLE.get(label, ("", ""))
        measured_episodes = format_first_crossing(episode_counts, np.median(curves, axis=0), 175)
        final_values = format_quartiles(curves[:, -episodes // 4 :].mean(axis=1), 0)
        rows.append(
            [
                label,
                measured_episodes,
                published_episodes and f"{published_episodes:,}",
                final_values,
                published_value,
            ]
        )
        plot_curves(axes, episode_counts, curves, label)
    print()
    print_table(rows)
    print_step_size_sensitivity(tuned_algorithms, episodes, seeds)
    axes.set(title="CartPole", xlabel="episodes", ylabel="mean length of the last 50 episodes")
    axes.legend(fontsize="small")


def run_lake_experiment(both_axes, episodes, seeds, trials):
    lake = CoveredLake("FrozenLake8x8-v1", 0.99, "stop")
    methods = {
        "N-VR-PG": (configure_nvrpg, None),
        "TSIVR-PG": (configure_tsivr_pg, None),
        "MaxEnt": (configure_maxent, "linear"),
        "N-VR-PG, baseline": (add_baseline(configure_nvrpg), None),
        "TSIVR-PG, baseline": (add_baseline(configure_tsivr_pg), None),
        "MaxEnt, counted model, untuned": (None, "table"),
    }
    episode_counts = episodes * np.array([*range(0, 10, 2), *range(10, 101, 5)]) // 100
    is_final = episode_counts >= episodes * 7 / 8
    rows = [["Lake", "Episodes to −80", "Published", "F of one episode", "Published", "F(λ)"]]
    for label, (search_space, policy) in methods.items():
        compute_curve = partial(compute_lake_curve, episodes=episodes, lake=lake, policy=policy)
        compute_tuning_curve = partial(compute_curve, episode_counts=episode_counts[6::4])
        print_settings(
            label,
            algorithm := tune_settings(search_space, 5, compute_tuning_curve, trials)
            if search_space
            else ox.MaxEnt(),
        )
        curves = np.array(
            [
                compute_curve(
                    algorithm, seed, episode_counts=episode_counts, include_single_episodes=True
                )
                for seed in seeds
            ]
        )
        published_episodes, published_value = PUBLISHED_LAKE.get(label, ("", ""))
        measured_episodes = format_first_crossing(
            episode_counts, np.median(curves[:, 1], axis=0), -80
        )
        expected, single = (
            format_quartiles(final_values, 1)
            for final_values in curves[..., is_final].mean(axis=2).T
        )
        rows.append(
            [
                label,
                measured_episodes,
                published_episodes and f"{published_episodes:,}",
                single,
                published_value,
                expected,
            ]
        )
        for measure, axes in enumerate(both_axes):
            plot_curves(axes, episode_counts, curves[:, measure], label)
    for label, result in [
        ("The uniform policy", ox.evaluate(lake.problem, "uniform")),
        ("The optimum of F(λ)", ox.solve(lake.problem)),
    ]:
        single = np.mean(
            [evaluate_on_single_episodes(lake, result.policy, seed) for seed in range(100)]
        )
        rows.append([label, "", "", f"{single:.1f}", "", f"{result.value:.1f}"])
    print()
    print_table(rows)
    titles = "Lake: F of the expected occupancy", "Lake: F of one episode"
    for axes, title, optimum in zip(both_axes, titles, (result.value, single), strict=True):
        axes.axhline(optimum, color="black", linestyle=":", label="the optimum of F(λ)")
        axes.set(title=title, xlabel="episodes")
    both_axes[0].legend(fontsize="small")


def main(quick):
    seeds, trials = (range(2), 1) if quick else (range(12), 12)
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    cartpole_axes, *lake_axes = figure.subplots(1, 3)
    print(f"{len(seeds)} seeds; {trials} tuning trials on 2 other seeds for each row\n")
    run_cartpole_experiment(cartpole_axes, 200 if quick else 2_000, seeds, trials)
    run_lake_experiment(lake_axes, 2_000 if quick else 40_000, seeds, trials)
    if not quick:
        save_figure(figure, "paper")
