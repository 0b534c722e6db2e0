"""Labelled policy tables, as CSV and as terminal text."""

import csv

import numpy as np
import pytest

import occupax as ox
from occupax.core.criterion import Criterion
from occupax.export.policy_table import write_policy_csv
from occupax.export.spreadsheet import escape_cell, write_csv
from occupax.export.text_table import format_policy


def make_table_policy(states, actions, table, horizon=None):
    rows = [(state, action, state, 1, 0) for state in states for action in actions]
    model = ox.TabularMDP.from_rows(rows, start="uniform")
    labels = {"states": model.states, "actions": model.actions}
    return ox.Policy.from_table(
        np.array(table), model.env_spaces, Criterion(0.9, horizon), **labels
    )


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    "label", ["=1+1", "+a", "-a", "@a", "\t=1", "007", "1/2", "1e5", "1.10", "TRUE", "MAR1", "'a"]
)
def test_escape_cell_prefixes_text_that_a_spreadsheet_would_convert(label):
    assert escape_cell(label) == f"'{label}"


@pytest.mark.parametrize(
    "label", ["new", "stock_1", "2 pumps", "market1", "12", "-0.5", -3, (0, 1)]
)
def test_escape_cell_leaves_other_labels_unchanged(label):
    assert escape_cell(label) == str(label)


def test_write_policy_csv_lists_actions_of_positive_probability(tmp_path):
    policy = make_table_policy(["=A1", 'né,"x"'], ["a;=1", "b"], [[0.5, 0.5], [0, 1]])
    write_policy_csv(policy, path := tmp_path / "policy.csv")
    assert read_csv_rows(path) == [
        ["state", "action", "probability"],
        ["'=A1", "a;=1", "0.5"],
        ["'=A1", "b", "0.5"],
        ['né,"x"', "b", "1.0"],
    ]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    assert b'"a;=1"' in path.read_bytes()


def test_write_csv_escapes_headers_and_text_but_not_numbers(tmp_path):
    write_csv({"=x": [-1, 2.5, None], "y": ["-a", None, "b"]}, path := tmp_path / "table.csv")
    assert read_csv_rows(path) == [["'=x", "y"], ["-1.0", "'-a"], ["2.5", ""], ["", "b"]]


def test_format_policy_merges_equal_times_and_keeps_the_most_visited_states():
    table = [[[1, 0], [0, 1]], [[1, 0], [0, 1]], [[0.25, 0.75], [0, 1]]]
    policy = make_table_policy(["\x1b[2Jx", "y"], ["go", "stop"], table, horizon=3)
    assert format_policy(policy, np.array([[3, 0], [0, 1]]), max_states=1).splitlines() == [
        "state     share   time  action",
        r"\x1b[2Jx   75.0%  0-1   go",
        "                  2     stop (75.0%), go (25.0%)",
        "… and 1 more",
    ]
