"""The cost of checkpoints, parallel sweeps and `Policy.act`.

Set OCCUPAX_PEER_PYTHON to a Python that has Stable-Baselines3, to compare `act` with `predict`.
"""

import os
import statistics
import subprocess
import tempfile
import time
import timeit
from functools import partial

import gymnasium
import jax

import occupax as ox

PEER_SCRIPT = """
import sys, timeit, torch
from stable_baselines3 import PPO
torch.set_num_threads(1)
for name in sys.argv[1:]:
    model = PPO("MlpPolicy", name, device="cpu")
    observation = model.env.reset()[0]
    print(min(timeit.repeat(lambda: model.predict(observation), number=500, repeat=5)) / 500)
"""


def time_call(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def make_lake_problem():
    return ox.Problem("FrozenLake8x8-v1", ox.Entropy())


def make_python_cartpole_problem():
    return ox.Problem(partial(gymnasium.make, "CartPole-v1"))


def benchmark_checkpoints(quick):
    print("| Run | Seconds | With checkpoints and TensorBoard | Ratio |\n|---|---|---|---|")
    cases = [
        (
            "nvrpg, compiled lake, 20,000 episodes",
            make_lake_problem(),
            "nvrpg",
            {"episodes": 20_000},
        ),
        ("auto, compiled lake, 1,000 episodes", make_lake_problem(), "auto", {"episodes": 1_000}),
        (
            "nvrpg, compiled lake, 200,000 episodes",
            make_lake_problem(),
            "nvrpg",
            {"episodes": 200_000},
        ),
        (
            "nvrpg, stepped CartPole, 60,000 steps",
            make_python_cartpole_problem(),
            "nvrpg",
            {"steps": 60_000},
        ),
    ]
    for name, problem, algorithm, budget in cases[: 1 if quick else None]:
        learn = partial(ox.learn, problem, algorithm, evaluate=False, **budget)
        learn(callback=lambda result: len(result.history.get("value", ())) > 3)
        pairs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as directory:
                learn_and_save = partial(learn, out=directory, callback=ox.TensorBoard(directory))
                pairs.append((time_call(learn), time_call(learn_and_save)))
        plain, saving = map(min, zip(*pairs, strict=True))
        print(f"| {name} | {plain:.3f} | {saving:.3f} | {saving / plain:.3f} |", flush=True)


def benchmark_sweeps(quick):
    print("\n| Sweep | One worker | Two workers | Speed-up |\n|---|---|---|---|")
    scale = 0.1 if quick else 1
    cases = [
        ("threads, 8 compiled runs", make_lake_problem(), {"seeds": 8, "episodes": 80_000 * scale}),
        (
            "processes, 4 stepped runs",
            make_python_cartpole_problem(),
            {"seeds": 4, "steps": 400_000 * scale},
        ),
    ]
    for name, problem, options in cases:
        times = []
        for workers in (1, 2):
            jax.clear_caches()
            with tempfile.TemporaryDirectory() as directory:
                sweep = partial(
                    ox.sweep, problem, "nvrpg", workers=workers, out=directory, **options
                )
                times.append(time_call(sweep))
        print(
            f"| {name} | {times[0]:.1f} | {times[1]:.1f} | {times[0] / times[1]:.2f} |", flush=True
        )


def benchmark_seeds(quick):
    seed_count = 32 if quick else 256
    options = {"algorithm": "nvrpg", "episodes": 4_000}
    print(f"\n| Seconds for each seed | Alone | Among {seed_count} | Ratio |\n|---|---|---|---|")
    jax.clear_caches()
    cold_seconds = time_call(partial(ox.learn, make_lake_problem(), **options))
    problem = make_lake_problem()
    ox.learn(problem, **options)
    warm_seconds = statistics.mean(
        time_call(partial(ox.learn, problem, seed=seed, **options)) for seed in range(16)
    )
    jax.clear_caches()
    seconds_per_seed = (
        time_call(partial(ox.learn_seeds, make_lake_problem(), seeds=seed_count, **options))
        / seed_count
    )
    for name, single_seconds in (
        ("a run that compiles", cold_seconds),
        ("a run already compiled", warm_seconds),
    ):
        print(
            f"| {name} | {single_seconds:.3f} | {seconds_per_seed:.3f} "
            f"| {seconds_per_seed / single_seconds:.3f} |",
            flush=True,
        )


def benchmark_act():
    names = ("FrozenLake-v1", "CartPole-v1", "Pendulum-v1")
    peer_python = os.getenv("OCCUPAX_PEER_PYTHON")
    peer_times = (
        subprocess.check_output([peer_python, "-c", PEER_SCRIPT, *names]).split()
        if peer_python
        else None
    )
    print("\n| 64 × 64 network | act, µs | predict, µs | Ratio |\n|---|---|---|---|")
    for index, name in enumerate(names):
        options = {"policy": ox.Network((64, 64)), "episodes": 4, "evaluate": False}
        policy = ox.learn(ox.Problem(name), "nvrpg", **options).policy
        act = partial(policy.act, gymnasium.make(name).reset(seed=0)[0])
        act_seconds = min(timeit.repeat(act, number=500, repeat=5)) / 500
        predict_seconds = float(peer_times[index]) if peer_times else float("nan")
        print(
            f"| {name} | {act_seconds * 1e6:.0f} | {predict_seconds * 1e6:.0f} "
            f"| {act_seconds / predict_seconds:.2f} |"
        )


def main(quick):
    benchmark_checkpoints(quick)
    benchmark_sweeps(quick)
    benchmark_seeds(quick)
    benchmark_act()
