"""Write CSV files in which text stays text when a spreadsheet opens them."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from occupax._support.atomic_write import write_file_atomically

_MONTH_PATTERN = (
    "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    "(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
)
# Text that a spreadsheet would evaluate as a formula, or convert to a number, date or boolean.
_AUTO_CONVERTED_PATTERN = re.compile(
    rf"""\s*[=+\-@＝＋－＠].* | [\t\r'].* | true | false
    | (?!.*,\s)[\s$€£(]*[\d.][\d\s.,:/e+\-%)]*([ap]m)?
    | \d+[-\s/]?{_MONTH_PATTERN}([-\s/]\d+)? | {_MONTH_PATTERN}[-\s/]?\d+""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_ROUND_TRIP_NUMBER_PATTERN = re.compile(r"-?(0|[1-9][0-9]{0,10})(\.[0-9]{0,3}[1-9])?")


def escape_cell(label: Any) -> str:
    """`label` as text, prefixed with an apostrophe if a spreadsheet would otherwise change it."""
    text = str(label)
    if isinstance(label, int | float) or _ROUND_TRIP_NUMBER_PATTERN.fullmatch(text):
        return text
    return f"'{text}" if _AUTO_CONVERTED_PATTERN.fullmatch(text) else text


def build_label_column(labels: Sequence[Any], indices: Any) -> pl.Series:
    """The escaped labels at `indices`, as a column for `write_csv`."""
    if isinstance(labels, range):
        return pl.Series(indices).cast(pl.Int64) * labels.step + labels.start
    return pl.Series([escape_cell(label) for label in labels], dtype=pl.String).gather(indices)


def write_csv(columns: Mapping[str, Any], path: str | Path) -> None:
    """Atomically write `encode_csv(columns)` to `path`."""
    write_file_atomically(path, encode_csv(columns))


def _to_escaped_series(column: Any) -> pl.Series:
    if isinstance(column, pl.Series):
        return column
    if getattr(getattr(column, "dtype", None), "kind", "O") in "biuf":
        return pl.Series(column)
    if all(cell is None or isinstance(cell, int | float) for cell in column):
        return pl.Series(list(column), strict=False)
    cells = [None if cell is None else escape_cell(cell) for cell in column]
    return pl.Series(cells, dtype=pl.String)


def encode_csv(columns: Mapping[str, Any]) -> bytes:
    """Encode numeric or text columns as CSV. A `pl.Series` must be escaped already."""
    frame = pl.DataFrame(
        {escape_cell(name): _to_escaped_series(column) for name, column in columns.items()}
    )
    texts = [pl.Series(frame.columns), *frame.select(pl.col(pl.String))]
    # Without a byte order mark, Excel decodes non-ASCII text in the system encoding.
    needs_bom = any(column.str.contains(r"[^\x00-\x7f]").any() for column in texts)
    # Where the list separator is a semicolon, one inside an unquoted cell would split the cell.
    needs_quotes = any(column.str.contains(r"[;\t]").any() for column in texts)
    buffer = io.BytesIO()
    frame.write_csv(
        buffer, include_bom=needs_bom, quote_style="non_numeric" if needs_quotes else None
    )
    return buffer.getvalue()
