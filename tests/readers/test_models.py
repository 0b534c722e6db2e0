"""`read_model` on CSV files and workbooks in many formats."""

import datetime
import re
import tracemalloc
import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from occupax.readers.tables import csv_files, sheet_limits
from tests.support.mutations import measure_accepted_fraction

HEADER = "state,action,next_state,probability,reward,spend,terminated"
BODY = """new,wait,new,0.875,0,0,false
new,wait,worn,0.125,-12.5,0,false
worn,wait,worn,0.75,-1000,0,false
worn,wait,closed,0.25,-25000.5,1200,true
worn,repair,new,1,-300,4250.75,false
"""
CLEAN = f"{HEADER}\n{BODY}"
ROWS = [line.split(",") for line in CLEAN.splitlines()]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SHORT_HEADER = "state,action,next_state,probability,reward\n"


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables [1]") / "model.csv"

    def read_text(text, start="uniform"):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return ox.read_model(path, start=start)

    return read_text


def assert_matches_clean_table(model):
    assert (model.states, model.actions) == (["new", "worn", "closed"], ["wait", "repair"])
    assert model.state.tolist() == [0, 0, 1, 1, 1]
    assert model.action.tolist() == [0, 0, 0, 0, 1]
    assert model.next_state.tolist() == [0, 1, 1, 2, 0]
    assert model.probability.tolist() == [0.875, 0.125, 0.75, 0.25, 1]
    assert model.terminated.tolist() == [False, False, False, True, False]
    assert {name: column.tolist() for name, column in model.signals.items()} == {
        "reward": [0, -12.5, -1000, -25000.5, -300],
        "spend": [0, 0, 0, 1200, 4250.75],
    }


def join_rows(rows, separator=","):
    return "\n".join(separator.join(row) for row in rows)


