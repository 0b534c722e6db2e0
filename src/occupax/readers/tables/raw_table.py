"""The unparsed cells below a table's header."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl

ROW_COLUMN = "#row"
"""The column of row numbers, counted from 1 as in a spreadsheet."""

OVERFLOW_COLUMN = "#overflow"
"""The Boolean column that marks rows with a value to the right of the header's last column."""


@dataclass(frozen=True)
class RawTable:
    source: str
    """The file, and the sheet if there is one, for error messages."""
    titles: dict[str, str]
    """Each column's title in the file, by column name."""
    cells: pl.DataFrame
    """String, categorical or numeric columns. A workbook's numeric values are in "#" + name."""
    separator: str | None = None
    has_decimal_comma: bool = False
    """Whether the numeric columns were written with a decimal comma."""
    invalid_cells: dict[str, dict[int, str]] = field(default_factory=dict)
    """By column name and row number, the error message for a workbook's cell without a value."""
    merged_ranges: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """By column name, the first and last row number of each of a workbook's merged ranges."""


def make_categorical_dtype() -> pl.Categorical:
    """Make a dtype with private categories: codes start at zero and are freed with the table."""
    return pl.Categorical(pl.Categories.random())


def collect_nonempty_rows(
    cells: pl.LazyFrame, names: Iterable[str], first_row_number: int
) -> pl.DataFrame:
    """Collect the rows with a value in any of `names`. Streaming keeps the rest out of memory."""
    is_nonempty = pl.any_horizontal(pl.col(*names).is_not_null())
    numbered = cells.with_row_index(ROW_COLUMN, first_row_number)
    return numbered.filter(is_nonempty).collect(engine="streaming")
