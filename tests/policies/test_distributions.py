"""An architecture chooses its distribution, and samplers and learners use it unchanged."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple

import occupax as ox
from occupax.core.env_spaces import EnvSpaces
from occupax.policies.distributions import Distribution, make_distribution
from occupax.pytrees import get_namespace


class TanhGaussian(Distribution):
    """tanh of a Gaussian with a standard deviation of 1/2, in one dimension."""

    param_count = 1

    def sample_noise(self, source):
        env_spaces = EnvSpaces.from_gymnasium(Discrete(1), Box(-1, 1, (1,)))
        return make_distribution(env_spaces).sample_noise(source)[0]

    def sample(self, outputs, mask, noise):
        return get_namespace(outputs, noise).tanh(outputs + noise / 2)

    def compute_median(self, outputs, mask):
        return self.sample(outputs, mask, 0.0)

    def compute_log_probability(self, outputs, mask, action):
        action = jnp.clip(action, -0.999999, 0.999999)
        log_density = -2 * (jnp.arctanh(action) - outputs) ** 2 - np.log(np.pi / 2) / 2
        return (log_density - jnp.log1p(-(action**2))).sum(axis=-1)

    def kl_divergence(self, outputs, other, mask):
        return 2 * ((outputs - other) ** 2).sum(axis=-1)

    def compute_exploration_penalty(self, outputs, mask):
        return (outputs**2).sum(axis=-1)


@dataclass(frozen=True)
class TanhNetwork(ox.Network):
    def make_distribution(self, env_spaces):
        return TanhGaussian()


class ContinuousBandit:
    observation_space = Discrete(1)
    action_space = Box(-2, 2, (1,))

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, state, action):
        return state, state, -((action[0] - 1.5) ** 2), False, {}


def test_natural_pg_trains_the_distribution_of_the_architecture():
    algorithm = ox.NaturalPG(fragment=64, memory=2, critic_features=4)
    problem = ox.Problem(ContinuousBandit(), discount=0.5)
    policy = ox.learn(
        problem, algorithm, steps=6_000, policy=TanhNetwork(()), evaluate=False
    ).policy
    actions = np.array([policy.act(0, rng=seed) for seed in range(200)])
    assert policy.params["layers"][-1]["bias"].shape == (1,)
    assert np.abs(actions).max() < 2
    assert np.median(actions) == pytest.approx(1.6, abs=0.25)


def test_factored_distribution_computes_its_median_and_bound_penalty():
    env_spaces = EnvSpaces.from_gymnasium(
        Discrete(1), Tuple([Box(-1, 1, (1,)), Box(-np.inf, np.inf, (1,)), Discrete(3)])
    )
    distribution = make_distribution(env_spaces)
    outputs = np.array([1.5, 4.0, 0.0, 0.0, *np.log([0.4, 0.2, 0.4])])
    np.testing.assert_array_equal(distribution.compute_median(outputs, None), [1.5, 4, 1])
    penalty = distribution.compute_bound_penalty(outputs, env_spaces.action_space)
    assert penalty == pytest.approx(0.25)
