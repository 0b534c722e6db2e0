"""Spaces, bounded actions, masks, signals and time limits, on both samplers."""

from contextlib import closing

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import occupax as ox
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.core.request import Request
from occupax.core.spaces import Space
from occupax.policies.base import PolicySpec
from occupax.policies.distributions import make_distribution
from occupax.policies.network import compute_raw_inputs, scale_inputs
from occupax.sampling.factory import open_sampler

SHAPES = st.sampled_from([(1,), (3,), (2, 2)])
LEAVES = st.one_of(
    st.builds(Discrete, st.integers(1, 2_000), start=st.integers(-5, 5)),
    st.builds(
        lambda s, n, k: MultiDiscrete(np.full(s, n), start=np.full(s, k)),
        SHAPES,
        st.integers(1, 9),
        st.integers(-3, 3),
    ),
    st.builds(lambda shape: MultiBinary(list(shape)), SHAPES),
    st.builds(lambda shape: Box(-3, 5_000, shape, np.int16), SHAPES),
    st.builds(
        lambda bounds, shape, dtype: Box(*bounds, shape, dtype),
        st.sampled_from(
            [(-1, 1), (1e6, 1e6 + 1), (0.1, 0.7), (2, 2), (5, np.inf), (-np.inf, np.inf)]
        ),
        SHAPES | st.just(()),
        st.sampled_from([np.float32, np.float64]),
    ),
)
SPACES = st.recursive(
    LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=2).map(Tuple)
        | st.tuples(parts, parts).map(lambda pair: Dict([("z", pair[0]), ("a", pair[1])]))
    ),
    max_leaves=3,
)


class ScriptedEnv(gymnasium.Env):
    """Returns random observations, and `get_outcome(time, action)` as the rest of a step."""

    def __init__(self, get_outcome, observation_space=None, action_space=None):
        self.get_outcome = get_outcome
        self.observations = []
        self.observation_space = Discrete(1) if observation_space is None else observation_space
        self.action_space = Discrete(2) if action_space is None else action_space
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        self.observations.append(self.observation_space.sample())
        return self.observations[-1], *self.get_outcome(self.time, action)


def evaluate_uniform(env, utility=None, **criterion):
    return ox.evaluate(ox.Problem(env, utility, **criterion), "uniform", episodes=4).value


@settings(max_examples=200, derandomize=True, deadline=None)
@given(observations=SPACES, actions=SPACES)
def test_sampler_records_any_space_and_returns_valid_actions(observations, actions):
    env = ScriptedEnv(lambda time, action: (0.0, time == 6, False, {}), observations, actions)
    problem = ox.Problem(env)
    rng = np.random.default_rng(0)
    with closing(open_sampler(problem)) as sampler:
        spec = PolicySpec(ox.Network((4,)), sampler.env_spaces, problem.criterion)
        params = spec.architecture.init(spec, 0, None)
        params["layers"][-1]["weight"] += rng.normal(0, 2, params["layers"][-1]["weight"].shape)
        _, trajectory = sampler.collect_rollouts(sampler.init_state(0), spec, Request(params, 1))
    for code, observation in zip(trajectory.steps.next_observation, env.observations, strict=True):
        decoded = sampler.env_spaces.observation_space.decode(code)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), decoded, observation)
        assert actions.contains(ox.Policy(spec, params).act(observation, rng=rng))


def test_learn_supports_nested_spaces_and_an_offset_box():
    observations = Dict(cue=Discrete(2, start=7), noise=Box(-np.inf, np.inf, (2,)))
    actions = Tuple([Discrete(3, start=-1), Box(1_000, 1_010, (1,)), Box(-np.inf, np.inf, (1,))])

    def get_outcome(time, action):
        error = (action[0] != 1) + ((action[1][0] - 1_008) / 5) ** 2 + (action[2][0] + 1) ** 2
        return -float(error), True, False, {}

    env = ScriptedEnv(get_outcome, observations, actions)
    result = ox.learn(ox.Problem(env), "linear-pg", episodes=2_000, policy="linear", evaluate=False)
    sampled_actions = [result.policy.act(observations.sample(), rng=seed) for seed in range(200)]
    assert np.mean([get_outcome(0, action)[0] for action in sampled_actions]) > -0.7  # From −3.5.


def test_blackjack_has_704_states():
    assert Space.from_gymnasium(gymnasium.make("Blackjack-v1").observation_space).value_count == 704
    result = ox.evaluate(ox.Problem("Blackjack-v1"), "uniform", episodes=40)
    assert result.occupancy.shape == (704, 2)


def test_gaussian_log_probability_matches_its_samples():
    distribution = make_distribution(EnvSpaces.from_gymnasium(Discrete(1), Box(1e6, 1e6 + 2, (1,))))
    outputs = np.array([0.8, np.log(0.5)])
    rng = np.random.default_rng(0)
    samples = np.array(
        [distribution.sample(outputs, None, distribution.sample_noise(rng)) for _ in range(2_000)]
    )
    reference = stats.norm(0.8, 0.5)
    assert stats.kstest(samples[:, 0], reference.cdf).pvalue > 0.01
    log_density = distribution.compute_log_probability(outputs, None, samples)
    np.testing.assert_allclose(log_density, reference.logpdf(samples[:, 0]), atol=1e-5)


