"""Atomic writes: after a crash or a full disk, a file has all its old or all its new contents."""

import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from occupax._support.errors import OccupaxError, reraise_write_errors

PARTIAL_SUFFIX = ".partial"


def write_file_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Create or replace one file that the user named.

    Like an ordinary write, it follows a symbolic link, keeps the permissions of an existing file,
    and fails on a read-only one.

    Args:
        path: The destination. Its directory must exist.
        data: The complete contents.
    """
    path = Path(path).expanduser()
    with reraise_write_errors(path):
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # A pipe or a device must not be replaced by a regular file.
            return
        target = path.resolve()
        if target.exists():
            target.open("ab").close()  # A rename does not check the file's write permission.
        # No lock is held, so concurrent writers need distinct temporary files.
        temporary = target.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
        _replace_files({target: data}, {target: temporary})


def write_files_atomically(
    directory: Path, contents: Mapping[str, bytes], unsynced_name: str = ""
) -> None:
    """Write all the files under temporary names, and then rename them in order.

    The temporary name of `name` is `.name.partial`, so concurrent writers must hold a lock.

    Args:
        directory: An existing directory.
        contents: The contents of each file, by name.
        unsynced_name: A file that skips `fsync`, because the other files also hold its data.
    """
    files = {directory / name: data for name, data in contents.items()}
    temporaries = {path: path.with_name(f".{path.name}{PARTIAL_SUFFIX}") for path in files}
    try:
        _replace_files(files, temporaries, unsynced_name)
    except OSError as error:
        raise OccupaxError(
            f"{directory} cannot be written: {error.strerror or error}. What was saved there "
            "before is whole."
        ) from error


def _replace_files(
    contents: Mapping[Path, bytes], temporaries: Mapping[Path, Path], unsynced_name: str = ""
) -> None:
    try:
        for path, temporary in temporaries.items():
            temporary.unlink(missing_ok=True)
            with temporary.open("xb") as file:
                with suppress(OSError):  # `path` may be new, or its file system may have no modes.
                    shutil.copymode(path, temporary)
                file.write(contents[path])
                file.flush()
                if path.name != unsynced_name:
                    os.fsync(file.fileno())
        for path, temporary in temporaries.items():
            temporary.replace(path)
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                temporary.unlink()
    for directory in {path.parent for path in contents}:
        _sync_directory(directory)


def _sync_directory(directory: Path) -> None:
    """Make the renames durable before the caller deletes older files."""
    with suppress(OSError):  # Windows cannot open a directory.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
