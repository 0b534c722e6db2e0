"""Read the cells of a CSV file, detecting its separator and skipping any preamble."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import polars as pl
from polars import selectors

from occupax._support.errors import InputError, reraise_as_input_error
from occupax.readers.paths import get_first_line, translate_decode_errors
from occupax.readers.tables.headers import (
    HEADER_SEARCH_ROWS,
    TableSchema,
    build_header_error,
    resolve_column_names,
)
from occupax.readers.tables.raw_table import (
    OVERFLOW_COLUMN,
    RawTable,
    collect_nonempty_rows,
    make_categorical_dtype,
)

MAX_CELLS = 250_000_000
_MAX_LINE_LENGTH = 300_000
_SEPARATORS = ",;\t|"
_ENCODING_HINT = (
    "Pass its encoding, such as encoding='cp1252' for Windows-1252 or encoding='utf-16' "
    "(in the command, --encoding), or save it as UTF-8 (in Excel, 'CSV UTF-8')."
)


def read_csv(path: Path, schema: TableSchema, encoding: str | None = None) -> RawTable:
    """Read the table in a text file, which is UTF-8 unless `encoding` is given."""
    with translate_decode_errors(path, encoding or "UTF-8", _ENCODING_HINT):
        if encoding is None:
            return _parse_csv(path, path, schema)
        with reraise_as_input_error(
            lambda _: f"Unknown encoding {encoding!r}.", LookupError, TypeError
        ):
            utf8 = path.read_bytes().decode(encoding).encode()  # polars reads only UTF-8.
        return _parse_csv(path, utf8, schema)


def _parse_csv(path: Path, source: Path | bytes, schema: TableSchema) -> RawTable:
    with _open_text(source, newline="") as file:
        lines = [file.readline(_MAX_LINE_LENGTH) for _ in range(2 * HEADER_SEARCH_ROWS)]
    titles, separator, header_index = _find_header(path, lines, schema)
    line_ending = "\r" if lines[header_index].endswith("\r") else "\n"
    names = resolve_column_names(path.name, schema, titles)
    title_by_name = {name: title for name, title in zip(names, titles, strict=True) if name}
    unique_names = [name or f"#{index}" for index, name in enumerate(names)]
    text_cells = pl.scan_csv(
        source,
        has_header=False,
        skip_lines="".join(lines[:header_index]).count(line_ending) + 1,
        separator=separator,
        eol_char=line_ending,
        schema=dict.fromkeys([*unique_names, OVERFLOW_COLUMN], pl.String),
        null_values=" " if f"{separator} " in lines[header_index] else None,
        truncate_ragged_lines=True,
        missing_columns="insert",
        extra_columns="ignore",
        glob=False,
    )
    cells = text_cells.select(*title_by_name, pl.col(OVERFLOW_COLUMN).str.strip_chars() != "")
    sample_rows = [_split_fields(line, separator) for line in lines[header_index + 1 :]]
    labels = selectors.by_name(schema.labels, require_all=False) & selectors.string()
    max_rows = min(MAX_CELLS // len(title_by_name), schema.max_rows)
    inferred_casts = _infer_numeric_casts(names, sample_rows, schema, separator)
    # If an inferred cast fails on a later row, the second attempt reads every column as text.
    for casts, has_decimal_comma in (inferred_casts, ([], False)):
        try:
            if (row_count := text_cells.select(pl.len()).collect().item()) > max_rows:
                raise InputError(
                    f"{path.name} has {row_count:,} rows; with {len(title_by_name):,} columns "
                    f"the maximum is {max_rows:,}."
                )
            typed = cells.with_columns(casts).with_columns(labels.cast(make_categorical_dtype()))
            rows = collect_nonempty_rows(typed, title_by_name, header_index + 2)
            return RawTable(path.name, title_by_name, rows, separator, has_decimal_comma)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            cause = get_first_line(error)
    raise _build_parse_error(path, source, separator, header_index + 1, cause)


def _open_text(source: Path | bytes, newline: str | None) -> TextIO:
    file = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
    return io.TextIOWrapper(file, encoding="utf-8-sig", newline=newline)


def _find_header(path: Path, lines: list[str], schema: TableSchema) -> tuple[list[str], str, int]:
    """Return the header's titles, its separator and the index of its last line."""
    rejected_rows = []
    for line_index, line in enumerate(lines[:HEADER_SEARCH_ROWS]):
        for separator in _SEPARATORS:
            if separator in line or line.startswith('"'):
                titles, line_count = _parse_record(lines[line_index:], separator)
                if len(titles) > 1 and not schema.find_missing(titles):
                    return titles, separator, line_index + line_count - 1
                rejected_rows.append(titles)
    leading_text = " ".join("".join(lines)[:80].split())
    raise build_header_error(path.name, schema, [*rejected_rows, [leading_text]])


