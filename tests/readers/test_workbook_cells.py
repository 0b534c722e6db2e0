"""Formulas, error cells and merged ranges in workbooks."""

import zipfile

import openpyxl
import pytest
import xlsxwriter

import occupax as ox

ROWS = [
    ["state", "action", "next_state", "probability", "reward", "cost", "terminated", "note"],
    ["new", "wait", "new", 0.75, 10, 2, False, "usual"],
    ["new", "wait", "worn", 0.25, 10, 2, False, "rare"],
    ["worn", "sell", "new", 0.5, 4, 30, True, "usual"],
    ["worn", "sell", "worn", 0.5, 4, 30, True, "usual"],
]
# The table is at C3:J7, so that sheet coordinates differ from those in the table.
COLUMNS = dict(zip(ROWS[0], "CDEFGHIJ", strict=True))


def write_with_xlsxwriter(path, cells, merged_ranges=()):
    """`cells` maps references to values, or to (formula, cached value)."""
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("notes").write("C4", "=1+1")
        sheet = book.add_worksheet("data")
        for index, row in enumerate(ROWS):
            sheet.write_row(index + 2, 2, row)
        for reference, value in merged_ranges:
            sheet.merge_range(reference, value, book.add_format())
        for reference, value in cells.items():
            if isinstance(value, tuple):
                sheet.write_formula(reference, value[0], None, value[1])
            else:
                sheet.write(reference, value)
    return path


def write_with_openpyxl(path, cells):
    book = openpyxl.Workbook()
    for row in [[], [], *([None, None, *row] for row in ROWS)]:
        book.active.append(row)
    for reference, value in cells.items():
        book.active[reference] = value
    book.save(path)
    return path


def assert_model_matches_rows(path):
    model = ox.read_model(path, "new")
    signals = {name: column.tolist() for name, column in model.signals.items()}
    assert signals == {"reward": [10, 10, 4, 4], "cost": [2, 2, 30, 30]}
    assert model.terminated.tolist() == [False, False, True, True]


@pytest.mark.parametrize("write", [write_with_xlsxwriter, write_with_openpyxl])
@pytest.mark.parametrize("name", ["next_state", "reward", "cost", "terminated"])
def test_read_model_rejects_uncalculated_formulas(tmp_path, write, name):
    cells = {f"{COLUMNS[name]}{row}": "=F4*2" for row in range(4, 8)}
    message = f"row 4: .*'{name}', cell {COLUMNS[name]}4 is a formula.*recalculate"
    with pytest.raises(ox.InputError, match=message):
        ox.read_model(write(tmp_path / "model.xlsx", cells), "new")


@pytest.mark.parametrize(
    ("write", "cells", "message"),
    [
        (write_with_openpyxl, {"I6": "#N/A"}, "cell I6 is the error #N/A.*recalculate"),
        (write_with_xlsxwriter, {"I6": ("=NA()", "#N/A")}, "cell I6 is the error #N/A"),
        (write_with_openpyxl, {"I6": "#N/A", "A1": "x", "XFD900000": "x"}, "cell I6 is the error"),
        (write_with_openpyxl, {f"{column}8": "=C7" for column in "CDEFGH"}, "cell C8 is a formula"),
        (write_with_openpyxl, {"H3": '="cost"'}, "in the header, cell H3 is a formula"),
    ],
)
def test_read_model_names_the_invalid_cell(tmp_path, write, cells, message):
    with pytest.raises(ox.InputError, match=message):
        ox.read_model(write(tmp_path / "model.xlsx", cells), "new")


@pytest.mark.parametrize("write", [write_with_xlsxwriter, write_with_openpyxl])
def test_read_model_ignores_formulas_outside_the_data(tmp_path, write):
    cells = {"C1": "=TODAY()", "J5": "=C5", "M5": "=1/0", "C8": "Total", "H8": "=SUM(H4:H7)"}
    assert_model_matches_rows(write(tmp_path / "model.xlsx", cells))


def test_read_model_uses_the_cached_values_of_a_calculated_workbook(tmp_path):
    path = write_with_xlsxwriter(tmp_path / "model.xlsx", {"H4": ("=1+1", 2), "I4": ("=1-1", 0)})
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, xml in parts.items():
            archive.writestr(name, xml.replace(b' fullCalcOnLoad="1"', b""))
    assert_model_matches_rows(path)


def test_read_demonstrations_rejects_formulas_only_in_columns_that_it_uses(tmp_path):
    path = tmp_path / "demos.xlsx"
    book = openpyxl.Workbook()
    book.active.append(["episode", "state", "reward", "done"])
    book.active.append([1, 1, "=B2", False])
    book.active.append([1, 0, "=B3", True])
    book.save(path)
    assert ox.read_demonstrations(path).terminated.tolist() == [True]
    book.active["D3"] = "=B2=0"
    book.save(path)
    with pytest.raises(ox.InputError, match="cell D3 is a formula"):
        ox.read_demonstrations(path)


@pytest.mark.parametrize("cells", [{}, {"XFD900000": "x"}])
def test_read_model_fills_merged_ranges(tmp_path, cells):
    merged_ranges = [("H4:H5", 2), ("H6:H7", 30), ("I6:I7", True), ("C4:C5", "new"), ("C1:J1", "A")]
    assert_model_matches_rows(write_with_xlsxwriter(tmp_path / "model.xlsx", cells, merged_ranges))
