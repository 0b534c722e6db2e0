"""The command's latency to a first result, against JAX's start-up time."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

LEARN_ARGUMENTS = ("-m", "occupax", "learn", "CartPole-v1", "--steps", "10000")


def time_process(*arguments, **environment):
    start_time = time.perf_counter()
    subprocess.check_output([sys.executable, *arguments], env=os.environ | environment)
    return time.perf_counter() - start_time


def measure_round():
    with tempfile.TemporaryDirectory() as cache_directory:
        return {
            "starting JAX": time_process("-c", "import jax; jax.devices()"),
            "--help": time_process("-m", "occupax", "--help"),
            "learn, cold": time_process(*LEARN_ARGUMENTS, XDG_CACHE_HOME=cache_directory),
            "learn, cached": time_process(*LEARN_ARGUMENTS, XDG_CACHE_HOME=cache_directory),
        }


def main(quick):
    rounds = [measure_round() for _ in range(1 if quick else 3)]
    seconds = {name: np.median([timings[name] for timings in rounds]) for name in rounds[0]}
    for name, duration in seconds.items():
        print(f"| {name} | {duration:.2f} | {duration / seconds['starting JAX']:.2f} |")
