"""The columns of a `TabularMDP`, from labelled rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.envs.tabular.validation import to_float_array
from occupax.pytrees import Array

_REQUIRED_COLUMNS = ("state", "action", "next_state", "probability")


def compact_labels(labels: list[Any] | Array) -> Sequence[Any]:
    """Convert consecutive integer labels to a range, so that observations equal the labels."""
    is_list = isinstance(labels, list)
    first = labels[0] if len(labels) else None
    if (
        isinstance(first, int | np.integer)
        and not isinstance(first, bool)
        and abs(int(first)) < 2**30
    ):
        label_range = range(first, first + len(labels))
        if list(label_range) == labels if is_list else (np.diff(labels) == 1).all():
            return label_range
    return labels if is_list else np.asarray(labels).tolist()


def build_row_columns(rows: Iterable[Any], extra_columns: Sequence[str]) -> dict[str, Any]:
    """Return the keyword arguments of `TabularMDP` for those of `TabularMDP.from_rows`."""
    if hasattr(rows, "columns"):
        raise InputError("Pass a data frame as frame.to_dict('records'), or as frame.to_dicts().")
    with reraise_conversion_errors(
        "Each row must be a tuple or a mapping, and columns a list of names"
    ):
        names = (
            *_REQUIRED_COLUMNS,
            *([extra_columns] if isinstance(extra_columns, str) else map(str, extra_columns)),
        )
        records = [_parse_row(row, names, row_index) for row_index, row in enumerate(rows)]
    if not records:
        raise InputError("A model needs at least one row.")
    keys = dict.fromkeys([*_REQUIRED_COLUMNS, *(key for record in records for key in record)])
    for row_index, record in enumerate(records):
        if missing := [key for key in keys if key not in record]:
            raise InputError(
                f"Row {row_index} has no {missing[0]!r}. Every row needs {list(keys)}."
            )
    columns = {key: [record[key] for record in records] for key in keys}
    state, action, next_state = (columns.pop(key) for key in _REQUIRED_COLUMNS[:3])
    with reraise_conversion_errors("Labels must be text, numbers or tuples of those"):
        states = {label: i for i, label in enumerate(dict.fromkeys(state + next_state))}
        actions = {label: i for i, label in enumerate(dict.fromkeys(action))}
    if any(label is None or label != label for label in (*states, *actions)):
        raise InputError("A state or action label is None or NaN. Fill in the empty cells.")
    float_columns = {key: to_float_array(column, key) for key, column in columns.items()}
    return {
        "states": compact_labels(list(states)),
        "actions": compact_labels(list(actions)),
        "state": [states[label] for label in state],
        "action": [actions[label] for label in action],
        "next_state": [states[label] for label in next_state],
        "probability": float_columns.pop("probability"),
        "terminated": float_columns.pop("terminated"),
        "signals": float_columns,
    }


def _parse_row(row: Any, names: tuple[str, ...], row_index: int) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        if len(row) != len(names):
            raise InputError(
                f"Row {row_index} has {len(row)} values, for the columns {', '.join(names)}. Name "
                "those after the probability, as in columns=('reward', 'cost', 'terminated')."
            )
        row = dict(zip(names, row, strict=True))
    return {"terminated": False, **row}
