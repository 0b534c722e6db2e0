"""Types and helpers shared by the classic control environments."""

import math

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from occupax.pytrees import Array

type StepResult = tuple[Array, Array, Array, Array, dict[str, Array]]


def make_symmetric_box(high: list[float]) -> spaces.Box:
    return spaces.Box(-np.array(high, np.float32), np.array(high, np.float32))


def wrap_angle(angle: Array) -> Array:
    """Wrap `angle` to [−π, π]."""
    return angle - math.tau * jnp.round(angle / math.tau)
