"""`sweep`: learn for every combination of some values, with several seeds each."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from occupax._support.errors import InputError, OccupaxError
from occupax._support.optional_imports import import_extra
from occupax._support.progress import show_job_progress
from occupax.algorithms.base import Algorithm
from occupax.api.learn import learn, resolve_initial_policy
from occupax.api.resume import resume
from occupax.config.problem_file import read_problem_file
from occupax.config.run_config import RunConfig
from occupax.experiments.job_pool import Backend, iterate_outcomes
from occupax.experiments.seeds import resolve_distinct_seeds, select_backend
from occupax.experiments.sweeps.case_names import find_case_directory_name
from occupax.experiments.sweeps.cases import (
    Case,
    build_config_cases,
    build_python_cases,
    expand_grid,
)
from occupax.experiments.sweeps.summary import Sweep, SweepRun
from occupax.problem import Problem
from occupax.results.result import Result
from occupax.results.run_directory import create_run_directory, is_run_directory, lock_directory
from occupax.results.saved_run import read_run

_TABLE_FILENAME = "sweep.csv"


class _Job(NamedTuple):
    case_index: int
    seed: int
    run_directory: Path | None


def sweep(
    problem: Problem | Callable[..., Problem] | RunConfig | str | os.PathLike[str],
    algorithm: str | Algorithm[Any] | None = None,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    policy: Any = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    backend: Backend | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Run `learn` for each combination of the values in `vary`, and for each seed.

    A run that fails is recorded, and the others continue.

    Args:
        problem: A `Problem`, a function from varied values to one, or the path of a problem file,
            whose `[sweep]` table these arguments extend.
        algorithm: An algorithm's name, or an instance with its settings.
        vary: A list of values for each name: "algorithm", "episodes", "steps", "policy", a setting
            of the algorithm, a parameter of the function, or a key of the problem file.
        seeds: The seeds, or a count n for the seeds 0 to n - 1. By default, one seed.
        episodes: The episode budget of each run.
        steps: The step budget of each run.
        policy: The policy architecture or initial policy, as for `learn`.
        out: The output directory. A repeated sweep reuses its finished runs, and resumes the rest.
        workers: The number of concurrent runs. By default, one for each core or JAX device.
        backend: "threads", "processes" or "ray". By default, threads if whole runs are compiled
            and processes otherwise.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        Every run's result or error, with statistics over seeds.

    Raises:
        InputError: If an argument is invalid, or `out` is locked or not writable.
        Exception: The first run's error, if every run fails.

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1")
        >>> sweep = ox.sweep(problem, vary={"episodes": [10, 20]}, workers=1, backend="threads")
        >>> [result.episodes for result in sweep.results]
        [10, 20]
    """
    arguments = {"algorithm": algorithm, "episodes": episodes, "steps": steps, "policy": policy}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    cases, seed_list = _build_cases(problem, arguments, dict(vary or {}), seeds)
    problems = [case.problem for case in cases]
    learners = [case.arguments["algorithm"] for case in cases]
    workers, backend = select_backend(problems, learners, workers, backend)
    if backend == "ray":
        _register_local_modules(cases)
    with nullcontext() if out is None else lock_directory(out) as root:
        if root:
            _validate_table_path(root / _TABLE_FILENAME)
        case_directories, case_errors = _find_case_directories(cases, root)
        jobs = [
            _Job(index, seed, directory and directory / f"seed-{seed}")
            for index, directory in enumerate(case_directories)
            for seed in seed_list
        ]
        valid_jobs = [job for job in jobs if job.case_index not in case_errors]
        outcomes = _run_pending_jobs(cases, valid_jobs, workers, backend, progress)
        runs = []
        for job in jobs:
            if job.case_index in case_errors:
                outcomes[job] = case_errors[job.case_index]
            values = cases[job.case_index].values
            runs.append(SweepRun.from_outcome(values, job.seed, job.run_directory, outcomes[job]))
        summary = Sweep(tuple(runs))
        if not summary.results:
            raise outcomes[jobs[0]]  # type: ignore[misc]
        if root:
            summary.write_csv(root / _TABLE_FILENAME)
    return summary


def _validate_table_path(path: Path) -> None:
    """A repeated sweep updates its own table, but must not replace a user's file of that name."""
    if path.exists() and not any(map(is_run_directory, path.parent.glob("*/seed-*"))):
        raise InputError(f"{path} exists and is not part of a sweep. Use another directory.")