def _parse_record(lines: list[str], separator: str) -> tuple[list[str], int]:
    """Return the first record's fields and its line count: a quoted field may span lines."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    with suppress(csv.Error):
        return next(reader), reader.line_num
    return _split_fields(lines[0], separator), 1


def _split_fields(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return []


def _infer_numeric_casts(
    names: Sequence[str], sample_rows: list[list[str]], schema: TableSchema, separator: str
) -> tuple[list[pl.Expr], bool]:
    """Return casts for the columns whose sampled cells are unformatted numbers.

    The second value is whether those numbers have decimal commas. The casts save most of the time
    and memory of parsing, and each one raises on a cell that it would misread.
    """
    complete_rows = [row for row in sample_rows if len(row) >= len(names)]
    columns = zip(names, zip(*complete_rows, strict=False), strict=False)
    samples = {name: "\n".join(filter(None, cells)) + "\n" for name, cells in columns if name}

    def match_columns(cell_pattern: str, is_label: bool) -> list[str]:
        column_pattern = re.compile(rf"({cell_pattern}\n)+", re.IGNORECASE)
        return [
            name
            for name, sample in samples.items()
            if (name in schema.labels) == is_label and column_pattern.fullmatch(sample)
        ]

    def invalidate_cells(is_ambiguous: pl.Expr, column: pl.Expr) -> pl.Expr:
        return pl.when(~is_ambiguous.fill_null(False)).then(column).otherwise(pl.lit("ambiguous"))

    # Labels such as 007 and +7 must stay text. As strings, they sort before 1.
    casts = [
        invalidate_cells((column < "1") & (column != "0"), column).cast(pl.Int32)
        for column in map(pl.col, match_columns(r"(0|[1-9]\d{0,8})", is_label=True))
    ]
    marks = set(re.findall(r"\d([.,])\d", "".join(samples.values())))
    if "," not in marks and separator != ";":
        point_columns = match_columns(r"-?[\d.]+(e[-+]?\d+)?", is_label=False)
        # Long decimals in their shortest form round-trip through floats, even if they are labels.
        shortest_form = set(match_columns(r"-?\d+(\.0|\.\d*[1-9])?(e-\d+)?", is_label=True))
        point_columns += [
            name
            for name in schema.vectors
            if name in shortest_form and re.search(r"\.\d{4}", samples[name])
        ]
        return [*casts, pl.col(point_columns).cast(pl.Float64)], False
    comma_columns = match_columns(r"-?\d+(,\d+)?(e[-+]?\d+)?", is_label=False)
    if "." in marks or not any(re.search(r",(?!\d{3}\n)", samples[name]) for name in comma_columns):
        return casts, False
    for column in map(pl.col, comma_columns):
        checked = invalidate_cells(column.str.contains(".", literal=True), column)
        casts.append(checked.str.replace(",", ".", literal=True).cast(pl.Float64))
    return casts, True


def _build_parse_error(
    path: Path, source: Path | bytes, separator: str, header_line_number: int, cause: str
) -> InputError:
    """Look for a stray quote, because polars does not report the line on which it failed."""
    escaped = re.escape(separator)
    quoted_field = re.compile(rf'(?<![^{escaped}])"([^"]|"")*"(?![^{escaped}\r\n])')
    with _open_text(source, newline=None) as file:
        for line_number, line in enumerate(file, 1):
            is_data = line_number > header_line_number
            if is_data and '"' in line and '"' in quoted_field.sub("", line):
                return InputError(
                    f"{path.name}, line {line_number}: a quote mark is unescaped or unclosed. "
                    'Quote the whole cell, and double the quote marks inside it: "5"" pipe".'
                )
    return InputError(f"{path.name} cannot be parsed as CSV: {cause}")
