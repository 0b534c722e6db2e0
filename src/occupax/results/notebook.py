"""The HTML representation of a result in a notebook."""

from __future__ import annotations

from base64 import b64encode
from html import escape
from typing import TYPE_CHECKING

from occupax.plotting.figures import build_panels, render_svg

if TYPE_CHECKING:
    from occupax.results.result import Result


_CELL_STYLE = "text-align:left;vertical-align:top;padding:2px 14px 2px 0"
_IMAGE_STYLE = "width:430px;max-width:100%;vertical-align:top;margin:8px 8px 0 0"
_MAX_PANELS = 6


def render_notebook_html(result: Result) -> str:
    """Uses inline styles and data URLs: notebooks strip CSS and SVG from untrusted output."""
    rows = (
        f'<tr><th style="{_CELL_STYLE}">{escape(label)}</th>'
        f'<td style="{_CELL_STYLE}">{escape(text)}</td></tr>'
        for label, text in result.summary_rows()
    )
    images = (
        f'<img alt="{panel.kind}" style="{_IMAGE_STYLE}" '
        f'src="data:image/svg+xml;base64,{b64encode(render_svg(panel).encode()).decode()}">'
        for panel in build_panels(result, None)[:_MAX_PANELS]
    )
    # These two classes stop MathJax from interpreting dollar signs in names.
    table = f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'
    return f"<div>{table}{''.join(images)}</div>"
