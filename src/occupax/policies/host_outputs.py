"""Evaluate a policy's outputs from Python, with NumPy results."""

from collections.abc import Callable
from functools import lru_cache

import jax
import numpy as np

from occupax.policies.base import PolicySpec
from occupax.pytrees import Array


@lru_cache(maxsize=64)
def make_host_output_function(spec: PolicySpec, is_batched: bool = False) -> Callable[..., Array]:
    """Wrap `spec.compute_outputs`. If `is_batched`, all inputs but `params` have a batch axis."""
    if spec.architecture.supports_numpy and not is_batched:
        return spec.compute_outputs
    compiled = jax.jit(
        jax.vmap(spec.compute_outputs, (None, 0, 0, 0)) if is_batched else spec.compute_outputs
    )
    return lambda *arguments: np.asarray(compiled(*arguments))
