"""`report`: collect the runs, and the optimum of each problem that can be solved."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from occupax._support.errors import InputError, NoModelError, OccupaxError
from occupax._support.progress import show_job_progress
from occupax.api.solve import solve
from occupax.config.problem_builder import build_problem
from occupax.config.run_config import RunConfig
from occupax.config.trust import require_trust
from occupax.evaluation.evaluate import evaluate
from occupax.problem import Problem
from occupax.results.result import Result
from occupax.results.run_directory import METADATA_FILENAME
from occupax.results.saved_run import read_run

RunSource = Result | str | os.PathLike[str]

_SOLVER_TIMEOUT_SECONDS = 20.0
_MAX_RELATIVE_GAP = 1e-4
_PROBLEM_KEYS = ("env", "env_args", "start", "utility", "constraints", "parameters", "masks")


@dataclass(frozen=True)
class ReportEntry:
    """One run in a report.

    Attributes:
        name: The run's display name.
        group: The name that all seeds of one setting share.
        result: The run's result.
        problem_key: Equal for runs whose values are comparable.
        metadata: The parsed `run.json`; empty for an in-memory result.
        optimum: The optimal value, if it is known.
        optimum_note: The reason why no optimum is shown, if there is one.
    """

    name: str
    group: str
    result: Result
    problem_key: str
    metadata: dict[str, Any] = field(default_factory=dict)
    optimum: float | None = None
    optimum_note: str = ""


def report(
    runs: RunSource | Iterable[RunSource],
    out: str | os.PathLike[str],
    *,
    optimum: bool = True,
    trust: bool = False,
) -> None:
    """Write a self-contained HTML report on one or more runs.

    Args:
        runs: A result, a run directory or a sweep directory, or an iterable of those.
        out: The HTML file to write. An existing file is replaced.
        optimum: Whether to solve the known model of a run that the command made. A solved result
            in `runs` also provides the optimum of its problem.
        trust: Whether to import the modules that a run from another machine names.

    Raises:
        InputError: If `runs` is empty, a directory holds no readable run, or `out` is not writable.

    Example:
        >>> import occupax as ox
        >>> from pathlib import Path
        >>> ox.report(ox.evaluate(ox.Problem("FrozenLake-v1"), "uniform"), "report.html")
        >>> Path("report.html").read_text("utf-8").splitlines()[0]
        '<!doctype html>'
    """
    from occupax.experiments.report.page import write_report_page

    sources = [runs] if isinstance(runs, Result | str | os.PathLike) else list(runs)
    write_report_page(collect_report_entries(sources, optimum, trust), Path(out))


def collect_report_entries(
    sources: Sequence[RunSource], should_solve: bool, trust: bool
) -> list[ReportEntry]:
    runs = list(_expand_sources(sources))
    if not runs:
        raise InputError("runs must contain at least one run.")
    entries = []
    with show_job_progress("reading", len(runs)) as advance:
        for name, group, source in runs:
            entries.append(_load_entry(name, group, source))
            advance()
    known_optima = {
        entry.problem_key: entry.result.value for entry in entries if _is_optimal(entry.result)
    }
    representatives = {entry.group: entry for entry in entries}
    optima = {}
    notes = dict.fromkeys(representatives, "")
    solutions: dict[str, tuple[Problem, Result]] = {}
    with show_job_progress("solving", len(representatives)) as advance:
        for group, entry in representatives.items():
            optima[group] = known_optima.get(entry.problem_key)
            has_config = entry.metadata.get("description")
            if should_solve and has_config and entry.problem_key not in known_optima:
                optima[group], notes[group] = _solve_optimum(entry, trust, solutions)
            advance()
    return [
        replace(entry, optimum=optima[entry.group], optimum_note=notes[entry.group])
        for entry in entries
    ]


def _load_entry(name: str, group: str, source: Result | Path) -> ReportEntry:
    metadata: dict[str, Any] = {}
    if isinstance(source, Result):
        result = source
    else:
        saved = read_run(source)
        result = saved.read_result()
        metadata = saved.metadata
    config = metadata.get("description") or {}
    problem_key = json.dumps([result.problem, *(config.get(key) for key in _PROBLEM_KEYS)])
    if not config:
        problem_key += json.dumps([constraint.name for constraint in result.constraints])
    return ReportEntry(name, group, result, problem_key, metadata)


def _expand_sources(sources: Sequence[RunSource]) -> Iterator[tuple[str, str, Result | Path]]:
    """Yield (name, group, run). A directory of runs, such as a sweep's, yields all of them."""
    for number, source in enumerate(sources, 1):
        if isinstance(source, Result):
            yield f"{number}. {source.method}", f"{number}. {source.method}", source
            continue
        path = Path(source).expanduser()
        nested = [*path.glob(f"*/{METADATA_FILENAME}"), *path.glob(f"*/*/{METADATA_FILENAME}")]
        if (path / METADATA_FILENAME).exists() or not nested:
            yield str(source), str(source), path
            continue
        for directory in sorted((file.parent for file in nested), key=_make_sort_key):
            is_seed = directory.name.startswith("seed-")
            name = directory.relative_to(path) if len(sources) == 1 else directory
            group = name.parent if is_seed and name.parent.name else name
            yield name.as_posix(), group.as_posix(), directory


def _make_sort_key(directory: Path) -> tuple[Path, int, str]:
    """Orders seed-2 before seed-10."""
    return directory.parent, len(directory.name), directory.name


def _solve_optimum(
    entry: ReportEntry, trust: bool, solutions: dict[str, tuple[Problem, Result]]
) -> tuple[float | None, str]:
    """The optimum of a run that the command made, or a note on why there is none."""
    try:
        if entry.problem_key not in solutions:
            run_config = RunConfig.from_json(entry.metadata["description"])
            require_trust(run_config, trust)
            problem = build_problem(run_config)
            solution = solve(problem, time_limit=_SOLVER_TIMEOUT_SECONDS, progress=False)
            solutions[entry.problem_key] = problem, solution
        problem, solution = solutions[entry.problem_key]
        result = entry.result
        if result.value is not None and result.interval is None:
            current_value = evaluate(problem, result.policy).value
            tolerance = 1e-8 * abs(solution.value or 0)
            if current_value is None or not math.isclose(
                current_value, result.value, rel_tol=1e-5, abs_tol=tolerance
            ):
                raise InputError("The problem's files have changed since the run.")
        if not _is_optimal(solution):
            raise InputError(
                f"The solver did not certify one within {_SOLVER_TIMEOUT_SECONDS:g} seconds."
            )
    except OccupaxError as error:
        return None, "" if isinstance(error, NoModelError) else f"No optimum is shown. {error}"
    return solution.value, ""


def _is_optimal(result: Result) -> bool:
    """Whether the gap is negligible, relative to the value or by the solver's own tolerance."""
    if result.gap is None:
        return False
    is_precise = result.settings.get("tolerance", math.inf) <= _MAX_RELATIVE_GAP
    is_solved = is_precise and result.status == "optimal"
    return is_solved or result.gap <= _MAX_RELATIVE_GAP * abs(result.value or 0)
