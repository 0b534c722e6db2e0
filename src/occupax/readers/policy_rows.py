"""Read a policy from the rows that `policy_table` writes, in a file or in a data frame."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from occupax._support.errors import InputError, make_unknown_name_error
from occupax.core.alignment import are_labels
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import Labels
from occupax.policies.conversion import find_invalid_rows
from occupax.policies.policy import Policy
from occupax.policies.return_table import AccumulatedReturnTable
from occupax.pytrees import Array
from occupax.readers.tables.headers import TableSchema
from occupax.readers.tables.number_columns import parse_number_columns
from occupax.readers.tables.table import ParsedTable

_UPPER_BOUND = "reward_so_far_up_to"
_LABEL_COLUMNS = ("state", "action")
_NUMBER_COLUMNS = ("probability", "time", "member", "weight", _UPPER_BOUND)
_SCHEMA = TableSchema(required=_LABEL_COLUMNS, optional=_NUMBER_COLUMNS, labels=_LABEL_COLUMNS)
# As in `AccumulatedReturnTable.build_params`: finite in float32, and above any return.
_NO_UPPER_BOUND = 1e38

Columns = Mapping[str, Any]


def read_policy_columns(path: str | os.PathLike[str], encoding: str | None) -> Columns:
    """Read a policy file's label columns as strings, and its other columns as numbers."""
    table = ParsedTable(Path(path), _SCHEMA, encoding=encoding)
    table.validate_cells(*_LABEL_COLUMNS)
    for name in _LABEL_COLUMNS:
        table.reject_rows(table.cells[name].is_null(), f"{name} is empty.")
    columns = {name: table.cells[name].cast(pl.String).to_list() for name in _LABEL_COLUMNS}
    required = [name for name in _NUMBER_COLUMNS if name in table and name != _UPPER_BOUND]
    columns |= parse_number_columns(table, required)
    if _UPPER_BOUND in table:
        columns |= parse_number_columns(table, [_UPPER_BOUND], allow_missing=True)
    _validate_names(list(table.titles))
    return columns


def extract_policy_columns(frame: Any) -> Columns:
    """Return the columns of a pandas or polars frame that has the layout of a policy file."""
    _validate_names(list(frame.columns))
    return {name: frame[name].to_list() for name in frame.columns}


def _validate_names(names: list[str]) -> None:
    """Reject unknown columns: an ignored one could be a misnamed probability or time."""
    for name in names:
        if name not in (*_LABEL_COLUMNS, *_NUMBER_COLUMNS):
            raise make_unknown_name_error(
                "policy column", name, (*_LABEL_COLUMNS, *_NUMBER_COLUMNS)
            )
    for name, required in (("member", "weight"), ("weight", "member"), (_UPPER_BOUND, "time")):
        if name in names and required not in names:
            raise InputError(
                f"A policy with a column {name!r} also requires a column {required!r}."
            )


def build_probability_table(
    columns: Columns, states: Labels, actions: Labels, criterion: Criterion
) -> tuple[Array, Array | None]:
    """Return the ([members,] [horizon,] states, actions) probabilities, and the mixture weights."""
    indices = [_find_indices(columns["state"], states), _find_indices(columns["action"], actions)]
    shape = [len(states), len(actions)]
    weights = None
    if "time" in columns:
        times = np.asarray(columns["time"], float)
        if not np.array_equal(np.unique(times), np.arange(criterion.horizon or 0)):
            raise InputError(
                f"The policy's times run from {times.min():g} to {times.max():g}. They must be "
                f"every step from 0 to horizon - 1, and the problem has {criterion}."
            )
        indices.insert(0, times.astype(int))
        shape.insert(0, criterion.horizon or 0)
    if "member" in columns:
        _, first_rows, members = np.unique(columns["member"], True, True)
        row_weights = np.asarray(columns["weight"], float)
        weights = row_weights[first_rows]
        if (weights[members] != row_weights).any() or len(find_invalid_rows(weights[None])):
            raise InputError("Each member must have one weight, and the weights must add up to 1.")
        weights = weights / weights.sum()
        indices.insert(0, members)
        shape.insert(0, len(weights))
    return _scatter_probabilities(columns, indices, shape), weights


def build_policy_by_return(
    columns: Columns, states: Labels, actions: Labels, template: Policy
) -> Policy:
    """Build a policy of the accumulated return, with the labels and masks of `template`."""
    upper_bounds = np.nan_to_num(np.asarray(columns[_UPPER_BOUND], float), nan=_NO_UPPER_BOUND)
    keys = np.column_stack([columns["time"], _find_indices(columns["state"], states), upper_bounds])
    nodes, node_indices = np.unique(keys, axis=0, return_inverse=True)
    indices = [node_indices, _find_indices(columns["action"], actions)]
    table = _scatter_probabilities(columns, indices, [len(nodes), len(actions)])
    params = AccumulatedReturnTable.build_params(
        nodes[:, 0], nodes[:, 1], np.zeros(len(nodes)), table
    )
    spec = replace(
        template.spec, architecture=AccumulatedReturnTable(), observes_accumulated_return=True
    )
    return replace(template, spec=spec, params=params | {"up_to": nodes[:, 2]})


def _find_indices(cells: list[Any], labels: Labels) -> Array:
    def find_index(cell: Any) -> int:
        # The CSV export prefixes an apostrophe to a label that a spreadsheet would reinterpret.
        if isinstance(cell, str) and cell.startswith("'") and are_labels([cell[1:]], labels):
            return labels.position(cell[1:])
        is_padded = isinstance(cell, str) and not are_labels([cell], labels)
        return labels.position(cell.strip() if is_padded else cell)

    indices = {cell: find_index(cell) for cell in dict.fromkeys(cells)}
    return np.array([indices[cell] for cell in cells], np.intp)


def _scatter_probabilities(columns: Columns, indices: list[Array], shape: list[int]) -> Array:
    """Fill a table whose last axis is the action. A row's default probability is 1."""
    flat_indices = np.ravel_multi_index(indices, shape)
    table = np.zeros(shape)
    table.flat[flat_indices] = np.asarray(columns.get("probability", 1.0), float)
    distributions = table[tuple(indices[:-1])]
    invalid_rows = find_invalid_rows(distributions).ravel()
    repeated_rows = np.flatnonzero(np.bincount(flat_indices)[flat_indices] > 1)
    for rows, error in (
        (repeated_rows, "lists an action more than once"),
        (invalid_rows, "has probabilities that are negative or do not add up to 1"),
    ):
        if len(rows):
            raise InputError(f"For state {columns['state'][rows[0]]!r}, the policy {error}.")
    return table
