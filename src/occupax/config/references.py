"""Resolve references of the form `module:name`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from occupax._support.errors import InputError, make_unknown_name_error, reraise_user_code_errors


def import_module(name: str, directory: Path) -> ModuleType:
    """Import a module that is installed or in `directory`. This runs the module's code."""
    name = name.removesuffix(".py")
    top_level = name.partition(".")[0]
    is_local = (directory / f"{top_level}.py").is_file() or (directory / top_level).is_dir()
    # The entry is never removed: deferred imports and worker processes need it.
    if is_local and str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    with reraise_user_code_errors(f"Importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise InputError(f"There is no module {name!r}, either installed or in {directory}.")


def resolve_reference(reference: str, directory: Path) -> Any:
    """Return the object that `reference` names. The name may be a dotted attribute path."""
    module_name, _, attribute_path = reference.partition(":")
    target: Any = import_module(module_name, directory)
    for attribute in attribute_path.split("."):
        if not hasattr(target, attribute):
            public_names = [name for name in dir(target) if not name.startswith("_")]
            raise make_unknown_name_error(f"name in {module_name}", attribute, public_names)
        target = getattr(target, attribute)
    return target
