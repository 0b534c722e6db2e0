"""Read a tabular MDP from a long-format table, with one row per transition."""

import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from occupax._support.errors import InputError
from occupax.envs.tabular.model import TabularMDP
from occupax.envs.tabular.validation import RowError
from occupax.pytrees import Array
from occupax.readers.tables.headers import TableSchema
from occupax.readers.tables.labels import (
    EMPTY_CODE,
    EncodedLabels,
    build_spelling_error,
    encode_labels,
    find_near_duplicates,
)
from occupax.readers.tables.number_columns import parse_number_columns
from occupax.readers.tables.table import ParsedTable

_SCHEMA = TableSchema(
    required=("state", "action", "next_state"),
    optional=("probability", "terminated", "reward"),
    labels=("state", "action", "next_state", "terminated"),
)


def read_model(
    path: str | Path, start: Any = None, *, sheet: str | None = None, encoding: str | None = None
) -> TabularMDP:
    r"""Read a tabular MDP from a CSV file or a workbook.

    The table has one row per transition and the columns `state`, `action` and `next_state`.
    `probability` is required unless every transition is deterministic, and `terminated` is
    optional. Every other numeric column, such as `reward` or `cost`, becomes a signal.

    Args:
        path: The path of the file.
        start: The initial state distribution: a state's label, a mapping from labels to
            probabilities, or "uniform". It is required, and is never inferred from the table.
        sheet: The name of the sheet to read, if several sheets hold such a table.
        encoding: The encoding of a CSV file that is not UTF-8, such as "cp1252".

    Returns:
        The model, with the table's state labels, action labels and signals.

    Raises:
        InputError: If the file is missing, too large or malformed, if its rows do not define a
            valid MDP, or if `start` is missing or invalid. The message names the row at fault.

    Example:
        >>> import occupax as ox
        >>> from pathlib import Path
        >>> _ = Path("machine.csv").write_text(
        ...     "state,action,next_state,probability,reward\n"
        ...     "new,run,new,0.9,10\n"
        ...     "new,run,worn,0.1,10\n"
        ...     "worn,repair,new,1,-5\n"
        ... )
        >>> model = ox.read_model("machine.csv", start="new")
        >>> list(model.states), list(model.actions)
        (['new', 'worn'], ['run', 'repair'])
    """
    table = ParsedTable(path, _SCHEMA, sheet, encoding)
    extra_names = [name for name in table.titles if name not in _SCHEMA.required + _SCHEMA.optional]
    table.forward_fill_signals(
        "action", [name for name in ("reward", *extra_names) if name in table]
    )
    table.forward_fill_labels("state", "action")
    states = encode_labels(table, "state", "next_state")
    actions = encode_labels(table, "action")
    state, next_state = states.codes
    (action,) = actions.codes
    for name, codes in zip(_SCHEMA.required, (state, action, next_state), strict=True):
        table.reject_rows(codes == EMPTY_CODE, f"{name} is empty.")
    _validate_state_labels(table, states)
    numeric_names = [name for name in ("probability", "reward") if name in table]
    signals = parse_number_columns(table, numeric_names, extra_names)
    probability = _pop_probabilities(table, signals, state, action)
    _validate_action_labels(table, actions, state, probability)
    try:
        model = TabularMDP(
            states.names,
            actions.names,
            state=state,
            action=action,
            next_state=next_state,
            probability=probability,
            terminated=table.parse_flags("terminated"),
            signals=signals,
            # With a placeholder for a missing `start`, errors in the table are reported first.
            start={states.labels[0]: 1} if start is None else _normalize_start(start, states),
            name=Path(path).name,
            copy=False,
        )
    except RowError as error:
        raise table.build_error(error.row, str(error), include_labels=False) from None
    if start is None:
        raise InputError(
            f"start is required for {model.name}: pass a state such as {model.states[0]!r}, "
            "'uniform', or a mapping from states to probabilities."
        )
    return model


def _pop_probabilities(
    table: ParsedTable, columns: dict[str, Array], state: Array, action: Array
) -> Array:
    """Remove the probabilities from `columns`. If there are none, transitions are deterministic."""
    if "probability" in table:
        probability = columns.pop("probability")
        is_percentage = "%" in table.titles["probability"] and probability.max() > 1
        return probability / 100 if is_percentage else probability
    pair_indices = state * (np.int64(action.max()) + 1) + action
    table.reject_rows(
        pl.Series(pair_indices).is_duplicated(),
        "the action has several outcomes, and there is no column 'probability'. The columns are "
        f"{', '.join(table.titles.values())[:200]!r}.",
    )
    return np.ones(len(table))


def _normalize_start(start: Any, states: EncodedLabels) -> Any:
    """Normalise the labels in `start` in the same way as the table's labels."""
    if isinstance(start, Mapping):
        return {_normalize_start(label, states): weight for label, weight in start.items()}
    if not isinstance(start, str):
        return start
    label = " ".join(unicodedata.normalize("NFC", start).split())
    return int(label) if label.isdecimal() and states.labels.dtype.is_integer() else label


def _validate_state_labels(table: ParsedTable, states: EncodedLabels) -> None:
    """Reject `Old` beside `old` as a typo, unless each has incoming and outgoing transitions."""
    groups = find_near_duplicates(states)
    if not groups:
        return
    out_degree, in_degree = (
        np.bincount(codes, minlength=len(states.labels)) for codes in states.codes
    )

    def get_frequency(code: int) -> tuple[int, int]:
        return int(out_degree[code] * in_degree[code]), int(out_degree[code] + in_degree[code])

    for group in groups:
        rare_code, *_, common_code = sorted(group, key=get_frequency)
        if not out_degree[rare_code] * in_degree[rare_code]:
            raise build_spelling_error(table, states, "state", rare_code, common_code)


def _validate_action_labels(
    table: ParsedTable, actions: EncodedLabels, state: Array, probability: Array
) -> None:
    """Reject `Wait` beside `wait` as a typo, unless a state has a full distribution for each."""
    groups = find_near_duplicates(actions)
    if not groups:
        return
    (action,) = actions.codes
    rows_by_code = np.split(np.argsort(action, kind="stable"), np.cumsum(np.bincount(action))[:-1])

    def find_complete_states(code: int) -> Array:
        rows = rows_by_code[code]
        states, inverse = np.unique(state[rows], return_inverse=True)
        return states[np.bincount(inverse, probability[rows]) > 0.98]

    for group in groups:
        rare_code, *_, common_code = sorted(group, key=lambda code: len(rows_by_code[code]))
        if not np.isin(find_complete_states(rare_code), find_complete_states(common_code)).any():
            raise build_spelling_error(table, actions, "action", rare_code, common_code)
