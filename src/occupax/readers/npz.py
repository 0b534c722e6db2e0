"""Read episodes from concatenated or padded NumPy arrays. Nothing is ever unpickled."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from occupax._support.errors import InputError
from occupax.datasets.demonstrations import Demonstrations, validate_observation_count
from occupax.pytrees import Array
from occupax.readers.episodes import (
    DEMONSTRATION_SCHEMA,
    MaskedColumn,
    StepRecords,
    build_demonstrations,
    compute_terminations,
    insert_final_states,
)
from occupax.readers.paths import (
    MAX_FILE_BYTES,
    translate_format_errors,
    validate_input_path,
    validate_uncompressed_size,
)
from occupax.readers.row_order import TIME_COLUMNS, SortKey, TimeColumns
from occupax.readers.tables.headers import standardize_names

_PER_STEP_ARRAYS = ("action", "mask", "terminated", "truncated")
_KNOWN_ARRAYS = (
    *DEMONSTRATION_SCHEMA.required,
    *DEMONSTRATION_SCHEMA.optional,
    "length",
    "episode_start",
    "mask",
)


def read_npy(path: Path) -> Array:
    path = validate_input_path(path)
    with translate_format_errors(path, "a NumPy array of numbers"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_npz(path: Path) -> tuple[Demonstrations, dict[str, str]]:
    """Return the episodes, and the title of each array by its standard name."""
    path = validate_input_path(path)
    with translate_format_errors(path, "an NPZ file"):
        arrays, titles = _load_arrays(path)
    if "state" not in arrays:
        available = ", ".join(titles.values()) or "none"
        raise InputError(f"{path.name} has no array 'observations'. It has: {available}.")
    try:
        validate_observation_count(len(arrays["state"]))
        flags = [arrays[name] for name in ("mask", "terminated", "truncated") if name in arrays]
        if "length" in arrays or (flags and _is_padded(flags[0], arrays["state"])):
            return _split_by_lengths(arrays, titles), titles
        return build_demonstrations(_build_step_records(arrays, titles)), titles
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None


def _load_arrays(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the recognised arrays, and the titles of all arrays, by standard name."""
    validate_uncompressed_size(path, MAX_FILE_BYTES)
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        names = standardize_names(archive.files, _KNOWN_ARRAYS)
        titles = dict(zip(names, archive.files, strict=True))
        arrays = {}
        for quantity in _KNOWN_ARRAYS:
            blocks = [
                _load_array(archive, titles[name], path)
                for name in DEMONSTRATION_SCHEMA.find_columns(quantity, list(titles))
            ]
            if len(blocks) > 1:
                arrays[quantity] = np.hstack([block.reshape(len(block), -1) for block in blocks])
            elif blocks:
                arrays[quantity] = blocks[0]
        return arrays, titles


def _load_array(archive: Any, title: str, path: Path) -> Array:
    try:
        array = np.atleast_1d(archive[title])
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        raise InputError(
            f"{path.name}: {title} holds Python objects, and unpickling them could run code. Save "
            "np.concatenate(episodes) instead, with an array 'lengths'."
        ) from None
    if not array.size:
        raise InputError(f"{path.name}: {title} is empty.")
    return array.astype(str) if array.dtype.kind == "S" else array


def _is_padded(flags: Array, states: Array) -> bool:
    return bool(flags.ndim == 2 and flags.shape[1] > 1 and states.ndim > 1)


def _get_flags(arrays: dict[str, Array], name: str, shape: tuple[int, ...]) -> Array:
    """Return the array `name` as Booleans of `shape`. A missing array is all false."""
    flags = arrays[name] if name in arrays else np.zeros(shape, bool)
    if flags.size != np.prod(shape) or not (flags.dtype == bool or np.isin(flags, (0, 1)).all()):
        raise InputError(
            f"{name} must be Boolean with shape {shape}; got {flags.dtype} with shape "
            f"{flags.shape}."
        )
    return flags.reshape(shape).astype(bool, copy=False)


def _validate_next_states(states: Array, next_states: Array) -> None:
    has_same_type = (states.dtype.kind == "U") == (next_states.dtype.kind == "U")
    if states.shape != next_states.shape or not has_same_type:
        raise InputError(
            f"the next observations ({next_states.dtype}, shape {next_states.shape}) must match "
            f"the observations ({states.dtype}, shape {states.shape})."
        )


