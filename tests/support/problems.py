"""Small problems and assertions, shared by the tests and their subprocesses."""

import time
from pathlib import Path

import gymnasium
import jax
import numpy as np

import occupax as ox

MACHINE_CSV = """state,action,next_state,probability,reward,spend
new,wait,new,0.8,10,0
new,wait,worn,0.2,10,0
worn,wait,worn,0.7,6,0
worn,wait,broken,0.3,6,0
worn,repair,new,1,4,30
broken,wait,broken,1,0,0
broken,repair,worn,1,0,40
"""


def make_lake_problem(utility=None, **arguments):
    return ox.Problem("FrozenLake-v1", utility or ox.Entropy(), discount=0.9, **arguments)


def make_machine_problem(**arguments):
    rows = [line.split(",") for line in MACHINE_CSV.splitlines()[1:]]
    rows = [(*row[:3], *map(float, row[3:])) for row in rows]
    model = ox.TabularMDP.from_rows(rows, start="new", columns=("reward", "spend"))
    return ox.Problem(model, discount=0.9, **arguments)


class Corridor(gymnasium.Env):
    """Five cells, with a reward in the last. `reset` raises while `fault_path` exists."""

    observation_space = gymnasium.spaces.Discrete(5)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fault_path="no such file"):
        self.fault_path = Path(fault_path)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(2))
        if self.fault_path.exists():
            raise RuntimeError("the simulator is down")
        return self.cell, {}

    def step(self, action):
        self.cell = max(0, self.cell + 2 * action - 1)
        return self.cell, float(self.cell == 4), self.cell == 4, False, {}


def assert_results_equal(first, second):
    """Assert that the summaries, policies, histories and occupancies are bit-identical."""
    assert first.summary() == second.summary()
    trees = [(r.policy.params, r.policy.weights, r.history, r.occupancy) for r in (first, second)]
    leaves, structure = jax.tree.flatten(trees[0])
    other_leaves, other_structure = jax.tree.flatten(trees[1])
    assert structure == other_structure
    for leaf, other_leaf in zip(leaves, other_leaves, strict=True):
        np.testing.assert_array_equal(leaf, other_leaf, strict=True)


def wait_until(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def count_saved_episodes(run_directory):
    return ox.load(run_directory).episodes if Path(run_directory, "run.json").exists() else 0
