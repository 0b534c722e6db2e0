"""A trade-off curve: the best policy at each value of one weight or bound."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from occupax._support.errors import Infeasible, InputError, make_unknown_name_error
from occupax._support.json_values import to_json_value
from occupax._support.progress import show_progress_bar
from occupax.evaluation.evaluate import evaluate
from occupax.export.text_table import escape_control_characters, format_table
from occupax.problem import Problem
from occupax.results.result import Result
from occupax.utilities.base import SumUtility
from occupax.utilities.lookup import parse_finite_array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS = 10_000


@dataclass(frozen=True)
class TradeoffPoint:
    """The outcome for one setting.

    Attributes:
        setting: The value of the varied parameter.
        result: The result; None if the problem is infeasible.
        parts: The unweighted value of each summand of the utility.
        limited: The name of each constraint function.
        reason: The infeasibility message, if any.
    """

    setting: float
    result: Result | None
    parts: dict[str, float | None] = field(default_factory=dict)
    limited: tuple[str, ...] = ()
    reason: str = ""

    @property
    def status(self) -> str:
        """One of "ok", "limit not met" and "infeasible"."""
        if self.result is None:
            return "infeasible"
        return "ok" if all(report.met for report in self.result.constraints) else "limit not met"

    def to_row(self) -> dict[str, Any]:
        """This point's cells in `Tradeoff.table`."""
        if (result := self.result) is None:
            return {}
        low, high = result.interval or (None, None)
        row = {"value": result.value, "low": low, "high": high, "gap": result.gap, **self.parts}
        for name, report in zip(self.limited, result.constraints, strict=False):
            row |= {f"{name} use": report.use, f"{name} price": report.price}
        return row


