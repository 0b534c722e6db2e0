"""No command replaces a file without --overwrite, and a failed write leaves the old contents."""

import os
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

import occupax as ox
from tests.support.problems import MACHINE_CSV, make_machine_problem

PROBLEM = "m.csv --start new --discount 0.9"
TRADEOFF = f"tradeoff {PROBLEM} --utility w*reward --vary w=1,2"
LEARNING = "--algorithm count-plan --episodes 10"
OLD_CONTENTS = "the user's file"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"solve {PROBLEM} --policy-csv a.csv", "a.csv"),
        (f"learn {PROBLEM} {LEARNING} --policy-csv a.csv", "a.csv"),
        (f"{TRADEOFF} --csv a.csv", "a.csv"),
        (f"{TRADEOFF} --plot a.svg", "a.svg"),
        (f"compare {PROBLEM} {LEARNING} --seeds 1 --points 2 --workers 1 --out .", "table.csv"),
        ("report run --no-optimum --out a.html", "a.html"),
    ],
)
def test_command_replaces_a_file_only_with_overwrite(command, line, name):
    Path(name).write_text(OLD_CONTENTS)
    # The model and the run do not exist yet, so this error comes before they are read.
    assert "--overwrite" in command(*line.split(), fails=2)
    assert Path(name).read_text() == OLD_CONTENTS
    Path("m.csv").write_text(MACHINE_CSV)
    if line.startswith("report"):
        ox.evaluate(make_machine_problem(), "uniform").save("run")
    command(*line.split(), "--overwrite")
    assert Path(name).read_text("utf-8") != OLD_CONTENTS


def test_sweep_does_not_replace_an_unrelated_table():
    Path("sweep.csv").write_text(OLD_CONTENTS)
    with pytest.raises(ox.InputError, match="not part of a sweep"):
        ox.sweep(make_machine_problem(), "count-plan", episodes=10, out=".", backend="threads")
    assert Path("sweep.csv").read_text() == OLD_CONTENTS


@contextmanager
def limit_file_size(byte_count):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["policy.csv", "report.html", "curve.csv", "curve.png"])
def test_failed_write_leaves_the_old_file(name):
    result = ox.evaluate(make_machine_problem(), "uniform")
    curve = ox.tradeoff(lambda weight: make_machine_problem(utility=weight * ox.Reward()), [1, 2])
    write = {
        "policy.csv": result.export,
        "report.html": lambda path: ox.report(result, path),
        "curve.csv": curve.write_csv,
        "curve.png": curve.plot,
    }[name]
    write(name)
    Path(name).write_text(OLD_CONTENTS)
    with pytest.raises(ox.OccupaxError, match="cannot be written"), limit_file_size(20):
        write(name)
    assert os.listdir() == [name]
    assert Path(name).read_text() == OLD_CONTENTS


@pytest.mark.skipif(os.name != "posix", reason="It uses POSIX permissions and symbolic links")
def test_export_follows_a_link_and_keeps_permissions():
    Path("private.csv").touch(0o600)
    Path("link.csv").symlink_to("private.csv")
    ox.evaluate(make_machine_problem(), "uniform").export("link.csv")
    assert Path("private.csv").read_text().startswith("state,action")
    assert stat.S_IMODE(Path("private.csv").stat().st_mode) == 0o600
