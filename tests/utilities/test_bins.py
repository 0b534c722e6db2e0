"""Bins keep distinct observations distinct, checked against independent counts."""

from collections import Counter

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from minigrid.wrappers import ImgObsWrapper
from scipy import stats
from scipy.spatial.distance import jensenshannon

import occupax as ox
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.core.spaces import Space
from occupax.serialization.migrations.integer_cells import detect_merged_integer_cells
from occupax.serialization.records import Record
from occupax.utilities.bins import build_observation_bins, get_collision_notes
from occupax.utilities.context import BindingContext


class SequenceEnv(gymnasium.Env):
    """Emits `observations` in order, ignoring the action."""

    action_space = Discrete(2)

    def __init__(self, space, observations):
        self.observation_space = space
        self.observations = np.asarray(observations, space.dtype).reshape(-1, *space.shape)

    def reset(self, *, seed=None, options=None):
        self.index = 0
        return self.observations[0], {}

    def step(self, action):
        self.index += 1
        return self.observations[self.index % len(self.observations)], 0.0, False, False, {}


def evaluate_sequence(utility, space, observations):
    problem = ox.Problem(SequenceEnv(space, observations), utility, horizon=len(observations))
    return ox.evaluate(problem, "uniform", episodes=2)


def sample_images(count, seed=0):
    images = np.random.default_rng(seed).integers(11, size=(count, 3, 4))
    assert len(np.unique(images, axis=0)) == count
    return images


IMAGE_SPACE = Box(0, 255, (3, 4), np.uint8)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_entropy_counts_every_integer_observation(dtype):
    # Hashing alone would merge about 70 pairs of these 3,000 observations.
    space = Box(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 4), dtype)
    result = evaluate_sequence(ox.Entropy(), space, sample_images(3_000))
    assert result.value == pytest.approx(np.log(3_000), abs=1e-9)


def test_log_coverage_counts_every_integer_observation():
    images = sample_images(3_000)
    distinct = evaluate_sequence(ox.LogCoverage(1.0), IMAGE_SPACE, images)
    constant = evaluate_sequence(ox.LogCoverage(1.0), IMAGE_SPACE, images[[0] * 3_000])
    assert distinct.value - constant.value == pytest.approx(3_000 * np.log(2) - np.log(3_001))


def test_imitation_distinguishes_every_integer_observation():
    images = sample_images(3_000)
    demonstration = ox.Episode(images[1_000:].astype(np.uint8))
    result = evaluate_sequence(ox.Imitation([demonstration]), IMAGE_SPACE, images[:2_000])
    expected = jensenshannon([1, 1, 0], [0, 1, 1]) ** 2
    assert result.value == pytest.approx(-expected, abs=1e-9)


def test_register_steps_reports_more_observations_than_bins():
    context = BindingContext(EnvSpaces.from_gymnasium(IMAGE_SPACE, Discrete(2)), Criterion(0.9), {})
    observations = sample_images(70_000).reshape(-1, 12).astype(np.float32)
    steps = ox.Step(**vars(context.make_zero_steps(70_000)) | {"observation": observations})
    bins = build_observation_bins(context, "entropy", actions=False).register_steps(steps[:50_000])
    indices = np.asarray(bins.compute_indices(steps))[:50_000]
    assert len(np.unique(indices)) == 50_000
    assert not get_collision_notes(bins)
    bins = bins.register_steps(steps)
    np.testing.assert_array_equal(bins.compute_indices(steps)[:50_000], indices)
    assert "57,344 distinct" in get_collision_notes(bins)[0]


def test_entropy_ignores_bounds_that_the_first_samples_exceed():
    result = evaluate_sequence(ox.Entropy(), Box(0, 1, (1,)), [0, 5, 10, 15, 20])
    assert result.value == pytest.approx(np.log(5))


@pytest.mark.parametrize(
    ("utility", "space", "observations", "message"),
    [
        (ox.Entropy(), Box(0, 1, (1,)), [0.5] * 1_100 + [5], "value 5, which is outside"),
        (ox.Entropy(), Box(0, 2**40, (1,), np.int64), [2**30, 2**30 + 1], "too large for float32"),
        (ox.Entropy(dimensions={0: 1}), Box(0, np.inf, (1,)), [1e10, 2e10], "cells of width 1"),
        (ox.Entropy(groups=(jnp.floor, 2)), Box(0, 9, (1,)), [0, 1, 2], "must return 0 to 1"),
    ],
)
def test_evaluate_rejects_observations_that_bins_would_merge(utility, space, observations, message):
    with pytest.raises(ox.InputError, match=message):
        evaluate_sequence(utility, space, observations)


def test_groups_series_is_aligned_by_label():
    groups = {state: state // 3 for state in reversed(range(16))}
    values = [
        ox.evaluate(ox.Problem("FrozenLake-v1", ox.Entropy(groups=state_groups)), "uniform").value
        for state_groups in (groups, pd.Series(groups))
    ]
    assert values[0] == values[1]


def test_imitation_target_series_is_aligned_with_feature_columns():
    features = pd.DataFrame({"row": np.arange(16) // 4, "column": np.arange(16) % 4})
    utilities = [
        ox.Imitation(features=features, target=target)
        for target in ([3, 0], pd.Series({"column": 0, "row": 3}))
    ]
    values = [
        ox.evaluate(ox.Problem("FrozenLake-v1", utility), "uniform").value for utility in utilities
    ]
    assert values[0] == values[1]


HORIZON = 20


def make_minigrid():
    return ImgObsWrapper(gymnasium.make("MiniGrid-Empty-5x5-v0"))


def compute_empirical_entropy(policy, episode_count=100):
    """The entropy of a histogram of the raw bytes of MiniGrid's observations."""
    env = make_minigrid()
    counts = Counter()
    for seed in range(episode_count):
        actor = policy.episode(seed)
        observation, _ = env.reset(seed=seed)
        terminated = False
        for _ in range(HORIZON):
            counts[observation.tobytes()] += 1
            if not terminated:
                observation, _, terminated, _, _ = env.step(actor.act(observation))
    return stats.entropy(list(counts.values()))


def test_learn_increases_empirical_entropy_on_minigrid():
    problem = ox.Problem(make_minigrid, ox.Entropy(), horizon=HORIZON)
    uniform = ox.evaluate(problem, "uniform", episodes=100)
    uniform_entropy = compute_empirical_entropy(uniform.policy)
    assert uniform.value == pytest.approx(uniform_entropy, abs=0.2)
    policy = ox.learn(problem, steps=5_000, evaluate=False).policy
    assert compute_empirical_entropy(policy) > uniform_entropy + 0.3


def test_migration_detects_only_a_run_that_merged_integers():
    observations = Record("space", {"layout": Space.from_gymnasium(IMAGE_SPACE).layout})
    fields = {"env_spaces": Record("env_spaces", {"observation_space": observations})}
    fields |= {"dimensions": (0, 1), "width": np.array([8.0, 8.0])}
    detect_merged_integer_cells(fields | {"counts": (32.0, 32.0)})  # User-specified widths.
    with pytest.raises(ox.InputError, match="as one state"):
        detect_merged_integer_cells(fields | {"counts": (256.0, 256.0)})
