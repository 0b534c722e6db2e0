"""A parsed table: its data rows, with their source locations for error messages."""

from pathlib import Path

import numpy as np
import polars as pl
from polars import selectors

from occupax._support.errors import InputError
from occupax.pytrees import Array
from occupax.readers.paths import translate_read_errors, validate_input_path
from occupax.readers.tables.csv_files import read_csv
from occupax.readers.tables.headers import TableSchema
from occupax.readers.tables.raw_table import OVERFLOW_COLUMN, ROW_COLUMN, RawTable
from occupax.readers.tables.rows import select_data_rows
from occupax.readers.tables.workbooks import is_workbook, read_workbook

# Spreadsheet applications localise Boolean values.
_TRUE = ("true", "t", "yes", "y", "x", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro")
_FALSE = ("false", "f", "no", "n", "", "falsch", "faux", "falso", "onwaar")


def _read_raw_table(
    path: Path, schema: TableSchema, sheet: str | None, encoding: str | None
) -> RawTable:
    with translate_read_errors(path):
        if is_workbook(path):
            return read_workbook(path, schema, sheet)
        if sheet is not None:
            raise InputError(f"{path.name} is not a workbook, so it has no sheet {sheet!r}.")
        return read_csv(path, schema, encoding)


class ParsedTable:
    """The data rows of a CSV file or a workbook. Each `row` argument is an index into them."""

    def __init__(
        self,
        path: str | Path,
        schema: TableSchema,
        sheet: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.raw_table = _read_raw_table(validate_input_path(path), schema, sheet, encoding)
        self.source = self.raw_table.source
        self.titles = self.raw_table.titles
        self.separator = self.raw_table.separator
        required = [
            name
            for quantity in schema.required
            for name in schema.find_columns(quantity, list(self.titles))
        ]
        if len(required) == 1:  # One column cannot distinguish a data row from a note.
            required += [name for name in self.titles if name not in required][:1]
        self.cells = select_data_rows(self.raw_table.cells, self.titles, required)
        if self.cells.is_empty():
            raise InputError(f"{self.source} has a header but no data rows.")
        for name, ranges in self.raw_table.merged_ranges.items():
            self._fill_merged_ranges(name, ranges)
        if OVERFLOW_COLUMN in self.cells:
            self.reject_rows(
                self.cells[OVERFLOW_COLUMN],
                "the row has more cells than the header. Quote any cell that contains "
                f"{self.separator!r}, such as a label or a number with a decimal comma.",
            )

    def __len__(self) -> int:
        return self.cells.height

    def __contains__(self, name: str) -> bool:
        return name in self.titles

    def locate_row(self, row: int) -> str:
        """Return "row N" for a workbook or "line N" for a CSV file, counted from 1."""
        row_number = self.cells[ROW_COLUMN][int(row)]
        if self.separator is None:
            return f"row {row_number}"
        preceding_rows = self.raw_table.cells.filter(pl.col(ROW_COLUMN) < row_number)
        line_break_count = sum(
            column.cast(pl.String).str.count_matches("\n").sum()
            for column in preceding_rows.select(~selectors.numeric())
        )
        return f"line {row_number + line_break_count}"

    def build_error(self, row: int, message: str, *, include_labels: bool = True) -> InputError:
        """Build an error that prefixes `message` with the location and the labels of `row`."""
        location = f"{self.source}, {self.locate_row(row)}"
        labels = [
            f"{name} {str(cell).strip()!r}"
            for name in ("episode", "state", "action")
            if name in self and (cell := self.cells[name][int(row)]) is not None
        ]
        if include_labels and labels:
            location += f" ({', '.join(labels)})"
        return InputError(f"{location}: {message}")

    def reject_rows(self, is_invalid: pl.Series | Array, message: str) -> None:
        """Raise `message` for the first row in the mask `is_invalid`, if there is one."""
        if is_invalid.any():
            raise self.build_error(pl.Series(is_invalid).arg_true()[0], message)

    def find_invalid_cells(self, name: str) -> pl.Series:
        """Return the mask of a workbook column's error cells and uncalculated formulas."""
        return self.cells[ROW_COLUMN].is_in(list(self.raw_table.invalid_cells.get(name, ())))

    def validate_cells(self, *names: str) -> None:
        """Reject error cells and uncalculated formulas. Call it for each column that is used."""
        for name in filter(self.raw_table.invalid_cells.__contains__, names):
            for row in self.find_invalid_cells(name).arg_true().head(1):
                message = self.raw_table.invalid_cells[name][self.cells[ROW_COLUMN][row]]
                raise self.build_error(
                    row, f"in the column {self.titles[name]!r}, {message}", include_labels=False
                )

    def _fill_merged_ranges(self, name: str, ranges: list[tuple[int, int]]) -> None:
        """Copy each range's first cell to its other rows, for which the file stores no value."""
        first_rows, last_rows = np.array(sorted(ranges)).T
        rows = self.cells[ROW_COLUMN].to_numpy()
        range_index = np.maximum(np.searchsorted(first_rows, rows, side="right") - 1, 0)
        is_merged = (first_rows[range_index] <= rows) & (rows <= last_rows[range_index])
        source_rows = np.where(is_merged, first_rows[range_index], rows)
        sources = pl.Series(ROW_COLUMN, source_rows, self.cells[ROW_COLUMN].dtype).to_frame()
        values = self.raw_table.cells.select(ROW_COLUMN, name, f"#{name}")
        filled = sources.join(values, on=ROW_COLUMN, how="left", maintain_order="left")
        self.cells = self.cells.with_columns(filled.drop(ROW_COLUMN))

    def forward_fill_signals(self, label_name: str, signal_names: list[str]) -> None:
        """Forward-fill each signal that is empty in exactly the rows where `label_name` is.

        A CSV export has that pattern if the signal's cells were merged together with the label's.
        """
        is_empty = self.cells[label_name].is_null()
        if not is_empty.any():
            return
        for name in signal_names:
            if self.cells[name].is_null().equals(is_empty):
                # A workbook's numeric column is also null for text cells, so gather by row index.
                source_rows = pl.when(~is_empty).then(pl.int_range(pl.len())).forward_fill()
                columns = selectors.by_name(name, f"#{name}", require_all=False)
                self.cells = self.cells.with_columns(columns.gather(source_rows))

    def forward_fill_labels(self, *names: str) -> None:
        """Forward-fill nested labels, outermost first, that are written only where they change."""
        has_outer_label = pl.lit(False)
        for index, name in enumerate(names):
            column = pl.col(name)
            is_repeated = (column == column.shift()) & ~has_outer_label
            has_outer_label |= column.is_not_null()
            if self.cells[name].has_nulls() and not self.cells.select(is_repeated.any()).item():
                # An inner label is not propagated across a change in an outer label.
                outer_changes = [pl.col(outer) != pl.col(outer).shift() for outer in names[:index]]
                is_boundary = pl.any_horizontal(False, *outer_changes)
                self.cells = self.cells.with_columns(
                    pl.when(is_boundary).then(name).otherwise(column.forward_fill())
                )

    def parse_flags(self, name: str) -> Array:
        """Parse a Boolean column. An empty cell or a missing column is false."""
        if name not in self:
            return np.zeros(len(self), bool)
        self.validate_cells(name)
        column = self.cells[name]
        cells = column.drop_nulls().unique()
        words = cells.cast(pl.String).str.normalize("NFKC").str.to_lowercase()
        words = words.str.strip_chars(' \t\r"')
        numbers = words.str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(-1)
        is_true = words.is_in(_TRUE) | (numbers == 1)
        is_false = words.is_in(_FALSE) | (numbers == 0)
        if len(invalid_cells := cells.filter(~(is_true | is_false))):
            row = column.is_in(invalid_cells.implode()).arg_true()[0]
            raise self.build_error(
                row, f"{name} is {column[row]!r}. Write true or false, or 1 or 0."
            )
        flags = column.is_in(cells.filter(is_true).implode())
        return flags.fill_null(False).to_numpy(writable=True)
