"""Print the results of commands, as text or as JSON."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any


def print_summary(result: Any, as_json: bool, **extra_fields: Any) -> None:
    """Print `result` as text, or its `summary()` and the `extra_fields` as JSON."""
    print(_format_json(result.summary() | extra_fields) if as_json else result)


def print_written_file(path: Path, result: Any, as_json: bool, **extra_fields: Any) -> None:
    """Report that `path` was written. The JSON form includes the value and gap of `result`."""
    metrics = {key: result.summary()[key] for key in ("value", "gap")}
    fields = {"file": str(path), **metrics, **extra_fields}
    print(_format_json(fields) if as_json else f"Wrote {path}")


def _format_json(fields: dict[str, Any]) -> str:
    from occupax._support.json_values import to_json_value

    return json.dumps(to_json_value(fields), default=str, allow_nan=False)


@contextmanager
def redirect_user_output() -> Iterator[None]:
    """Redirect what user code prints to stderr. On an interrupt, print the exception's notes."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (KeyboardInterrupt, SystemExit) as interruption:
        for note in getattr(interruption, "__notes__", ()):
            print(note, file=sys.stderr)
        raise