@dataclass(frozen=True, repr=False)
class Tradeoff:
    """The result of `tradeoff`. It prints as a table.

    Attributes:
        name: The name of the varied parameter.
        points: One point for each setting, in the given order.
        title: The environment and the criterion, as text.

    Example:
        >>> import occupax as ox
        >>> curve = ox.tradeoff(lambda w: ox.Problem("FrozenLake-v1", w * ox.Reward()), [1, 2])
        >>> [point.status for point in curve.points]
        ['ok', 'ok']
    """

    name: str
    points: tuple[TradeoffPoint, ...]
    title: str

    @property
    def results(self) -> list[Result | None]:
        """Each point's result; None for an infeasible point."""
        return [point.result for point in self.points]

    def table(self) -> dict[str, list[Any]]:
        """Tabulate the curve, in a form that `pandas.DataFrame` accepts.

        Returns:
            Columns with one entry for each point: the setting, the value, each summand, each
            constraint's value (`use`) and shadow price (`price`), and the status.

        Example:
            >>> import occupax as ox
            >>> curve = ox.tradeoff(lambda w: ox.Problem("FrozenLake-v1", w * ox.Reward()), [1, 2])
            >>> curve.table()["w"]
            [1.0, 2.0]
        """
        rows = [point.to_row() for point in self.points]
        names = [name for row in rows for name, cell in row.items() if cell is not None]
        columns = {name: [row.get(name) for row in rows] for name in ["value", *names]}
        setting_name = f"{self.name} setting" if self.name in (*columns, "status") else self.name
        return {
            setting_name: [point.setting for point in self.points],
            **columns,
            "status": [point.status for point in self.points],
        }

    def summary(self) -> dict[str, Any]:
        """Convert the curve to JSON-compatible values.

        Returns:
            A dict in which `value`, `gap` and `points` have one entry for each of `settings`.

        Example:
            >>> import occupax as ox
            >>> curve = ox.tradeoff(lambda w: ox.Problem("FrozenLake-v1", w * ox.Reward()), [1, 2])
            >>> curve.summary()["settings"]
            [1.0, 2.0]
        """
        results = [result and result.summary() for result in self.results]
        return {
            "name": self.name,
            "settings": [point.setting for point in self.points],
            "value": [result["value"] if result else None for result in results],
            "gap": [result["gap"] if result else None for result in results],
            "points": [
                {"parts": to_json_value(point.parts), "reason": point.reason, "result": result}
                for point, result in zip(self.points, results, strict=True)
            ],
        }

    def write_csv(self, path: str | Path) -> None:
        """Write `table()` as CSV.

        Args:
            path: The output file. An existing file is replaced.

        Raises:
            InputError: If `path` is not writable.

        Example:
            >>> import occupax as ox
            >>> curve = ox.tradeoff(lambda w: ox.Problem("FrozenLake-v1", w * ox.Reward()), [1, 2])
            >>> curve.write_csv("curve.csv")
        """
        from occupax.export.spreadsheet import write_csv

        write_csv(self.table(), path)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Plot the value and any shadow prices against the setting.

        Args:
            path: An image file to write, in the format of its suffix. By default, none.

        Returns:
            The Matplotlib figure.

        Raises:
            InputError: If `path` is not writable.

        Example:
            >>> import occupax as ox
            >>> curve = ox.tradeoff(lambda w: ox.Problem("FrozenLake-v1", w * ox.Reward()), [1, 2])
            >>> curve.plot().axes[0].get_xlabel()
            'w'
        """
        from occupax.plotting.tradeoff import plot_tradeoff, save_figure

        figure = plot_tradeoff(self)
        if path is not None:
            save_figure(figure, path)
        return figure

    def __str__(self) -> str:
        def format_cell(name: str, cell: Any) -> str:
            if isinstance(cell, float):
                return f"{cell:.1g}" if name == "gap" else f"{cell:.6g}"
            return cell or ""

        columns = [
            [escape_control_characters(name), *(format_cell(name, cell) for cell in cells)]
            for name, cells in self.table().items()
        ]
        rows = list(zip(*columns, strict=True))
        return f"{escape_control_characters(self.title)}\n{format_table(rows)}"

    __repr__ = __str__


def tradeoff(
    problem_at: Callable[[float], Problem],
    settings: Iterable[float],
    method: str = "solve",
    *,
    name: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Tradeoff:
    """Solve or learn `problem_at(setting)` for each setting.

    Args:
        problem_at: A function from a number, such as a weight or a bound, to a problem.
        settings: The numbers to pass to `problem_at`.
        method: "solve" or "learn".
        name: The setting's name in tables and plots. By default, that of `problem_at`'s parameter.
        progress: Whether to show a progress bar. By default, only on a terminal.
        **options: Keyword arguments for `solve` or `learn`.

    Returns:
        The trade-off curve. An infeasible setting is a point without a result.

    Raises:
        InputError: If `problem_at` is not callable, `method` is unknown, or `settings` is not
            from 1 to 10,000 finite numbers.

    Example:
        >>> import occupax as ox
        >>> def make_problem(weight):
        ...     return ox.Problem("FrozenLake-v1", weight * ox.Reward(), discount=0.9)
        >>> [round(value, 2) for value in ox.tradeoff(make_problem, [1, 2]).table()["value"]]
        [0.07, 0.14]
    """
    if not callable(problem_at):
        raise InputError("problem_at must be callable, as in lambda weight: Problem(env, ...).")
    values = parse_finite_array(list(settings), "settings").ravel().tolist()
    if not 0 < len(values) <= MAX_POINTS:
        raise InputError(f"settings must have 1 to {MAX_POINTS:,} entries; got {len(values):,}.")
    run = _resolve_method(method)
    name = name or next(iter(inspect.signature(problem_at).parameters), "setting")
    points = []
    titles = []
    with show_progress_bar("tradeoff", progress) as advance:
        for index, setting in enumerate(values):
            advance(index / len(values), f"{name} = {setting:g}")
            problem = problem_at(setting)
            titles.append(f"{problem.name} ({problem.criterion})")
            try:
                result = run(problem, **options)
            except Infeasible as error:
                points.append(TradeoffPoint(setting, None, reason=str(error)))
                continue
            names = _make_unique_names(constraint.utility for constraint in problem.constraints)
            points.append(
                TradeoffPoint(setting, result, _evaluate_summands(problem, result), names)
            )
            if result.status == "interrupted":
                break
    return Tradeoff(name, tuple(points), titles[0] if len(set(titles)) == 1 else problem.name)


def _resolve_method(name: str) -> Callable[..., Result]:
    if name == "learn":
        from occupax.api.learn import learn

        return partial(learn, progress=False)
    if name == "solve":
        from occupax.api.solve import solve

        return partial(solve, progress=False)
    raise make_unknown_name_error("method", name, ("solve", "learn"))


def _make_unique_names(utilities: Iterable[object]) -> tuple[str, ...]:
    counts = Counter[str]()
    names = []
    for name in map(str, utilities):
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} {counts[name]}")
    return tuple(names)


def _evaluate_summands(problem: Problem, result: Result) -> dict[str, float | None]:
    """The value of the result's policy under each unweighted summand of the utility."""
    if not isinstance(problem.utility, SumUtility) or len(problem.utility.summands) < 2:
        return {}
    summands = [summand for _, summand in problem.utility.summands]
    criterion = problem.criterion

    def evaluate_summand(summand: Any) -> float | None:
        subproblem = Problem(
            problem.env,
            summand,
            discount=None if criterion.average else criterion.discount,
            horizon=criterion.horizon,
            average=criterion.average,
            after_end=criterion.after_end,
            masks=problem.masks,
        )
        value = None if result.value is None else evaluate(subproblem, result.policy).value
        return value if value is not None and np.isfinite(value) else None

    return dict(zip(_make_unique_names(summands), map(evaluate_summand, summands), strict=True))