EQUIVALENT_TABLES = {
    "clean": CLEAN,
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": "sep=;\n" + GERMAN,
    "thousands points": GERMAN.replace("1000", "1.000").replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("25000", "25\u202f000").replace("1200", "1\xa0200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("-25000.5", '"-25,000.5"'),
    "accounts": CLEAN.replace("-300", "($300)").replace("-12.5", "−12.5").replace("1200", "$1200"),
    "percentages and fractions": CLEAN.replace("0.875", "87.5%").replace(",0.75", ",3/4"),
    "one unit": CLEAN.replace("1200", "1200 EUR").replace("4250.75", "4250.75 EUR"),
    "spaces and quotes": join_rows([[f'"{cell}"' for cell in row] for row in ROWS], ", "),
    "other titles": f"From,Action,Next State ,Prob.,REWARDS,Spend (EUR),Done\n{BODY}",
    "title above": f'The 5" bridge, 2020\n\nDetails,,,Values\n{CLEAN}',
    "units below": f"{HEADER}\n,,,-,EUR,EUR,\n{BODY}",
    "gaps and comments": CLEAN.replace("false\n", "false\n\n  \n,,,,,,\n# checked, twice\n"),
    "total and footnote": CLEAN + "Total,,,3,-26313,5450.75,\n\nSource: the survey\n",
    "commas to the sheet's edge": CLEAN.replace("\n", "," * 16_377 + "\n"),
    "header again": CLEAN.replace("true\n", f"true\n{HEADER}\n"),
    "index and notes": join_rows(
        [["", *ROWS[0], "Note"]] + [["7", *row, "ok"] for row in ROWS[1:]]
    ),
    "reversed columns": join_rows(row[::-1] for row in ROWS),
    "wrapped header": '"Current\nState",Action,"Next\r\nState",P,Reward,"Spend\n(EUR)",Done\n'
    + BODY,
    "accounting zeros": CLEAN.replace("0.875,0,0", "0.875, -   , $-   ").replace(",0,f", ",- €,f"),
    "other flags": CLEAN.replace("false", "").replace("true", "WAHR"),
    "full-width flags": CLEAN.replace("false", "０").replace("true", "１"),
    "merged cells": CLEAN.replace("new,wait,worn", ",,worn")
    .replace("worn,wait,closed", ",,closed")
    .replace("worn,repair", ",repair"),
}


@pytest.mark.parametrize("text", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_read_model_gives_the_same_model_for_equivalent_tables(read_text, text):
    assert_matches_clean_table(read_text(text))


INVALID_TABLES = {
    r"line 3: State 'a', action 'go': the probabilities add up to 1\.8": SHORT_HEADER
    + "b,go,a,1,0\na,go,a,0.45,0\na,go,b,0.9,0\na,go,a,0.45,0",
    "line 5: State 'worn', action 'wait': it leads to 'closed', which has no rows": CLEAN.replace(
        "true", "false"
    ),
    r"line 8 \(state 'worn', action 'wait'\): spend is '#REF!'": "Title\n\n"
    + CLEAN.replace("1200", "#REF!").replace("-12.5,0,false", "-12.5,0,false\n"),
    r"line 4 .*reward is 'x'": SHORT_HEADER + '"a\nb",go,c,1,0\nc,go,c,1,x',
    "line 5 .*spend is empty": CLEAN.replace("1200", ""),
    "line 6 .*reward is nan": CLEAN.replace("-300", "NaN"),
    "line 2: .*-0.5 is negative": SHORT_HEADER + "a,go,a,-0.5,0\na,go,a,1.5,0",
    "line 6 .*more cells than the header": CLEAN.replace("4250.75", "4250,75"),
    "line 2 .*'1.200', in which the separator": SHORT_HEADER.replace(",", ";") + "a;go;a;1;1.200",
    "line 2 .*'1,200', in which the separator": SHORT_HEADER + 'a,go,a,1,"1,200"',
    "line 5 .*'1.2 k', and other rows are not in that unit": CLEAN.replace("1200", "1.2 k"),
    "line 6: the state 'Worn' is spelt 'worn'": CLEAN.replace("worn,repair", "Worn,repair"),
    "line 3: the action 'wait.' is spelt": CLEAN.replace("new,wait,worn", "new,wait.,worn"),
    "line 4 .*state is empty": CLEAN.replace("worn,wait,worn", ",wait,worn"),
    "line 5 .*terminated is 'maybe'": CLEAN.replace("true", "maybe"),
    "line 6: a quote mark": CLEAN.replace("repair", '"repair'),
    "'probablity'. If it is 'probability'": CLEAN.replace("probability", "probablity"),
    "line 2 .*several outcomes, and there is no column": CLEAN.replace("probability", "share"),
    "no column 'action'. Is 'acton'": CLEAN.replace("action", "acton"),
    "no column 'state'. It has 'Grade, action": CLEAN.replace("state,a", "Grade,a"),
    "'termnated'. If it is 'terminated'": CLEAN.replace("terminated", "termnated"),
    "two columns for 'reward'": CLEAN.replace("spend", "Reward"),
    "no header": BODY,
    "no data rows": HEADER,
    "is empty": "",
    "line 4 .*reward is 'y'": SHORT_HEADER.replace("reward", '"reward\n(EUR)"')
    + "a,go,a,1,0\nb,go,a,1,y",
    "line 2 .*cost is '5k'": "state,action,to,cost\na,go,a,5k\na,fix,a,120k",
    "line 3 .*cost is '.1.2M'": "state,action,to,cost\na,go,a,0\na,fix,a,$1.2M\na,buy,a,$3M",
    "line 2 .*fuel is '5kg'": "state,action,to,fuel\na,go,a,5kg\na,fix,a,12kg",
    "line 3 .*cost is '-'": "state,action,to,cost\na,go,a,5\na,fix,a,-\na,buy,a,-",
    "line 2 .*cost is '#REF!'": "state,action,to,cost\na,go,a,#REF!",
    "line 5 .*next_state is the spreadsheet error #N/A": CLEAN.replace("closed", "#N/A"),
    "not UTF-8 text.*encoding='cp1252'": CLEAN.replace("new", "neuf é").encode("cp1252"),
    "damaged": b"PK\x03\x04 cut off",
}


@pytest.mark.parametrize(
    ("message", "text"), INVALID_TABLES.items(), ids=range(len(INVALID_TABLES))
)
def test_read_model_reports_the_location_and_cause(read_text, message, text):
    with pytest.raises(ox.InputError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("cell", "count", "correction"),
    [(repr(1 / 9), 9, 0), (repr(float(np.float32(1 / 3))), 3, 3e-8), ("0.333", 3, 1e-3)],
)
def test_read_model_renormalizes_rounded_probabilities(read_text, cell, count, correction):
    model = read_text(SHORT_HEADER + f"a,go,a,{cell},1\n" * count)
    np.testing.assert_allclose(model.probability, 1 / count, rtol=1e-14)
    assert model.correction == pytest.approx(correction, rel=0.01, abs=1e-15)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["5", "6.0", "7"], range(5, 8)),
        (["2", "0", "1"], [2, 0, 1]),
        (["10000000001", "10000000002"], [10**10 + 1, 10**10 + 2]),
        (["900000000", "3"], [900_000_000, 3]),
        (["007", "7", "1.10", "1.1"], ["007", "7", "1.10", "1.1"]),
        (["NA", "null", "AA", "Aa", "total"], ["NA", "null", "AA", "Aa", "total"]),
        (["cafe\u0301", " b\xa0c "], ["café", "b c"]),
    ],
)
def test_read_model_preserves_labels(read_text, cells, labels):
    model = read_text(
        SHORT_HEADER + "".join(f"{label},go,{label},1,0\n" for label in cells), str(labels[1])
    )
    assert model.states.names == labels
    assert model.start[1] == 1


