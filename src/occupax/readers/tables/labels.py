"""Encode a table's label columns as integer codes, in order of first appearance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from occupax._support.errors import InputError
from occupax.envs.tabular.from_rows import compact_labels
from occupax.pytrees import Array
from occupax.readers.tables.numerals import MISSING_MARKERS, SPREADSHEET_ERROR
from occupax.readers.tables.raw_table import make_categorical_dtype
from occupax.readers.tables.table import ParsedTable

EMPTY_CODE = -1


@dataclass(frozen=True)
class EncodedLabels:
    labels: pl.Series
    """The distinct labels: integers if all of them are integers, otherwise strings."""
    codes: list[Array]
    """For each column, each row's index into `labels`, or `EMPTY_CODE`."""

    @property
    def names(self) -> Sequence[Any]:
        labels = self.labels
        return compact_labels(labels.to_numpy()) if labels.dtype.is_integer() else labels.to_list()


def encode_labels(table: ParsedTable, *names: str) -> EncodedLabels:
    """Encode the columns `names` jointly, after normalising Unicode and whitespace."""
    table.validate_cells(*names)
    raw_labels, codes = _factorize_cells(table.cells[list(names)])
    if raw_labels.dtype.is_integer():
        return EncodedLabels(raw_labels, codes)
    normalized = _normalize_labels(raw_labels.cast(pl.String))
    labels = normalized.drop_nulls().unique(maintain_order=True)
    if len(labels) < len(normalized):
        _, (merged_codes,) = _factorize_cells(normalized.to_frame())
        merged_codes = np.append(merged_codes, np.int32(EMPTY_CODE))
        codes = [merged_codes[column_codes] for column_codes in codes]
    if labels.dtype == pl.String:
        for index in labels.str.contains(SPREADSHEET_ERROR).arg_true().head(1):
            for name, column_codes in zip(names, codes, strict=True):
                message = f"{name} is the spreadsheet error {labels[index]}."
                table.reject_rows(column_codes == index, message)
    return EncodedLabels(labels, codes)


def _factorize_cells(cells: pl.DataFrame) -> tuple[pl.Series, list[Array]]:
    """Return the distinct values in order of first appearance, and each column's codes."""
    # Categorical codes and small integers index a lookup table directly.
    dtype, *other_dtypes = set(cells.dtypes)
    has_small_integers = (
        dtype == pl.Int32 and not other_dtypes and (cells.max() < 4 * len(cells)).to_numpy().all()
    )
    if not has_small_integers and (other_dtypes or not isinstance(dtype, pl.Categorical)):
        cells = cells.cast(pl.String).cast(make_categorical_dtype())
    column_keys = [
        column.to_physical().cast(pl.Int32).fill_null(EMPTY_CODE).to_numpy() for column in cells
    ]
    code_by_key = np.full(max(keys.max() for keys in column_keys) + 2, EMPTY_CODE, np.int32)
    labels = cells.to_series().clear()
    for column, keys in zip(cells, column_keys, strict=True):
        if len(labels):
            is_candidate = code_by_key.take(keys) < 0
        else:
            # Equal labels are usually adjacent, so only the first of each run is examined.
            is_candidate = np.append(True, keys[1:] != keys[:-1])
        new_labels = column.filter(is_candidate).drop_nulls().unique(maintain_order=True)
        code_by_key[new_labels.to_physical().to_numpy()] = len(labels) + np.arange(len(new_labels))
        labels = pl.concat([labels, new_labels])
    return labels, [code_by_key.take(keys) for keys in column_keys]


def _normalize_labels(labels: pl.Series) -> pl.Series:
    if has_special_characters := labels.str.contains(r"[^!-~]").any():
        labels = (
            # The CSV parser keeps a cell's quotes if a space follows the separator.
            labels.str.replace(r'^\s+"(.*)"\s*$', "${1}")
            .str.normalize("NFC")
            .str.replace_all(r"[\x00\u200b\ufeff]", "")
            .str.replace_all(r"\s+", " ")
            .str.strip_chars()
        )
    labels = labels.replace("", None)
    if not labels.head(100).str.contains(r"\d").any():
        return labels
    # Among numbers, NA is R's missing value. Among strings it may be a label.
    numbers = labels.str.normalize("NFKC") if has_special_characters else labels
    numbers = numbers.set(numbers.is_in(MISSING_MARKERS), None)
    # 007 stays a string, whereas 7.0 is the integer 7 as written from a float column.
    if numbers.str.contains(r"^(0|-?[1-9][0-9]{0,17})([.,]0{1,2})?$").all():
        return numbers.str.replace(r"[.,]0+$", "").cast(pl.Int64)
    return numbers if numbers.str.contains(r"^[-+.,\deE]+$").all() else labels


def find_near_duplicates(encoded: EncodedLabels) -> list[list[int]]:
    """Group the codes of labels that differ only in case, width, spacing or a final period."""
    labels = encoded.labels
    if labels.dtype != pl.String or not labels.str.contains(r"[^a-z0-9_]").any():
        return []
    keys = labels.str.normalize("NFKC").str.to_lowercase().str.replace_all(" ", "_")
    frame = keys.str.strip_chars_end(".").to_frame("key").with_row_index()
    groups = frame.filter(pl.col("key").is_duplicated()).group_by("key", maintain_order=True)
    return groups.agg("index")["index"].to_list()


def build_spelling_error(
    table: ParsedTable, encoded: EncodedLabels, quantity: str, rare_code: int, common_code: int
) -> InputError:
    """Build the error for two labels that are probably spellings of one state, action or group."""

    def find_first_row(code: int) -> int:
        return int(np.any([codes == code for codes in encoded.codes], axis=0).argmax())

    return table.build_error(
        find_first_row(rare_code),
        f"the {quantity} {encoded.labels[rare_code]!r} is spelt {encoded.labels[common_code]!r} in "
        f"{table.locate_row(find_first_row(common_code))}. Use one spelling, or more distinct "
        "labels.",
        include_labels=False,
    )
