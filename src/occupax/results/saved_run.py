"""Read a run directory. Reading takes no lock, so it works while the run is in progress."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.numpy

from occupax._support.errors import InputError, reraise_as_input_error, reraise_conversion_errors
from occupax.config.run_config import RunConfig
from occupax.policies.base import PolicySpec
from occupax.policies.conversion import to_architecture
from occupax.policies.policy import Policy
from occupax.pytrees import Array, PyTree
from occupax.readers.paths import translate_format_errors, translate_read_errors
from occupax.results.result import Result
from occupax.results.run_directory import ARRAYS_FILENAME_PATTERN, FORMAT_NAME, METADATA_FILENAME
from occupax.serialization.classes import (
    MissingArchitecture,
    find_architecture_class,
    find_imported_class,
)
from occupax.serialization.encoding import decode_tree
from occupax.serialization.migrations import migrate_tree, version_1
from occupax.serialization.records import ClassFinder, Deserializer, SchemaError, serialize
from occupax.serialization.schema import FORMAT_VERSION

_FORMAT_DESCRIPTION = "a saved run"


def load(folder: str | os.PathLike[str], *, policy: Any = None) -> Result:
    """Load the result in a run directory.

    No module that the saved run names is imported or executed.

    Args:
        folder: The run directory, as written by `Result.save` or `learn(out=...)`.
        policy: The architecture that `learn` was given. It is needed only if the policy is
            made of your own code, which is not saved.

    Returns:
        The saved result. For an unfinished run, the result at its last checkpoint, unevaluated.

    Raises:
        InputError: If the directory holds no run, is corrupt, or has a newer format version.

    Example:
        >>> import occupax as ox
        >>> ox.solve(ox.Problem("FrozenLake-v1", discount=0.9)).save("solved-run")
        >>> round(ox.load("solved-run").value, 3)
        0.069
    """
    return read_run(folder).read_result(policy)


@dataclass(frozen=True)
class SavedRun:
    """The contents of a run directory. `metadata` is the parsed `run.json`."""

    path: Path
    metadata: dict[str, Any]
    layout: dict[str, Any]
    arrays: dict[str, Array]

    @property
    def is_finished(self) -> bool:
        return bool(self.metadata.get("finished"))

    @property
    def format_version(self) -> int:
        return int(self.metadata["format_version"])

    @property
    def has_checkpoint(self) -> bool:
        return self.layout.get("checkpoint") is not None

    @property
    def has_stopped_early(self) -> bool:
        """Whether a callback ended the run, so that it is finished but has budget left."""
        if self.format_version == 1:
            with self._report_errors():
                has_stopped = self.metadata["result"]["status"] == version_1.STOPPED_BY_CALLBACK
            return bool(has_stopped)
        return bool(self.metadata.get("stopped_early"))

    @property
    def run_config(self) -> RunConfig | None:
        with translate_format_errors(self.path, _FORMAT_DESCRIPTION):
            stored_config = self.metadata.get("description")
            return RunConfig.from_json(stored_config) if stored_config else None

    def read_result(self, architecture: Any = None) -> Result:
        with self._report_errors():
            tree = self._decode_and_migrate(self.layout["result"], find_architecture_class)
            template = Result(Policy(_make_template_spec(architecture), None), "")
            deserializer = Deserializer(find_architecture_class)
            result = deserializer.deserialize(tree, template)
            if not (isinstance(result, Result) and isinstance(result.policy, Policy)):
                raise ValueError("it holds no result")
            if not deserializer.missing_names:
                return result
            spec = replace(
                result.policy.spec, architecture=MissingArchitecture(deserializer.missing_names[0])
            )
            return replace(result, policy=replace(result.policy, spec=spec))

    def read_checkpoint_entry(self, name: str) -> PyTree:
        """One entry of the checkpoint, as a stored tree of the current format version."""
        if not self.has_checkpoint:
            raise InputError(
                f"{self.path} holds a result but no checkpoint, which only learn with out= "
                "writes. To train from its policy, call "
                "learn(problem, policy=ox.load(...).policy)."
            )
        if self.format_version == 1:
            name = version_1.CHECKPOINT_ENTRY_NAMES.get(name, name)
        with self._report_errors():
            layout = dict(self.layout["checkpoint"]["dict"])[name]
            if self.format_version == 1 and name == "identity":
                identity = version_1.convert_identity(decode_tree(layout, self.arrays))
                migrate_tree(identity, self.format_version)
                return identity
            return self._decode_and_migrate(layout, find_imported_class)

    def read_objective(self, current_objective: PyTree) -> PyTree:
        """The objective's stored tree, or None if it is known not to fit `current_objective`."""
        stored = self.read_checkpoint_entry("objective")
        if self.format_version > 1:
            return stored
        tree = serialize(current_objective)
        with self._report_errors():
            if not version_1.fill_objective(tree, stored):
                return None
            migrate_tree(tree, self.format_version)
        return tree

    def deserialize(self, tree: PyTree, template: PyTree) -> tuple[PyTree, list[str]]:
        """The object for a stored tree, and the names of any code that `template` lacks."""
        with self._report_errors():
            deserializer = Deserializer(find_imported_class)
            return deserializer.deserialize(tree, template), deserializer.missing_names

    def _decode_and_migrate(self, layout: Any, find_user_class: ClassFinder) -> PyTree:
        tree = decode_tree(layout, self.arrays)
        if self.format_version == 1:
            version_1.assign_tags(tree, find_user_class)
        migrate_tree(tree, self.format_version)
        return tree

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        def format_message(error: SchemaError) -> str:
            return (
                f"{self.path} does not match the classes that this program defines: {error}. Use "
                "the versions of occupax and of your own code that saved it."
            )

        with (
            translate_format_errors(self.path, _FORMAT_DESCRIPTION),
            reraise_as_input_error(format_message, SchemaError),
        ):
            yield


