"""Read a problem file, which is a `RunConfig` in TOML."""

import re
import tomllib
from pathlib import Path
from typing import Any

from occupax._support.errors import InputError
from occupax.config.run_config import RunConfig
from occupax.readers.paths import (
    translate_decode_errors,
    translate_read_errors,
    validate_input_path,
)

_MAX_FILE_BYTES = 1_000_000
_TOP_LEVEL_KEYS = {"env", "utility", "constraints", "algorithm", "episodes"}
# These are top-level keys too, but are also plausible arguments of an environment.
_AMBIGUOUS_KEYS = {"discount", "horizon", "steps", "seed", "average", "start"}
_RESERVED_KEYS_BY_TABLE = {
    "env_args": _TOP_LEVEL_KEYS,
    "settings": _TOP_LEVEL_KEYS | _AMBIGUOUS_KEYS,
    "parameters": _TOP_LEVEL_KEYS | _AMBIGUOUS_KEYS,
}


def read_problem_file(path: str | Path) -> RunConfig:
    """Read the file. The files and modules that it names are relative to its directory."""
    path = validate_input_path(path, _MAX_FILE_BYTES)
    with (
        translate_read_errors(path),
        translate_decode_errors(path, "UTF-8", "TOML requires it: save the file as UTF-8."),
    ):
        text = path.read_text(encoding="utf-8-sig")
    try:
        values = tomllib.loads(text)
        _validate_key_scopes(values)
        return RunConfig().with_overrides(values, str(path.parent))
    except tomllib.TOMLDecodeError as error:
        hint = _build_syntax_hint(text, error)
        raise InputError(f"{path.name} is not valid TOML: {error}.{hint}") from None
    except RecursionError:
        raise InputError(f"{path.name} is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{path.name}: {error}") from None


def _build_syntax_hint(text: str, error: Exception) -> str:
    if not (location := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(location[1]) - 1].strip()
    return (
        f" The line is {line[:80]!r}. Write key = value, with ASCII spaces and with strings in "
        'straight quotes, as in env = "data/model.csv".'
    )


def _validate_key_scopes(values: dict[str, Any]) -> None:
    """Reject a top-level key below a [table] header, which TOML assigns to that table."""
    for table_name, reserved_keys in _RESERVED_KEYS_BY_TABLE.items():
        table = values.get(table_name)
        if isinstance(table, dict) and (misplaced_keys := reserved_keys & table.keys()):
            raise InputError(
                f"{min(misplaced_keys)} is inside the table [{table_name}]. Move it above the "
                "first table."
            )
