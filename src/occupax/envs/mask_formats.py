"""Convert the layouts in which environments give an action mask to the one that policies take."""

import math
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from occupax._support.errors import InputError
from occupax.core.env_spaces import EnvSpaces
from occupax.pytrees import Array, get_namespace

MASK_KEY = "action_mask"
"""The key of `info` or of a `Dict` observation, and the name of the method that takes a state."""


_FREE_BIT = 2
"""In Gymnasium's `MultiBinary` mask, 0 and 1 fix a bit and this value leaves it free."""


def normalize_mask(mask: Any, env_spaces: EnvSpaces, *, prefer_concatenated: bool = False) -> Array:
    """`env_spaces.mask_size` flags, in NumPy or JAX as `mask` is.

    Args:
        mask: A flag for each joint action; or for each value of each part, concatenated or as
            Gymnasium's tuple; or Gymnasium's array of 0, 1 and 2 for `MultiBinary`.
        env_spaces: The environment's spaces.
        prefer_concatenated: Whether the source's convention is the concatenated layout, which
            decides where both layouts have one size.

    Returns:
        A flag for each joint action, or concatenated flags if there are too many.

    Example:
        For `MultiDiscrete([2, 3])`, `[0, 1, 1, 1, 0]` gives `[F, F, F, T, T, F]`.
    """
    if env_spaces.mask_size is None:
        raise InputError("An action mask needs an action space whose parts are all discrete.")
    sizes = _get_part_sizes(env_spaces)
    if isinstance(mask, np.ndarray) and len(sizes) == 1 and mask.shape == sizes:
        return _convert_to_flags(mask)
    parts = _list_parts(mask)
    if len(parts) > 1:
        if tuple(part.size for part in parts) == sizes:
            flat = get_namespace(*parts).concatenate([part.ravel() for part in parts])
            return _combine_parts(_convert_to_flags(flat), env_spaces)
        if len({part.shape for part in parts}) > 1:
            raise _make_shape_error([part.shape for part in parts], env_spaces)
    array = parts[0] if len(parts) == 1 else get_namespace(*parts).stack(parts)
    return _normalize_array(array, env_spaces, prefer_concatenated)


def allows_any_action(mask: Array, env_spaces: EnvSpaces) -> Array:
    """For NumPy masks from `normalize_mask`, along the last axis: whether an action is left."""
    if env_spaces.action_count:
        return mask.any(axis=-1)
    return np.logical_or.reduceat(mask, _get_part_offsets(env_spaces), axis=-1).all(axis=-1)


def find_allowed_action(mask: Array, env_spaces: EnvSpaces) -> Any:
    """The code of the first action that one NumPy mask from `normalize_mask` allows."""
    if env_spaces.action_count:
        return int(mask.argmax())
    return np.array([part.argmax() for part in np.split(mask, _get_part_offsets(env_spaces)[1:])])


def _normalize_array(array: Array, env_spaces: EnvSpaces, prefer_concatenated: bool) -> Array:
    sizes = _get_part_sizes(env_spaces)
    if env_spaces.action_space.is_multi_binary and array.size == len(sizes):
        return _combine_parts(_expand_bits(array.ravel()), env_spaces)
    is_flat = array.ndim == 1
    is_joint = array.size == math.prod(sizes) and (is_flat or array.shape == sizes)
    is_concatenated = array.size == sum(sizes) and (is_flat or set(sizes) == {array.shape[-1]})
    if is_joint and is_concatenated and len(sizes) > 1:
        if is_flat and not prefer_concatenated:
            raise InputError(
                f"An action mask of {array.size} flags for parts of sizes {sizes} may be joint or "
                f"concatenated. Give an array of shape {sizes} for a joint mask, or a tuple with "
                "one array for each part."
            )
        is_joint = not prefer_concatenated
    if is_joint and env_spaces.action_count:
        return _convert_to_flags(array.ravel())
    if is_concatenated:
        return _combine_parts(_convert_to_flags(array.ravel()), env_spaces)
    raise _make_shape_error(array.shape, env_spaces)


def _list_parts(mask: Any) -> list[Array]:
    """The arrays in a nested mask, in the order of the action's coordinates."""

    def is_array(node: Any) -> bool:
        if isinstance(node, list | tuple):
            return not any(isinstance(x, list | tuple | dict) or np.ndim(x) for x in node)
        return not isinstance(node, dict)

    xp = get_namespace(*jax.tree.leaves(mask))
    return [xp.asarray(part) for part in jax.tree.leaves(mask, is_leaf=is_array)] or [np.zeros(0)]


def _validate_values(array: Array, maximum: int) -> None:
    """Cast to bool, an additive mask of 0 and -inf would allow exactly the forbidden actions."""
    valid = range(maximum + 1)
    if isinstance(array, np.ndarray) and not set(array.tolist()).issubset(valid):
        raise InputError(f"Each entry of the action mask must be in {list(valid)}; got {array}.")


def _convert_to_flags(array: Array) -> Array:
    _validate_values(array, maximum=1)
    return array.astype(bool)


def _expand_bits(array: Array) -> Array:
    """Gymnasium's `MultiBinary` mask as concatenated flags."""
    if array.dtype == bool:
        raise InputError(
            "One boolean for each bit of a MultiBinary action does not say whether True allows or "
            "forces the bit. Give Gymnasium's integers (0 or 1 fixes a bit, 2 leaves it free), or "
            "two flags for each bit."
        )
    _validate_values(array, maximum=_FREE_BIT)
    return ((array[:, None] == np.arange(2)) | (array[:, None] == _FREE_BIT)).ravel()


def _combine_parts(flags: Array, env_spaces: EnvSpaces) -> Array:
    """Concatenated flags as joint ones, if the policy chooses among joint actions."""
    return flags[_get_flag_indices(env_spaces)].all(axis=-1) if env_spaces.action_count else flags


@lru_cache(maxsize=64)
def _get_part_sizes(env_spaces: EnvSpaces) -> tuple[int, ...]:
    return tuple(int(size) for size in env_spaces.action_space.sizes)


@lru_cache(maxsize=64)
def _get_part_offsets(env_spaces: EnvSpaces) -> Array:
    return np.cumsum([0, *_get_part_sizes(env_spaces)[:-1]])


@lru_cache(maxsize=64)
def _get_flag_indices(env_spaces: EnvSpaces) -> Array:
    """For each joint action and each part, the index of its value in a concatenated mask."""
    values = np.unravel_index(np.arange(env_spaces.action_count or 0), _get_part_sizes(env_spaces))
    return (np.stack(values, axis=-1) + _get_part_offsets(env_spaces)).astype(np.int32)


def _make_shape_error(shape: Any, env_spaces: EnvSpaces) -> InputError:
    sizes = _get_part_sizes(env_spaces)
    layouts = (
        [f"one flag for each action ({env_spaces.action_count})"] if env_spaces.action_count else []
    )
    if len(sizes) > 1:
        layouts.append(
            f"one flag for each value of each part, concatenated ({sum(sizes)}) or as a tuple of "
            f"arrays of sizes {sizes}"
        )
    return InputError(f"The action mask has shape {shape}. Give {', or '.join(layouts)}.")