def _build_step_records(arrays: dict[str, Array], titles: dict[str, str]) -> StepRecords:
    states = arrays["state"]
    row_count = len(states)
    if np.size(arrays.get("date", ())) != row_count:
        arrays.pop("date", None)  # One date per file or per episode cannot order the rows.
    for name, array in arrays.items():
        if len(array) != row_count or (name in ("episode", "step") and array.size != row_count):
            raise InputError(
                f"{titles.get(name, name)} has shape {array.shape}, but there are {row_count} "
                "observations. If each episode includes its final observation, add an array "
                "'lengths' with each episode's number of actions."
            )
    next_states = arrays.get("next_state")
    if next_states is not None:
        _validate_next_states(states, next_states)
    terminated = _get_flags(arrays, "terminated", (row_count,))
    truncated = _get_flags(arrays, "truncated", (row_count,))
    # A run is a maximal block of consecutive rows from one episode.
    if "episode" in arrays:
        episode_ids = arrays["episode"].ravel()
        run_starts = np.flatnonzero(np.append(True, episode_ids[1:] != episode_ids[:-1]))
        episode_names, run_episodes = np.unique(episode_ids[run_starts], return_inverse=True)
    elif arrays.keys() & {"episode_start", "terminated", "truncated"}:
        is_start = _get_flags(arrays, "episode_start", (row_count,))
        is_start = is_start | np.roll(terminated | truncated, 1)
        run_starts = np.flatnonzero(np.append(True, is_start[1:]))
        run_episodes = np.arange(len(run_starts))
        episode_names = run_episodes
    else:
        raise InputError(
            "no array marks the episode boundaries. Add 'episode', 'lengths' or 'terminated'."
        )
    run_lengths = np.diff(run_starts, append=row_count)
    episode_indices = np.repeat(run_episodes.astype(np.int32), run_lengths)
    sort_key = _build_sort_key(arrays, titles, episode_indices)
    if sort_key is not None and "episode" not in arrays:
        reason = "only the row order separates the episodes"
        sort_key = replace(sort_key, may_count_steps=False, unsortable_reason=reason)
    return StepRecords(
        episode_indices=episode_indices,
        episode_names=episode_names.tolist(),
        states=states,
        actions=MaskedColumn.from_values(arrays["action"]) if "action" in arrays else None,
        next_states=None if next_states is None else MaskedColumn.from_values(next_states),
        terminated=compute_terminations(terminated, truncated, titles),
        sort_key=sort_key,
        build_error=_build_error,
    )


def _build_error(index: int, message: str) -> InputError:
    return InputError(f"at index {index}, {message}")


def _build_sort_key(
    arrays: dict[str, Array], titles: dict[str, str], episode_indices: Array
) -> SortKey | None:
    columns = {}
    for name in filter(arrays.__contains__, TIME_COLUMNS):
        array = arrays[name].ravel()
        if array.dtype.kind in "mM":
            array = np.where(np.isnat(array), np.nan, array.astype(np.int64))
        columns[name] = pl.Series(array if array.dtype.kind in "iuf" else array.astype(str))

    def parse_numbers(name: str) -> Array | None:
        numbers = columns[name].cast(pl.Float64, strict=False)
        return None if numbers.has_nulls() else numbers.to_numpy()

    times = TimeColumns(columns, titles, episode_indices, parse_numbers, _build_error)
    return times.build_sort_key()


