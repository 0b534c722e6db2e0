"""The return type of `sweep`."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from occupax._support.errors import OccupaxError
from occupax._support.json_values import to_json_value
from occupax._support.statistics import compute_t_quantile
from occupax.export.text_table import escape_control_characters, format_table
from occupax.results.result import Result


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep.

    Attributes:
        values: The varied values, by name.
        seed: The run's seed.
        folder: The run directory; None if the sweep has no output directory.
        result: The result; None if the run failed.
        error: The error message of a failed run; otherwise None.
    """

    values: dict[str, Any]
    seed: int
    folder: Path | None
    result: Result | None
    error: str | None

    @classmethod
    def from_outcome(
        cls, values: dict[str, Any], seed: int, directory: Path | None, outcome: Result | Exception
    ) -> "SweepRun":
        """Record a job's result or exception."""
        if isinstance(outcome, Result):
            return cls(values, seed, directory, outcome, None)
        prefix = "" if isinstance(outcome, OccupaxError) else f"{type(outcome).__name__}: "
        return cls(values, seed, directory, None, f"{prefix}{outcome}")

    def to_row(self) -> dict[str, Any]:
        """This run's row in `Sweep.write_csv`."""
        result = self.result
        return {name: _to_cell(value) for name, value in self.values.items()} | {
            "seed": self.seed,
            "value": result and result.value,
            "episodes_used": result and result.episodes,
            "steps_used": result and result.steps,
            "limits_met": result and _is_feasible(result),
            "folder": self.folder and str(self.folder),
            "error": self.error,
        }


@dataclass(frozen=True, repr=False)
class Sweep:
    """The result of `sweep`. It prints as a table.

    Attributes:
        runs: Every run, ordered by combination and then by seed. Each has `values`, `seed`,
            `folder`, and either `result` or `error`.

    Example:
        >>> import occupax as ox
        >>> sweep = ox.sweep(
        ...     ox.Problem("FrozenLake-v1"), vary={"episodes": [20]}, backend="threads"
        ... )
        >>> sweep.best["values"], sweep.failures
        ({'episodes': 20}, [])
    """

    runs: tuple[SweepRun, ...]

    @property
    def results(self) -> list[Result]:
        """The results of the runs that succeeded."""
        return [run.result for run in self.runs if run.result]

    @property
    def failures(self) -> list[SweepRun]:
        """The runs that raised an error."""
        return [run for run in self.runs if run.error is not None]

    def table(self) -> list[dict[str, Any]]:
        """Aggregate the runs over seeds.

        Returns:
            One dict for each combination: its `values`, the mean `value`, a 95% t `interval`, and
            the numbers of runs that succeeded (`seeds`), raised an error (`failed`) and violated
            a constraint (`broken`).

        Example:
            >>> import occupax as ox
            >>> sweep = ox.sweep(
            ...     ox.Problem("FrozenLake-v1"), vary={"episodes": [20]}, backend="threads"
            ... )
            >>> [(row["values"], row["seeds"]) for row in sweep.table()]
            [({'episodes': 20}, 1)]
        """
        groups = groupby(self.runs, key=lambda run: id(run.values))
        return [_aggregate_seeds(list(runs)) for _, runs in groups]

    @property
    def best(self) -> dict[str, Any] | None:
        """The row of `table()` with the highest mean, among those with no violated constraint."""
        rows = [row for row in self.table() if row["value"] is not None and not row["broken"]]
        return max(rows, key=lambda row: row["value"], default=None)

    def summary(self) -> dict[str, Any]:
        """Convert the sweep to JSON-compatible values.

        Returns:
            The `table`, its `best` row with that row's `value`, and a row for each of the `runs`.

        Example:
            >>> import occupax as ox
            >>> sweep = ox.sweep(
            ...     ox.Problem("FrozenLake-v1"), vary={"episodes": [20]}, backend="threads"
            ... )
            >>> sweep.summary()["runs"][0]["episodes_used"]
            20
        """
        best = self.best
        summary: dict[str, Any] = to_json_value(
            {
                "value": best and best["value"],
                "gap": None,
                "best": best,
                "table": self.table(),
                "runs": [run.to_row() for run in self.runs],
            }
        )
        return summary

    def write_csv(self, path: str | Path) -> None:
        """Write one CSV row for each run.

        Args:
            path: The output file. An existing file is replaced.

        Raises:
            InputError: If `path` is not writable.

        Example:
            >>> import occupax as ox
            >>> sweep = ox.sweep(
            ...     ox.Problem("FrozenLake-v1"), vary={"episodes": [20]}, backend="threads"
            ... )
            >>> sweep.write_csv("runs.csv")
        """
        from occupax.export.spreadsheet import write_csv  # It imports polars.

        rows = [run.to_row() for run in self.runs]
        write_csv({name: [row[name] for row in rows] for name in rows[0]}, path)

    def __str__(self) -> str:
        lines = [[*self.runs[0].values, "seeds", "mean value", "95% interval", ""]]
        for row in self.table():
            cells = [escape_control_characters(_to_cell(value)) for value in row["values"].values()]
            mean = "" if row["value"] is None else f"{row['value']:.5g}"
            interval = " to ".join(f"{end:.5g}" for end in row["interval"] or ())
            remarks = [f"{row['failed']} failed"] * bool(row["failed"])
            remarks += [f"{row['broken']} violated a constraint"] * bool(row["broken"])
            lines.append([*cells, str(row["seeds"]), mean, interval, ", ".join(remarks)])
        failures = [
            f"failed: {run.values or 'the run'} with seed {run.seed}: {run.error}"
            for run in self.failures[:10]
        ]
        return "\n".join([format_table(lines), *map(escape_control_characters, failures)])

    __repr__ = __str__


def _aggregate_seeds(runs: list[SweepRun]) -> dict[str, Any]:
    results = [run.result for run in runs if run.result]
    values = np.array([result.value for result in results if result.value is not None])
    count = len(values)
    mean = float(values.mean()) if count else None
    interval = None
    if mean is not None and count > 1:
        half_width = float(compute_t_quantile(count - 1) * values.std(ddof=1) / np.sqrt(count))
        interval = mean - half_width, mean + half_width
    return {
        "values": runs[0].values,
        "value": mean,
        "interval": interval,
        "seeds": len(results),
        "failed": len(runs) - len(results),
        "broken": sum(not _is_feasible(result) for result in results),
    }


def _is_feasible(result: Result) -> bool:
    return all(report.met for report in result.constraints)


def _to_cell(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else str(value)
