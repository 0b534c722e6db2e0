"""Coverage and peak memory as a grid grows from 10⁴ to 10⁸ states, each size in a new process."""

import json
import resource
import sys

import occupax as ox
from benchmarks.support.coverage import coverage, format_median_and_range, run_in_new_process
from benchmarks.support.wide_grid import WideGrid

STEPS = 500_000


def measure_grid(algorithm, side, seeds):
    problem = ox.Problem(WideGrid(side), ox.Entropy())
    policies = [ox.learn(problem, algorithm, steps=STEPS).policy]
    # Linux counts kilobytes, and macOS bytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    for seed in range(1, seeds):
        policies.append(ox.learn(problem, algorithm, steps=STEPS, seed=seed, evaluate=False).policy)
    uniform_coverage, *learned = (
        coverage(problem, policy, 500, lambda cells: cells)[0] for policy in ("uniform", *policies)
    )
    return (
        megabytes,
        uniform_coverage,
        [learned_coverage / uniform_coverage for learned_coverage in learned],
    )


def main(quick):
    cases = [("linear-pg", 10_000), ("linear-pg", 1_000), ("linear-pg", 100), ("pg-oma", 10_000)]
    print("| Method | States | Peak MB, with scoring | Uniform's coverage | Coverage ÷ uniform |")
    for algorithm, side in cases[: 1 if quick else None]:
        peak, uniform_coverage, ratios = run_in_new_process(
            "estimators.large_grid", algorithm, side, 1 if quick else 5
        )
        ratio = format_median_and_range(ratios, ".1f")
        row = f"{side**2:,} | {peak:.0f} | {uniform_coverage:.0f} | {ratio}"
        print(f"| {algorithm} | {row} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure_grid(sys.argv[1], *map(int, sys.argv[2:]))))
