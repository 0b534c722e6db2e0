"""An algorithm may keep a typed PRNG key in its state."""

from typing import NamedTuple

import gymnasium
import jax
import numpy as np
import pytest

import occupax as ox


class RandomWalkState(NamedTuple):
    params: object
    key: object


@ox.pytree
class RandomWalk(ox.Algorithm):
    """Adds Gaussian noise to the parameters, from a key sequence that the test can repeat."""

    name = "random-walk"

    def init(self, task, params, key):
        return RandomWalkState(params, jax.random.key(7))

    def request(self, task, state):
        return ox.Request(state.params, episodes=1)

    def step(self, task, state, trajectory):
        key, noise_key = jax.random.split(state.key)
        return RandomWalkState(state.params + jax.random.normal(noise_key, (16, 4)), key)


def compute_expected_params(update_count):
    state = RandomWalk().init(None, np.zeros((16, 4), np.float32), None)
    for _ in range(update_count):
        state = RandomWalk().step(None, state, None)
    return state.params


@pytest.mark.parametrize("env", ["FrozenLake-v1", lambda: gymnasium.make("FrozenLake-v1")])
def test_learn_keeps_a_typed_key_in_the_algorithm_state(env, tmp_path):
    problem = ox.Problem(env, ox.Entropy(), discount=0.9)
    ox.learn(problem, RandomWalk(), episodes=12, evaluate=False, out=tmp_path / "run")
    actual = ox.load(tmp_path / "run").policy.params
    np.testing.assert_allclose(actual, compute_expected_params(12), atol=1e-5)


def test_batched_seeds_keep_a_typed_key_in_the_algorithm_state():
    problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.9)
    results = ox.learn_seeds(
        problem, RandomWalk(), seeds=2, episodes=12, backend="batched", evaluate=False
    )
    for result in results:
        np.testing.assert_allclose(result.policy.params, compute_expected_params(12), atol=1e-5)
