"""Coverage, measured independently of the library's bins, and runs in separate processes."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

import occupax as ox
from occupax.core.request import Request
from occupax.sampling.factory import open_sampler


def coverage(problem, policy, episodes, compute_cells):
    """Return exp(entropy) of a discounted histogram of episodes, and the fraction that terminate.

    `compute_cells` maps rows of coordinates to rows of integers. The absorbing mass of a terminated
    episode counts in its last cell.
    """
    if isinstance(policy, str):
        policy = ox.evaluate(problem, policy, episodes=2).policy
    with closing(open_sampler(problem)) as sampler:
        request = Request(policy.params, episodes)
        steps = sampler.collect_rollouts(sampler.init_state(987), policy.spec, request)[1].steps
    discount = problem.criterion.discount
    terminated = steps.terminated
    weights = discount**steps.time
    weights = np.concatenate([weights, weights[terminated] * discount / (1 - discount)])
    observations = np.concatenate([steps.observation, steps.next_observation[terminated]])
    cells = compute_cells(policy.spec.env_spaces.observation_space.to_coordinates(observations))
    cell_index = np.unique(cells, axis=0, return_inverse=True)[1]
    distribution = np.bincount(cell_index, weights) / weights.sum()
    return float(np.exp(-distribution @ np.log(distribution))), float(terminated.sum() / episodes)


def run_in_new_process(module, *arguments, python=sys.executable):
    """Return the JSON on the last line that `python -m benchmarks.module arguments` prints."""
    command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
    completed = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True
    )
    return json.loads(completed.stdout.splitlines()[-1])


def format_median_and_range(values, format_spec=".3g"):
    median, low, high = (
        format(statistic(values), format_spec) for statistic in (np.median, np.min, np.max)
    )
    return f"{median} ({low} to {high})"
