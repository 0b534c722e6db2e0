"""No forbidden action reaches an environment, whichever way it gives its masks."""

from contextlib import closing
from functools import partial

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import occupax as ox
from occupax.core.request import Request
from occupax.policies.base import PolicySpec
from occupax.policies.conversion import Uniform
from occupax.sampling.factory import open_sampler

STATE_COUNT = 3
ACTION_COUNT = 15


class Ring(gymnasium.Env):
    """Cycles through its states, allows only the action of the same index, and gives no mask."""

    observation_space = Discrete(STATE_COUNT)
    action_space = Discrete(ACTION_COUNT)

    def __init__(self, length=5):
        self.length = length
        self.metadata = {}
        self.step_count = 0
        self.forbidden_count = 0

    def get_mask(self):
        return np.arange(ACTION_COUNT) == self.time % STATE_COUNT

    def get_observation(self):
        return self.time % STATE_COUNT, {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.get_observation()

    def step(self, action):
        is_allowed = self.get_mask()[action]
        self.step_count += 1
        self.forbidden_count += not is_allowed
        self.time += 1
        observation, info = self.get_observation()
        return observation, float(is_allowed), self.time == self.length, False, info


class MethodRing(Ring):
    def action_masks(self):
        return self.get_mask().tolist()


class StateMethodRing(Ring):
    def action_mask(self, state):
        return np.arange(ACTION_COUNT) == state


class DictRing(Ring):
    observation_space = Dict(observation=Discrete(STATE_COUNT), action_mask=MultiBinary(15))

    def get_observation(self):
        mask = self.get_mask().astype(np.int8)
        return {"observation": self.time % STATE_COUNT, "action_mask": mask}, {}


class InfoRing(Ring):
    def __init__(self, make_info=lambda time, mask: {"action_mask": mask}):
        super().__init__()
        self.make_info = make_info

    def get_observation(self):
        return self.time % STATE_COUNT, self.make_info(self.time, self.get_mask())


class Renumbered(gymnasium.Wrapper):
    def renumber_state(self, state):
        return self.observation_space.n - 1 - state

    def reset(self, **arguments):
        state, info = self.env.reset(**arguments)
        return self.renumber_state(state), info

    def step(self, action):
        state, *rest = self.env.step(action)
        return self.renumber_state(state), *rest


def collect_uniform(sampler, problem, episodes):
    policy = PolicySpec(Uniform(), sampler.env_spaces, problem.criterion)
    request = Request(policy.architecture.init(policy, 0, None), episodes)
    return sampler.collect_rollouts(sampler.init_state(0), policy, request)[1].steps


def sample_steps(env, episodes=20, **arguments):
    problem = ox.Problem(env, **arguments)
    with closing(open_sampler(problem)) as sampler:
        return collect_uniform(sampler, problem, episodes)


@pytest.mark.parametrize("make_env", [MethodRing, DictRing])
def test_learn_sends_no_forbidden_action(make_env):
    env = make_env()
    result = ox.learn(ox.Problem(env, discount=0.5), "reinforce", steps=200, evaluate=False)
    assert (env.step_count, env.forbidden_count) == (200, 0)
    assert result.policy.act(env.reset()[0]) == 0


def test_masks_false_ignores_every_source():
    for env in (MethodRing(), DictRing(), InfoRing(), Renumbered(StateMethodRing())):
        assert sample_steps(env, masks=False).reward.mean() < 0.5


def test_mask_missing_from_reset_is_rejected_at_the_first_step():
    env = InfoRing(lambda time, mask: {"action_mask": mask} if time else {})
    with pytest.raises(ox.InputError, match="Return the mask from reset too"):
        ox.learn(ox.Problem(env), steps=200)
    assert env.step_count == 1


@pytest.mark.parametrize(
    ("make_info", "message"),
    [
        (lambda time, mask: {"action_mask": mask} if time != 2 else {}, "is missing"),
        (lambda time, mask: {"action_mask": mask & (time != 2)}, "allows no action"),
        (lambda time, mask: {"action_mask": np.where(mask, 0, -np.inf)}, r"must be in \[0, 1\]"),
    ],
)
def test_unusable_mask_is_rejected_before_the_action(make_info, message):
    env = InfoRing(make_info)
    with pytest.raises(ox.InputError, match=message):
        sample_steps(env)
    assert env.forbidden_count == 0


def test_final_state_without_a_mask_takes_its_known_one():
    steps = sample_steps(InfoRing(lambda time, mask: {"action_mask": mask} if time < 5 else {}))
    np.testing.assert_array_equal(steps.next_mask, np.eye(ACTION_COUNT)[steps.next_observation])


def reverse_actions(env):
    return wrappers.TransformAction(env, lambda action: ACTION_COUNT - 1 - action, None)


@pytest.mark.parametrize(
    ("make_env", "wrapper_name"),
    [
        (lambda: Renumbered(StateMethodRing()), "Renumbered"),
        (lambda: wrappers.FlattenObservation(StateMethodRing()), "FlattenObservation"),
        (lambda: wrappers.FlattenObservation(DictRing()), "FlattenObservation"),
        (lambda: reverse_actions(MethodRing()), "TransformAction"),
        (lambda: reverse_actions(InfoRing()), "TransformAction"),
    ],
)
def test_mask_hidden_by_a_wrapper_is_rejected(make_env, wrapper_name):
    with pytest.raises(ox.InputError, match=f"inside the wrapper {wrapper_name}"):
        sample_steps(make_env)


def test_wrappers_that_keep_a_mask_valid_are_accepted():
    reversed_env = reverse_actions(InfoRing())
    reversed_env.action_masks = lambda: reversed_env.unwrapped.get_mask()[::-1]
    rewarded_env = wrappers.TransformReward(StateMethodRing(), float)
    for env in (reversed_env, rewarded_env, Renumbered(MethodRing())):
        assert sample_steps(env).reward.all()


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("make_env", [MethodRing, DictRing])
def test_vector_environment_gets_no_forbidden_action(make_env, mode):
    env = SyncVectorEnv([partial(make_env, length) for length in (2, 4, 7)], autoreset_mode=mode)
    assert sample_steps(VectorWrapper(env), episodes=10).reward.all()
    assert [sub_env.forbidden_count for sub_env in env.envs] == [0, 0, 0]


def test_async_environment_obeys_action_masks_method():
    def make_env():
        factories = [partial(MethodRing, length) for length in (2, 7)]
        return AsyncVectorEnv(factories, autoreset_mode=AutoresetMode.SAME_STEP)

    assert sample_steps(make_env).reward.all()


def make_renumbered_taxi():
    return wrappers.TransformObservation(gymnasium.make("Taxi-v4"), lambda s: 499 - s, None)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: AsyncVectorEnv([make_renumbered_taxi] * 2),
        lambda: VectorWrapper(SyncVectorEnv([make_renumbered_taxi] * 2)),
        lambda: Renumbered(gymnasium.make("Taxi-v4")),
    ],
)
def test_renumbered_taxi_keeps_only_correct_masks(make_env):
    taxi = gymnasium.make("Taxi-v4").unwrapped
    expected = np.array([taxi.action_mask(499 - state) for state in range(500)], bool)
    problem = ox.Problem(make_env, discount=0.9)
    with closing(open_sampler(problem)) as sampler:
        steps = collect_uniform(sampler, problem, 4)
        known = sampler.get_known_action_mask()
    is_known = known.any(axis=1)
    assert is_known[steps.observation].all()
    np.testing.assert_array_equal(known[is_known], expected[is_known])


