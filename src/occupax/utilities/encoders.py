"""Encoding of recorded observations and actions into the representation that `Step` holds."""

import ast
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.core.env_spaces import EnvSpaces, Labels, to_signal_name
from occupax.core.spaces import Space
from occupax.pytrees import Array


def encode_values(
    space: Space, labels: Labels | None, values: Sequence[Any] | Array, axis_name: str
) -> Array:
    """Encode each value as an integer if `space` is finite, else as a row of coordinates."""
    if labels is not None:
        # Logs of vector environments wrap each scalar in a length-1 array.
        is_scalar_array = (
            isinstance(values, np.ndarray) and values.size == len(values) and values.dtype != object
        )
        names = np.ravel(values).tolist() if is_scalar_array else [*map(make_hashable, values)]
        with reraise_conversion_errors(f"Each {axis_name} must be a label"):
            indices = {name: labels.position(name) for name in dict.fromkeys(names)}
        return np.fromiter(map(indices.get, names), np.int32, len(names))
    if space.value_count is None:
        return _parse_coordinates(space, values, axis_name, np.float32)
    digits = _parse_coordinates(space, values, axis_name) - space.coordinates.low
    sizes = space.sizes.astype(int)
    is_invalid = ((digits < 0) | (digits >= sizes) | (digits != np.round(digits))).any(axis=1)
    if is_invalid.any():
        raise _make_value_error(values[int(is_invalid.argmax())], space, axis_name)
    return np.ravel_multi_index(tuple(digits.astype(int).T), tuple(sizes)).astype(np.int32)


def encode_actions(env_spaces: EnvSpaces, labels: Labels | None, values: Sequence[Any]) -> Array:
    """Encode discrete actions as indices, and rescale bounded continuous actions to [−1, 1]."""
    if env_spaces.action_count:
        return encode_values(env_spaces.action_space, labels, values, "action")
    midpoint, half_range = env_spaces.action_scale
    vectors = _parse_coordinates(env_spaces.action_space, values, "action")
    return ((vectors - midpoint) / np.where(half_range > 0, half_range, 1)).astype(np.float32)


def reorder_dict_columns(space: Space, values: Any, column_names: Sequence[str]) -> Any:
    """Reorder columns with names like `state_speed` to match the key order of a `Dict` space."""
    subspaces = sorted(json.loads(space.layout).get("dict", {}).items())
    widths = {
        to_signal_name(key): Space(json.dumps(layout)).dimensions for key, layout in subspaces
    }
    column_keys = [
        max(filter(name.partition("_")[2].startswith, widths), key=len, default="")
        for name in column_names
    ]
    if not widths or set(column_keys) != set(widths) or np.shape(values)[1:] != (space.dimensions,):
        return values
    ranks = np.array([list(widths).index(key) for key in column_keys])
    if len(ranks) < space.dimensions:
        ranks = np.repeat(ranks, [widths[key] for key in column_keys])
    return values[:, np.argsort(ranks, kind="stable")] if len(ranks) == space.dimensions else values


def make_hashable(label: Any) -> Any:
    """Convert arrays and lists in `label` to tuples, recursively."""
    label = label.tolist() if hasattr(label, "tolist") else label
    return tuple(map(make_hashable, label)) if isinstance(label, list | tuple) else label


def _parse_coordinates(space: Space, values: Any, axis_name: str, dtype: type = float) -> Array:
    """Return a (values, dimensions) array. Numbers and tuples of numbers may be strings."""
    with np.errstate(over="ignore"):
        try:
            vectors: Array = np.asarray(values, dtype).reshape(len(values), space.dimensions)
        except (TypeError, ValueError):
            vectors = np.array([_parse_value(space, value, axis_name) for value in values], dtype)
    if (invalid_rows := np.flatnonzero(~np.isfinite(vectors).all(axis=1))).size:
        raise _make_value_error(values[int(invalid_rows[0])], space, axis_name)
    return vectors


def _parse_value(space: Space, value: Any, axis_name: str) -> Array:
    try:
        parsed = ast.literal_eval(value) if isinstance(value, str) else value
        return np.asarray(_flatten_value(parsed), float).reshape(space.dimensions)
    except (TypeError, ValueError, SyntaxError, MemoryError, RecursionError):
        raise _make_value_error(value, space, axis_name) from None


def _flatten_value(value: Any) -> list[Any]:
    """Return the numbers in a nested `value`, in the order of `Space.coordinates`."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [number for item in value for number in _flatten_value(item)]
    return list(np.ravel(value))


def _make_value_error(value: Any, space: Space, axis_name: str) -> InputError:
    low, high, _, _ = space.coordinates
    expected = f"{space.dimensions} finite number{'s' * (space.dimensions > 1)}"
    if space.value_count and space.dimensions == 1:
        expected = f"an integer from {low[0]:g} to {high[0]:g}"
    elif space.value_count:
        expected = f"integers from {low.astype(int).tolist()} to {high.astype(int).tolist()}"
    displayed = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return InputError(
        f"Invalid {axis_name} {displayed!r} for this environment: expected {expected}."
    )
