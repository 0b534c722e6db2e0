"""Training curves: the objective, each constraint's value, and a comparison of algorithms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from occupax.plotting.style import (
    ALERT_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    add_legend_below,
    format_count_axis,
    format_label,
    get_color,
)
from occupax.pytrees import Array

if TYPE_CHECKING:
    from occupax.experiments.comparison import Comparison
    from occupax.results.result import Interval, Result

_MAX_LEGEND_ENTRIES = 12
_FINAL_VALUE_STYLE: Any = {
    "marker": "o",
    "markersize": 7,
    "markeredgecolor": "white",
    "linestyle": "none",
}


def has_curve(result: Result) -> bool:
    return all(len(result.history.get(name, ())) for name in ("steps", "value"))


def _get_curve(result: Result, column: str) -> tuple[Array, Array]:
    """Omits a short final iteration, whose noisy estimate could look like a collapse."""
    steps = result.history["steps"]
    episode_counts = np.diff(result.history.get("episodes", ()))
    end = (
        -1
        if len(episode_counts) > 2 and episode_counts[-1] < 0.6 * np.median(episode_counts)
        else None
    )
    return steps[:end], result.history[column][:end]


def _draw_final_value(
    axes: Axes, step_count: float, value: float, interval: Interval | None, color: str
) -> None:
    axes.plot(step_count, value, color=color, zorder=4, **_FINAL_VALUE_STYLE)
    if interval:
        axes.plot([step_count, step_count], interval, color=color, zorder=3)


def draw_learning_curves(
    axes: Axes, groups: Mapping[str, Sequence[Result]], optimum: float | None
) -> None:
    """Each group has one hue. A group is, for example, the seeds of one setting."""
    handles: dict[str, Any] = {}
    for index, (name, results) in enumerate(groups.items()):
        color = get_color(index)
        is_single = len(results) == 1
        for result in results:
            curve = _get_curve(result, "value")
            linewidth = 1.8 if is_single else 1
            axes.plot(*curve, color=color, linewidth=linewidth, alpha=1 if is_single else 0.5)
            if result.value is not None:
                _draw_final_value(axes, result.steps, result.value, result.interval, color)
        if index < _MAX_LEGEND_ENTRIES:
            handles[name] = Line2D([], [], color=color, linewidth=2)
    if any(result.value is not None for results in groups.values() for result in results):
        handles["returned policy"] = Line2D([], [], color=MUTED_COLOR, **_FINAL_VALUE_STYLE)
    if optimum is not None:
        handles[f"optimum {optimum:.5g}"] = axes.axhline(
            optimum, color=TEXT_COLOR, dashes=(4, 3), lw=1.1
        )
    axes.set(title="Learning curve", ylabel="value, estimated from training samples")
    format_count_axis(axes, "steps")
    add_legend_below(axes, list(handles.values()), list(handles))


def plot_comparison(comparison: Comparison, axes: Axes | None) -> Figure:
    axes = axes or Figure(figsize=(7, 4.2), layout="constrained").subplots()
    lines = {}
    samples = comparison.samples
    for index, label in enumerate(comparison.curves):
        mean, low, high = comparison.band(label)
        style = ("-", "--", "-.")[index // 10 % 3]
        (lines[label],) = axes.plot(samples, mean, style, color=get_color(index))
        axes.fill_between(samples, low, high, color=get_color(index), alpha=0.2, linewidth=0)
    if comparison.optimum is not None:
        lines["the optimum"] = axes.axhline(comparison.optimum, color=TEXT_COLOR, linestyle=":")
    axes.legend(
        lines.values(), [f" {format_label(label, 80)}" for label in lines], fontsize="small"
    )
    axes.set_title(format_label(comparison.problem, 240), fontsize="medium", wrap=True)
    axes.set(ylabel="value of the policy", xlim=(0, samples[-1]))
    format_count_axis(axes, comparison.unit)
    return axes.get_figure(root=True)  # type: ignore[return-value]


def draw_constraint(axes: Axes, result: Result, constraint_index: int) -> None:
    report = result.constraints[constraint_index]
    column = f"use_{constraint_index}"
    color = get_color(0) if report.met else ALERT_COLOR
    axes.set_title(format_label(report.name, 50))
    if column not in result.history:
        bars = axes.barh(0, report.use, height=0.45, color=color)
        bound_line = axes.axvline(report.limit, color=TEXT_COLOR, dashes=(4, 3), lw=1.1)
        axes.set(yticks=[], ylim=(-0.6, 0.6), xlabel="constraint value")
        axes.spines["left"].set_visible(False)
        value_handle: Any = bars[0]
    else:
        axes.plot(*_get_curve(result, column), color=get_color(0), linewidth=1.5)
        _draw_final_value(axes, result.steps, report.use, report.interval, color)
        bound_line = axes.axhline(report.limit, color=TEXT_COLOR, dashes=(4, 3), lw=1.1)
        value_handle = Line2D([], [], color=color, **_FINAL_VALUE_STYLE)
        axes.set_ylabel("constraint value")
        format_count_axis(axes, "steps")
    shadow_price = "" if report.price is None else f", shadow price {report.price:.4g}"
    labels = [f"value {report.use:.5g}{shadow_price}", f"bound {report.limit:.5g}"]
    add_legend_below(axes, [value_handle, bound_line], labels, max_length=60)
