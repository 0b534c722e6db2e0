"""MountainCar with no reward: coverage against steps and seconds, beside PPO with a count bonus.

PPO runs in the Python that OCCUPAX_PEER_PYTHON names. Every timing is of a new process, and
includes compilation.
"""

import json
import os
import sys
import time

START_TIME = time.perf_counter()

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

import occupax as ox  # noqa: E402
from benchmarks.support.coverage import coverage, format_median_and_range, run_in_new_process  # noqa: E402

BUDGETS = {"auto": 10_000, "linear-pg": 20_000}
PPO_STEP_COUNTS = (10_000, 20_000, 40_000, 60_000)
PROBLEM = ox.Problem("MountainCar-v0", ox.Entropy())


def measure_coverage(policy):
    corner = np.array([-1.2, -0.07])
    sides = np.array([1.8, 0.14])
    return coverage(
        PROBLEM, policy, 200, lambda observations: (observations - corner) // (sides / 32)
    )


def compute_ppo_logits(params, observation):
    mean, variance, w1, b1, w2, b2, w3, b3 = params
    standardized = jnp.clip((observation - mean) / jnp.sqrt(variance + 1e-8), -10, 10)
    return w3 @ jnp.tanh(w2 @ jnp.tanh(w1 @ standardized + b1) + b2) + b3


def run_ppo(seeds, step_counts, python):
    """Return, for each step count, one record for each seed."""
    runs = [
        run_in_new_process("peers.ppo_count_bonus", seed, *step_counts, python=python)
        for seed in seeds
    ]
    architecture = ox.Custom(
        compute_ppo_logits, [np.array(array) for array in runs[0][0]["params"]]
    )
    policy_spec = ox.evaluate(PROBLEM, architecture, episodes=2).policy.spec
    for record in (record for run in runs for record in run):
        policy = ox.Policy(policy_spec, [np.array(array) for array in record.pop("params")])
        record["coverage"], record["flag"] = measure_coverage(policy)
    return zip(*runs, strict=True)


def run_occupax(algorithm, steps, seed):
    learn = ox.learn
    import_end_time = time.perf_counter()
    result = learn(PROBLEM, algorithm, steps=steps, seed=seed, evaluate=False)
    end_time = time.perf_counter()
    record = dict(zip(("coverage", "flag"), measure_coverage(result.policy), strict=True))
    return record | {"seconds": end_time - import_end_time, "with_imports": end_time - START_TIME}


def main(quick):
    seeds = range(1 if quick else 5)
    uniform = measure_coverage("uniform")[0]
    print(f"The uniform policy covers {uniform:.1f} of 1,024 cells.\n")
    print("| Method | Steps | Coverage ÷ uniform | Episodes at the flag | Seconds | With imports |")

    def print_row(name, steps, records):
        column = {key: np.array([record[key] for record in records]) for key in records[0]}
        cells = [
            format_median_and_range(column["coverage"] / uniform, ".1f"),
            format_median_and_range(column["flag"], ".0%"),
        ]
        cells += [f"{np.median(column[key]):.1f}" for key in ("seconds", "with_imports")]
        print(f"| {name} | {steps:,} | {' | '.join(cells)} |", flush=True)

    for name, steps in BUDGETS.items():
        print_row(
            name,
            steps,
            [run_in_new_process("estimators.exploring_car", name, steps, seed) for seed in seeds],
        )
    if python := os.environ.get("OCCUPAX_PEER_PYTHON"):
        step_counts = PPO_STEP_COUNTS[: 1 if quick else None]
        for step_count, records in zip(
            step_counts, run_ppo(seeds, step_counts, python), strict=True
        ):
            print_row("PPO", step_count, records)


if __name__ == "__main__":
    print(json.dumps(run_occupax(sys.argv[1], *map(int, sys.argv[2:]))))
