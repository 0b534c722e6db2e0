"""The rows of an episode are ordered by their step, time, date or year."""

import datetime

import numpy as np
import pytest
import xlsxwriter

import occupax as ox

DATES = [
    datetime.datetime(1999, 12, 31),
    datetime.datetime(2019, 4, 2),
    datetime.datetime(2019, 10, 1),
    datetime.datetime(2020, 2, 15),
]
DATE_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d%m%Y", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y", "%m/%d/%Y"),
    *("%d.%m.%y", "%m/%d/%y %I:%M %p", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%d%b%Y"),
    *("%Y-%m", "%m/%Y", "%m.%Y", "%b %Y", "%b-%y"),
]
ASCENDING = {
    **{spec: [date.strftime(spec) for date in DATES] for spec in DATE_FORMATS},
    "years with a gap": ["2015", "2016", "2017", "2020"],
    "fiscal years": ["2018/19", "2019/20", "2020/21", "2021/22"],
    "quarters": ["Q4 2018", "Q1 2019", "Q3 2019", "Q2 2020"],
    "weeks": ["2019-W9", "2019-W10", "2019-W52", "2020-W1"],
    "numbered periods": ["Year 2", "Year 9", "Year 10", "Year 11"],
    "decimals": ["0.5", "2.25", "10", "11.5"],
    "ordinals": ["1st May 2020", "2nd May 2020", "10th May 2020", "3rd June 2020"],
    "same order either way": ["01/02/2018", "03/01/2019", "02/04/2020", "01/01/2021"],
    "half days": [
        f"2020-01-01 {clock}" for clock in ("12:30 AM", "9:00 AM", "12:10 PM", "1:00 PM")
    ],
    "offsets": [f"2020-10-25T02:{end}" for end in ("10+02:00", "50+02:00", "05+01:00", "00-03:00")],
    "durations": ["0 days 00:00:01.5", "0 days 23:00:00", "2 days 01:00:00", "10 days 00:00:00"],
}


def read_states(path):
    return [np.asarray(episode.observations).tolist() for episode in ox.read_demonstrations(path)]


def write_table(directory, title, times, order=None):
    """A table of one episode in which each state is the index of its time."""
    order = range(len(times)) if order is None else order
    rows = "".join(f'a,"{times[index]}",{index},0\n' for index in order)
    path = directory / "demos.csv"
    path.write_text(f"episode,{title},state,action\n{rows}")
    return path


@pytest.mark.parametrize("times", ASCENDING.values(), ids=ASCENDING)
def test_read_demonstrations_sorts_rows_by_time(tmp_path, times):
    path = write_table(tmp_path, "time", times, [3, 1, 2, 0])
    assert read_states(path) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("title", ["time", "Year", "date", "timestamp"])
def test_read_demonstrations_recognises_time_column_titles(tmp_path, title):
    path = write_table(tmp_path, title, [2016, 2017, 2018, 2021], [3, 2, 1, 0])
    assert read_states(path) == [[0, 1, 2, 3]]


def test_read_demonstrations_adds_time_of_day_to_date(tmp_path):
    times = ['2020-01-01","23:00', '2020-01-02","1:00', '2020-01-02","10:00']
    assert read_states(write_table(tmp_path, "date,time", times, [2, 1, 0])) == [[0, 1, 2]]


@pytest.mark.parametrize(
    "times", [["9:00", "10:00", "10:00:01"], ["2020-01-01", "2020-01-01", "2020-03-01"]]
)
def test_read_demonstrations_keeps_rows_that_ascend(tmp_path, times):
    assert read_states(write_table(tmp_path, "time", times)) == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2020", "02/01/2020"], "line 2 .*'01/02/2020'.*day first or month first"),
        (["13/01/2020", "01/14/2020"], "line 3 .*'01/14/2020'.*format of the other rows"),
        (["2020-01-01", "soon"], "line 3 .*time is 'soon'"),
        (["1/2", "1/3"], "line 2 .*time is '1/2'"),
        (["2020-01-01", ""], "line 3 .*time is ('', which|empty)"),
        (["23:59", "00:01"], "may have passed midnight"),
        (["2020-03-01", "2020-01-01", "2020-01-01"], "line 3 .*another row at this time"),
    ],
)
def test_read_demonstrations_rejects_an_ambiguous_order(tmp_path, times, message):
    with pytest.raises(ox.InputError, match=message):
        ox.read_demonstrations(write_table(tmp_path, "time", times))


def test_read_demonstrations_never_sorts_by_a_number_beside_a_date(tmp_path):
    times = ['2020-01-01","2300', '2020-01-02","930']
    with pytest.raises(ox.InputError, match="a duration or a time of day within date"):
        ox.read_demonstrations(write_table(tmp_path, "date,time", times))


def test_read_demonstrations_rejects_a_reused_name_under_a_constant_date(tmp_path):
    (tmp_path / "demos.csv").write_text("episode,year,state\n1,2020,0\n2,2020,0\n1,2020,0")
    with pytest.raises(ox.InputError, match="rows are not contiguous"):
        ox.read_demonstrations(tmp_path / "demos.csv")


def test_read_demonstrations_sorts_workbook_dates(tmp_path):
    path = tmp_path / "demos.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["episode", "time", "state"])
        for index, date in enumerate(DATES):
            sheet.write_row(len(DATES) - index, 0, ["a", date, index])
    assert read_states(path) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("dtype", ["datetime64[D]", "datetime64[s]", str])
def test_read_demonstrations_sorts_npz_dates(tmp_path, dtype):
    path = tmp_path / "demos.npz"
    arrays = {"obs": [3, 2, 1, 0], "time": np.array(DATES[::-1], dtype)}
    np.savez(path, **arrays, episode=[0] * 4)
    assert read_states(path) == [[0, 1, 2, 3]]
    for layout in ({"lengths": [4]}, {"done": [0, 0, 0, 1]}):
        np.savez(path, **arrays, **layout)
        with pytest.raises(ox.InputError, match="time decreases"):
            ox.read_demonstrations(path)
