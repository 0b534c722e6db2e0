"""The episodes that the default learner takes to come within a gap of 0.1 on each example.

Each budget is a separate run, evaluated exactly. A run counts only if it meets the constraints.
"""

import importlib

import numpy as np

import occupax as ox

BUDGETS = {
    "bridges": [3, 10, 30, 100, 300],
    "patrol": [1, 3, 10, 30],
    "survey": [1, 3, 10, 30],
    "safe_imitation": [30, 100, 300, 1_000, 3_000],
    "perishables": [100, 300, 1_000, 3_000, 10_000],
}


def main(quick):
    seeds = range(1 if quick else 5)
    for name, budgets in BUDGETS.items():
        problem = importlib.import_module(f"examples.{name}").problem(small=quick)
        optimum = ox.solve(problem).value
        uniform_value = ox.evaluate(problem, "uniform").value
        print(f"{name}: optimum {optimum:.4g}, uniform policy {uniform_value:.4g}")
        for episodes in budgets:
            runs = [ox.learn(problem, episodes=episodes, seed=seed) for seed in seeds]
            gaps = np.array([optimum - run.value for run in runs]) / abs(optimum - uniform_value)
            is_feasible = np.array([all(report.met for report in run.constraints) for run in runs])
            print(
                f"{name:15}{episodes:7,} episodes {runs[0].steps:8,} steps   median gap "
                f"{np.median(gaps):.3f}, worst {gaps.max():.3f}, "
                f"met {is_feasible.sum()}/{len(runs)}",
                flush=True,
            )
            if is_feasible.all() and gaps.max() <= 0.1:
                break