@pytest.mark.parametrize("last_label", ["007", "+7", "-07", "7b"])
def test_read_model_keeps_a_string_label_beyond_the_sampled_rows(read_text, last_label):
    model = read_text(
        SHORT_HEADER + "".join(f"{label},go,{label},1,0\n" for label in [*range(300), last_label])
    )
    assert model.states == [*map(str, range(300)), last_label]


def test_read_model_parses_separators_beyond_the_sampled_rows(read_text):
    first_rows = "state;action;next_state;reward;cost\n" + "".join(
        f"{i};a;0;0,5;3\n" for i in range(300)
    )
    for reward, cost in [("1.200", "4"), ("1200", "4,0")]:
        signals = read_text(f"{first_rows}300;a;0;{reward};{cost}").signals
        assert (signals["reward"][[0, -1]].tolist(), signals["cost"][-1]) == ([0.5, 1200], 4)
    assert read_text(first_rows.replace(";3\n", ";3.000 €\n")).signals["cost"][0] == 3000


def test_read_model_accepts_deterministic_transitions_without_probabilities(read_text):
    model = read_text("From,Action,To\nhall,east,shop\nshop,west,hall\nshop,wait,shop")
    assert (model.next_state.tolist(), model.probability.tolist()) == ([1, 0, 1], [1, 1, 1])


def test_read_model_requires_a_valid_start(read_text):
    assert read_text(CLEAN, {"new": 0.25, "worn": 0.75}).start.tolist() == [0.25, 0.75, 0]
    assert read_text(CLEAN, "uniform").start.tolist() == [0.5, 0.5, 0]
    for start, message in [(None, "such as 'new'"), ("nwe", "mean 'new'"), ("closed", "no action")]:
        with pytest.raises(ox.InputError, match=message):
            read_text(CLEAN, start)


def test_read_model_ignores_identifier_and_date_columns(read_text):
    text = "state,action,to,reward,id,checked\na,go,a,1,5A,01.02.2020\na,fix,a,2,5C,03.02.2020"
    assert list(read_text(text).signals) == ["reward"]


def test_read_model_fills_a_signal_merged_with_the_action(read_text):
    text = "state,action,to,p,cost\na,go,a,0.5,7\n,,b,0.5,\nb,go,a,0.5,9\n,,b,0.5,"
    assert read_text(text).signals["cost"].tolist() == [7, 7, 9, 9]
    with pytest.raises(ox.InputError, match=r"line 3 .*cost is empty"):
        read_text(text + "0")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8"])
def test_read_model_decodes_with_encoding(tmp_path, encoding):
    path = tmp_path / "model.csv"
    path.write_text("état €\nstate;action;to;reward\nusé;aller;usé;2,5 €", encoding)
    model = ox.read_model(path, "usé", encoding=encoding)
    assert (model.states, model.signals["reward"].tolist()) == (["usé"], [2.5])
    with pytest.raises(ox.InputError, match="Unknown encoding 'ansi-1'"):
        ox.read_model(path, "usé", encoding="ansi-1")


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "d-mmm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number + 2, 1, row)
    return path


def build_typed_rows():
    return [ROWS[0]] + [[*r[:3], *map(float, r[3:6]), r[6] == "true"] for r in ROWS[1:]]


def test_read_model_gives_the_same_model_for_a_workbook(tmp_path):
    rows = build_typed_rows()
    rows[4][4:6] = "-25.000,5", "1.200"  # Pasted as text, beside numeric cells such as 0.875.
    path = write_workbook(tmp_path / "m.xlsx", notes=[["Read me"]], data=[["Title"], *rows])
    assert_matches_clean_table(ox.read_model(path, start="new"))


def test_read_model_preserves_workbook_precision(tmp_path):
    rows = [ROWS[0][:5], [1, "go", 1, 1, 1e-12 / 3]]
    model = ox.read_model(write_workbook(tmp_path / "m.xlsx", data=rows), start=1)
    assert model.signals["reward"][0] == pytest.approx(1e-12 / 3, rel=1e-15, abs=0)


def test_read_model_rejects_a_fraction_converted_to_a_date(tmp_path):
    rows = build_typed_rows()
    rows[4][3] = datetime.date(2020, 1, 4)
    with pytest.raises(ox.InputError, match=r"sheet 'data', row 7 .*probability is '2020-01-04"):
        ox.read_model(write_workbook(tmp_path / "m.xlsx", data=rows), start="new")


