"""Parse a table's numeric columns, inferring the decimal mark from all of their cells."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from occupax.pytrees import Array
from occupax.readers.tables import numerals
from occupax.readers.tables.table import ParsedTable


def parse_number_columns(
    table: ParsedTable,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    allow_missing: bool = False,
) -> dict[str, Array]:
    """Parse the `required` columns, and each `optional` column that is mostly numeric.

    An empty cell is NaN if `allow_missing` is true, and otherwise an error.
    """
    candidates = (_NumberColumn(table, name, allow_missing) for name in (*required, *optional))
    columns = [
        column for column in candidates if column.name in required or column.is_mostly_numeric
    ]
    frames = [column.parsed_text for column in columns if column.parsed_text is not None]
    decimal_marks = {"comma"} if table.raw_table.has_decimal_comma else set()
    decimal_marks = decimal_marks.union(*map(numerals.infer_decimal_marks, frames))
    if not decimal_marks and table.separator not in (";", None):
        has_commas = any(frame["cell"].str.contains(",").any() for frame in frames)
        if not has_commas or any((column.numbers % 1 != 0).any() for column in columns):
            decimal_marks = {"point"}
    return {column.name: column.parse_values(decimal_marks) for column in columns}


class _NumberColumn:
    """A column, split into the cells that are stored as `numbers` and those stored as `text`."""

    def __init__(self, table: ParsedTable, name: str, allow_missing: bool) -> None:
        self.table = table
        self.name = name
        self.allow_missing = allow_missing
        column = table.cells[name]
        if column.dtype == pl.Float64:
            self.numbers = column
            self.text = pl.Series([], dtype=pl.String)
        elif f"#{name}" in table.cells:
            self.numbers = table.cells[f"#{name}"]
            self.text = column.set(self.numbers.is_not_null(), None).cast(pl.String)
        else:
            self.numbers = pl.Series(dtype=pl.Float64).clear(len(table))
            self.text = column.cast(pl.String)
        if allow_missing and self.text.count():
            self.text = self.text.set(self.text.is_in(numerals.MISSING_MARKERS), None)
        self.parsed_text = numerals.parse_numerals(self.text) if self.text.count() else None

    @property
    def is_mostly_numeric(self) -> bool:
        parsed = self.parsed_text
        if parsed is None:
            return self.numbers.count() > 0
        is_number = parsed["point"].is_not_null() | parsed["comma"].is_not_null()
        non_numbers = parsed["cell"].filter(~is_number)
        is_quantity, is_word = numerals.classify_text(non_numbers)
        number_count, quantity_count, word_count = (
            int(self.text.is_in(cells.implode()).sum())
            for cells in (
                parsed["cell"].filter(is_number),
                non_numbers.filter(is_quantity),
                non_numbers.filter(is_word),
            )
        )
        # Unparsable quantities count as numeric, so that `parse_values` reports the first one.
        invalid_count = int(self.table.find_invalid_cells(self.name).sum())
        numeric_count = self.numbers.count() + number_count + quantity_count + invalid_count
        return bool(numeric_count >= max(word_count, 1))

    def parse_values(self, decimal_marks: set[str]) -> Array:
        """Return the column as floats. `decimal_marks` are those inferred for the whole table."""
        self.table.validate_cells(self.name)
        column = self.numbers
        if self.parsed_text is not None:
            column = column.fill_null(self._convert_text(self.parsed_text, decimal_marks))
        if not self.allow_missing and column.has_nulls():
            self.table.reject_rows(
                column.is_null(),
                f"{self.name} is empty. Write a number in every row, or remove the column if it "
                "is unused.",
            )
        values = column.to_numpy(writable=True)
        is_invalid = np.isinf(values) if self.allow_missing else ~np.isfinite(values)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise self.table.build_error(row, f"{self.name} is {values[row]}, not a finite number.")
        return values

    def _convert_text(self, parsed: pl.DataFrame, decimal_marks: set[str]) -> pl.Series:
        def reject_cells(is_invalid: pl.Expr, message: str) -> None:
            if len(cells := parsed.filter(is_invalid)["cell"]):
                row = self.text.is_in(cells.implode()).arg_true()[0]
                raise self.table.build_error(row, f"{self.name} is {self.text[row]!r}, {message}")

        point = pl.col("point")
        comma = pl.col("comma")
        unit = pl.col("unit")
        reject_cells(
            point.is_null() & comma.is_null(),
            "which is not a number. Write it in digits, or remove the column if it is unused.",
        )
        decimal_marks = numerals.infer_decimal_marks(parsed) or decimal_marks
        if len(decimal_marks) != 1:
            reject_cells(
                point.is_not_nan() & (point != comma),
                "in which the separator may mark decimals or thousands. Write thousands without "
                "a separator (1234), or decimals with a fourth digit (1.2340).",
            )
        value = pl.coalesce((comma, point) if decimal_marks == {"comma"} else (point, comma))
        # A currency symbol may be omitted in some rows, but "5 k" among unitless numbers is not 5.
        units = parsed.filter((value != 0) & unit.is_not_null())["unit"]
        has_omitted_unit = units.str.contains(r"\p{L}").any() and (
            parsed.select((unit.is_null() & (value != 0)).any()).item() or (self.numbers != 0).any()
        )
        if units.n_unique() > 1 or has_omitted_unit:
            reject_cells(unit.is_not_null(), "and other rows are not in that unit.")
        values = parsed.select(value).to_series()
        return self.text.replace_strict(
            parsed["cell"], values, default=None, return_dtype=pl.Float64
        )
