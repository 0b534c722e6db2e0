"""The JAX classic control environments match Gymnasium's."""

import dataclasses

import gymnasium
import jax
import numpy as np
import pytest

from occupax._support.xla_fusion import _is_fusible
from occupax.envs.jax.classic_control import find_jax_equivalent


def get_velocity_sign(state):
    return np.sign(state[1] + 1e-9)


# Controllers that add energy, so that position bounds, speed bounds and termination all occur.
CONTROLLERS = {
    "CartPole-v1": lambda state: 1,
    "Pendulum-v1": lambda state: np.array([2.5 * get_velocity_sign(state)], np.float32),
    "Acrobot-v1": lambda state: int(np.sign(state[3])) + 1,
    "MountainCar-v0": lambda state: int(get_velocity_sign(state)) + 1,
    "MountainCarContinuous-v0": lambda state: np.array(
        [1.2 * get_velocity_sign(state)], np.float32
    ),
}


@pytest.mark.parametrize("name", CONTROLLERS)
def test_step_matches_gymnasium(name):
    env = gymnasium.make(name).unwrapped
    jax_env = find_jax_equivalent(gymnasium.spec(name))
    assert (jax_env.observation_space, jax_env.action_space) == (
        env.observation_space,
        env.action_space,
    )
    env.reset(seed=0)
    env.action_space.seed(0)
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(1_500):
        state = np.array(env.state, float)
        action = CONTROLLERS[name](state) if rng.random() < 0.8 else env.action_space.sample()
        if name == "Pendulum-v1":
            state[0] = np.angle(np.exp(1j * state[0]))
        observation, reward, terminated, *_ = env.step(action)
        rows.append((state, action, observation, reward, terminated))
        if terminated:
            env.reset()
    states, actions, observations, rewards, terminations = map(np.array, zip(*rows, strict=True))
    step = jax.jit(jax.vmap(jax_env.step, (None, 0, 0)))
    _, jax_observations, jax_rewards, jax_terminations, info = step(
        jax.random.key(0), states, actions
    )
    scale = np.abs(observations).max(axis=0)
    np.testing.assert_allclose(jax_observations / scale, observations / scale, atol=2e-5)
    np.testing.assert_allclose(jax_rewards, rewards, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(jax_terminations, terminations)
    assert info == {}
    assert terminations.any() if name != "Pendulum-v1" else scale[2] == 8
    assert "Mountain" not in name or np.isclose(observations[:, 0].min(), -1.2)
    step_jaxpr = jax.make_jaxpr(jax_env.step)(jax.random.key(0), states[0], actions[0])
    assert _is_fusible(step_jaxpr), "Rollouts would no longer run as one kernel."


@pytest.mark.parametrize("name", CONTROLLERS)
def test_reset_distribution_matches_gymnasium(name):
    env = gymnasium.make(name).unwrapped
    jax_env = find_jax_equivalent(gymnasium.spec(name))
    expected = np.array([env.reset(seed=0 if i == 0 else None)[0] for i in range(4_000)])
    actual = jax.jit(
        lambda: jax.vmap(jax_env.reset)(jax.random.split(jax.random.key(0), 4_000))[1]
    )()
    levels = np.linspace(0, 1, 9)
    error = np.abs(np.quantile(actual, levels, axis=0) - np.quantile(expected, levels, axis=0))
    assert (error <= 0.05 * np.ptp(expected, axis=0)).all()


def test_find_jax_equivalent_returns_none_for_modified_spec():
    spec = dataclasses.replace(gymnasium.spec("Pendulum-v1"), kwargs={"g": 3.7})
    assert find_jax_equivalent(spec) is None
