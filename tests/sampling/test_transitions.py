"""Truncation flags, behaviour log-probabilities and observation dtypes, on every sampler."""

from contextlib import closing
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from scipy import stats

import occupax as ox
from occupax.policies.base import PolicySpec
from occupax.policies.conversion import Uniform
from occupax.sampling.factory import open_sampler
from occupax.sampling.jax.sampler import sample_trajectory
from occupax.task import Task

TIME_LIMIT = 4
LOGITS = np.random.default_rng(0).normal(size=(16, 4))
RECORDS_ALL = {"records_truncation": True, "records_log_probability": True}


def make_lake():
    return gymnasium.make("FrozenLake-v1", max_episode_steps=TIME_LIMIT)


def make_vector_env(make_env, mode=AutoresetMode.NEXT_STEP):
    # The wrapper makes the sampler step the vector environment, and not its sub-environments.
    return VectorWrapper(SyncVectorEnv([make_env] * 3, autoreset_mode=mode))


def sample_steps(env, architecture, request, loop="host"):
    """Return the policy's spec and the steps, from the host or from a compiled loop."""
    problem = ox.Problem(env, discount=0.9)
    with closing(open_sampler(problem)) as sampler:
        spec = PolicySpec(architecture, sampler.env_spaces, problem.criterion)
        if loop == "host":
            return spec, sampler.collect_rollouts(sampler.init_state(0), spec, request)[1].steps
        arguments = (
            sampler.env,
            sampler.init_state(0),
            spec,
            request,
            10**6,
            10**6,
            loop == "vectorized",
        )
        trajectory = jax.device_get(
            jax.jit(sample_trajectory, static_argnums=(2, 6))(*arguments)[1]
        )
        return spec, trajectory.steps[: trajectory.step_count]


@pytest.mark.parametrize(
    ("env", "loop", "max_length"),
    [
        ("FrozenLake-v1", "host", TIME_LIMIT),
        ("FrozenLake-v1", "sequential", TIME_LIMIT),
        ("FrozenLake-v1", "vectorized", TIME_LIMIT),
        (make_lake, "host", None),
        (partial(gymnasium.make, "FrozenLake-v1"), "host", TIME_LIMIT),
        *[(partial(make_vector_env, make_lake, mode), "host", None) for mode in AutoresetMode],
    ],
)
def test_sampler_records_truncation_and_log_probabilities(env, loop, max_length):
    request = ox.Request(LOGITS, episodes=100, max_length=max_length, **RECORDS_ALL)
    spec, steps = sample_steps(env, ox.Table(), request, loop)
    # Gymnasium's `TimeLimit` sets the flag at the limit, whether or not the step also terminates.
    np.testing.assert_array_equal(steps.truncated, steps.time + 1 == TIME_LIMIT, strict=True)
    assert (steps.truncated & steps.terminated).any()
    assert (steps.truncated & ~steps.terminated).any()
    expected = ox.Policy(spec, LOGITS).table()[steps.observation, steps.action]
    np.testing.assert_allclose(np.exp(steps.log_probability), expected, rtol=1e-5)
    zero_steps = Task(None, None, spec).make_zero_steps(1, request)
    assert zero_steps.truncated.shape == zero_steps.log_probability.shape == (1,)


@pytest.mark.parametrize("env", ["Pendulum-v1", partial(gymnasium.make, "Pendulum-v1")])
def test_sampler_records_gaussian_log_densities_and_no_truncation_at_a_fragment_end(env):
    request = ox.Request(np.array([0.3, -0.5]), steps=11, **RECORDS_ALL)
    steps = sample_steps(env, Uniform(), request)[1]
    expected = stats.norm.logpdf(steps.action[:, 0], 0.3, np.exp(-0.5))
    np.testing.assert_allclose(steps.log_probability, expected, atol=1e-5)
    assert not steps.truncated.any()


class ImageEnv(gymnasium.Env):
    """Every pixel is `first_value` plus the time."""

    observation_space = gymnasium.spaces.Box(0, 255, (2, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, dtype=np.uint8, first_value=250):
        self.dtype = dtype
        self.first_value = first_value

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.full((2, 3), self.first_value, self.dtype), {}

    def step(self, action):
        self.time += 1
        return np.full((2, 3), self.first_value + self.time, self.dtype), 0.0, False, False, {}


class JaxImageEnv:
    observation_space = ImageEnv.observation_space
    action_space = ImageEnv.action_space
    __init__ = ImageEnv.__init__

    def reset(self, key):
        return jnp.int32(0), jnp.full((2, 3), self.first_value, self.dtype)

    def step(self, key, time, action):
        return time + 1, jnp.full((2, 3), self.first_value + time + 1, self.dtype), 0.0, False, {}


@pytest.mark.parametrize(
    ("env", "loop"),
    [
        (ImageEnv, "host"),
        (partial(ImageEnv, np.int64), "host"),
        (partial(make_vector_env, ImageEnv), "host"),
        (JaxImageEnv(), "vectorized"),
        (JaxImageEnv(np.int32), "sequential"),
        (JaxImageEnv(np.int32), "host"),
    ],
)
def test_sampler_keeps_the_dtype_of_an_image(env, loop):
    spec, steps = sample_steps(env, Uniform(), ox.Request(np.zeros(2), 3, max_length=5), loop)
    expected = np.repeat(250 + steps.time[:, None], 6, axis=1).astype(np.uint8)
    np.testing.assert_array_equal(steps.observation, expected, strict=True)
    np.testing.assert_array_equal(steps.next_observation, expected + 1, strict=True)
    assert Task(None, None, spec).make_zero_steps(1).observation.dtype == np.uint8
    assert spec.env_spaces.observation_space.to_coordinates(steps.observation).dtype == np.float32
    assert steps.truncated is None
    assert steps.log_probability is None


@pytest.mark.parametrize("env", [ImageEnv(np.float32, 0.5), JaxImageEnv(np.int32, 256)])
def test_sampler_rejects_a_value_that_the_declared_dtype_cannot_hold(env):
    with pytest.raises(ox.InputError, match="observation_space of dtype uint8"):
        sample_steps(env, Uniform(), ox.Request(np.zeros(2), 3, max_length=5))
