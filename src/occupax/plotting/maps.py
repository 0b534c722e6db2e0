"""Plots over enumerable states: the occupancy distribution, and the policy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import PowerNorm, to_rgba_array
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from occupax.export.policy_table import get_axis_labels
from occupax.plotting.style import (
    HEATMAP_COLORMAP,
    PALETTE,
    TEXT_COLOR,
    add_legend_below,
    format_label,
)
from occupax.policies.policy import Policy
from occupax.policies.table import Table
from occupax.pytrees import Array

if TYPE_CHECKING:
    from occupax.results.result import Result


MAX_ROWS = 24
_MAX_COLUMNS = 16
# The maximum numbers of cells for per-cell text, and for per-cell vector shapes.
_MAX_ANNOTATED_CELLS = 160
_MAX_VECTOR_CELLS = 400
_MIN_VISIBLE_FRACTION = 5e-4
_OTHER_ACTIONS_COLOR = "#c9ced6"
_TERMINAL_COLOR = "#3a4452"


def _normalize_occupancy(result: Result) -> Array:
    shape = result.policy.spec.env_spaces.table_shape
    occupancy = np.ones(shape or ()) if result.occupancy is None else np.asarray(result.occupancy)
    return np.maximum(occupancy, 0) / (occupancy.sum() or 1)


def _select_largest(totals: Array, max_count: int) -> Array:
    return np.sort(np.argsort(-totals, kind="stable")[:max_count])


def _format_title(title: str, shown_states: Array, state_count: int) -> str:
    return (
        title
        if len(shown_states) == state_count
        else f"{title}: {len(shown_states)} of {state_count:,} states"
    )


def _hide_frame(axes: Axes) -> None:
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def _format_grid_axes(axes: Axes, rows: int, columns: int) -> None:
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), aspect="equal", anchor="NW")
    axes.set(xticks=[], yticks=[])
    _hide_frame(axes)


def _label_state_rows(axes: Axes, result: Result, shown_states: Array) -> None:
    states = get_axis_labels(result.policy)[0]
    axes.set_yticks(
        range(len(shown_states)), [format_label(states[index], 22) for index in shown_states]
    )
    axes.set_ylim(len(shown_states) - 0.5, -0.5)
    _hide_frame(axes)


def _draw_heatmap(axes: Axes, fractions: Array) -> None:
    rows, columns = fractions.shape
    norm = PowerNorm(0.5, 0, fractions.max() or 1)
    colormap: Any = {"cmap": HEATMAP_COLORMAP, "norm": norm}
    if fractions.size <= _MAX_VECTOR_CELLS:
        edges = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
        image: Any = axes.pcolormesh(*edges, fractions, ec="white", lw=1, **colormap)
    else:
        image = axes.imshow(fractions, aspect="auto", interpolation="nearest", **colormap)
    if fractions.size > _MAX_ANNOTATED_CELLS or columns > 12:
        colorbar = axes.figure.colorbar(image, ax=axes, shrink=0.7, format=PercentFormatter(1))
        colorbar.outline.set_visible(False)
        return
    font_size = 8.5 if columns <= 8 else 7
    for (row, column), fraction in np.ndenumerate(fractions):
        if fraction >= _MIN_VISIBLE_FRACTION:
            color = "white" if norm(fraction) > 0.58 else TEXT_COLOR
            text = f"{fraction:.{int(fraction < 0.0995)}%}"
            axes.text(column, row, text, ha="center", va="center", color=color, size=font_size)


def draw_occupancy(axes: Axes, result: Result) -> None:
    distribution = _normalize_occupancy(result)
    title = "Normalised occupancy"
    if result.grid:
        _draw_heatmap(axes, distribution.sum(axis=1).reshape(result.grid))
        _format_grid_axes(axes, *result.grid)
        axes.set_title(title)
        return
    shown_states = _select_largest(distribution.sum(axis=1), MAX_ROWS)
    shown_actions = _select_largest(distribution.sum(axis=0), _MAX_COLUMNS)
    _draw_heatmap(axes, distribution[shown_states][:, shown_actions])
    action_labels = get_axis_labels(result.policy)[1]
    labels = [format_label(action_labels[index], 16) for index in shown_actions]
    is_crowded = max(map(len, labels)) * len(labels) > 48
    rotation: Any = {"rotation": 35, "ha": "right"} if is_crowded else {}
    axes.set_xticks(range(len(shown_actions)), labels, **rotation)
    _label_state_rows(axes, result, shown_states)
    axes.set_title(_format_title(title, shown_states, len(distribution)))


def is_single_table(policy: Policy) -> bool:
    return policy.weights is None and Table.compute_shape(policy.spec) is not None


def draw_policy(axes: Axes, result: Result) -> None:
    policy = result.policy
    distribution = _normalize_occupancy(result)
    state_mass = distribution.sum(axis=1)
    conditional = distribution / np.maximum(state_mass[:, None], 1e-300)
    if is_single_table(policy):
        table = policy.table()
        title = "Policy"
    else:
        table = conditional
        title = "Action frequencies, over all episodes"
    if table.ndim == 3 and (result.grid or not policy.is_time_dependent):
        title = "Policy, averaged over time" if policy.is_time_dependent else title
        table = np.where(state_mass[:, None] > 0, conditional, table[0])
    is_terminal = result.terminal_states
    if is_terminal is None:
        is_terminal = np.zeros(len(state_mass), bool)
    action_mass = (state_mass * ~is_terminal) @ table.reshape(-1, *distribution.shape).mean(axis=0)
    # Only the most frequent actions get their own palette entry.
    colored_actions = _select_largest(action_mass, len(PALETTE))
    action_colors = np.full(len(action_mass), _OTHER_ACTIONS_COLOR, object)
    action_colors[colored_actions] = PALETTE[: len(colored_actions)]
    # A terminal state is drawn as always taking one extra action.
    table = np.where(is_terminal[:, None], 0, table)
    table = np.insert(table, len(action_mass), is_terminal, axis=-1)
    rgba_colors = to_rgba_array([*action_colors, _TERMINAL_COLOR])
    is_visited = is_terminal | (state_mass > min(_MIN_VISIBLE_FRACTION, 0.1 / len(state_mass)))
    if result.grid and len(state_mass) <= _MAX_VECTOR_CELLS:
        row, column = np.divmod(np.arange(len(state_mass)), result.grid[1])
        _draw_stacked_bars(axes, table, rgba_colors, is_visited, column - 0.43, 0.86, row, 0.86)
        _format_grid_axes(axes, *result.grid)
    elif result.grid:
        _draw_modal_actions(axes, table.reshape(*result.grid, -1), rgba_colors)
        _format_grid_axes(axes, *result.grid)
        title += ": most probable action"
    else:
        shown_states = _select_largest(state_mass, MAX_ROWS)
        if table.ndim == 3:
            _draw_modal_actions(axes, table[:, shown_states].swapaxes(0, 1), rgba_colors)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set_xlabel("time")
            title = "Most probable action"
        else:
            rows = np.arange(len(shown_states))
            _draw_stacked_bars(
                axes,
                table[shown_states],
                rgba_colors,
                is_visited[shown_states],
                0 * rows,
                1,
                rows,
                0.72,
            )
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            axes.set(xlim=(0, 1), xlabel="action probability")
        _label_state_rows(axes, result, shown_states)
        title = _format_title(title, shown_states, len(state_mass))
    axes.set_title(title)
    actions = get_axis_labels(policy)[1]
    prefix = "action " if isinstance(actions, range) else ""
    handles = {
        f"{prefix}{actions[index]}": Patch(color=action_colors[index]) for index in colored_actions
    }
    handles |= (
        {"other actions": Patch(color=_OTHER_ACTIONS_COLOR)}
        if len(colored_actions) < len(action_mass)
        else {}
    )
    handles |= {"terminal state": Patch(color=_TERMINAL_COLOR)} if is_terminal.any() else {}
    add_legend_below(axes, list(handles.values()), list(handles), max_length=24)


def _draw_stacked_bars(
    axes: Axes,
    table: Array,
    rgba_colors: Array,
    is_visited: Array,
    left: Array,
    width: float,
    center: Array,
    height: float,
) -> None:
    """One stacked bar of action probabilities for each state; translucent if rarely visited."""
    state, action = np.nonzero(table > 1e-4)
    right = left[state] + width * table.cumsum(axis=1)[state, action]
    x = np.stack([right - width * table[state, action], right], axis=1)[:, [0, 1, 1, 0]]
    y = center[state, None] + height * np.array([-0.5, -0.5, 0.5, 0.5])
    face_colors = rgba_colors[action]
    face_colors[:, 3] = np.where(is_visited[state], 1, 0.22)
    axes.add_collection(
        PolyCollection(list(np.stack([x, y], axis=-1)), fc=face_colors, linewidths=0)
    )


def _draw_modal_actions(axes: Axes, probabilities: Array, rgba_colors: Array) -> None:
    """Colour each cell by its most probable action, with that probability as the opacity."""
    image = rgba_colors[probabilities.argmax(axis=-1)]
    image[..., 3] = probabilities.max(axis=-1).clip(0, 1)
    axes.imshow(image, aspect="auto", interpolation="none")
