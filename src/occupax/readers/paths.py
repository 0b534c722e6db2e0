"""Validate input paths and sizes, and translate I/O failures into `InputError`."""

import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from occupax._support.errors import InputError, reraise_as_input_error, reraise_conversion_errors

MAX_FILE_BYTES = 2_000_000_000
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
TABLE_OPTIONS = ("sheet", "encoding")


def validate_input_path(path: str | Path, max_bytes: int = MAX_FILE_BYTES) -> Path:
    """Return `path` with `~` expanded. It must be a readable file of at most `max_bytes`."""
    with reraise_conversion_errors(f"path must be a str or a Path, not {type(path).__name__}"):
        path = Path(path).expanduser()
    with translate_read_errors(path):
        if not path.is_file():
            raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
        validate_size(path.name, path.stat().st_size, max_bytes)
        path.open("rb").close()
    return path


def validate_size(subject: str, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise InputError(
            f"{subject} is {byte_count / 1e6:,.6g} MB; the maximum is {max_bytes / 1e6:,.0f} MB."
        )


def validate_uncompressed_size(path: Path, max_bytes: int) -> None:
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
    validate_size(f"Uncompressed, {path.name}", byte_count, max_bytes)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` as an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def translate_decode_errors(path: Path, encoding: str, hint: str) -> AbstractContextManager[None]:
    """Re-raise a `UnicodeError` as an `InputError` that ends with `hint`."""
    return reraise_as_input_error(
        lambda _: f"{path.name} is not {encoding} text. {hint}", UnicodeError
    )


def translate_format_errors(path: Path, file_format: str) -> AbstractContextManager[None]:
    """Re-raise any exception as an `InputError`: parsers raise every type on a corrupt file."""
    return reraise_as_input_error(
        lambda error: (
            f"{path} is truncated or damaged, or not {file_format} ({get_first_line(error)})."
        )
    )


def get_first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