def test_read_model_requires_sheet_if_several_sheets_match(tmp_path):
    path = write_workbook(tmp_path / "m.xlsx", old=build_typed_rows()[:2], new=build_typed_rows())
    with pytest.raises(ox.InputError, match="sheets old, new"):
        ox.read_model(path, start="new")
    assert_matches_clean_table(ox.read_model(path, start="new", sheet="new"))


def test_read_model_rejects_oversized_files_before_loading(tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2_100_000_000)
    with pytest.raises(ox.InputError, match="2,100 MB; the maximum is 2,000 MB"):
        ox.read_model(tmp_path / "big.csv", start=0)
    monkeypatch.setattr(csv_files, "MAX_CELLS", 34)
    (tmp_path / "big.csv").write_text(CLEAN)
    with pytest.raises(ox.InputError, match="5 rows; with 7 columns the maximum is 4"):
        ox.read_model(tmp_path / "big.csv", start=0)
    (tmp_path / "big.csv").write_text(HEADER + "".join(f",c{i}" for i in range(4_994)))
    with pytest.raises(ox.InputError, match="5,001 columns"):
        ox.read_model(tmp_path / "big.csv", start=0)
    monkeypatch.setattr(sheet_limits, "MAX_WORKBOOK_BYTES", 1_000_000)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(2_000_000))
    with pytest.raises(ox.InputError, match=r"Uncompressed, big\.xlsx is 2 MB"):
        ox.read_model(tmp_path / "big.xlsx", start=0)


def write_workbook_with_stray_cells(path, cells, has_dimension):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(build_typed_rows()):
            sheet.write_row(number, 2, row)
        book.add_worksheet("empty")
        for cell in cells:
            sheet.write(cell, "x")
        sheet.write_blank("XFD1048576", None, book.add_format({"bold": True}))
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, xml in parts.items():
            archive.writestr(name, xml if has_dimension else re.sub(rb"<dimension.*?>", b"", xml))
    return path


@pytest.mark.parametrize("has_dimension", [True, False])
def test_read_model_compacts_sparse_sheets(tmp_path, has_dimension, monkeypatch):
    path = write_workbook_with_stray_cells(
        tmp_path / "m.xlsx", ["XFD1048575", "AB3", "C900000"], has_dimension
    )
    assert_matches_clean_table(ox.read_model(path, start="new"))
    write_workbook_with_stray_cells(path, ["C700000", "D700000"], has_dimension)
    with pytest.raises(ox.InputError, match=r"row 700000 .*next_state is empty"):
        ox.read_model(path, start="new")
    monkeypatch.setattr(sheet_limits, "MAX_CELLS", 55)
    with pytest.raises(ox.InputError, match="7 rows of 8 columns; the maximum is 55"):
        ox.read_model(path, start="new")


def test_read_model_memory_is_linear_in_the_row_count(tmp_path):
    state = np.random.default_rng(0).permutation(50_000)
    columns = {"state": state, "action": "go", "next_state": np.roll(state, 1), "probability": 1}
    pl.DataFrame(columns).write_csv(tmp_path / "ring.csv")
    ox.read_model(tmp_path / "ring.csv", start="uniform")  # Exclude imports from the peak.
    tracemalloc.start()
    model = ox.read_model(tmp_path / "ring.csv", start="uniform")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * len(state)
    assert (np.array(model.states.names)[model.next_state] == np.roll(state, 1)).all()


NUMBER_FORMATTERS = [
    lambda x: f"{x:.2f}",
    lambda x: f"{x:,.2f}",
    lambda x: f"{x:,.2f}".replace(",", "'"),
    lambda x: f"{x:,.2f}".translate(str.maketrans(",.", ".,")),
    lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", " ,")),
    lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}",
    lambda x: f"{x:.12E}".replace(".", ","),
]


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from(NUMBER_FORMATTERS))
def test_read_model_round_trips_localized_numbers(read_text, cents, format_number):
    rows = [f"s{i};go;s0;1;{format_number(amount / 100)}\n" for i, amount in enumerate(cents)]
    model = read_text(SHORT_HEADER.replace(",", ";") + "".join(rows))
    assert model.signals["reward"].tolist() == [amount / 100 for amount in cents]


FRAGMENTS = [
    *',;\n\r"\t .-#%()0/\0é',
    "",
    "1",
    "NA",
    "state",
    "Total",
    "1,5",
    "1e999",
    "(1)",
    "\n\n",
]


def test_read_model_returns_a_valid_model_or_an_input_error(read_text):
    def check_model(text):
        model = read_text(text)
        np.testing.assert_allclose(np.bincount(model.pair, model.probability)[model.pair], 1)

    texts = [
        CLEAN,
        GERMAN,
        EQUIVALENT_TABLES["gaps and comments"],
        EQUIVALENT_TABLES["title above"],
    ]
    assert 0.05 <= measure_accepted_fraction(check_model, texts, FRAGMENTS, max_examples=120) < 1