def _make_template_spec(architecture: Any) -> Any:
    if isinstance(architecture, Policy):
        architecture = architecture.spec.architecture
    elif architecture is not None:
        architecture = to_architecture(architecture)
    return PolicySpec(architecture, None, None)  # type: ignore[arg-type]


def read_metadata(path: Path) -> dict[str, Any]:
    if not (path / METADATA_FILENAME).is_file():
        cause = f"has no {METADATA_FILENAME}" if path.exists() else "does not exist"
        raise InputError(f"{path} is not a saved run: it {cause}.")
    with translate_read_errors(path / METADATA_FILENAME):
        text = (path / METADATA_FILENAME).read_bytes()
    with translate_format_errors(path / METADATA_FILENAME, _FORMAT_DESCRIPTION):
        metadata: dict[str, Any] = json.loads(text)
        if metadata.get("format") != FORMAT_NAME:
            raise InputError(
                f"{path} is not a saved run: its {METADATA_FILENAME} was not written by occupax."
            )
        if metadata["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {metadata['format_version']}, and this occupax reads "
                f"up to {FORMAT_VERSION}. Upgrade occupax."
            )
        if metadata["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError("its format_version is unknown")
        if not ARRAYS_FILENAME_PATTERN.fullmatch(metadata["arrays"]):
            raise ValueError("its 'arrays' entry is not a valid file name")
    return metadata


def read_run(directory: str | os.PathLike[str]) -> SavedRun:
    with reraise_conversion_errors("Expected the path of a run directory"):
        path = Path(directory).expanduser()
    path = path.parent if path.name == METADATA_FILENAME else path
    metadata = read_metadata(path)
    data = None
    while data is None:
        with translate_read_errors(arrays_path := path / metadata["arrays"]):
            try:
                data = arrays_path.read_bytes()
            except FileNotFoundError:
                # A run in progress may have saved again since `run.json` was read.
                if (metadata := read_metadata(path))["arrays"] == arrays_path.name:
                    raise
    with translate_format_errors(arrays_path, _FORMAT_DESCRIPTION):
        if f"{zlib.crc32(data):08x}" not in arrays_path.name:
            raise ValueError("its checksum is wrong")
        arrays = safetensors.numpy.load(data)
        return SavedRun(path, metadata, json.loads(arrays.pop("layout").tobytes()), arrays)
