"""Read a utility's values per state or state-action pair: features, weights, groups or a target."""

from pathlib import Path
from typing import Any

import numpy as np

from occupax._support.errors import InputError
from occupax.readers.npz import read_npy
from occupax.readers.tables.headers import TableSchema
from occupax.readers.tables.labels import (
    EMPTY_CODE,
    build_spelling_error,
    encode_labels,
    find_near_duplicates,
)
from occupax.readers.tables.number_columns import parse_number_columns
from occupax.readers.tables.table import ParsedTable

_SCHEMA = TableSchema(
    required=("state",), optional=("action",), labels=("state", "action", "group")
)


def read_labelled_values(
    path: Path, parameter_name: str, *, sheet: str | None = None, encoding: str | None = None
) -> Any:
    """Read the value of a utility's parameter, such as `weights`, from a file.

    An NPY file gives an array. A table gives a mapping from `state`, or from (`state`, `action`),
    to the value in its other column; for `features`, to a vector of all its numeric columns.
    """
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    table = ParsedTable(path, _SCHEMA, sheet, encoding)
    key_names = [name for name in ("state", "action") if name in table]
    table.forward_fill_labels(*key_names)
    key_columns = [_read_labels(table, name) for name in key_names]
    keys = key_columns[0] if len(key_names) == 1 else list(zip(*key_columns, strict=True))
    last_row_by_key = {key: row for row, key in enumerate(keys)}
    is_duplicate = np.array([last_row_by_key[key] != row for row, key in enumerate(keys)])
    table.reject_rows(is_duplicate, "a later row has the same key.")
    value_names = [name for name in table.titles if name not in key_names]
    columns: dict[str, Any]
    if parameter_name == "groups":
        group_names = ["group"] if "group" in value_names else value_names
        columns = {name: _read_labels(table, name) for name in group_names}
    else:
        columns = parse_number_columns(table, [], value_names)
    if parameter_name == "features" and columns:
        return dict(zip(keys, np.stack(list(columns.values()), axis=1), strict=True))
    if len(columns) != 1:
        hint = " Name the column to use 'group'." if parameter_name == "groups" else ""
        raise InputError(
            f"{table.source} must have exactly one column of {parameter_name} besides "
            f"{' and '.join(key_names)}. It has: {', '.join(columns) or 'none'}.{hint}"
        )
    return dict(zip(keys, *columns.values(), strict=True))


def _read_labels(table: ParsedTable, name: str) -> list[Any]:
    encoded = encode_labels(table, name)
    (codes,) = encoded.codes
    table.reject_rows(codes == EMPTY_CODE, f"{name} is empty.")
    if name not in ("state", "action") and (near_duplicates := find_near_duplicates(encoded)):
        # Unlike states and actions, groups cannot be validated against a model later.
        rare_code, *_, common_code = sorted(near_duplicates[0], key=np.bincount(codes).__getitem__)
        raise build_spelling_error(table, encoded, "group", rare_code, common_code)
    return encoded.labels.gather(codes).to_list()
