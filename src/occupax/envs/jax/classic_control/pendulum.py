"""Pendulum: swing-up of a rod of unit mass and length, with Gymnasium's constants."""

import math

import jax
import jax.numpy as jnp
from gymnasium import spaces

from occupax.envs.jax.classic_control.common import StepResult, make_symmetric_box, wrap_angle
from occupax.pytrees import Array, pytree

_GRAVITY = 10.0
_TIME_STEP = 0.05
_MAX_SPEED = 8.0
_MAX_TORQUE = 2.0


def _compute_observation(state: Array) -> Array:
    return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


@pytree
class Pendulum:
    observation_space = make_symmetric_box([1, 1, _MAX_SPEED])
    action_space = spaces.Box(-_MAX_TORQUE, _MAX_TORQUE, (1,))

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (2,), minval=-1) * jnp.array([math.pi, 1])
        return state, _compute_observation(state)

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        angle, velocity = state
        torque = jnp.clip(action[0], -_MAX_TORQUE, _MAX_TORQUE)
        reward = -(angle**2 + velocity**2 / 10 + torque**2 / 1_000)
        # The rod's moment of inertia about its end is 1/3.
        velocity += _TIME_STEP * 3 * (_GRAVITY / 2 * jnp.sin(angle) + torque)
        velocity = jnp.clip(velocity, -_MAX_SPEED, _MAX_SPEED)
        state = jnp.stack([wrap_angle(angle + _TIME_STEP * velocity), velocity])
        return state, _compute_observation(state), reward, jnp.bool(False), {}
