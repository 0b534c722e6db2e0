"""Plot a trade-off curve."""

import io
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from occupax._support.atomic_write import write_file_atomically
from occupax.pytrees import Array

if TYPE_CHECKING:
    from occupax.experiments.tradeoff import Tradeoff

_MAX_ANNOTATIONS = 12


def plot_tradeoff(curve: "Tradeoff") -> Figure:
    """Plot the value and shadow prices against the setting, and the frontier of two summands."""
    table = curve.table()
    order = np.argsort([point.setting for point in curve.points])
    status = np.array(table.pop("status"))[order]
    columns = {name: np.array(cells, float)[order] for name, cells in table.items()}
    settings = next(iter(columns.values()))
    summand_names = [name for name in columns if any(name in point.parts for point in curve.points)]
    price_columns = [name for name in columns if name.endswith(" price")]
    panel_count = 1 + (len(summand_names) > 1) + bool(price_columns)
    figure = Figure(figsize=(4.8 * panel_count, 3.8), layout="constrained")
    axes = list(figure.subplots(1, panel_count, squeeze=False)[0])
    _draw_values(axes[0], settings, columns, status)
    if price_columns:
        for name in price_columns:
            axes[1].plot(settings, columns[name], "o-", label=name.removesuffix(" price"))
        axes[1].set_ylabel("shadow price")
        axes[1].sharex(axes[0])
        axes[1].legend()
    for panel in axes[: 1 + bool(price_columns)]:
        panel.set_xlabel(curve.name)
    if len(summand_names) > 1:
        _draw_frontier(
            axes[-1], curve.name, settings, {name: columns[name] for name in summand_names[:2]}
        )
    figure.suptitle(curve.title)
    # Users' names are text, even between dollar signs.
    for text in figure.findobj(Text):
        if text.get_text().count("$") > 1:
            text.set_parse_math(False)
    for panel in axes:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    if 0 < 30 * settings[0] < settings[-1] > 5 * np.median(settings):
        axes[0].set_xscale("log")
    return figure


def save_figure(figure: Figure, path: str | Path) -> None:
    """Atomically write `figure` in the format of the suffix of `path`, or as PNG without one."""
    path = Path(path)
    path = path if path.suffix else path.with_suffix(".png")
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:], dpi=150)
    write_file_atomically(path, image.getvalue())


def _draw_values(axes: Axes, settings: Array, columns: dict[str, Array], status: Array) -> None:
    axes.plot(settings, columns["value"], "o-")
    axes.set_ylabel("value")
    if "low" in columns:
        axes.fill_between(
            settings, columns["low"], columns["high"], alpha=0.2, label="95% interval"
        )
    draw_markers = partial(axes.plot, color="tab:red", linestyle="", markersize=8)
    if (is_violated := status == "limit not met").any():
        draw_markers(
            settings[is_violated],
            columns["value"][is_violated],
            marker="s",
            label="constraint violated",
        )
    if (is_infeasible := status == "infeasible").any():
        bottom = axes.get_xaxis_transform()
        draw_markers(
            settings[is_infeasible],
            [0.03] * is_infeasible.sum(),
            marker="x",
            label="infeasible",
            transform=bottom,
        )
    if axes.get_legend_handles_labels()[0]:
        axes.legend()


def _draw_frontier(axes: Axes, name: str, settings: Array, summands: dict[str, Array]) -> None:
    (y_label, y_values), (x_label, x_values) = summands.items()
    axes.plot(x_values, y_values, "o-")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.margins(0.15)
    axes.locator_params(axis="x", nbins=4)
    points = np.stack([x_values, y_values], axis=1)
    finite_indices = np.flatnonzero(np.isfinite(points).all(axis=1))
    extent = np.ptp(points[finite_indices], axis=0) if finite_indices.size else np.zeros(2)
    extent = np.where(extent > 0, extent, 1)
    previous = np.full(2, np.inf)
    for index in finite_indices:
        if (np.abs(points[index] - previous) / extent).sum() > 2 / _MAX_ANNOTATIONS:
            previous = points[index]
            label = f"{name} = {settings[index]:g}"
            axes.annotate(label, tuple(previous), (5, 5), textcoords="offset points", fontsize=8)
