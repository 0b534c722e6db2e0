"""Read what fastexcel omits from an xlsx sheet: merged ranges, errors and stale formulas."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from occupax.readers.tables.sheet_limits import COLUMN_NUMBERS

_WORKBOOK = "xl/workbook.xml"
_MERGED_RANGE = re.compile(rb"mergeCell\s+ref=[\"']([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)")
_FORMULA_WITHOUT_VALUE = re.compile(rb"</(\w+:)?f>(?!<(\w+:)?v>[^<])")
_RECALCULATE = (
    "recalculate the workbook and save it (in Excel, open it; in LibreOffice, use Recalculate Hard)"
)


@dataclass(frozen=True)
class SheetDetails:
    """Rows and columns are numbered from 1."""

    part_name: str = ""
    invalid_cells: list[tuple[int, int, str]] = field(default_factory=list)
    """The column, row and error message of element cell without a usable value."""
    merged_ranges: list[tuple[int, int, int]] = field(default_factory=list)
    """The first column, first row and last row of element merged range."""


def read_sheet_details(path: Path, sheet: str) -> SheetDetails:
    """Read the details of `sheet`. They are empty for formats other than xlsx."""
    if not zipfile.is_zipfile(path):
        return SheetDetails()
    with zipfile.ZipFile(path) as archive:
        if _WORKBOOK not in archive.namelist():
            return SheetDetails()
        workbook = ElementTree.fromstring(archive.read(_WORKBOOK))
        part_name = _find_part_name(archive, workbook, sheet)
        xml = archive.read(part_name)
    # Libraries that write formulas store 0 as their value, and ask the application to calculate.
    is_stale = any(
        settings.get("fullCalcOnLoad") in ("1", "true")
        or settings.get("calcOnSave") in ("0", "false")
        for settings in workbook.iterfind("{*}calcPr")
    )
    has_formulas = b"</f>" in xml or b":f>" in xml
    # Parsing in Python is several times slower than reading the sheet, so skip it if possible.
    needs_parsing = b't="e"' in xml or (
        has_formulas and (is_stale or _FORMULA_WITHOUT_VALUE.search(xml))
    )
    merged_ranges = [
        (COLUMN_NUMBERS[letters], int(first_row), int(last_row))
        for letters, first_row, last_row in _MERGED_RANGE.findall(xml)
    ]
    invalid_cells = list(_find_invalid_cells(xml, is_stale)) if needs_parsing else []
    return SheetDetails(part_name, invalid_cells, merged_ranges)


def _find_part_name(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet: str) -> str:
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    entry = next(
        element for element in workbook.iterfind(".//{*}sheet") if element.get("name") == sheet
    )
    identifier = next(value for key, value in entry.items() if key.endswith("}id"))
    return posixpath.normpath(posixpath.join("/xl", targets[identifier])).lstrip("/")


def _find_invalid_cells(xml: bytes, is_stale: bool) -> Iterator[tuple[int, int, str]]:
    row_number = 0
    for _, row in ElementTree.iterparse(io.BytesIO(xml)):
        if row.tag.rpartition("}")[2] != "row":
            continue
        # A row or cell without a reference follows the one before it.
        row_number = int(row.get("r", row_number + 1))
        column_number = 0
        for cell in row:
            letters = cell.get("r", "").rstrip("0123456789")
            column_number = COLUMN_NUMBERS.get(letters.encode(), column_number + 1)
            if message := _describe_cell_error(cell, is_stale):
                reference = cell.get("r", f"R{row_number}C{column_number}")
                yield column_number, row_number, f"cell {reference} {message}"
        row.clear()


def _describe_cell_error(cell: ElementTree.Element, is_stale: bool) -> str | None:
    value = cell.findtext("{*}v")
    if cell.get("t") == "e":
        return f"is the error {value}. Correct it, then {_RECALCULATE}."
    if cell.find("{*}f") is None or cell.find("{*}is") is not None:
        return None
    is_empty_text = value == "" and cell.get("t") == "str" and not is_stale
    if (not value and not is_empty_text) or (is_stale and value in ("0", "0.0")):
        return f"is a formula that has not been calculated. Write its value, or {_RECALCULATE}."
    return None
