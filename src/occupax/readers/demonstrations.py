"""Read recorded episodes from a table, an NPZ file or a Minari dataset."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from occupax._support.errors import InputError, reraise_conversion_errors, validate_int
from occupax.datasets.demonstrations import Demonstrations
from occupax.pytrees import Array
from occupax.readers.episodes import (
    DEMONSTRATION_SCHEMA,
    MaskedColumn,
    StepRecords,
    apply_time_limit,
    attach_column_names,
    build_demonstrations,
    compute_terminations,
)
from occupax.readers.minari_datasets import find_minari_directory, read_minari
from occupax.readers.npz import read_npz
from occupax.readers.row_order import TIME_COLUMNS, SortKey, TimeColumns
from occupax.readers.tables.labels import EMPTY_CODE, EncodedLabels, encode_labels
from occupax.readers.tables.number_columns import parse_number_columns
from occupax.readers.tables.table import ParsedTable

_MINARI_ID = r"([-\w]+/)*[-\w]+-v\d+"


def read_demonstrations(
    path: Any,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    time_limit: int | None = None,
    folder: str | Path = "",
) -> Demonstrations:
    r"""Read recorded episodes of any length, for `Imitation`.

    Args:
        path: A CSV file or a workbook with the columns `episode` and `state`, and optionally
            `action`, `next_state`, `terminated` and `step`; an NPZ file with such arrays; or a
            Minari dataset, as an object, a directory or the id of a downloaded dataset.
        sheet: The name of the sheet to read, if several sheets hold such a table.
        encoding: The encoding of a CSV file that is not UTF-8, such as "cp1252".
        time_limit: The step count at which episodes were truncated. `done` in an episode of that
            length is then a truncation. A column named `terminated` is never overridden.
        folder: The base directory of a relative `path`. The default is the working directory.

    Returns:
        The episodes, each sorted by its step, time, date or year column if there is one.

    Raises:
        InputError: If the source is missing, too large or malformed, if its rows do not form
            consistent episodes, or if an episode is longer than `time_limit`.

    Example:
        >>> import occupax as ox
        >>> from pathlib import Path
        >>> _ = Path("demos.csv").write_text(
        ...     "episode,state,action,next_state,terminated\n"
        ...     "1,new,wait,worn,false\n"
        ...     "1,worn,sell,sold,true\n"
        ... )
        >>> (episode,) = ox.read_demonstrations("demos.csv")
        >>> episode.observations.tolist(), episode.actions.tolist(), episode.terminated
        (['new', 'worn', 'sold'], ['wait', 'sell'], True)
    """
    if time_limit is not None:
        time_limit = validate_int("time_limit", time_limit)
    demonstrations, titles = _read_source(path, folder, sheet, encoding)
    return apply_time_limit(attach_column_names(demonstrations, titles), titles, time_limit)


def _read_source(
    source: Any, directory: str | Path, sheet: str | None, encoding: str | None
) -> tuple[Demonstrations, dict[str, str]]:
    """Return the episodes, and the title of each column or array by its standard name."""
    if hasattr(source, "iterate_episodes"):
        return read_minari(source), {}
    with reraise_conversion_errors(
        f"path must be a str, a Path or a Minari dataset, not {type(source).__name__}"
    ):
        path = Path(directory) / Path(source).expanduser()
    if path.is_dir():
        return read_minari(path), {}
    if re.fullmatch(_MINARI_ID, str(source)) and not path.exists():
        return read_minari(find_minari_directory(str(source))), {}
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    table = ParsedTable(path, DEMONSTRATION_SCHEMA, sheet, encoding)
    return build_demonstrations(_read_steps(table)), table.titles


def _read_steps(table: ParsedTable) -> StepRecords:
    table.forward_fill_labels("episode")
    episodes = encode_labels(table, "episode")
    (episode_indices,) = episodes.codes
    table.reject_rows(episode_indices == EMPTY_CODE, "episode is empty.")
    state_names, action_names, next_state_names = (
        DEMONSTRATION_SCHEMA.find_columns(quantity, list(table.titles))
        for quantity in ("state", "action", "next_state")
    )
    if next_state_names and len(next_state_names) != len(state_names):
        raise InputError(
            f"{table.source} has {len(state_names)} columns for the state, but "
            f"{len(next_state_names)} for the next state."
        )
    if set(next_state_names) == {f"next_{name}" for name in state_names}:
        next_state_names = [f"next_{name}" for name in state_names]
    states, *next_states = _read_columns(table, *filter(None, (state_names, next_state_names)))
    table.reject_rows(~states.is_present, "state is empty.")
    return StepRecords(
        episode_indices=episode_indices,
        episode_names=episodes.names,
        states=states.values,
        actions=_read_columns(table, action_names)[0] if action_names else None,
        next_states=next_states[0] if next_states else None,
        terminated=compute_terminations(
            table.parse_flags("terminated"), table.parse_flags("truncated"), table.titles
        ),
        sort_key=_build_sort_key(table, episode_indices),
        build_error=table.build_error,
    )


def _build_sort_key(table: ParsedTable, episode_indices: Array) -> SortKey | None:
    def parse_numbers(name: str) -> Array | None:
        return parse_number_columns(table, [], [name]).get(name)

    columns = {name: table.cells[name] for name in TIME_COLUMNS if name in table}
    table.validate_cells(*columns)
    times = TimeColumns(columns, table.titles, episode_indices, parse_numbers, table.build_error)
    return times.build_sort_key()


def _read_columns(table: ParsedTable, *groups: list[str]) -> list[MaskedColumn]:
    """Read each group of column names: one column as labels, several columns as vectors."""
    names = [name for group in groups for name in group]
    if len(groups[0]) == 1:
        cells = table.cells[names]
        if all(column.dtype.is_numeric() for column in cells):
            return [
                MaskedColumn(column.fill_null(0).to_numpy(), column.is_not_null().to_numpy())
                for column in cells.fill_nan(None)
            ]
        encoded = encode_labels(table, *names)
        if not _has_formatted_numbers(table, encoded):
            if _has_list_literals(encoded):
                labels = _parse_list_literals(table, encoded)
            else:
                labels = encoded.labels.to_numpy()
            labels = labels if len(labels) else np.zeros(1)
            return [MaskedColumn(labels[codes], codes != EMPTY_CODE) for codes in encoded.codes]
    numbers = parse_number_columns(table, names, allow_missing=True)
    columns = []
    for group in groups:
        values = np.stack([numbers[name] for name in group], axis=1)
        is_empty = np.isnan(values)
        is_partly_empty = is_empty.any(axis=1) & ~is_empty.all(axis=1)
        table.reject_rows(is_partly_empty, f"one of {', '.join(group)} is empty.")
        columns.append(MaskedColumn(values, ~is_empty[:, 0]))
    return columns


def _has_formatted_numbers(table: ParsedTable, encoded: EncodedLabels) -> bool:
    """Return whether the labels are numbers with accounting signs or decimal commas.

    Other text is left unparsed, since it may be a model's label, such as `1.10` or `3,14`.
    """
    labels = encoded.labels
    if labels.dtype != pl.String or not labels.str.contains(r"^[-−(]?[\d.,eE+-]+\)?$").all():
        return False
    has_accounting_sign = labels.str.contains(r"^(−.*|\(\d+\.?\d*\)|.*-)$").any()
    is_mostly_distinct = 2 * len(labels) > len(encoded.codes[0])
    return has_accounting_sign or (
        is_mostly_distinct and table.separator != "," and labels.str.contains(r"^-?\d+,\d\d").any()
    )


def _has_list_literals(encoded: EncodedLabels) -> bool:
    """Return whether the labels are arrays as pandas writes them: `[0.1 0.2]` or `[0.1, 0.2]`."""
    labels = encoded.labels
    return (
        labels.dtype == pl.String
        and labels.str.contains(r"^\[[-+\d.eE, ]+\]$").all()
        and not labels.str.contains(r"^\[-?\d+(, ?-?\d+)*\]$").all()
    )


def _parse_list_literals(table: ParsedTable, encoded: EncodedLabels) -> Array:
    vectors = encoded.labels.str.extract_all(r"[^\[\], ]+").cast(pl.List(pl.Float64), strict=False)
    size = vectors.list.len()[0]
    is_malformed = (vectors.list.len() != size) | (vectors.list.drop_nulls().list.len() != size)
    for codes in encoded.codes:
        table.reject_rows(
            is_malformed.to_numpy()[codes] & (codes != EMPTY_CODE),
            f"expected a list of {size} numbers, as in the first row.",
        )
    return vectors.list.to_array(size).to_numpy()
