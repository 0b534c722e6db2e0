"""Render the report as one HTML page, with no scripts and no external resources.

The template escapes every value. Only Matplotlib's SVG, which it has escaped itself, is trusted.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from occupax._support.atomic_write import write_file_atomically
from occupax._support.progress import show_job_progress
from occupax.config.run_config import RunConfig
from occupax.plotting.curves import draw_learning_curves, has_curve
from occupax.plotting.figures import PANEL_WIDTH, Panel, build_panels, render_svg
from occupax.results.result import Result, format_estimate

if TYPE_CHECKING:
    from occupax.experiments.report.report import ReportEntry

_MAX_DETAILED_RUNS = 8
_MAX_CONSTRAINT_PLOTS = 12
_NON_PROBLEM_KEYS = (
    "algorithm",
    "settings",
    "episodes",
    "steps",
    "seed",
    "policy",
    "sweep",
    "folders",
)
_MISSING_VALUE = "–"


def write_report_page(entries: Sequence["ReportEntry"], path: Path) -> None:
    problems = {entry.result.problem for entry in entries}
    # One seed represents each setting of a sweep.
    representatives = list({entry.group: entry for entry in reversed(entries)}.values())[::-1]
    representatives = representatives[:_MAX_DETAILED_RUNS]
    entries_by_problem: dict[str, list[ReportEntry]] = {}
    for entry in entries:
        entries_by_problem.setdefault(entry.problem_key, []).append(entry)
    sections = []
    with show_job_progress("drawing", len(representatives)) as advance:
        overviews = [
            _build_overview(comparable, is_complete=len(comparable) == len(entries))
            for comparable in entries_by_problem.values()
            if len(comparable) > 1 or len(representatives) < len(entries)
        ]
        for entry in representatives:
            sections.append(_build_section(entry))
            advance()
    page = _load_template().render(
        title=entries[0].result.problem if len(problems) == 1 else f"{len(entries)} runs",
        entries=entries,
        overviews=overviews,
        sections=sections,
    )
    write_file_atomically(path, page.encode(errors="backslashreplace"))


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("occupax.experiments.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        sample_count=_format_count,
        estimate=_format_estimate,
        number=_format_number,
        setting=_format_setting,
        suboptimality=_compute_suboptimality,
    )
    return environment.get_template("page.html.jinja")


def _format_count(count: int) -> str:
    return f"{count:,}" if count else _MISSING_VALUE


def _format_estimate(value: float | None, interval: tuple[float, float] | None) -> str:
    return _MISSING_VALUE if value is None else format_estimate(value, interval)


def _format_number(value: float | None, digits: int = 5) -> str:
    return _MISSING_VALUE if value is None else f"{value:.{digits}g}"


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(str, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _compute_suboptimality(entry: "ReportEntry") -> float | None:
    value = entry.result.value
    return None if value is None or entry.optimum is None else entry.optimum - value


def _render_figure(panel: Panel) -> dict[str, Any]:
    is_wide = panel.kind == "learning"
    return {"is_wide": is_wide, "svg": render_svg(panel, PANEL_WIDTH * (2 if is_wide else 1))}


def _build_overview(entries: list["ReportEntry"], is_complete: bool) -> dict[str, Any]:
    """The template context for the learning curves and table of one problem's runs."""
    groups: dict[str, list[Result]] = {}
    for entry in entries:
        if has_curve(entry.result):
            groups.setdefault(entry.group, []).append(entry.result)
    optima = (entry.optimum for entry in entries if entry.optimum is not None)
    draw = partial(draw_learning_curves, groups=groups, optimum=next(optima, None))
    result = entries[0].result
    problem_name = ", ".join([result.problem, *(report.name for report in result.constraints)])
    return {
        "title": "All runs" if is_complete else problem_name,
        "figures": [_render_figure(Panel("learning", draw, 4.2))] if groups else [],
        "entries": entries,
    }


def _build_section(entry: "ReportEntry") -> dict[str, Any]:
    """The template context for the details of one run."""
    panels = build_panels(entry.result, entry.optimum)
    constraint_panels = [panel for panel in panels if panel.kind == "constraints"]
    return {
        "entry": entry,
        "figures": [_render_figure(panel) for panel in panels if panel.kind != "constraints"],
        "constraint_figures": list(map(_render_figure, constraint_panels[:_MAX_CONSTRAINT_PLOTS])),
        "settings": _collect_settings(entry),
    }


def _collect_settings(entry: "ReportEntry") -> dict[str, dict[str, Any]]:
    result = entry.result
    metadata = entry.metadata
    defaults = RunConfig().to_json()
    problem = {
        key: value
        for key, value in (metadata.get("description") or {}).items()
        if value != defaults.get(key) and key not in _NON_PROBLEM_KEYS
    }
    if result.ended_share:
        problem["absorbing-state mass"] = f"{result.ended_share:.1%}"
    budget = {
        f"budget in {unit}": count and f"{count:,.0f}"
        for unit, count in metadata.get("budget", {}).items()
    }
    method = {"policy": repr(result.policy)[9:-1], "seed": metadata.get("seed")}
    return {
        "Problem": problem or {"problem": result.problem},
        "Settings": method | budget | result.settings | {"model fit": result.model_fit},
        "Versions": metadata.get("versions", {}),
    }
