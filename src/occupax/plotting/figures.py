"""Select the plots for a result, and render them as a Matplotlib figure or as SVG."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from occupax._support.errors import InputError, make_unknown_name_error
from occupax.plotting import curves, maps, slices
from occupax.plotting.style import RC_PARAMS
from occupax.serialization.classes import MissingArchitecture

if TYPE_CHECKING:
    from occupax.results.result import Result


_PLOT_KINDS = ("learning", "occupancy", "policy", "constraints")
PANEL_WIDTH = 5.4
_LEGEND_HEIGHT = 0.29


@dataclass(frozen=True)
class Panel:
    kind: str
    draw: Callable[[Axes], None]
    height: float = 3.6


def build_panels(result: Result, optimum: float | None) -> list[Panel]:
    policy = result.policy
    panels = []
    if curves.has_curve(result):
        draw = partial(
            curves.draw_learning_curves, groups={result.method: [result]}, optimum=optimum
        )
        panels.append(Panel("learning", draw))
    row_count = min(maps.MAX_ROWS, policy.spec.env_spaces.observation_space.value_count or 0)
    height = 1.7 + 0.2 * max(row_count, 5)
    if result.grid:
        height = 0.4 + min(4.7, max(1.0, PANEL_WIDTH * result.grid[0] / result.grid[1]))
    if result.occupancy is not None:
        panels.append(Panel("occupancy", partial(maps.draw_occupancy, result=result), height))
    if not isinstance(policy.spec.architecture, MissingArchitecture):
        if maps.is_single_table(policy) or result.occupancy is not None:
            height += _LEGEND_HEIGHT if result.grid else 0
            panels.append(Panel("policy", partial(maps.draw_policy, result=result), height))
        elif slices.has_slice(policy):
            panels.append(Panel("policy", partial(slices.draw_policy_slice, policy=policy), 4.0))
    for index in range(len(result.constraints)):
        draw = partial(curves.draw_constraint, result=result, constraint_index=index)
        panels.append(Panel("constraints", draw, 3.2 if f"use_{index}" in result.history else 1.9))
    return panels


def build_result_figure(result: Result, kind: str | None, optimum: float | None) -> Figure:
    from matplotlib import pyplot  # Registers the figure for notebooks and pyplot.show().

    if kind is not None and kind not in _PLOT_KINDS:
        raise make_unknown_name_error("plot", kind, _PLOT_KINDS)
    all_panels = build_panels(result, optimum)
    panels = [panel for panel in all_panels if kind in (None, panel.kind)]
    if not panels:
        available = ", ".join(dict.fromkeys(panel.kind for panel in all_panels)) or "none"
        raise InputError(f"This result has no plot for kind={kind!r}. Available: {available}.")
    column_count = min(2, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    heights = [max(panel.height for panel in row) for row in batched(panels, column_count)]
    with matplotlib.rc_context(RC_PARAMS):
        figure = pyplot.figure(
            figsize=(PANEL_WIDTH * column_count, sum(heights)), layout="constrained"
        )
        grid = figure.add_gridspec(row_count, column_count, height_ratios=heights)
        for index, panel in enumerate(panels):
            panel.draw(figure.add_subplot(grid[index]))
    return figure


def render_svg(panel: Panel, width: float = PANEL_WIDTH) -> str:
    """An inline SVG element. Text is not converted to paths, so the browser's fonts apply."""
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(width, panel.height), layout="constrained")
        buffer = io.StringIO()
        panel.draw(figure.add_subplot())
        empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", dpi=144, metadata=empty_metadata)
    svg = buffer.getvalue()
    return f'<svg role="img" aria-label="{panel.kind}" {svg.partition("<svg ")[2]}'
