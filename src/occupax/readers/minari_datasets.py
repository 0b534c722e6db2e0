"""Read a local Minari dataset."""

import json
from pathlib import Path
from typing import Any

import jax

from occupax._support.errors import InputError, reraise_as_input_error
from occupax.datasets.demonstrations import Demonstrations, validate_observation_count
from occupax.readers.paths import MAX_FILE_BYTES, validate_size

_INSTALL_HINT = "Reading a Minari dataset requires the extra: pip install 'occupax[minari]'."


def find_minari_directory(dataset_id: str) -> Path:
    try:
        from minari.storage.datasets_root_dir import get_dataset_path
    except ImportError:
        raise InputError(f"There is no file {dataset_id}. {_INSTALL_HINT}") from None
    directory = get_dataset_path(dataset_id)
    if not directory.is_dir():
        raise InputError(
            f"There is no file or Minari dataset {dataset_id}. Try: minari download {dataset_id}"
        )
    return Path(directory)


def read_minari(source: Any) -> Demonstrations:
    """Read the non-empty episodes of `source`, which is a `MinariDataset` or its directory."""
    with (
        reraise_as_input_error(
            lambda error: f"The Minari dataset {source} cannot be read: {error}"
        ),
        reraise_as_input_error(lambda error: f"{_INSTALL_HINT} ({error})", ImportError),
    ):
        dataset = _open_dataset(source) if isinstance(source, Path) else source
        validate_observation_count(dataset.total_steps)
        episodes = {
            int(episode.id): (
                _unstack_steps(episode.observations),
                _unstack_steps(episode.actions),
                episode.terminations[-1],
            )
            for episode in dataset.iterate_episodes()
            if len(episode)
        }
    return Demonstrations.of(episodes.values(), list(episodes))


def _open_dataset(directory: Path) -> Any:
    data_directory = directory / "data" if (directory / "data").is_dir() else directory
    metadata_path = data_directory / "metadata.json"
    if not metadata_path.is_file():
        raise InputError(f"{directory} is a directory but not a Minari dataset. Pass a file.")
    byte_count = sum(path.stat().st_size for path in data_directory.rglob("*") if path.is_file())
    validate_size(f"The dataset {directory.name}", byte_count, MAX_FILE_BYTES)
    # Without recorded spaces, Minari imports and runs the environment that the metadata names.
    metadata = json.loads(metadata_path.read_bytes())
    if not all(key in metadata for key in ("observation_space", "action_space")):
        raise InputError(
            f"{directory} does not record its spaces, so loading it would run code that it names. "
            "If you trust it, pass the result of minari.load_dataset(...)."
        )
    import minari

    return minari.MinariDataset(data_directory)


def _unstack_steps(values: Any) -> Any:
    """Convert Minari's pytree of arrays, for a `Dict` or `Tuple` space, to one pytree per step."""
    if not isinstance(values, dict | tuple):
        return values
    leaves, structure = jax.tree.flatten(values)
    return [jax.tree.unflatten(structure, step) for step in zip(*leaves, strict=True)]
