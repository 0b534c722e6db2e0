import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from tests.support import tiny_model

LAKE = "FrozenLake8x8-v1"


@pytest.mark.parametrize(
    ("env", "utility", "keywords", "expected"),
    [
        ("FrozenLake-v1", ox.Reward(), {}, "0.012356"),
        (LAKE, ox.Reward(), {}, "0.001100"),
        ("CliffWalking-v1", ox.Reward(), {}, "-1072.236"),
        ("Taxi", ox.Reward(), {}, "-93.155"),
        ("Taxi", ox.Reward(), {"masks": False}, "-384.804"),
        (LAKE, ox.Entropy(), {}, "2.453396"),
        (LAKE, ox.LogCoverage(), {"discount": 0.95}, "-86.57787"),
        (LAKE, ox.LogCoverage(), {}, "-48.29308"),
        (LAKE, ox.LogCoverage(), {"after_end": "stop"}, "-79.02735"),
    ],
)
def test_evaluate_matches_reference_values_of_the_uniform_policy(env, utility, keywords, expected):
    result = ox.evaluate(ox.Problem(env, utility, **keywords), "uniform")
    assert f"{result.value:.{len(expected.split('.')[1])}f}" == expected
    assert result.interval is None


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.floats(0, 0.999), st.sampled_from(["stay", "restart"]))
def test_occupancy_has_the_same_total_mass_for_every_policy(seed, discount, after_end):
    table = np.random.default_rng(seed).dirichlet([0.3, 0.3], size=tiny_model.STATE_COUNT)
    result = ox.evaluate(
        ox.Problem(tiny_model.make_model(), discount=discount, after_end=after_end), table
    )
    assert result.occupancy.sum() == pytest.approx(1 / (1 - discount), rel=1e-9)
    assert result.occupancy.min() >= 0


@pytest.mark.parametrize(
    "keywords",
    [
        {"discount": 0.9},
        {"discount": 0.9, "after_end": "restart"},
        {"horizon": 12, "after_end": "stop"},
    ],
)
def test_both_samplers_agree_with_the_exact_occupancy(keywords):
    table = np.random.default_rng(0).dirichlet(np.ones(4), size=16)
    utility = ox.LogCoverage() + 10 * ox.Reward()
    exact = ox.evaluate(ox.Problem("FrozenLake-v1", utility, **keywords), table)
    for env in ("FrozenLake-v1", gymnasium.make("FrozenLake-v1")):
        episodes = 600 if "restart" in keywords.values() else 4_000
        sampled = ox.evaluate(ox.Problem(env, utility, **keywords), table, episodes=episodes)
        low, high = sampled.interval
        assert abs(sampled.value - exact.value) < (high - low) < 2
        assert np.abs(sampled.occupancy - exact.occupancy).sum() < 0.06 * exact.occupancy.sum()


def test_intervals_cover_the_exact_value_at_their_stated_rate():
    problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.9)
    exact = ox.evaluate(problem, "uniform").value
    intervals = [ox.evaluate(problem, "uniform", episodes=100, seed=s).interval for s in range(200)]
    # 95% of 200 is 190, give or take 3.
    assert 182 <= sum(low <= exact <= high for low, high in intervals) <= 199


class ConstantRewardEnv(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, space, termination_time=None):
        self.observation_space = space
        self.termination_time = termination_time

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return (
            self.observation_space.sample(),
            1.0,
            self.time == self.termination_time,
            self.time == 5,
            {},
        )


@pytest.mark.parametrize(
    "space", [gymnasium.spaces.Discrete(1), gymnasium.spaces.Box(0, 1, (2,), seed=0)]
)
@pytest.mark.parametrize(("termination_time", "expected"), [(None, 10), (5, 4.0951)])
def test_evaluate_distinguishes_truncation_from_termination(space, termination_time, expected):
    result = ox.evaluate(
        ox.Problem(ConstantRewardEnv(space, termination_time), discount=0.9), "uniform", episodes=40
    )
    assert result.value == pytest.approx(expected, rel=1e-5)


def test_evaluate_reports_the_truncated_mass_beyond_a_time_limit():
    problem = ox.Problem(ConstantRewardEnv(gymnasium.spaces.Discrete(1)), horizon=20)
    result = ox.evaluate(problem, "uniform", episodes=4)
    assert result.unseen_share == pytest.approx(0.75)
    assert "75.0%" in str(result)


def test_evaluate_applies_the_policy_mask_in_an_unmasked_environment():
    masked, unmasked = (ox.Problem("Taxi", discount=0.9, masks=masks) for masks in (True, False))
    uniform = ox.evaluate(masked, "uniform")
    assert (uniform.policy.table() > 0).tolist() == masked.model.action_mask.tolist()
    assert ox.evaluate(unmasked, uniform).value == pytest.approx(uniform.value)
    assert ox.evaluate(unmasked, uniform, episodes=40).value == pytest.approx(
        uniform.value, abs=0.5
    )


def test_evaluate_rejects_a_policy_of_the_wrong_shape_or_sum():
    problem = ox.Problem("FrozenLake-v1")
    with pytest.raises(ox.InputError, match=r"shape \(16, 4\)"):
        ox.evaluate(problem, np.ones((4, 16)) / 16)
    with pytest.raises(ox.InputError, match=r"Row \[0\]"):
        ox.evaluate(problem, np.ones((16, 4)))
    with pytest.raises(ox.InputError, match="other observation or action spaces"):
        ox.evaluate(problem, ox.evaluate(ox.Problem(LAKE), "uniform").policy)