class MultiPartEnv(gymnasium.Env):
    """One step, which records its action."""

    observation_space = Discrete(1)

    def __init__(self, action_space, mask):
        self.action_space = action_space
        self.info = {"action_mask": mask}
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        self.actions.append(tuple(np.ravel(action).tolist()))
        return 0, float(self.actions[-1][-1]), True, False, {}


def make_int8_array(*values):
    return np.array(values, np.int8)


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (MultiDiscrete([2, 3]), [0, 1, 0, 1, 0, 0], {(0, 1), (1, 0)}),
        (MultiDiscrete([2, 3]), [[0, 1, 0], [1, 0, 0]], {(0, 1), (1, 0)}),
        (MultiDiscrete([2, 3], start=[5, -1]), [0, 1, 1, 0, 1], {(6, -1), (6, 1)}),
        (MultiDiscrete([2, 2]), np.array([[0, 1], [1, 0]]), {(0, 1), (1, 0)}),
        (MultiDiscrete([2, 2]), (make_int8_array(0, 1), make_int8_array(1, 0)), {(1, 0)}),
        (MultiBinary(3), [1, 1, 1, 0, 0, 1], {(0, 0, 1), (1, 0, 1)}),
        (MultiBinary(3), np.arange(8) % 7 == 0, {(0, 0, 0), (1, 1, 1)}),
        (MultiDiscrete([40, 40]), np.isin(np.arange(80), [3, 41, 79]), {(3, 1), (3, 39)}),
    ],
)
def test_multi_part_mask_allows_exactly_its_actions(space, mask, expected):
    env = MultiPartEnv(space, mask)
    policy = ox.evaluate(ox.Problem(env), "uniform", episodes=40).policy
    assert set(env.actions) == expected
    assert {tuple(policy.act(0, mask=mask, rng=seed)) for seed in range(40)} == expected


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (MultiDiscrete([2, 3]), (make_int8_array(1, 1), make_int8_array(1, 0, 1))),
        (
            MultiDiscrete([[2, 2], [1, 3]]),
            (
                (make_int8_array(0, 1), make_int8_array(1, 1)),
                (make_int8_array(1), make_int8_array(0, 1, 1)),
            ),
        ),
        (MultiBinary(3), make_int8_array(2, 0, 1)),
        (MultiBinary(12), make_int8_array(2, 2, *[0, 1] * 5)),
    ],
)
def test_gymnasium_mask_allows_what_gymnasium_samples(space, mask):
    space.seed(0)
    env = MultiPartEnv(space, mask)
    sample_steps(env, episodes=100)
    assert set(env.actions) == {tuple(space.sample(mask).ravel()) for _ in range(100)}


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (MultiDiscrete([2, 2]), [0, 1, 1, 0], "joint or concatenated"),
        (MultiBinary(3), [True, False, True], "allows or forces"),
        (MultiDiscrete([2, 3]), [1, 1, 1], r"shape \(3,\).*concatenated \(5\)"),
    ],
)
def test_ambiguous_mask_is_rejected(space, mask, message):
    with pytest.raises(ox.InputError, match=message):
        sample_steps(MultiPartEnv(space, mask))