def test_sampler_error_names_an_unsupported_space():
    with pytest.raises(ox.InputError, match=r"Text.*not supported"):
        evaluate_uniform(ScriptedEnv(None, Text(3)))


@pytest.mark.parametrize(
    ("terminated", "truncated", "value"),
    [(False, True, 10), (True, False, 4.0951), (True, True, 4.0951)],
)
def test_evaluate_distinguishes_truncation_from_termination(terminated, truncated, value):
    env = ScriptedEnv(lambda t, action: (1.0, terminated and t == 5, truncated and t == 5, {}))
    assert evaluate_uniform(env, discount=0.9) == pytest.approx(value, rel=1e-5)


def test_evaluate_counts_a_final_step_cost_and_lists_known_signals():
    env = ScriptedEnv(
        lambda t, action: (0.0, t == 3, False, {"cost": 8.0} if t == 3 else {"x": "y"})
    )
    assert evaluate_uniform(env, ox.Total("cost"), discount=0.5) == pytest.approx(2)
    with pytest.raises(ox.InputError, match=r"'cots'.*Known: .*cost"):
        evaluate_uniform(env, ox.Total("cots"), discount=0.5)


def test_sampler_reads_the_cost_from_a_six_value_step():
    env = ScriptedEnv(lambda t, action: (1.0, 3.0, t == 2, False, {}))
    assert evaluate_uniform(env, ox.Total("cost"), discount=0.5) == pytest.approx(4.5)


def test_reward_rejects_an_array_instead_of_summing_it():
    env = ScriptedEnv(lambda t, action: (np.array([1.0, 2.0]), True, False, {}))
    with pytest.raises(ox.InputError, match=r"array of shape \(2,\)"):
        evaluate_uniform(env)
    assert evaluate_uniform(
        env, ox.Utility(jnp.min, features=lambda step: step.reward)
    ) == pytest.approx(1)


@pytest.mark.parametrize(
    ("outcome", "message"),
    [((np.nan, True, False, {}), "NaN"), ((0.0, True, {}), "returned 4 values")],
)
def test_sampler_rejects_an_invalid_step_result(outcome, message):
    with pytest.raises(ox.InputError, match=message):
        evaluate_uniform(ScriptedEnv(lambda t, action: outcome))


def test_policy_masks_unvisited_states_before_and_after_loading(tmp_path):
    env = gymnasium.make("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3")
    result = ox.learn(ox.Problem(env, discount=0.8), "linear-pg", episodes=8, evaluate=False)
    result.save(tmp_path / "run")
    action_mask = np.array([env.unwrapped.action_mask(state) for state in range(500)], bool)
    for policy in (result.policy, ox.load(tmp_path / "run").policy):
        np.testing.assert_array_equal(policy.table() > 0, action_mask)


class JaxCorridor:
    """A JAX environment. Each step right costs 1, and the third cell ends the episode."""

    observation_space = Dict(at=Discrete(4, start=1))
    action_space = Discrete(3, start=-1)

    def reset(self, key):
        return 1, {"at": 1}

    def action_mask(self, state):
        return jnp.array([False, True, True])

    def step(self, key, state, action):
        return state + action, {"at": state + action}, 1, state + action == 3, {"cost": action}


def test_jax_sampler_applies_a_mask_and_records_a_signal():
    result = ox.evaluate(ox.Problem(JaxCorridor(), ox.Total("cost"), discount=0.5), "uniform")
    # A move takes a geometric wait, which discounts by 1/3, and the first is worth 2/3.
    assert result.interval[0] < 2 / 3 * (1 + 1 / 3) < result.interval[1]
    assert not result.occupancy[:, 0].any()


@pytest.mark.parametrize(
    "space",
    [Discrete(90, start=3), Tuple([MultiDiscrete([70, 3], start=[-9, 2]), Box(0, 9, (2,))])],
)
def test_network_one_hot_lookup_equals_matrix_product(space):
    space.seed(0)
    spec = PolicySpec(
        ox.Network(()), EnvSpaces.from_gymnasium(space, Discrete(2)), Criterion(1.0, 5)
    )
    params = spec.architecture.init(spec, 0, None)
    layer = params["layers"][0]
    layer["weight"] += np.random.default_rng(0).normal(size=layer["weight"].shape)
    codes = np.array([spec.env_spaces.observation_space.encode(space.sample()) for _ in range(5)])
    inputs = (codes, np.arange(5), np.zeros(5))
    expected = scale_inputs(params["scaling"], compute_raw_inputs(spec, *inputs)) @ layer["weight"]
    for outputs in (spec.compute_outputs, jax.jit(jax.vmap(spec.compute_outputs, (None, 0, 0, 0)))):
        np.testing.assert_allclose(outputs(params, *inputs), expected, atol=1e-5)
