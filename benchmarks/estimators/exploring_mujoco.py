"""Explore over a MuJoCo body's position in the plane, through the Gymnasium sampler."""

from functools import partial

import gymnasium

import occupax as ox
from benchmarks.support.coverage import coverage, format_median_and_range

MAKE_ENV = partial(
    gymnasium.make,
    "Swimmer-v5",
    exclude_current_positions_from_observation=False,
    max_episode_steps=-1,
)
CELL_METRES = 0.2


def main(quick):
    problem = ox.Problem(MAKE_ENV, ox.Entropy(dimensions=[0, 1]))

    def measure_coverage(policy):
        return coverage(problem, policy, 5 if quick else 30, lambda x: x[:, :2] // CELL_METRES)[0]

    steps = 10_000 if quick else 60_000
    uniform_coverage = measure_coverage("uniform")
    ratios = [
        measure_coverage(ox.learn(problem, steps=steps, seed=seed, evaluate=False).policy)
        / uniform_coverage
        for seed in range(1 if quick else 5)
    ]
    print(
        f"Swimmer-v5: the uniform policy covers {uniform_coverage:.1f} squares of {CELL_METRES} m."
    )
    print(f"Coverage ÷ uniform after {steps:,} steps: {format_median_and_range(ratios, '.1f')}")
