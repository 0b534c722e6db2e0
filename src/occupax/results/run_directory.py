"""Write a run directory, under a file lock.

`run.json` names the arrays file that belongs to it, so replacing `run.json` is the single atomic
step that moves the directory from one consistent state to the next.
"""

from __future__ import annotations

import csv
import io
import json
import os
import platform
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from occupax._support.atomic_write import PARTIAL_SUFFIX, write_files_atomically
from occupax._support.errors import InputError
from occupax._support.json_values import to_json_value
from occupax.config import trust
from occupax.config.run_config import RunConfig
from occupax.pytrees import Array, PyTree
from occupax.serialization.encoding import encode_tree
from occupax.serialization.records import serialize
from occupax.serialization.schema import FORMAT_VERSION

if TYPE_CHECKING:
    from occupax.results.result import Result


FORMAT_NAME = "occupax run"
METADATA_FILENAME = "run.json"
ARRAYS_FILENAME_PATTERN = re.compile(r"arrays-([0-9a-f]{8})\.safetensors")
_HISTORY_FILENAME = "history.csv"
_LOCK_FILENAME = ".lock"


@dataclass(frozen=True)
class RunDirectory:
    """A run directory whose lock this process holds."""

    path: Path
    run_config: RunConfig | None = None
    """The configuration from which the command can rebuild the problem."""

    def save(
        self,
        result: Result,
        *,
        finished: bool = True,
        checkpoint: PyTree = None,
        **extra_metadata: Any,
    ) -> None:
        """Atomically replace the saved run. `extra_metadata` is added to `run.json`."""
        arrays: dict[str, Array] = {}
        trees = {"result": result, "checkpoint": checkpoint}
        layout = {name: encode_tree(serialize(tree), name, arrays) for name, tree in trees.items()}
        arrays["layout"] = np.frombuffer(json.dumps(layout, allow_nan=False).encode(), np.uint8)
        data = safetensors.numpy.save(arrays)
        arrays_filename = f"arrays-{zlib.crc32(data):08x}.safetensors"
        metadata = {
            "format": FORMAT_NAME,
            "format_version": FORMAT_VERSION,
            "finished": finished,
            "arrays": arrays_filename,
            "result": result.summary(),
            **to_json_value(extra_metadata),
            "description": self.run_config and self.run_config.to_json(),
            "versions": _get_package_versions(),
        }
        text = json.dumps(metadata, indent=2, allow_nan=False) + "\n"
        contents = {
            arrays_filename: data,
            METADATA_FILENAME: text.encode(),
            _HISTORY_FILENAME: _encode_history_csv(result.history),
        }
        write_files_atomically(self.path, contents, unsynced_name=_HISTORY_FILENAME)
        self._remove_stale_arrays(arrays_filename)

    def _remove_stale_arrays(self, current_filename: str) -> None:
        for filename in os.listdir(self.path):
            final_name = filename.lstrip(".").removesuffix(PARTIAL_SUFFIX)
            if filename != current_filename and ARRAYS_FILENAME_PATTERN.fullmatch(final_name):
                with suppress(OSError):
                    (self.path / filename).unlink()


type RunDestination = str | os.PathLike[str] | RunDirectory | None


@cache
def _get_package_versions() -> dict[str, str]:
    packages = ("occupax", "jax", "jaxlib", "numpy", "scipy", "gymnasium")
    return {name: version(name) for name in packages} | {"python": platform.python_version()}


def _encode_history_csv(history: Mapping[str, Array]) -> bytes:
    def format_column(column: Array) -> list[Any]:
        return [int(x) if x % 1 == 0 and abs(x) < 1e15 else x for x in np.ravel(column).tolist()]

    text = io.StringIO()
    names = [name if name[:1].isalpha() else f"'{name}" for name in history]
    rows = zip(*map(format_column, history.values()), strict=False)
    csv.writer(text).writerows([names or ["episodes", "steps", "value"], *rows])
    return text.getvalue().encode()


@contextmanager
def lock_directory(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Create `directory` and hold its lock, which the OS releases even if the process crashes."""
    import filelock

    path = Path(directory).expanduser().absolute()
    is_new = not path.exists()
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path / _LOCK_FILENAME, blocking=False))
        except filelock.Timeout:
            raise InputError(
                f"{directory} is in use by another run. Wait for it, or use another directory."
            ) from None
        except OSError as error:
            cause = "it is a file" if path.is_file() else error.strerror or error
            raise InputError(f"{directory} cannot be used as a directory: {cause}.") from error
        try:
            yield path
        finally:
            # A call that fails on invalid input must not leave an empty directory.
            with suppress(OSError):
                if is_new and os.listdir(path) == [_LOCK_FILENAME]:
                    (path / _LOCK_FILENAME).unlink()
                    path.rmdir()


@contextmanager
def create_run_directory(
    out: RunDestination, overwrite: bool = False, run_config: RunConfig | None = None
) -> Iterator[RunDirectory | None]:
    """Lock the directory for a new run. An overwritten run remains until the first save."""
    if out is None or isinstance(out, RunDirectory):
        yield out
        return
    with lock_directory(out) as path:
        if is_run_directory(path):
            if not overwrite:
                raise InputError(
                    f"{out} already holds a run. Resume it, use another directory, or replace it "
                    "with --overwrite (in Python, overwrite=True)."
                )
        else:
            for filename in (METADATA_FILENAME, _HISTORY_FILENAME):
                if (path / filename).exists():
                    raise InputError(
                        f"{out} is not a run directory, but contains {filename}, which saving "
                        "would overwrite. Use another directory."
                    )
        if run_config:
            trust.record_trust(run_config)
        yield RunDirectory(path, run_config)


def is_run_directory(path: Path) -> bool:
    """Whether `path` holds a run, even a corrupt one."""
    return (path / METADATA_FILENAME).exists() and any(
        map(ARRAYS_FILENAME_PATTERN.fullmatch, os.listdir(path))
    )
