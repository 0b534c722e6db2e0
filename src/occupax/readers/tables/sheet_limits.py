"""Bound a workbook's memory use.

fastexcel allocates a sheet's whole bounding box, so one distant cell could exhaust the memory.
"""

import io
import itertools
import re
import string
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from occupax._support.errors import InputError
from occupax.readers.paths import validate_uncompressed_size

MAX_WORKBOOK_BYTES = 1_000_000_000
MAX_CELLS = 30_000_000
# A bounding box with at most this many cells is loaded without compaction, however sparse it is.
_SMALL_SHEET_CELLS = 1_000_000
# A cell with a value takes more bytes of XML than this, and one with only a format takes fewer.
_MIN_VALUE_CELL_BYTES = 28
_VALUE_CELL = re.compile(rb' r="([A-Z]{1,3})(\d+)(?="[^>/]*><[^/])')
_CELL_WITHOUT_REFERENCE = re.compile(rb"<(\w+:)?c(?![^>]* r=)[ >/]")
_COLUMN_LETTERS = [
    "".join(letters).encode()
    for length in (1, 2, 3)
    for letters in itertools.product(string.ascii_uppercase, repeat=length)
]
COLUMN_NUMBERS = {letters: number for number, letters in enumerate(_COLUMN_LETTERS, 1)}


@dataclass(frozen=True)
class CompactWorkbook:
    """A workbook's bytes, with the original numbers of the rows and columns if any were removed."""

    contents: bytes
    rows: list[int] = field(default_factory=list)
    columns: dict[str, list[int]] = field(default_factory=dict)
    """By the name of each compacted sheet's part in the archive."""


class _UsedRange(NamedTuple):
    """The sorted numbers of the columns and rows with values; for a dense sheet, only the last."""

    columns: list[int]
    rows: list[int]


def compact_workbook(path: Path) -> CompactWorkbook:
    """Read the file, removing the empty rows and columns of its sparse sheets."""
    if not zipfile.is_zipfile(path):
        return CompactWorkbook(path.read_bytes())
    validate_uncompressed_size(path, MAX_WORKBOOK_BYTES)
    with zipfile.ZipFile(path) as archive:
        used_ranges = {
            member: _find_used_range(archive, member)
            for member in archive.infolist()
            if re.match(r"xl/worksheets/[^/]+$", member.filename)
        }
        sparse_ranges = {
            sheet: used
            for sheet, used in used_ranges.items()
            if not _is_dense(sheet, used.columns[-1], used.rows[-1])
        }
        if not sparse_ranges:
            return CompactWorkbook(path.read_bytes())
        # All sheets share one row numbering, which is the identity on the rows of dense sheets.
        kept_rows = (
            used.rows if sheet in sparse_ranges else range(1, used.rows[-1] + 1)
            for sheet, used in used_ranges.items()
        )
        rows = sorted(set().union(*kept_rows))
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as compacted:
            for member in archive.infolist():
                xml = archive.read(member)
                if member in sparse_ranges:
                    xml = _renumber_cells(xml, sparse_ranges[member], rows)
                compacted.writestr(member.filename, xml)
    columns = {sheet.filename: used.columns for sheet, used in sparse_ranges.items()}
    return CompactWorkbook(buffer.getvalue(), rows, columns)


def _is_dense(sheet: zipfile.ZipInfo, width: int, height: int) -> bool:
    return width * height <= min(max(sheet.file_size // 8, _SMALL_SHEET_CELLS), MAX_CELLS)


def _find_used_range(archive: zipfile.ZipFile, sheet: zipfile.ZipInfo) -> _UsedRange:
    with archive.open(sheet) as file:
        # The declared range may be missing, and includes cells that have only a format.
        last_cell = re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d+)"', file.read(10_000))
    if last_cell:
        width = COLUMN_NUMBERS[last_cell[1]]
        height = int(last_cell[2])
        if sheet.file_size > _MIN_VALUE_CELL_BYTES * width * height:
            _validate_cell_count(width, height)
        if _is_dense(sheet, width, height):
            return _UsedRange([width], [height])
    columns = {b"A"}
    rows = {b"1"}
    for cell in _VALUE_CELL.finditer(archive.read(sheet)):
        columns.add(cell[1])
        rows.add(cell[2])
    return _UsedRange(sorted(map(COLUMN_NUMBERS.__getitem__, columns)), sorted(map(int, rows)))


def _renumber_cells(xml: bytes, used: _UsedRange, rows: list[int]) -> bytes:
    """Rewrite the cell references so that `used.columns` and `rows` become consecutive."""
    # Such a cell is located relative to its predecessor, so no cell can be moved.
    if _CELL_WITHOUT_REFERENCE.search(xml):
        raise InputError("The workbook has a cell far outside the table. Delete it, or use CSV.")
    _validate_cell_count(len(used.columns), rows.index(used.rows[-1]) + 1)
    new_letters = {
        _COLUMN_LETTERS[old - 1]: new
        for old, new in zip(used.columns, _COLUMN_LETTERS, strict=False)
    }
    new_rows = {old: new for new, old in enumerate(rows, 1)}
    return _VALUE_CELL.sub(
        lambda cell: b' r="%b%d' % (new_letters[cell[1]], new_rows[int(cell[2])]), xml
    )


def _validate_cell_count(width: int, height: int) -> None:
    if width * height > MAX_CELLS:
        raise InputError(
            f"A sheet of the workbook uses {height:,} rows of {width:,} columns; the maximum is "
            f"{MAX_CELLS:,} cells. Save it as CSV."
        )
