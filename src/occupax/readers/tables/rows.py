"""Separate a table's data rows from its annotations."""

import polars as pl

from occupax.readers.tables.raw_table import ROW_COLUMN

_TOTAL = r"(?i)^(grand |sub-?)?(total|sum)s?:?$"
_NUMBER = r"^[-+$(]?[\d.,]+\)?$"
_UNIT = r"^([(\[]\D*[)\]]|[-–%])$"


def select_data_rows(
    frame: pl.DataFrame, titles: dict[str, str], required: list[str]
) -> pl.DataFrame:
    """Drop empty rows, comments, a row of units, totals, footnotes and repeated headers.

    Any other incomplete row is kept, so that it is rejected later with its line number.
    """
    row_number = pl.col(ROW_COLUMN)
    is_incomplete = pl.any_horizontal(pl.col(required).is_null())
    text_columns = [name for name in required if not frame[name].dtype.is_numeric()]
    title_matches = [pl.col(name) == titles[name] for name in text_columns]
    is_header = pl.all_horizontal(title_matches) if len(title_matches) > 1 else pl.lit(False)
    is_first = row_number == (frame[ROW_COLUMN].first() or 0)
    last_complete_row = frame.select(row_number.filter(~is_incomplete).max()).item() or 0
    is_last = row_number == last_complete_row
    cells = pl.col(*titles)
    candidates = frame.filter(is_incomplete | is_header | is_first | is_last).select(
        ROW_COLUMN,
        cells.cast(pl.String).str.strip_chars().replace("", None),
        is_header.alias("#header"),
    )

    value_count = pl.sum_horizontal(cells.is_not_null())
    number_count = pl.sum_horizontal(cells.str.contains(_NUMBER))
    first_value = pl.coalesce(cells)
    has_only_units = pl.all_horizontal(cells.str.contains(_UNIT).fill_null(True))
    label_columns = [name for name in required if name in ("episode", "state", "action")]
    is_unlabelled = pl.all_horizontal(pl.col(label_columns).is_null())
    is_note = is_incomplete & (number_count == 0)
    is_comment = is_note & first_value.str.contains("^(#|//|```)")
    is_footnote = is_note & (row_number > last_complete_row) & (value_count == 1)
    is_unit_row = is_first & (number_count == 0) & (has_only_units | is_unlabelled)
    dropped_rows = candidates.filter(
        (value_count == 0) | pl.col("#header") | is_comment | is_footnote | is_unit_row
    )[ROW_COLUMN]

    is_total = first_value.str.contains(_TOTAL) & (
        is_incomplete | (is_last & (number_count == value_count - 1))
    )
    totals = candidates.filter(is_total).select(ROW_COLUMN, word=first_value)
    if len(totals) and text_columns:
        # "Total" may also be a state's label, as in a total loss.
        has_word = pl.any_horizontal(
            pl.col(text_columns).cast(pl.String).is_in(totals["word"].implode())
        )
        is_label = has_word & ~row_number.is_in(totals[ROW_COLUMN].implode())
        if not frame.select(is_label.any()).item():
            dropped_rows = pl.concat([dropped_rows, totals[ROW_COLUMN]])
    return frame.filter(~row_number.is_in(dropped_rows.implode())) if len(dropped_rows) else frame
