"""CartPole: the dynamics of Barto, Sutton and Anderson (1983), with Gymnasium's constants."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from occupax.envs.jax.classic_control.common import StepResult, make_symmetric_box
from occupax.pytrees import Array, pytree

_GRAVITY = 9.8
_POLE_MASS = 0.1
_TOTAL_MASS = 1.1
_HALF_LENGTH = 0.5
_FORCE_MAGNITUDE = 10.0
_TIME_STEP = 0.02
_MAX_POSITION = 2.4
_MAX_ANGLE = math.radians(12)


@pytree
class CartPole:
    observation_space = make_symmetric_box([2 * _MAX_POSITION, np.inf, 2 * _MAX_ANGLE, np.inf])
    action_space = spaces.Discrete(2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, state

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        _, velocity, angle, angular_velocity = state
        sin = jnp.sin(angle)
        cos = jnp.cos(angle)
        moment = _POLE_MASS * _HALF_LENGTH / _TOTAL_MASS
        thrust = (2 * action - 1) * (
            _FORCE_MAGNITUDE / _TOTAL_MASS
        ) + moment * angular_velocity**2 * sin
        angular_acceleration = (_GRAVITY * sin - cos * thrust) / (
            4 / 3 * _HALF_LENGTH - moment * cos**2
        )
        derivative = jnp.stack(
            [
                velocity,
                thrust - moment * angular_acceleration * cos,
                angular_velocity,
                angular_acceleration,
            ]
        )
        state = state + _TIME_STEP * derivative
        terminated = (jnp.abs(state[0]) > _MAX_POSITION) | (jnp.abs(state[2]) > _MAX_ANGLE)
        return state, state, jnp.ones(()), terminated, {}
