"""N-VR-PG with its defaults: gaps on the lake, CartPole, speed beside numba, and memory."""

import resource
import subprocess
import sys
import time

import gymnasium
import jax
import numpy as np

import occupax as ox
from benchmarks.peers import numba_nvrpg
from benchmarks.support.lakes import make_random_lake

LAKE = "FrozenLake8x8-v1"
VARIANTS = {"by name": "nvrpg", "as printed": ox.NVRPG()}


def make_coverage_problem(env, discount=0.95):
    return ox.Problem(env, ox.LogCoverage(), discount=discount)


def time_call(function, *arguments, **keywords):
    start_time = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start_time


def benchmark_gaps(seeds):
    lake = make_coverage_problem(LAKE)
    optimum = ox.solve(lake).value
    uniform_value = ox.evaluate(lake, "uniform").value
    for name, algorithm in VARIANTS.items():
        for episodes in (1_000, 10_000, 100_000):
            results = ox.learn_seeds(lake, algorithm, seeds=seeds, episodes=episodes)
            gap = np.median([(optimum - run.value) / (optimum - uniform_value) for run in results])
            print(f"lake, {name}, {episodes:,} episodes: median gap {gap:.3f}")


def benchmark_cartpole(seeds):
    capped = ox.Problem(lambda: gymnasium.make("CartPole-v1", max_episode_steps=200))
    evaluation_problem = ox.Problem(gymnasium.make("CartPole-v1"), horizon=200)
    results = ox.learn_seeds(capped, "nvrpg", seeds=seeds, episodes=2_000, evaluate=False)
    means = [
        round(ox.evaluate(evaluation_problem, run.policy, episodes=40).value) for run in results
    ]
    print(f"CartPole: {sum(mean >= 175 for mean in means)} of {seeds} seeds average 175: {means}")


def benchmark_speed(episodes):
    print("| Map | Variant | First call, s | Episodes/s | numba | One seed | 32 seeds |")
    for title, problem in {
        "8×8 lake, γ = 0.95": make_coverage_problem(LAKE),
        "random 8×8, γ = 0.99": make_coverage_problem(make_random_lake(8, 0.85, seed=11), 0.99),
        "random 20×20, γ = 0.95": make_coverage_problem(make_random_lake(20, 0.9, seed=12)),
        "random 50×50, γ = 0.99": make_coverage_problem(make_random_lake(50, 0.9, seed=13), 0.99),
    }.items():
        for name, algorithm in VARIANTS.items():
            jax.clear_caches()
            options = {"episodes": episodes, "evaluate": False}
            _, cold_seconds = time_call(
                ox.learn, problem, algorithm, callback=lambda _: True, **options
            )
            result, warm_seconds = time_call(ox.learn, problem, algorithm, **options)
            numba_arguments = problem.model, problem.criterion.discount, result.settings
            numba_nvrpg.train(*numba_arguments, 8, 0)
            (_, steps), numba_seconds = time_call(numba_nvrpg.train, *numba_arguments, episodes, 0)
            # The two runs draw different episodes, so compare them step for step.
            numba_rate = steps / numba_seconds
            multi_seed_ratio = "not run"
            if problem.criterion.discount < 0.99:
                results, multi_seed_seconds = time_call(
                    ox.learn_seeds, problem, algorithm, seeds=32, **options
                )
                multi_seed_ratio = (
                    f"{sum(run.steps for run in results) / multi_seed_seconds / numba_rate:.2f}×"
                )
            print(
                f"| {title} | {name} | {cold_seconds:.1f} | {episodes / warm_seconds:,.0f} "
                f"| {episodes / numba_seconds:,.0f} "
                f"| {result.steps / warm_seconds / numba_rate:.2f}× | {multi_seed_ratio} |",
                flush=True,
            )


def benchmark_gymnasium_sampler():
    env = gymnasium.make(LAKE)

    def run_env_steps(actions):
        env.reset(seed=0)
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    _, seconds = time_call(
        run_env_steps, np.random.default_rng(0).integers(4, size=200_000).tolist()
    )
    for name, algorithm in VARIANTS.items():
        ox.learn(make_coverage_problem(env), algorithm, episodes=8, evaluate=False)
        _, learn_seconds = time_call(
            ox.learn, make_coverage_problem(env), algorithm, steps=200_000, evaluate=False
        )
        print(
            f"Gymnasium sampler, {name}: {seconds / learn_seconds:.2f}× "
            f"of {200_000 / seconds:,.0f} steps/s"
        )


def benchmark_memory(sizes):
    for episodes in sizes:
        command = [sys.executable, "-m", "benchmarks.algorithms.nvrpg", str(episodes)]
        print(
            f"peak memory, {episodes:,} episodes:",
            subprocess.check_output(command, text=True),
            end="",
        )


def main(quick):
    print("JAX", jax.__version__)
    # First, since a child's peak memory starts at its parent's.
    benchmark_memory([1_000, 100_000 if quick else 2_000_000])
    benchmark_speed(10_000 if quick else 100_000)
    benchmark_gymnasium_sampler()
    benchmark_gaps(3 if quick else 9)
    benchmark_cartpole(2 if quick else 10)


if __name__ == "__main__":
    ox.learn(make_coverage_problem(LAKE), "nvrpg", episodes=int(sys.argv[1]))
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