def _build_cases(
    problem: Any, arguments: dict[str, Any], vary: dict[str, Any], seeds: Any
) -> tuple[list[Case], list[int]]:
    if isinstance(problem, str | os.PathLike):
        problem = read_problem_file(Path(problem))
    is_config = isinstance(problem, RunConfig)
    axes = (problem.sweep if is_config else {}) | vary
    seed_axes = [axes.pop(name) for name in list(axes) if name.lower() in ("seed", "seeds")]
    if seeds is None:
        seeds = seed_axes[-1] if seed_axes else [problem.seed if is_config else 0]
    seeds = resolve_distinct_seeds(seeds)
    grid = expand_grid(axes, len(seeds))
    if is_config:
        return build_config_cases(problem.with_overrides(arguments, "."), grid), seeds
    arguments = arguments | {"policy": resolve_initial_policy(arguments.get("policy"))}
    return build_python_cases(problem, arguments, grid), seeds


def _find_case_directories(
    cases: list[Case], root: Path | None
) -> tuple[list[Path | None], dict[int, Exception]]:
    """Each case's directory and, by case index, the errors of the cases whose set-up fails."""
    directories: dict[int, Path] = {}
    errors = {}
    for index, case in enumerate(cases):
        try:
            if root:
                directories[index] = root / find_case_directory_name(case, root)
        except Exception as error:
            errors[index] = error
    if len(set(directories.values())) < len(directories):
        raise InputError("vary lists a value twice, so two cases share a directory. Remove one.")
    return [directories.get(index) for index in range(len(cases))], errors


def _run_pending_jobs(
    cases: list[Case],
    jobs: list[_Job],
    workers: int | None,
    backend: Backend,
    progress: bool | None,
) -> dict[_Job, Result | Exception]:
    """Every job's outcome: loaded if its run is finished, and otherwise computed."""
    outcomes = {job: saved for job in jobs if (saved := _load_outcome(cases, job)) is not None}
    pending = [job for job in jobs if job not in outcomes]
    # Cluster nodes need not share a file system, so the caller saves their results.
    is_remote = backend == "ray"
    submitted = [job._replace(run_directory=None) if is_remote else job for job in pending]
    completed = iterate_outcomes(
        partial(_run_job, cases), submitted, workers=workers, backend=backend, isolated=True
    )
    with closing(completed), show_job_progress("sweep", len(pending), progress) as advance:
        for index, outcome in completed:
            job = pending[index]
            if is_remote and isinstance(outcome, Result):
                run_config = _make_run_config(cases[job.case_index], job.seed)
                with create_run_directory(job.run_directory, True, run_config) as run_directory:
                    if run_directory:
                        run_directory.save(outcome, seed=job.seed)
            outcomes[job] = outcome
            advance()
    return outcomes


def _load_outcome(cases: list[Case], job: _Job) -> Result | Exception | None:
    if job.run_directory is None or not is_run_directory(job.run_directory):
        return None
    try:
        saved = read_run(job.run_directory)
        policy = cases[job.case_index].arguments.get("policy")
        return saved.read_result(policy) if saved.is_finished else None
    except OccupaxError as error:
        return error


def _make_run_config(case: Case, seed: int) -> RunConfig | None:
    return case.run_config and replace(case.run_config, seed=seed)


def _run_job(cases: list[Case], job: _Job) -> Result:
    case_index, seed, path = job
    case = cases[case_index]
    if path and is_run_directory(path):
        user_code = {name: case.arguments.get(name) for name in ("algorithm", "policy")}
        return resume(path, case.problem, **user_code, progress=False)  # type: ignore[arg-type]
    with create_run_directory(path, False, _make_run_config(case, seed)) as run_directory:
        return learn(case.problem, **case.arguments, seed=seed, out=run_directory, progress=False)


def _register_local_modules(cases: list[Case]) -> None:
    """Pickle by value the modules beside a problem file, which the cluster has not installed."""
    pickler = import_extra("ray.cloudpickle", "ray")
    configs = [case.run_config for case in cases if case.run_config]
    directories = {directory for config in configs for directory in config.folders.values()}
    for name, module in list(sys.modules.items()):
        module_path = getattr(module, "__dict__", {}).get("__file__") or ""
        if name != "__main__" and os.path.dirname(module_path) in directories:
            pickler.register_pickle_by_value(module)
