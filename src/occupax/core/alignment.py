"""Align pandas and polars data with a model's labels. Neither library is imported."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.core.env_spaces import Labels
from occupax.pytrees import Array


@dataclass(frozen=True)
class LabelledArray:
    """The values of a series or frame, and the keys of each axis.

    A `range` of keys is a default index. A series has no `column_keys`.
    """

    values: Array
    row_keys: Sequence[Hashable]
    column_keys: Sequence[Hashable] | None


def extract_labels(data: Any, key_column: str = "state") -> LabelledArray | None:
    """Split a pandas series or a data frame into values and keys; return None for other types.

    A frame's `key_column`, with its `action` column if it has both, replaces its index.
    """
    is_frame = hasattr(data, "columns")
    has_index = hasattr(data, "index") and hasattr(data, "iloc")
    if not hasattr(data, "to_numpy") or not (is_frame or has_index):
        return None
    row_keys = _get_keys(data.index) if has_index else range(len(data))
    if not is_frame:
        return LabelledArray(data.to_numpy(), row_keys, None)
    if key_column in list(data.columns):
        key_names = [name for name in (key_column, "action") if name in list(data.columns)]
        key_lists = [data[name].to_list() for name in key_names]
        row_keys = key_lists[0] if len(key_lists) == 1 else list(zip(*key_lists, strict=True))
        data = data[[name for name in data.columns if name not in key_names]]
    return LabelledArray(data.to_numpy(), row_keys, _get_keys(data.columns))


def align_by_label(
    data: Any,
    rows: Labels,
    name: str,
    *,
    actions: Labels | None = None,
    columns: Labels | None = None,
    fill_value: float | None = None,
) -> Any:
    """Reorder a pandas series, or a pandas or polars frame, into the order of the given labels.

    A default index (0, 1, …) whose keys are not all labels is read by position.

    Args:
        data: Any value. Unless it is such a series or frame, it is returned unchanged.
        rows: The labels that the row keys refer to.
        name: The argument's name, for error messages.
        actions: If given, the row keys may also be (row, action) pairs.
        columns: The labels that a frame's columns refer to; a single column with another name
            is read as a series. By default the columns keep their order.
        fill_value: The value for labels that `data` omits. By default an omission is an error.

    Returns:
        An array with an axis for `rows`, then one for `actions` if the keys are pairs, then one
        for a frame's columns.

    Example:
        >>> import pandas as pd
        >>> align_by_label(pd.Series({"b": 2, "a": 1}), Labels("ab", "state"), "reward")
        array([1, 2])
    """
    labelled = extract_labels(data, rows.axis_name)
    if labelled is None:
        return data
    values = labelled.values
    row_keys = labelled.row_keys
    column_keys = labelled.column_keys
    has_pair_keys = actions is not None and len(row_keys) > 0 and is_pair_key(row_keys[0], rows)
    if columns is not None and column_keys is not None:
        if len(column_keys) == 1 and not are_labels(column_keys, columns):
            values = values[:, 0]
        else:
            indices = _find_indices(column_keys, columns, name)
            values = _scatter(values.T, [indices], [columns], name, fill_value).T
    if actions is None or not has_pair_keys:
        return _scatter(values, [_find_indices(row_keys, rows, name)], [rows], name, fill_value)
    first_keys, action_keys = split_pair_keys(row_keys, name)
    pairs = [_find_indices(first_keys, rows, name), _find_indices(action_keys, actions, name)]
    return _scatter(values, pairs, [rows, actions], name, fill_value)


def are_labels(keys: Sequence[Hashable], labels: Labels) -> bool:
    """Whether every key is one of `labels`."""
    try:
        for key in keys:
            labels.position(key)
    except InputError:
        return False
    return True


def is_pair_key(key: Hashable, rows: Labels) -> bool:
    """Whether `key` is a (row, action) pair, as opposed to a row label that is a tuple."""
    return isinstance(key, tuple) and len(key) == 2 and not are_labels([key], rows)


def split_pair_keys(keys: Sequence[Any], name: str) -> tuple[list[Hashable], list[Hashable]]:
    """The first and the second element of each (state, action) key."""
    for key in keys:
        if not isinstance(key, tuple) or len(key) != 2:
            raise InputError(f"{name} has (state, action) keys, and also the key {key!r}.")
    return [key[0] for key in keys], [key[1] for key in keys]


def _get_keys(index: Any) -> Sequence[Hashable]:
    keys = list(index)
    default = range(len(keys))
    # polars names the columns of an unlabelled array column_0, column_1, …
    is_default = keys in (list(default), [f"column_{i}" for i in default])
    return default if is_default else keys


def _find_indices(keys: Sequence[Hashable], labels: Labels, name: str) -> Array:
    if isinstance(keys, range) and len(keys) == len(labels) and not are_labels(keys, labels):
        return np.arange(len(keys))
    try:
        return np.array([labels.position(key) for key in keys], np.intp)
    except InputError as error:
        raise InputError(f"{name} is aligned by label. {error}") from None


def _scatter(
    values: Array, indices: list[Array], axes: list[Labels], name: str, fill_value: float | None
) -> Array:
    """Write the rows of `values` at `indices` in an array whose leading axes are `axes`."""
    shape = tuple(len(labels) for labels in axes)
    counts = np.zeros(shape, np.intp)
    np.add.at(counts, tuple(indices), 1)
    is_missing = counts == 0
    for is_invalid, verb in (
        (counts > 1, "repeats"),
        (is_missing & (fill_value is None), "omits"),
    ):
        if is_invalid.any():
            first = np.unravel_index(is_invalid.argmax(), shape)
            keys = (
                f"{axis.axis_name} {axis[int(i)]!r}" for axis, i in zip(axes, first, strict=True)
            )
            raise InputError(f"{name} {verb} {', '.join(keys)}.")
    aligned = np.zeros((*shape, *values.shape[1:]), values.dtype)
    if is_missing.any():
        with reraise_conversion_errors(f"{name} must be numbers"):
            aligned = np.full(aligned.shape, fill_value, float)
            values = values.astype(float)
    aligned[tuple(indices)] = values
    return aligned
