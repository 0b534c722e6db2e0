"""A progress bar on standard error, shown only on a terminal."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ProgressCallback = Callable[[float, str], None]
"""Called with the completed fraction and a short status text."""


@contextmanager
def show_progress_bar(title: str, is_visible: bool | None = None) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar. By default it is visible on a terminal."""
    if not (sys.stderr.isatty() if is_visible is None else is_visible):
        yield lambda fraction, status: None
        return
    from rich import progress  # Imported lazily: most runs show no bar.
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1.0, status="starting")
        yield lambda fraction, status: bar.update(task, completed=fraction, status=status)


@contextmanager
def show_job_progress(
    title: str, total: int, is_visible: bool | None = None
) -> Iterator[Callable[[], None]]:
    """Show a progress bar over `total` jobs, and yield a function to call as each finishes."""
    with show_progress_bar(title, is_visible) as update_bar:
        counter = itertools.count(1)
        yield lambda: update_bar(
            (finished_count := next(counter)) / total, f"{finished_count} of {total}"
        )
