"""The return type of `compare`: a ranking, learning curves, and the underlying results."""

import dataclasses
import io
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from occupax._support.atomic_write import write_files_atomically
from occupax._support.errors import InputError, reraise_write_errors
from occupax._support.json_values import to_json_value
from occupax._support.statistics import compute_bootstrap_interval, compute_interquartile_mean
from occupax.export.text_table import format_table
from occupax.pytrees import Array
from occupax.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_OUTPUT_FILENAMES = ("comparison.json", "table.csv", "curves.csv", "curves.png")


@dataclass(frozen=True)
class AlgorithmSummary:
    """One algorithm's statistics over all seeds: a row of `Comparison.table`.

    Attributes:
        algorithm: The algorithm's label.
        value: The interquartile mean of the returned policies' values.
        interval: A 95% bootstrap confidence interval for `value`, if there are enough seeds.
        relative_gap: (optimum − value) / (optimum − start): 1 is no progress, and 0 is optimal.
        episodes: The mean number of episodes in a run.
        steps: The mean number of steps in a run.
        met: The number of seeds whose policy satisfies every constraint.
    """

    algorithm: str
    value: float
    interval: tuple[float, float] | None
    relative_gap: float | None
    episodes: float
    steps: float
    met: int


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table.

    Attributes:
        problem: The problem, as text.
        unit: What `samples` counts: "episodes" or "steps".
        samples: The sample counts at which the policies were evaluated.
        seeds: The seeds of each algorithm's runs.
        curves: For each algorithm's label, a (seeds, samples) array of policy values.
        results: For each algorithm's label, one result for each seed.
        start: The value of the initial policy.
        optimum: The optimal value, if it is known.
        notes: Remarks on skipped algorithms and on the optimum.

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1")
        >>> comparison = ox.compare(problem, {"a": "auto"}, episodes=20, seeds=1, points=2)
        >>> comparison.table[0].algorithm, comparison.curves["a"].shape
        ('a', (1, 3))
    """

    problem: str
    unit: str
    samples: Array
    seeds: tuple[int, ...]
    curves: dict[str, Array]
    results: dict[str, list[Result]]
    start: float
    optimum: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def table(self) -> list[AlgorithmSummary]:
        """One row for each algorithm, best first: by feasible seed count, then by value."""
        rows = map(self._summarize_algorithm, self.results)
        return sorted(rows, key=lambda row: (row.met, row.value), reverse=True)

    def _summarize_algorithm(self, label: str) -> AlgorithmSummary:
        results = self.results[label]
        final_values = self.curves[label][:, -1]
        value = float(compute_interquartile_mean(final_values))
        low, high = compute_bootstrap_interval(final_values)
        initial_gap = 0.0 if self.optimum is None else self.optimum - self.start
        relative_gap = None
        if initial_gap > 1e-6 * abs(self.start):
            relative_gap = 1 - (value - self.start) / initial_gap
        return AlgorithmSummary(
            algorithm=label,
            value=value,
            interval=(float(low), float(high)) if math.isfinite(high - low) else None,
            relative_gap=relative_gap,
            episodes=float(np.mean([result.episodes for result in results])),
            steps=float(np.mean([result.steps for result in results])),
            met=sum(all(report.met for report in result.constraints) for result in results),
        )

    def band(self, label: str) -> tuple[Array, Array, Array]:
        """Compute one algorithm's learning curve with its 95% bootstrap confidence band.

        Args:
            label: A key of `curves`.

        Returns:
            The interquartile mean over seeds, and the lower and upper ends of its interval, at
            each of `samples`.

        Example:
            >>> import occupax as ox
            >>> problem = ox.Problem("FrozenLake-v1")
            >>> comparison = ox.compare(problem, {"a": "auto"}, episodes=20, seeds=1, points=2)
            >>> mean, low, high = comparison.band("a")
            >>> mean.shape
            (3,)
        """
        values = self.curves[label]
        return compute_interquartile_mean(values), *compute_bootstrap_interval(values)

    def summary(self) -> dict[str, Any]:
        """Convert the comparison to JSON-compatible values.

        Returns:
            The table and the mean curves. `value` and `gap` are those of the table's first row.

        Example:
            >>> import occupax as ox
            >>> problem = ox.Problem("FrozenLake-v1")
            >>> comparison = ox.compare(problem, {"a": "auto"}, episodes=20, seeds=1, points=2)
            >>> comparison.summary()["samples"]
            [0, 10, 20]
        """
        table = self.table
        rows = [
            dataclasses.asdict(row)
            | {
                "gap": None if self.optimum is None else self.optimum - row.value,
                "settings": self.results[row.algorithm][0].settings,
                "values": self.curves[row.algorithm][:, -1].tolist(),
                "curve": compute_interquartile_mean(self.curves[row.algorithm]).tolist(),
            }
            for row in table
        ]
        summary = {
            "problem": self.problem,
            "value": table[0].value,
            "gap": rows[0]["gap"],
            "optimum": self.optimum,
            "start": self.start,
            "seeds": self.seeds,
            "unit": self.unit,
            "samples": self.samples.tolist(),
            "algorithms": rows,
            "notes": self._collect_notes(),
        }
        json_summary: dict[str, Any] = to_json_value(summary)
        return json_summary

    def plot(self, axes: "Axes | None" = None) -> "Figure":
        """Plot the learning curves with their confidence bands.

        Args:
            axes: The axes to draw on. By default, those of a new figure.

        Returns:
            The Matplotlib figure that contains the axes.

        Example:
            >>> import occupax as ox
            >>> problem = ox.Problem("FrozenLake-v1")
            >>> comparison = ox.compare(problem, {"a": "auto"}, episodes=20, seeds=1, points=2)
            >>> comparison.plot().axes[0].get_xlabel()
            'episodes'
        """
        from occupax.plotting.curves import plot_comparison

        return plot_comparison(self, axes)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write comparison.json, table.csv, curves.csv and curves.png.

        A failed write leaves none of the four changed.

        Args:
            folder: The output directory, which is created if necessary.
            overwrite: Whether to replace existing files with those names.

        Raises:
            InputError: If one of the files exists and `overwrite` is false, or the directory is
                not writable.

        Example:
            >>> import occupax as ox
            >>> problem = ox.Problem("FrozenLake-v1")
            >>> comparison = ox.compare(problem, {"a": "auto"}, episodes=20, seeds=1, points=2)
            >>> comparison.save("comparison", overwrite=True)
        """
        from occupax.export.spreadsheet import encode_csv  # It imports polars.

        output_directory = prepare_output_directory(folder, overwrite)
        summary = json.dumps(self.summary(), indent=1, allow_nan=False).encode()
        rows = [dataclasses.asdict(row) for row in self.table]
        for row in rows:
            row["low"], row["high"] = row.pop("interval") or (None, None)
        table = encode_csv({name: [row[name] for row in rows] for name in rows[0]})
        shape = len(self.curves), len(self.seeds), len(self.samples)
        label, seed, point = np.indices(shape).reshape(3, -1)
        columns = {
            "algorithm": np.array(list(self.curves), object)[label],
            "seed": np.array(self.seeds)[seed],
            self.unit: self.samples[point],
            "value": np.ravel(list(self.curves.values())),
        }
        image = io.BytesIO()
        self.plot().savefig(image, format="png", dpi=120)
        contents = (summary, table, encode_csv(columns), image.getvalue())
        write_files_atomically(
            output_directory, dict(zip(_OUTPUT_FILENAMES, contents, strict=True))
        )

    def _collect_notes(self) -> list[str]:
        notes = list(self.notes)
        for label, results in self.results.items():
            if first_notes := [result.notes[0] for result in results if result.notes]:
                notes.append(
                    f"{label} has notes in {len(first_notes)} of {len(self.seeds)} runs, "
                    f"first: {first_notes[0]}"
                )
        return notes

    def __str__(self) -> str:
        table = self.table
        seed_count = len(self.seeds)
        columns: dict[str, list[Any]] = {
            "algorithm": [row.algorithm for row in table],
            "value": [f"{row.value:.6g}" for row in table],
            "95% interval": [
                row.interval and "{:.5g} to {:.5g}".format(*row.interval) for row in table
            ],
            "relative gap": [
                None if row.relative_gap is None else f"{row.relative_gap:z.3f}" for row in table
            ],
            "episodes": [f"{row.episodes:,.0f}" for row in table],
            "steps": [f"{row.steps:,.0f}" for row in table],
        }
        if self.results[table[0].algorithm][0].constraints:
            columns["constraints met"] = [f"{row.met} of {seed_count}" for row in table]
        text_columns = [
            [name, *(cell or "" for cell in cells)] for name, cells in columns.items() if any(cells)
        ]
        optimum = "" if self.optimum is None else f", and the optimum is {self.optimum:.6g}"
        lines = [
            self.problem,
            f"Interquartile means of {seed_count} seed{'s' * (seed_count > 1)}. "
            f"The initial value is {self.start:.6g}{optimum}.\n",
            format_table(list(zip(*text_columns, strict=True))),
        ]
        return "\n".join(lines + [f"note: {note}" for note in self._collect_notes()])

    __repr__ = __str__


def prepare_output_directory(directory: str | Path, overwrite: bool) -> Path:
    """Create the directory for `Comparison.save`, and check that the files can be written."""
    directory = Path(directory).expanduser()
    existing_names = [name for name in _OUTPUT_FILENAMES if (directory / name).exists()]
    if existing_names and not overwrite:
        raise InputError(
            f"{directory} already holds {existing_names[0]}. Use another directory, or replace "
            "it with --overwrite (in Python, overwrite=True)."
        )
    with reraise_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    return directory
