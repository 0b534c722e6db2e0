"""Find the sheet of a workbook that holds the table, and read its cells."""

from pathlib import Path
from typing import Any

import polars as pl

from occupax._support.errors import InputError, make_unknown_name_error
from occupax.readers.paths import translate_format_errors
from occupax.readers.tables.headers import (
    HEADER_SEARCH_ROWS,
    TableSchema,
    build_header_error,
    resolve_column_names,
)
from occupax.readers.tables.raw_table import ROW_COLUMN, RawTable, collect_nonempty_rows
from occupax.readers.tables.sheet_limits import compact_workbook
from occupax.readers.tables.sheet_xml import SheetDetails, read_sheet_details

_ZIP_SIGNATURE = b"PK\x03\x04"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"


def is_workbook(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (_ZIP_SIGNATURE, _OLE_SIGNATURE)


def read_workbook(path: Path, schema: TableSchema, sheet: str | None) -> RawTable:
    """Read the table on `sheet`, or else on the only visible sheet whose header fits `schema`."""
    import fastexcel

    with translate_format_errors(path, "a workbook"):
        compact = compact_workbook(path)
        workbook = fastexcel.read_excel(compact.contents)
        sheet_name, text, header_index, titles = _find_table(path, workbook, schema, sheet)
        numbers = _load_numbers(workbook, sheet_name, text)
        details = read_sheet_details(path, sheet_name)
    source = f"{path.name}, sheet {sheet_name!r}"
    names = resolve_column_names(source, schema, titles)
    index_by_name = {name: index for index, name in enumerate(names) if name}
    cells = pl.DataFrame(
        {name: text.to_series(index) for name, index in index_by_name.items()}
        | {f"#{name}": numbers.to_series(index) for name, index in index_by_name.items()}
    )
    rows = collect_nonempty_rows(cells[header_index + 1 :].lazy(), index_by_name, header_index + 2)

    # Restore the row and column numbers that the sheet had before compaction.
    header_row = header_index + 1
    if compact.rows:
        rows = rows.with_columns(pl.Series(ROW_COLUMN, compact.rows).gather(rows[ROW_COLUMN] - 1))
        header_row = compact.rows[header_index]
    column_numbers = [int(number) for number in text.columns]
    if original_columns := compact.columns.get(details.part_name):
        column_numbers = [original_columns[number - 1] for number in column_numbers]
    name_by_column = {column_numbers[index]: name for name, index in index_by_name.items()}

    invalid_cells = _group_invalid_cells(source, details, header_row, name_by_column)
    merged_ranges: dict[str, list[tuple[int, int]]] = {}
    for column, first_row, last_row in details.merged_ranges:
        if header_row < first_row < last_row and column in name_by_column:
            merged_ranges.setdefault(name_by_column[column], []).append((first_row, last_row))
    return RawTable(
        source,
        {name: titles[index] for name, index in index_by_name.items()},
        _insert_placeholders(rows, invalid_cells),
        invalid_cells=invalid_cells,
        merged_ranges=merged_ranges,
    )


def _load_sheet(
    workbook: Any, sheet_name: str, dtype: str, *, skip_hidden: bool = False
) -> pl.DataFrame:
    """Load a sheet's cells as `dtype`. Each column is named by its number, counted from 1."""
    sheet = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes=dtype)
    if skip_hidden and sheet.visible != "visible":
        return pl.DataFrame()
    frame: pl.DataFrame = sheet.to_polars()
    frame.columns = [str(column.absolute_index + 1) for column in sheet.selected_columns]
    return frame


def _find_table(
    path: Path, workbook: Any, schema: TableSchema, sheet: str | None
) -> tuple[str, pl.DataFrame, int, tuple[str, ...]]:
    """Return the sheet's name, its cells as text, the header's row index and the titles."""
    if sheet is not None and sheet not in workbook.sheet_names:
        raise make_unknown_name_error("sheet", sheet, workbook.sheet_names)
    searched_rows = []
    tables = {}
    for sheet_name in [sheet] if sheet else workbook.sheet_names:
        text = _load_sheet(workbook, sheet_name, "string", skip_hidden=not sheet)
        for index, titles in enumerate(text.head(HEADER_SEARCH_ROWS).fill_null("").iter_rows()):
            searched_rows.append(titles)
            if not schema.find_missing(titles):
                tables[sheet_name] = (sheet_name, text, index, titles)
                break
    if not tables:
        raise build_header_error(path.name, schema, searched_rows)
    first_name = next(iter(tables))
    if len(tables) > 1:
        raise InputError(
            f"{path.name} has a matching table on each of the sheets {', '.join(tables)}. "
            f"Select one, as in sheet={first_name!r}."
        )
    return tables[first_name]


def _load_numbers(workbook: Any, sheet_name: str, text: pl.DataFrame) -> pl.DataFrame:
    """Load the sheet as floats, because fastexcel's text rounds numbers to nine decimals."""
    numbers = _load_sheet(workbook, sheet_name, "float")
    if not any(column.str.contains(r"\d,\d").any() for column in text):
        return numbers
    # fastexcel also converts text cells, but beside decimal commas the text 1.200 means 1200.
    # It converts only numeric cells to Booleans, which identifies them.
    pairs = zip(numbers, _load_sheet(workbook, sheet_name, "boolean"), strict=True)
    return pl.DataFrame([column.set(booleans.is_null(), None) for column, booleans in pairs])


def _group_invalid_cells(
    source: str, details: SheetDetails, header_row: int, name_by_column: dict[int, str]
) -> dict[str, dict[int, str]]:
    """Index the data cells' error messages by column name and row. Reject an invalid title."""
    invalid_cells: dict[str, dict[int, str]] = {}
    for column, row, message in details.invalid_cells:
        if row == header_row:
            raise InputError(f"{source}: in the header, {message}")
        if row > header_row and column in name_by_column:
            invalid_cells.setdefault(name_by_column[column], {})[row] = message
    return invalid_cells


def _insert_placeholders(
    rows: pl.DataFrame, invalid_cells: dict[str, dict[int, str]]
) -> pl.DataFrame:
    """Fill the invalid cells that were read as empty, so that their rows are not dropped."""
    for name, messages in invalid_cells.items():
        row_numbers = pl.Series(ROW_COLUMN, list(messages), rows[ROW_COLUMN].dtype)
        placeholders = row_numbers.to_frame().with_columns(pl.lit("?").alias(name))
        rows = rows.update(placeholders, on=ROW_COLUMN, how="full").sort(ROW_COLUMN)
        is_valid = ~pl.col(ROW_COLUMN).is_in(row_numbers.implode())
        rows = rows.with_columns(pl.when(is_valid).then(f"#{name}"))
    return rows
