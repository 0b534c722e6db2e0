"""Runs that earlier releases saved: each loads without loss, and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import occupax as ox
from occupax.algorithms import ALGORITHM_REGISTRY
from occupax.experiments.sweeps.case_names import find_case_directory_name
from occupax.experiments.sweeps.cases import build_python_cases
from tests.serialization.saved import cases
from tests.serialization.saved.archives import ARCHIVES, extract_archive
from tests.support.problems import assert_results_equal, make_machine_problem

# `met` is computed from the other fields, by a rule that may change.
_DERIVED_FIELDS = {"met"}
_PUBLIC_ARRAYS = (
    "result/history",
    "result/occupancy",
    "result/policy/params",
    "result/policy/weights",
)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def archive(request, tmp_path):
    return extract_archive(request.param, tmp_path / "archive")


def read_metadata(run_directory):
    return json.loads((run_directory / "run.json").read_text())


def assert_loads_every_value(run_directory):
    """Compare with the summary and the arrays, which other tools read without occupax."""
    result = ox.load(run_directory)
    metadata = read_metadata(run_directory)
    summary = result.summary()
    reports = zip(metadata["result"].pop("constraints"), summary["constraints"], strict=True)
    for expected, actual in [(metadata["result"], summary), *reports]:
        for name in expected.keys() - _DERIVED_FIELDS:
            assert actual[name] == expected[name], (run_directory, name)
    arrays = safetensors.numpy.load_file(run_directory / metadata["arrays"])
    for name in (name for name in arrays if name.startswith(_PUBLIC_ARRAYS)):
        node = result
        for key in name.split("/")[1:]:
            key = int(key) if key.isdigit() else key
            node = node[key] if isinstance(node, dict | list | tuple) else getattr(node, key)
        np.testing.assert_array_equal(node, arrays[name], strict=True)


def test_archive_covers_every_algorithm_and_policy_type(archive):
    results = [ox.load(path) for path in archive.glob("finished/*")]
    assert {read_metadata(path)["algorithm"] for path in archive.glob("finished/*")} >= set(
        ALGORITHM_REGISTRY
    )
    assert any(result.policy.weights is not None for result in results)
    assert any(isinstance(result.policy.spec.architecture, ox.Network) for result in results)


def test_load_returns_every_stored_value(archive):
    run_directories = [path.parent for path in archive.rglob("run.json")]
    assert len(run_directories) > 2 * len(cases.CASES)
    for run_directory in run_directories:
        assert_loads_every_value(run_directory)


@pytest.mark.parametrize("name", cases.CASES)
def test_resume_continues_a_released_run(name, archive):
    case = cases.CASES[name]
    problem = case.make_problem()
    finished = archive / "finished" / name
    user_code = case.user_code
    if type(case.algorithm).__module__ == cases.__name__:
        # The archive names this class by a module path that no longer exists.
        user_code = user_code | {"algorithm": case.algorithm}
    assert_results_equal(ox.resume(finished, problem), ox.load(finished))

    # Both runs get the same budget, so that they share one compiled program.
    budget = case.episodes + 16
    for run_directory in (archive / "unfinished" / name, finished):
        before = ox.load(run_directory)
        assert 0 < before.episodes <= case.episodes
        after = ox.resume(run_directory, problem, episodes=budget, **user_code)
        assert (after.episodes, after.method) == (budget, before.method)
        assert np.isfinite(after.value)
        for column, values in before.history.items():
            np.testing.assert_array_equal(after.history[column][: len(values)], values)
        assert_results_equal(ox.load(run_directory), after)


def test_resume_command_extends_a_released_run(archive, command):
    assert command("resume", archive / "command", "--episodes", 116)["episodes"] == 116


def test_resume_returns_a_released_solution(archive):
    result = ox.resume(archive / "solved", cases.make_constrained_problem())
    evaluation = ox.evaluate(cases.make_constrained_problem(), result.policy)
    assert evaluation.value == pytest.approx(result.value)


def test_resume_continues_the_earliest_version_1_run():
    run_directory = shutil.copytree(Path(__file__).parent / "saved" / "format-1", "run")
    before = ox.load(run_directory)
    problem = make_machine_problem(constraints=[ox.Mean("spend") <= 6])
    after = ox.resume(run_directory, problem, episodes=160)
    assert after.episodes == 160
    np.testing.assert_array_equal(after.history["value"][:10], before.history["value"])


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*/seed-*/[!.]*")}


@pytest.mark.parametrize("name", cases.SWEEPS)
def test_sweep_runs_only_what_a_released_sweep_lacks(name, archive):
    finished = archive / "sweeps" / "finished" / name
    files = list_files(finished)
    sweep = cases.run_sweep(cases.SWEEPS[name](), finished)
    assert len(sweep.results) == 4
    assert list_files(finished) == files

    unfinished = archive / "sweeps" / "unfinished" / name
    unchanged_files = {
        path: time for path, time in list_files(unfinished).items() if "=0.1" in str(path)
    }
    for _ in range(2):
        sweep = cases.run_sweep(cases.SWEEPS[name](), unfinished)
        assert [result.episodes for result in sweep.results] == [60] * 4
        assert len(list(unfinished.glob("*@*"))) == 2
        assert unchanged_files.items() <= list_files(unfinished).items()
        unchanged_files = list_files(unfinished)


def negate_user_utility():
    def compute_negative_squared_norm(occupancy):
        return -cases.compute_negative_squared_norm(occupancy)

    return cases.make_machine(compute_negative_squared_norm)


def triple_corridor_reward():
    class Corridor(cases.Corridor):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 3 * reward, *rest

    return ox.Problem(Corridor, discount=0.8)


@pytest.mark.parametrize(
    ("name", "make_problem", "episodes"),
    [
        ("table", cases.make_constrained_problem, 61),
        ("table", lambda: cases.make_machine(max_spend=4), 60),
        ("user-utility", negate_user_utility, 60),
        ("python-env", triple_corridor_reward, 60),
    ],
)
def test_sweep_does_not_reuse_released_runs_of_another_case(name, make_problem, episodes, archive):
    root = archive / "sweeps" / "finished" / name
    arguments = {"algorithm": "count-plan", "episodes": episodes}
    (case,) = build_python_cases(make_problem(), arguments, [{"noise": 0.1}])
    assert not (root / find_case_directory_name(case, root)).exists()


def test_sweep_finds_its_runs_after_the_digest_changed():
    def run_sweep(sign):
        problem = cases.make_machine(lambda occupancy: sign * (occupancy**2).sum())
        return cases.run_sweep(problem, "sweep", vary={"noise": [0.1]}, seeds=1, episodes=10)

    run_sweep(-1)
    renamed = next(Path("sweep").glob("*@*")).rename("sweep/noise=0.1@0")
    files = list_files(Path("sweep"))
    run_sweep(-1)
    assert list_files(Path("sweep")) == files
    assert Path(run_sweep(-2).runs[0].folder).parent.name != renamed.name
