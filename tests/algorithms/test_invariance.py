"""Scaling a signal, or shifting the reward of a problem with no terminations, changes nothing.

Every variant of a problem has the same array shapes, so each algorithm compiles once.
"""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from occupax.algorithms.offsets import SignalOffsets
from tests.support import tiny_model

DISCOUNT = 0.8
EPISODES = 400
_rng = np.random.default_rng(5)
TRANSITIONS = _rng.dirichlet(np.full(4, 0.5), (4, 2))
# Multiples of 1/8 are exact in float32 after every shift below.
REWARD = _rng.integers(0, 9, (4, 2)) / 8
COST = REWARD + _rng.integers(0, 9, (4, 2)) / 8
# The lowest total cost is 2.19, and the highest reward costs 7.38.
COST_BOUND = 4.0

# (reward scale, cost scale, reward shift)
EXACT_TRANSFORMS = [(2.0**-30, 2.0**30, 0), (2.0**30, 2.0**-30, 0)]
ROUNDED_TRANSFORMS = [(1e-9, 1e-9, 0), (1e9, 1e9, 0), (1, 1, -1e4)]


def build_problem(reward, cost_scale=1.0, bound=COST_BOUND):
    signals = {"cost": cost_scale * COST}
    model = ox.TabularMDP.from_arrays(TRANSITIONS, reward, start=0, signals=signals)
    constraints = [] if bound is None else [ox.Total("cost") <= cost_scale * bound]
    return ox.Problem(model, discount=DISCOUNT, constraints=constraints)


def get_outcome_summary(result):
    return result.status, len(result.notes), [report.met for report in result.constraints]


def compute_distance(result, expected):
    """The total variation between two policies' occupancies, which mixtures have too."""
    return np.abs(result.occupancy - expected.occupancy).sum() / expected.occupancy.sum() / 2


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("reinforce", None),
        ("nvrpg", None),
        ("tsivr-pg", None),
        ("variational-pg", None),
        ("linear-pg", None),
        ("pg-oma", None),
        ("natural-pg", None),
        ("maxent", "linear"),
        ("primal-dual", "linear"),
    ],
)
def test_learn_is_invariant_to_scale_and_shift(name, policy):
    def learn_variant(reward_scale, cost_scale, shift, bound=COST_BOUND):
        reward = reward_scale * REWARD + shift
        problem = build_problem(reward, cost_scale, None if name == "maxent" else bound)
        return ox.learn(problem, name, episodes=EPISODES, policy=policy)

    expected = learn_variant(1, 1, 0)
    assert all(report.met for report in expected.constraints)
    for reward_scale, cost_scale, shift in EXACT_TRANSFORMS:
        result = learn_variant(reward_scale, cost_scale, shift)
        assert get_outcome_summary(result) == get_outcome_summary(expected)
        assert compute_distance(result, expected) < 1e-6
        multipliers = [report.price * cost_scale / reward_scale for report in result.constraints]
        assert multipliers == pytest.approx([report.price for report in expected.constraints], 1e-3)
    # Rounding perturbs the multiplier, which flips sampled actions as another seed would.
    for reward_scale, cost_scale, shift in ROUNDED_TRANSFORMS:
        result = learn_variant(reward_scale, cost_scale, shift)
        assert get_outcome_summary(result) == get_outcome_summary(expected)
        value = (result.value - shift / (1 - DISCOUNT)) / reward_scale
        assert value == pytest.approx(expected.value, abs=0.1)
    # A bound that never binds has no multiplier, so a shift must leave the policy itself unchanged.
    unshifted, shifted = (learn_variant(1, 1, shift, bound=20) for shift in (0, 1e4))
    assert get_outcome_summary(shifted) == get_outcome_summary(unshifted)
    assert compute_distance(shifted, unshifted) < 0.01


