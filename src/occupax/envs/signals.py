"""The numbers in a step's `info`, as named signals."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from occupax.envs.mask_formats import MASK_KEY
from occupax.pytrees import Array, get_namespace, is_key_array


def convert_signal(value: Any) -> Array:
    """A reward or a signal as an array, with no axes if it holds one number.

    A NumPy array is copied, since the environment may reuse it.
    """
    is_sequence = isinstance(value, list | tuple)
    array = (get_namespace(*value) if is_sequence else get_namespace(value)).array(value)
    return array.reshape(()) if array.ndim and array.size == 1 else array


def extract_signals(
    info: Mapping[Any, Any], names: Sequence[str] | None = None
) -> dict[str, Array]:
    """The signals of one step.

    Args:
        info: What `step` returned. The keys of nested containers are joined by dots.
        names: The signals to extract, or None for every number.

    Returns:
        Each signal that is present, by name.

    Example:
        `{"costs": {"fuel": [2.0]}, "label": "x"}` gives `{"costs.fuel": 2.0}`.
    """
    if names is None:
        items = _flatten(info, "")
        return {name: convert_signal(x) for name, x in items if name not in (MASK_KEY, "reward")}
    if any("." in name for name in names):
        info = dict(_flatten(info, "")) | dict(info)
    return {name: convert_signal(info[name]) for name in names if name in info}


def _flatten(info: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if not isinstance(key, str) or (not prefix and key == MASK_KEY):
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif _is_numeric(value):
            yield prefix + key, value
        elif hasattr(value, "_asdict"):
            yield from _flatten(value._asdict(), f"{prefix}{key}.")


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not hasattr(value, "_asdict") and all(
            _is_numeric(part) and np.ndim(part) == 0 for part in value
        )
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return not is_key_array(value) and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real)
