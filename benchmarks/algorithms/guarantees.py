"""The three guarantees of the N-VR-PG paper as log-log slopes, from exact gradients and optima."""

import jax
import numpy as np
from matplotlib.figure import Figure

import occupax as ox
from benchmarks.support.lakes import CoveredLake, iterates, print_table, save_figure


def collect_logits(lake, algorithm, episodes, seed):
    runs = iterates(lake.problem, algorithm, episodes, seed)
    return [
        trainer.algorithm.answer(trainer.task, train_state.algorithm_state)[0]
        for trainer, train_state in runs
    ]


def measure_gradient_norm(lake, algorithm, episodes, seed):
    """The theorems bound the gradient at an iterate drawn uniformly from the run."""
    gradients = lake.gradients(collect_logits(lake, algorithm, episodes, seed)[1::4])
    return np.linalg.norm(gradients, axis=(1, 2)).mean()


def measure_final_gap(lake, algorithm, episodes, seed):
    return lake.optimum - lake.values(collect_logits(lake, algorithm, episodes, seed)[-1:])[0]


def format_convergence_rate(budgets, errors):
    """Format the slope of log(mean error) on log(budget), with a 95% bootstrap interval."""
    resampled_seeds = np.random.default_rng(0).integers(len(errors), size=(2_000, len(errors)))
    means = np.vstack([errors.mean(axis=0), errors[resampled_seeds].mean(axis=1)])
    fitted, *resampled = np.polyfit(np.log(budgets), np.log(means.T), 1)[0]
    return "{:.2f} ({:.2f} to {:.2f})".format(fitted, *np.quantile(resampled, [0.025, 0.975]))


def encode_lake_row(state):
    """Four features for sixteen states, so the model is misspecified."""
    return jax.nn.one_hot(state // 4, 4)


# Each is a name, the theoretical rate, an error measure, and the algorithm for a budget.
STUDIES = [
    ("N-VR-PG, gradient norm", -1 / 3, measure_gradient_norm, lambda _: ox.NVRPG()),
    (
        "The same, α₀ = 10",
        -1 / 3,
        measure_gradient_norm,
        lambda budget: ox.NVRPG(10 / budget ** (2 / 3)),
    ),
    ("N-VR-PG, optimality gap", -1 / 2, measure_final_gap, lambda _: ox.NVRPG(schedule="concave")),
    ("linear-pg, one-hot", -1 / 4, measure_gradient_norm, lambda _: ox.LinearPG(baseline=False)),
    (
        "linear-pg, four features",
        -1 / 4,
        measure_gradient_norm,
        lambda _: ox.LinearPG(baseline=False, features=encode_lake_row),
    ),
]


def main(quick):
    lake = CoveredLake("FrozenLake-v1", 0.9)
    budgets = np.logspace(2, 3.5, 4) if quick else np.logspace(2.5, 5.5, 7)
    budgets = budgets.round().astype(int)
    seeds = range(2 if quick else 10)
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    rows = [["Measure", "Theory", "Slope", "Slope, upper half", "First", "Last"]]
    for name, theoretical_rate, measure, make_algorithm in STUDIES:
        errors = np.array(
            [
                [measure(lake, make_algorithm(budget), budget, seed) for budget in budgets]
                for seed in seeds
            ]
        )
        means = errors.mean(axis=0)
        half = len(budgets) // 2
        rates = (
            format_convergence_rate(budgets, errors),
            format_convergence_rate(budgets[half:], errors[:, half:]),
        )
        rows.append(
            [name, f"{theoretical_rate:.2f}", *rates, f"{means[0]:.3g}", f"{means[-1]:.3g}"]
        )
        (line,) = axes.loglog(budgets, means, "o-", label=name, markersize=3)
        theoretical_errors = means[half] * (budgets / budgets[half]) ** theoretical_rate
        axes.loglog(budgets, theoretical_errors, ":", color=line.get_color())
    print(f"{lake.problem}: {budgets[0]:,} to {budgets[-1]:,} episodes, {len(seeds)} seeds\n")
    print_table(rows)
    axes.set(xlabel="episodes", title="Measured (solid) and the slope in theory (dotted)")
    axes.legend(fontsize="small", loc="lower left")
    if not quick:
        save_figure(figure, "guarantees")
