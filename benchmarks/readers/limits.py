"""Inputs just under and just over each limit on files, each in a new process."""

import subprocess
import sys
import tempfile
import zipfile
from contextlib import chdir

import numpy as np
import polars as pl
import xlsxwriter

_TIMING_SCRIPT = """
import re, time
import occupax as ox
from occupax import read_demonstrations, read_model
start_time = time.perf_counter()
outcome = "read"
try:
    {}
except ox.InputError:
    outcome = "rejected"
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(f"{{outcome}} in {{time.perf_counter() - start_time:.2g}} s, {{peak / 1e9:.1f}} GB")
"""
_ROW = pl.col("row")


def _make_row_indices(row_count):
    return pl.LazyFrame().select(row=pl.int_range(row_count, dtype=pl.Int32))


def _write_model(row_count, prefix=""):
    state_count = (row_count := row_count // 12 * 12) // 12
    _make_row_indices(row_count).select(
        state=prefix + (_ROW // 12).cast(str),
        action=_ROW // 3 % 4,
        next_state=prefix + ((_ROW // 12 + _ROW.hash() % 2_000).cast(int) % state_count).cast(str),
        probability=pl.when(_ROW % 3 == 0).then(0.8).otherwise(0.1),
        reward=(_ROW.hash(1) % 100_000 / 10_000).round(4),
    ).sink_csv("t.csv")
    return "read_model('t.csv', 'uniform')"


def _write_demonstrations(row_count, column_count):
    state = {f"state_{i}": _ROW.hash(i) % 1_000 / 1_000 for i in range(column_count - 1)}
    _make_row_indices(row_count).select(episode=_ROW // 200, **state).sink_csv("t.csv")
    return "read_demonstrations('t.csv')"


def _write_npz(row_count, column_count):
    """Zeros, which compress a thousandfold."""
    ends = np.arange(row_count) % 200 == 199
    np.savez_compressed("t.npz", obs=np.zeros((row_count, column_count), np.float32), timeouts=ends)
    return "read_demonstrations('t.npz')"


def _write_workbook(row_count, column_count):
    with xlsxwriter.Workbook("empty.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["episode", *(f"state_{i}" for i in range(column_count - 1))])
        sheet.write_row(1, 0, [0] * column_count)
        sheet.write(row_count - 1, column_count - 1, 0)
    # XlsxWriter would take minutes to write so many rows.
    letters = map(xlsxwriter.utility.xl_col_to_name, range(column_count))
    cells = "".join(f'<c r="{letter}#"><v>{i / 8}</v></c>' for i, letter in enumerate(letters))
    with (
        zipfile.ZipFile("empty.xlsx") as template,
        zipfile.ZipFile("t.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name in template.namelist():
            with archive.open(name, "w") as member:
                head, last, _ = (xml := template.read(name)).partition(b'<row r="%d"' % row_count)
                if last:
                    member.write(head)
                    for row in range(3, row_count + 1):
                        member.write(f'<row r="#">{cells}</row>'.replace("#", str(row)).encode())
                member.write(b"</sheetData></worksheet>" if last else xml)
    return "read_demonstrations('t.xlsx')"


_CASES = {
    "Model, whole-number labels, 250 million cells": lambda scale: _write_model(int(50e6 * scale)),
    "Model, text labels, 2 GB": lambda scale: _write_model(int(43.2e6 * scale), "district_"),
    "Demonstrations, 20 million rows of 12": lambda scale: _write_demonstrations(
        int(20e6 * scale), 12
    ),
    "Demonstrations, 5,000 columns": lambda scale: _write_demonstrations(200, int(5_000 * scale)),
    "NPZ of zeros, 2 GB unpacked": lambda scale: _write_npz(int(4.98e6 * scale), 100),
    "NPZ, 20 million observations": lambda scale: _write_npz(int(20e6 * scale), 4),
    "Workbook, 30 million cells": lambda scale: _write_workbook(int(1e6 * scale), 30),
}


def main(quick: bool) -> None:
    print("| Input | 1% under | 1% over |\n|---|---|---|")
    for title, write_input in _CASES.items():
        outcomes = []
        for scale in (0.001,) if quick else (0.99, 1.01):
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                command = [sys.executable, "-c", _TIMING_SCRIPT.format(write_input(scale))]
                outcomes.append(subprocess.check_output(command, text=True, timeout=100).strip())
        print(f"| {title} | {' | '.join(outcomes)} |", flush=True)
