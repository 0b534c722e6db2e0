"""Colours, Matplotlib settings and helpers that all plots share."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import ScaledTranslation

from occupax.export.text_table import escape_control_characters

TEXT_COLOR = "#1d2733"
MUTED_COLOR = "#66717f"
_GRID_COLOR = "#e3e7ec"
ALERT_COLOR = "#c2402a"
PALETTE = (
    "#2166ac", "#e8912d", "#2a9d8f", "#b5478f", "#6a5acd",
    "#8c6d31", "#56b4e9", "#d1495b", "#7a9e1f", "#5c677d",
)  # fmt: skip
HEATMAP_COLORMAP = LinearSegmentedColormap.from_list(
    "visits", ["#f5f8fc", "#a8c8e8", "#3b7fc0", "#0b2f5c"]
)

RC_PARAMS: Any = {
    "font.size": 9.5,
    "text.color": TEXT_COLOR,
    "axes.labelcolor": MUTED_COLOR,
    "axes.edgecolor": "#b8c0ca",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlepad": 10,
    "axes.axisbelow": True,
    "xtick.color": "#b8c0ca",
    "ytick.color": "#b8c0ca",
    "xtick.labelcolor": MUTED_COLOR,
    "ytick.labelcolor": MUTED_COLOR,
    "grid.color": _GRID_COLOR,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.3,
    "legend.columnspacing": 1.2,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0,
    "svg.fonttype": "none",
    "text.usetex": False,
    "text.parse_math": True,
}


def format_label(label: Any, max_length: int = 28) -> str:
    """Truncate a user's label, and escape it so that Matplotlib does not parse it as mathtext."""
    text = escape_control_characters(label)
    return (text if len(text) <= max_length else text[: max_length - 1] + "…").replace("$", r"\$")


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def add_legend_below(
    axes: Axes, handles: Sequence[Any], labels: Sequence[Any], max_length: int = 40
) -> None:
    # Matplotlib omits a label that starts with an underscore, so each gets a leading space.
    texts = [f" {format_label(label, max_length)}" for label in labels]
    column_count = max(1, 64 // (max(map(len, texts)) + 5))
    offset_inches = 0.52 if axes.get_xlabel() else 0.15
    transform = axes.transAxes + ScaledTranslation(0, -offset_inches, axes.figure.dpi_scale_trans)
    placement: Any = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": transform}
    axes.legend(handles, texts, ncols=column_count, **placement)


def format_count_axis(axes: Axes, name: str) -> None:
    axes.set_xlabel(name)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(axis="y")
