"""The gradient methods on the risk utilities, beside the exact optimum."""

import numpy as np

import occupax as ox
from benchmarks.support.lakes import print_table

METHODS = ["nvrpg", "tsivr-pg", "linear-pg"]
UTILITIES = [
    (ox.CVaR(0.2, of="step"), {"discount": 0.9}),
    (ox.MeanVariance(0.5, of="step"), {"discount": 0.9}),
    (ox.CVaR(0.2, of="return"), {"horizon": 5}),
    (ox.MeanVariance(0.5, of="return"), {"horizon": 5}),
]


def casino(seed):
    """Five states, each with a certain reward and two bets. A riskier bet has a higher mean."""
    rng = np.random.default_rng(seed)
    rows = []
    for state, action in np.ndindex(5, 3):
        base_reward = int(rng.integers(3))
        win_probability = rng.uniform(0.6, 0.9)
        win_state, loss_state = rng.integers(5, size=2).tolist()
        rows.append((state, action, win_state, win_probability, base_reward + 2 * action))
        rows.append((state, action, loss_state, 1 - win_probability, base_reward - 2 * action))
    return ox.TabularMDP.from_rows(rows, start=0)


def main(quick):
    episodes, model_count = (2_000, 1) if quick else (20_000, 6)
    rows = [["Median gap (worst)", *METHODS]]
    for utility, criterion in UTILITIES:
        gaps = []
        for seed in range(100, 100 + model_count):
            problem = ox.Problem(casino(seed), utility, **criterion)
            optimum = ox.solve(problem).value
            uniform_value = ox.evaluate(problem, "uniform").value
            final_values = [
                ox.learn(problem, name, episodes=episodes, seed=seed).value for name in METHODS
            ]
            gaps.append((optimum - np.array(final_values)) / (optimum - uniform_value))
        cells = (
            f"{np.median(method_gaps):.2f} ({max(method_gaps):.2f})"
            for method_gaps in np.transpose(gaps)
        )
        rows.append([str(utility), *cells])
    print_table(rows)