def _compute_episode_lengths(arrays: dict[str, Array]) -> Array:
    """Return each episode's step count, from `length`, `mask` or the first end flag."""
    if "length" in arrays:
        lengths = arrays["length"].ravel()
        if lengths.dtype.kind not in "iuf" or ((lengths < 1) | (lengths % 1 != 0)).any():
            raise InputError("lengths must be integers of at least 1.")
        return lengths.astype(int)
    if "mask" in arrays:
        mask = _get_flags(arrays, "mask", arrays["mask"].shape)
        if mask.ndim != 2 or (mask[:, 1:] > mask[:, :-1]).any() or not mask[:, 0].all():
            raise InputError("mask must be true for each episode's steps, then false for padding.")
        return mask.sum(axis=1)
    shape = arrays["terminated" if "terminated" in arrays else "truncated"].shape
    is_done = _get_flags(arrays, "terminated", shape) | _get_flags(arrays, "truncated", shape)
    is_padding = np.cumsum(is_done, axis=1) - is_done > 0
    # Vector environments produce arrays of the same shape, but reset and continue after an end.
    states = arrays["state"][:, : shape[1]]
    if states.shape[:2] == shape:
        flat_shape = (shape[0], shape[1] - 1, -1)
        has_changed = (states[:, 1:] != states[:, :-1]).reshape(flat_shape).any(axis=2)
        is_not_nan = (states[:, 1:] == states[:, 1:]).reshape(flat_shape).all(axis=2)
        if ((has_changed & is_not_nan)[:, 1:] & is_padding[:, :-2]).any():
            raise InputError(
                "the observations keep changing after an episode's end, so they are not padding. "
                "Concatenate the episodes, or add an array 'lengths'."
            )
    return (~is_padding).sum(axis=1)


def _validate_time_order(times: dict[str, Array], titles: dict[str, str], lengths: Array) -> None:
    """Reject a decreasing time: arrays that are padded or split by `lengths` are never sorted."""
    for row_counts in (lengths, lengths + 1):
        columns = {name: array for name, array in times.items() if array.size == row_counts.sum()}
        if not columns:
            continue
        episode_indices = np.repeat(np.arange(len(row_counts)), row_counts)
        if sort_key := _build_sort_key(columns, titles, episode_indices):
            is_decreasing = (np.diff(sort_key.values) < 0) & (np.diff(episode_indices) == 0)
            for index in np.flatnonzero(is_decreasing)[:1]:
                raise InputError(
                    f"in episode {episode_indices[index]}, the step or time decreases. Sort each "
                    "episode by time, or rename that array."
                )


def _split_by_lengths(arrays: dict[str, Array], titles: dict[str, str]) -> Demonstrations:
    lengths = _compute_episode_lengths(arrays)
    stops = np.cumsum(lengths)
    step_count = stops[-1]

    def remove_padding(name: str, *, allow_final_entry: bool = False) -> Array:
        """Concatenate the episodes. With `allow_final_entry`, each may have length + 1 entries."""
        array = arrays[name]
        if len(array) in (step_count, step_count + allow_final_entry * len(lengths)):
            return array
        if array.ndim > 1 and len(array) == len(lengths) and array.shape[1] >= lengths.max():
            # A padded array has final entries only if it is one wider than the per-step arrays.
            widths = [
                arrays[other].shape[1]
                for other in _PER_STEP_ARRAYS
                if np.ndim(arrays.get(other, 0)) > 1
            ]
            has_final_entry = allow_final_entry and array.shape[1] == min(widths, default=-2) + 1
            return array[np.arange(array.shape[1]) < (lengths + has_final_entry)[:, None]]
        raise InputError(
            f"{titles.get(name, name)} has shape {array.shape}, which does not fit "
            f"{len(lengths)} episodes with {step_count} steps in total."
        )

    def get_episode_flags(name: str) -> Array:
        if name not in arrays or arrays[name].size == len(lengths):
            return _get_flags(arrays, name, lengths.shape)
        step_flags = _get_flags({name: remove_padding(name)}, name, (step_count,))
        return np.logical_or.reduceat(step_flags, stops - lengths)

    terminated = compute_terminations(
        get_episode_flags("terminated"), get_episode_flags("truncated"), titles
    )
    states = remove_padding("state", allow_final_entry=True)
    actions = remove_padding("action") if "action" in arrays else None
    if "next_state" in arrays and len(states) == step_count:
        next_states = remove_padding("next_state")
        _validate_next_states(states, next_states)
        states = insert_final_states(states, next_states, stops)
    observation_counts = lengths + (len(states) > step_count)
    times = {}
    for name in filter(arrays.__contains__, TIME_COLUMNS):
        with suppress(InputError):  # The array may have one value per episode.
            times[name] = remove_padding(name, allow_final_entry=True)
    _validate_time_order(times, titles, lengths)
    return Demonstrations(
        states, actions, observation_counts, lengths, terminated, range(len(lengths))
    )
