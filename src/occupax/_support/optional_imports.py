"""Import a package that only an extra installs."""

import importlib
from typing import Any

from occupax._support.errors import OccupaxError


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise an `OccupaxError` that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise OccupaxError(
            f"This needs {error.name}. Install occupax with its {extra} extra, or run "
            f"`pip install {extra}`."
        ) from error
