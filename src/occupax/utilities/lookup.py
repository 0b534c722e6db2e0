"""Per-state and per-pair values, given as an array, a mapping by label or a function."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from occupax._support.errors import InputError
from occupax.core.alignment import align_by_label, is_pair_key, split_pair_keys
from occupax.core.env_spaces import Labels
from occupax.core.spaces import Space
from occupax.core.trajectory import Step
from occupax.envs.tabular.validation import to_float_array
from occupax.pytrees import Array, pytree, take_rows
from occupax.utilities.context import BindingContext
from occupax.utilities.custom import CustomFeatures
from occupax.utilities.encoders import encode_values
from occupax.utilities.features import DenseFeatures


class _SpaceLabels(Labels):
    """The values of a finite space as labels, decoded on demand."""

    def __init__(self, space: Space, axis_name: str) -> None:
        super().__init__(range(space.value_count or 0), axis_name)
        self._space = space

    def __getitem__(self, index: Any) -> Any:
        return self._space.decode(self.names[index])

    def position(self, name: Any) -> int:
        return int(encode_values(self._space, None, [name], self.axis_name)[0])


def get_state_labels(context: BindingContext, utility: object) -> Labels:
    """Return the state labels, or raise `InputError` if the states are not enumerable."""
    if context.state_labels is not None:
        return context.state_labels
    env_spaces = context.env_spaces
    if not (
        env_spaces.table_shape
        if env_spaces.action_count
        else env_spaces.observation_space.value_count
    ):
        raise InputError(
            f"{utility} has per-state values, but the states of this environment cannot be "
            "listed. Pass a function instead."
        )
    return _SpaceLabels(env_spaces.observation_space, "state")


def get_action_labels(context: BindingContext) -> Labels:
    """Return the labels of the discrete actions."""
    return context.action_labels or _SpaceLabels(context.env_spaces.action_space, "action")


def reject_path(values: Any, description: str) -> None:
    """Raise `InputError` if `values` is a file path."""
    if isinstance(values, str | os.PathLike):
        raise InputError(
            f"{description} must be an array or a mapping by label, such as {{'hall': ...}}; got "
            f"the path {str(values)!r}. Only the command line reads a file for this argument."
        )


def parse_finite_array(values: Any, description: str) -> Array:
    """Convert `values` to a float array, or raise `InputError` if an entry is not finite."""
    array = to_float_array(values, description)
    if not np.isfinite(array).all():
        raise InputError(f"{description} must be finite; got {array[~np.isfinite(array)][0]}.")
    return array


def build_table(
    values: Any, rows: Labels, actions: Labels | None, description: str, entry_ndim: int = 0
) -> Array:
    """Build a (rows, ...) or (rows, actions, ...) array whose entries have `entry_ndim` axes.

    The keys of a mapping are all row labels or all (row, action) pairs; omitted entries are zero. A
    series or data frame is aligned by label, and may omit labels unless its entries are vectors.
    """
    reject_path(values, description)
    if entry_ndim:
        values = align_by_label(values, rows, description, actions=actions)
    else:
        # With no labels to match, a frame is accepted only if it has a single column.
        columns = actions or Labels((), "action")
        values = align_by_label(
            values, rows, description, actions=actions, columns=columns, fill_value=0
        )
    if not isinstance(values, Mapping):
        table = parse_finite_array(values, description)
        shapes = [(len(rows),)] + ([(len(rows), len(actions))] if actions else [])
        if table.ndim <= entry_ndim or table.shape[: table.ndim - entry_ndim] not in shapes:
            expected = " or ".join(
                str((*shape, *["d"] * entry_ndim)).replace("'", "") for shape in shapes
            )
            raise InputError(f"{description} must have shape {expected}; got {table.shape}.")
        return table
    entries = parse_finite_array(list(values.values()), description)
    if entries.ndim != entry_ndim + 1 or not values:
        raise InputError(
            f"{description} must map labels to {'vectors' if entry_ndim else 'numbers'}."
        )
    if actions and is_pair_key(next(iter(values)), rows):
        pairs = zip(*split_pair_keys(list(values), description), strict=True)
        table = np.zeros((len(rows), len(actions), *entries.shape[1:]))
        indices = [(rows.position(row), actions.position(action)) for row, action in pairs]
        table[tuple(np.transpose(indices))] = entries
    else:
        table = np.zeros((len(rows), *entries.shape[1:]))
        table[[rows.position(row) for row in values]] = entries
    return table


@pytree
class TableFeatures(DenseFeatures):
    """Features looked up in a (states, d) or (states, actions, d) array."""

    table: Array

    @property
    def reads_action(self) -> bool:
        return bool(self.table.ndim == 3)

    @property
    def size(self) -> int:
        return int(self.table.shape[-1])

    def compute_values(self, steps: Step) -> Array:
        if not self.reads_action:
            return take_rows(self.table, steps.observation)
        pair = steps.observation * self.table.shape[1] + steps.action
        return take_rows(self.table.reshape(-1, self.size), pair)


def build_dense_features(values: Any, context: BindingContext, utility: object) -> DenseFeatures:
    """Build features from an array, a mapping by label, or a function of a step."""
    if callable(values):
        return CustomFeatures.from_function(values, context)
    actions = get_action_labels(context) if context.env_spaces.action_count else None
    rows = get_state_labels(context, utility)
    return TableFeatures(
        build_table(values, rows, actions, f"The features of {utility}", entry_ndim=1)
    )
