"""Steps per second on CartPole, on the CPU and on a GPU, beside rejax's PPO on the same card.

rejax runs in the environment named by OCCUPAX_REJAX_PYTHON.
"""

import os
import subprocess
import time
from functools import partial

import jax

import occupax as ox

PROBLEM = ox.Problem("CartPole-v1")


def time_job(job):
    start_time = time.perf_counter()
    results = job()
    return sum(result.steps for result in results), time.perf_counter() - start_time


def print_throughput(title, device, job, steps, **options):
    with jax.default_device(device):
        cold_seconds = time_job(partial(job, steps=steps, **options))[1]
        step_count, seconds = time_job(partial(job, steps=steps, **options))
    print(
        f"| {title} | {device} | {step_count / seconds:,.0f} | {cold_seconds - seconds:.1f} |",
        flush=True,
    )


def run_single_seed(algorithm, steps):
    return [ox.learn(PROBLEM, algorithm, steps=steps, evaluate=False)]


def main(quick):
    if jax.default_backend() != "gpu":
        print("No GPU was found.")
        return
    print(jax.devices()[0].device_kind, f"and {os.cpu_count()} cores; JAX {jax.__version__}")
    print("| Job | Device | Steps/s | Seconds to compile |")
    for num_envs in (1, 256) if quick else (1, 256, 4_096):
        algorithm = (
            ox.NaturalPG(fragment=64 * num_envs, memory=2) if num_envs > 1 else ox.NaturalPG()
        )
        for device, updates in (("cpu", 10), ("gpu", 100)):
            steps = max(updates * 64 * num_envs, 30_000)
            print_throughput(
                f"natural-pg, {num_envs:,} envs", device, partial(run_single_seed, algorithm), steps
            )
    for num_envs in (256,) if quick else (256, 4_096):
        algorithm = ox.NVRPG(batch_size=num_envs, baseline=True)
        for device, updates in (("cpu", 10), ("gpu", 100)):
            print_throughput(
                f"nvrpg, {num_envs:,} envs",
                device,
                partial(run_single_seed, algorithm),
                updates * 100 * num_envs,
            )
    learn_seeds = partial(ox.learn_seeds, PROBLEM, evaluate=False)
    print_throughput("natural-pg, 32 seeds in threads", "cpu", learn_seeds, 50_000, seeds=32)
    for seeds in (128,) if quick else (128, 1_024):
        print_throughput(
            f"natural-pg, {seeds:,} seeds",
            "gpu",
            learn_seeds,
            50_000,
            seeds=seeds,
            backend="batched",
        )
    if python := os.environ.get("OCCUPAX_REJAX_PYTHON"):
        # This process holds some of the card's memory already.
        variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = [python, "-W", "ignore", "-m", "benchmarks.peers.rejax_speed"]
        subprocess.run(command, env=variables, check=True)