def test_action_masks_method_is_concatenated_where_sizes_coincide():
    env = MultiPartEnv(MultiDiscrete([2, 2]), None)
    env.info = {}
    env.action_masks = lambda: [0, 1, 1, 0]
    sample_steps(env)
    assert set(env.actions) == {(1, 0)}


def test_learn_improves_a_masked_factored_policy():
    env = MultiPartEnv(MultiDiscrete([40, 40]), np.isin(np.arange(80), [3, 40, 41]))
    ox.learn(ox.Problem(env), steps=2_000, evaluate=False)
    assert set(env.actions) == {(3, 0), (3, 1)}
    assert env.actions[-100:].count((3, 1)) > 90


class JaxRing:
    observation_space = DictRing.observation_space
    action_space = DictRing.action_space

    def get_observation(self, time):
        state = time % STATE_COUNT
        return {"observation": state, "action_mask": jnp.arange(ACTION_COUNT) == state}

    def reset(self, key):
        return 0, self.get_observation(0)

    def step(self, key, time, action):
        return time + 1, self.get_observation(time + 1), action == time % STATE_COUNT, time == 4, {}


class JaxMultiPartEnv:
    observation_space = Discrete(1)
    action_space = MultiDiscrete([2, 3])

    def reset(self, key):
        return 0, 0

    def step(self, key, state, action):
        return 0, 0, 10 * action[0] + action[1], True, {"action_mask": jnp.ones(6)}


def test_jax_environment_obeys_the_mask_in_its_observation():
    assert sample_steps(JaxRing()).reward.all()


def test_jax_environment_needs_a_method_for_a_mask_in_info():
    env = JaxMultiPartEnv()
    with pytest.raises(ox.InputError, match=r"Define the method action_mask\(state\)"):
        sample_steps(env)
    env.action_mask = lambda state: (jnp.array([0, 1]), jnp.array([1, 0, 1]))
    assert set(sample_steps(env).reward) == {10, 12}
