"""Save every case with the installed occupax, as the archive that later versions must resume.

Run it once for each release, from the repository root:

    python -m tests.serialization.saved.generate tests/serialization/saved/release-0.1.0.tar.xz
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import occupax as ox
from occupax.cli import main
from tests.serialization.saved import cases

_CRASH_FRACTION = 0.7


class SimulatedCrash(Exception):
    pass


def save_unfinished_run(problem, algorithm, episodes, output_directory, **arguments):
    def raise_crash(result):
        if result.episodes >= _CRASH_FRACTION * episodes:
            raise SimulatedCrash

    with suppress(SimulatedCrash):
        ox.learn(
            problem,
            algorithm,
            episodes=episodes,
            out=output_directory,
            overwrite=True,
            checkpoint_every=8,
            callback=raise_crash,
            **arguments,
        )


def save_case(name, case):
    problem = case.make_problem()
    arguments = {"policy": case.policy, "seed": 1}
    ox.learn(problem, case.algorithm, episodes=case.episodes, out=f"finished/{name}", **arguments)
    save_unfinished_run(problem, case.algorithm, case.episodes, f"unfinished/{name}", **arguments)


def save_sweep(name, problem):
    """In the unfinished copy, the last run has crashed and the one before it has not started."""
    sweep = cases.run_sweep(problem, f"sweeps/finished/{name}")
    root = Path(shutil.copytree(f"sweeps/finished/{name}", f"sweeps/unfinished/{name}"))
    (root / "sweep.csv").unlink()
    case_directory = root / Path(sweep.runs[-1].folder).parent.name
    shutil.rmtree(case_directory / "seed-0")
    save_unfinished_run(problem, ox.CountPlan(noise=0.3), 60, case_directory / "seed-1", seed=1)


def save_command_run():
    with suppress(SystemExit):
        main([*cases.COMMAND.split(), "--out", "command"])
    index_path = Path("command/run.json")
    index = json.loads(index_path.read_text())
    index["description"]["folders"] = dict.fromkeys(index["description"]["folders"], ".")
    index_path.write_text(json.dumps(index, indent=2) + "\n")


def filter_member(member):
    """Omit locks and the CSV copies, which nothing reads back, and the owner's name."""
    if member.name.endswith((".lock", ".csv")):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(archive_path):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name, case in cases.CASES.items():
            print(name, flush=True)
            save_case(name, case)
        for name, make_problem in cases.SWEEPS.items():
            save_sweep(name, make_problem())
        ox.solve(cases.make_constrained_problem()).save("solved")
        save_command_run()
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(".", filter=filter_member)


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]).absolute())
