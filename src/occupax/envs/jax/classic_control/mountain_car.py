"""MountainCar and MountainCarContinuous, with Gymnasium's constants."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from occupax.envs.jax.classic_control.common import StepResult
from occupax.pytrees import Array, pytree

_MIN_POSITION = -1.2
_MAX_POSITION = 0.6
_MAX_SPEED = 0.07
_GRAVITY = 0.0025


class _MountainCarBase:
    observation_space = spaces.Box(
        *np.array([[_MIN_POSITION, -_MAX_SPEED], [_MAX_POSITION, _MAX_SPEED]], np.float32)
    )

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jnp.stack([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0])
        return state, state

    @staticmethod
    def _apply_force(state: Array, force: Array, goal_position: float) -> tuple[Array, Array]:
        """Return the next state, and whether it has reached `goal_position`."""
        position, velocity = state
        velocity = jnp.clip(
            velocity + force - _GRAVITY * jnp.cos(3 * position), -_MAX_SPEED, _MAX_SPEED
        )
        position = jnp.clip(position + velocity, _MIN_POSITION, _MAX_POSITION)
        velocity = jnp.where(position <= _MIN_POSITION, jnp.maximum(velocity, 0), velocity)
        return jnp.stack([position, velocity]), (position >= goal_position) & (velocity >= 0)


@pytree
class MountainCar(_MountainCarBase):
    action_space = spaces.Discrete(3)

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        state, terminated = self._apply_force(state, 0.001 * (action - 1), goal_position=0.5)
        return state, state, -jnp.ones(()), terminated, {}


@pytree
class MountainCarContinuous(_MountainCarBase):
    action_space = spaces.Box(-1.0, 1.0, (1,))

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        state, terminated = self._apply_force(
            state, 0.0015 * jnp.clip(action[0], -1, 1), goal_position=0.45
        )
        return state, state, 100 * terminated - action[0] ** 2 / 10, terminated, {}