@pytest.mark.parametrize(("name", "policy"), [("reinforce", None), ("primal-dual", "linear")])
def test_multipliers_take_no_unit_from_a_reward_that_has_not_varied(name, policy):
    # Only one rare transition pays, so the multiplier is updated before any reward is sampled.
    is_rewarded = np.sort(TRANSITIONS, axis=None)[1] == TRANSITIONS
    expected, result = (
        ox.learn(build_problem(scale * is_rewarded), name, episodes=2_000, policy=policy)
        for scale in (1.0, 2.0**-30)
    )
    assert not expected.history["value"][:3].any()
    assert expected.history["value"].any()
    np.testing.assert_allclose(result.occupancy, expected.occupancy, atol=0.01)


@pytest.mark.parametrize("name", ["reinforce", "nvrpg", "natural-pg"])
@pytest.mark.parametrize("constant", [0.1, -1e4])
def test_learn_meets_a_constraint_under_a_constant_reward(name, constant):
    result = ox.learn(build_problem(np.full((4, 2), constant)), name, episodes=EPISODES)
    assert result.constraints[0].use < COST_BOUND


@pytest.mark.parametrize("discount", [0.8, 1.0])
def test_centered_returns_subtract_the_same_total_after_a_termination(discount):
    length = 6
    task = tiny_model.make_task(
        ox.Problem(tiny_model.make_model(), discount=discount, horizon=length)
    )
    unterminated = tiny_model.make_trajectory([(0, 1, 0)] * length, max_length=length)
    terminated = tiny_model.make_trajectory(
        [(0, 1, 1), (1, 0, tiny_model.TERMINAL_STATE)], max_length=length
    )
    offsets = SignalOffsets.init(task).update(task, unterminated).update(task, terminated)
    gradient = task.slope(task.goal.zeros())
    for trajectory in (unterminated, terminated):
        returns, centered_returns = (
            ox.estimators.returns(variant, trajectory, gradient)
            for variant in (task, offsets.center_task(task))
        )
        expected = [
            tiny_model.REWARD[0, 1, 0] * sum(discount ** np.arange(t, length)) for t in (0, 1)
        ]
        np.testing.assert_allclose((returns - centered_returns)[:2], expected, rtol=1e-5)


@ox.pytree
class Regulator:
    """x′ = 0.9 x + 0.3 a + 0.1 ε, with the reward scale · (−x² − 0.1 a²) + shift."""

    scale: np.ndarray
    shift: np.ndarray

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, key):
        state = jax.random.normal(key, (1,))
        return state, state

    def step(self, key, state, action):
        reward = -self.scale * jnp.sum(state**2 + 0.1 * action**2) + self.shift
        state = 0.9 * state + 0.3 * action + 0.1 * jax.random.normal(key, (1,))
        return state, state, reward, False, {}


def learn_regulator(scale, shift, **settings):
    env = Regulator(np.asarray(scale, np.float32), np.asarray(shift, np.float32))
    return ox.learn(ox.Problem(env, discount=0.9), "natural-pg", evaluate=False, **settings)


def test_natural_pg_is_invariant_on_continuous_observations():
    def compute_actions(result):
        return np.array([result.policy.act(np.array([x]), rng=0) for x in (-0.1, 0.0, 0.1)])

    expected = learn_regulator(1, 0, steps=4_000)
    assert compute_actions(expected)[0] > 0 > compute_actions(expected)[2]
    for transforms, tolerance in [(EXACT_TRANSFORMS, 1e-6), (ROUNDED_TRANSFORMS, 0.05)]:
        for scale, _, shift in transforms:
            result = learn_regulator(scale, shift, steps=4_000)
            assert get_outcome_summary(result) == get_outcome_summary(expected)
            np.testing.assert_allclose(
                compute_actions(result), compute_actions(expected), atol=tolerance
            )


def test_natural_pg_stops_at_the_same_step_under_a_shift():
    expected, result = (learn_regulator(1, shift) for shift in (0, -100))
    assert "not improved" in expected.status
    assert result.status == expected.status
    assert result.steps == pytest.approx(expected.steps, rel=0.1)


@pytest.mark.parametrize("constant", [0, -0.3])
def test_natural_pg_claims_no_convergence_before_the_reward_varies(constant):
    # A plateau from the first update would end the run after about 55,000 steps.
    result = learn_regulator(0, constant, callback=lambda result: result.steps > 80_000)
    assert result.status == "the callback asked to stop"
    assert any("same at every sampled step" in note for note in result.notes)
