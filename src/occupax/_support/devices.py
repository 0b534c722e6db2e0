"""Device placement.

A single rollout is a chain of tiny operations, and a GPU takes longer to launch each than a CPU
takes to execute it. Only batched work therefore runs on an accelerator. A device that the user has
set with `jax.default_device` runs everything.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

_RESERVED_ACCELERATOR: ContextVar[Any] = ContextVar("accelerator", default=None)


def is_on_cpu() -> bool:
    """Whether code that is traced now will run on the CPU."""
    device = jax.default_device.value or jax.default_backend()
    return bool(getattr(device, "platform", device) == "cpu")


@contextmanager
def prefer_cpu(accelerator: Any = None) -> Iterator[None]:
    """Default to the CPU, and reserve `accelerator` (default: the first) for `use_accelerator`."""
    platforms = getattr(jax.config, "jax_platforms", None) or "cpu"
    if jax.default_device.value or is_on_cpu() or "cpu" not in platforms:
        with _use_device(accelerator or jax.default_device.value):
            yield
        return
    token = _RESERVED_ACCELERATOR.set(accelerator or jax.local_devices()[0])
    try:
        with _use_device("cpu"):
            yield
    finally:
        _RESERVED_ACCELERATOR.reset(token)


def use_accelerator(is_enabled: bool = True) -> Any:
    """Return a context that defaults to the accelerator reserved by `prefer_cpu`, if any."""
    return _use_device((is_enabled and _RESERVED_ACCELERATOR.get()) or jax.default_device.value)


@contextmanager
def _use_device(device: Any) -> Iterator[None]:
    # A GPU's default matmul precision is about three digits, too few for least squares.
    with jax.default_device(device):
        precision = jax.default_matmul_precision.value or (None if is_on_cpu() else "highest")
        with jax.default_matmul_precision(precision):
            yield
