"""Acrobot: two hanging links with a motor between them, with Gymnasium's constants.

Each link has unit mass, length and moment of inertia, and its centre of mass at its middle.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from occupax.envs.jax.classic_control.common import StepResult, make_symmetric_box, wrap_angle
from occupax.pytrees import Array, pytree

_GRAVITY = 9.8
_TIME_STEP = 0.2
_MAX_VELOCITIES = np.array([4 * math.pi, 9 * math.pi])


def _compute_derivative(state: Array, torque: Array) -> Array:
    """Return the state's time derivative, by solving M(q) q̈ = forces for the joint angles q."""
    shoulder, elbow, shoulder_velocity, elbow_velocity = state
    sin = jnp.sin(elbow)
    cos = jnp.cos(elbow)
    m11 = 3.5 + cos
    m12 = 1.25 + cos / 2
    m22 = 1.25
    lower_gravity_torque = _GRAVITY / 2 * jnp.sin(shoulder + elbow)
    upper_gravity_torque = _GRAVITY * 1.5 * jnp.sin(shoulder) + lower_gravity_torque
    shoulder_force = (
        sin * elbow_velocity * (elbow_velocity / 2 + shoulder_velocity) - upper_gravity_torque
    )
    elbow_force = torque - sin / 2 * shoulder_velocity**2 - lower_gravity_torque
    determinant = m11 * m22 - m12**2
    numerators = (
        m22 * shoulder_force - m12 * elbow_force,
        m11 * elbow_force - m12 * shoulder_force,
    )
    return jnp.stack(
        [shoulder_velocity, elbow_velocity, *(numerator / determinant for numerator in numerators)]
    )


def _compute_observation(state: Array) -> Array:
    trigonometric = [function(angle) for angle in state[:2] for function in (jnp.cos, jnp.sin)]
    return jnp.stack([*trigonometric, *state[2:]])


@pytree
class Acrobot:
    observation_space = make_symmetric_box([1, 1, 1, 1, *_MAX_VELOCITIES])
    action_space = spaces.Discrete(3)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, _compute_observation(state)

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        # One classical Runge-Kutta step, as a loop so that the dynamics compile once.
        def apply_stage(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
            derivative = _compute_derivative(state + _TIME_STEP * row[0] * carry[0], action - 1.0)
            return (derivative, carry[1] + row[1] * derivative), None

        tableau = jnp.array([[0, 1 / 6], [1 / 2, 1 / 3], [1 / 2, 1 / 3], [1, 1 / 6]], state.dtype)
        (_, mean_derivative), _ = jax.lax.scan(apply_stage, (jnp.zeros_like(state),) * 2, tableau)
        unclipped = state + _TIME_STEP * mean_derivative
        state = jnp.concatenate(
            [wrap_angle(unclipped[:2]), jnp.clip(unclipped[2:], -_MAX_VELOCITIES, _MAX_VELOCITIES)]
        )
        terminated = jnp.cos(state[0]) + jnp.cos(state[0] + state[1]) < -1
        return state, _compute_observation(state), terminated - 1.0, terminated, {}
