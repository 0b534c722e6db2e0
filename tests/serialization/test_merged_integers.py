"""A run of 0.1.0 that counted distinct integer observations as one state still resumes.

To make the archive, run this file with occupax 0.1.0.
"""

import tarfile
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import occupax as ox
from tests.serialization.saved.archives import extract_archive

ARCHIVE = Path(__file__).parent / "saved" / "merged-integers-0.1.0.tar.xz"


class CounterEnv(gymnasium.Env):
    """Observes the time, from 0 to 5, in a `uint8` image."""

    observation_space = gymnasium.spaces.Box(0, 255, (2, 2), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((2, 2), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full((2, 2), self.time, np.uint8), 0.0, False, False, {}


PROBLEM = ox.Problem(CounterEnv, ox.Entropy(), horizon=6)


def test_resume_continues_a_run_that_merged_integer_observations(tmp_path):
    run_directory = extract_archive(ARCHIVE, tmp_path) / "run"
    saved = ox.load(run_directory)
    assert saved.value < 1
    snapshots = []
    resumed = ox.resume(run_directory, PROBLEM, episodes=400, callback=snapshots.append)
    assert resumed.value == pytest.approx(np.log(6), abs=1e-3)
    assert saved.episodes < snapshots[0].episodes < resumed.episodes == 400
    row_count = len(saved.history["steps"])
    np.testing.assert_array_equal(resumed.history["steps"][:row_count], saved.history["steps"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, tarfile.open(ARCHIVE, "w:xz") as archive:
        ox.learn(PROBLEM, "nvrpg", episodes=200, out=Path(directory, "run"))
        archive.add(Path(directory, "run"), "run")
