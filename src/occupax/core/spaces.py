"""Gymnasium spaces as flat codes.

Inside occupax, a value of a finite space is one integer, and any other value is one vector:
of floats or, in sampled transitions, of the space's `compact_dtype`. `Space` converts both ways,
with NumPy on the host and with JAX in compiled code.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from occupax._support.errors import InputError
from occupax.pytrees import Array, PyTree, get_namespace

_MAX_CODE_COUNT = 2**31 - 1
# Bounds this wide, such as ±float32 max, are treated as infinite.
_MAX_FINITE_BOUND = 1e15


def _describe_space(space: gymnasium.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Tuple):
        return {"tuple": [_describe_space(subspace) for subspace in space.spaces]}
    if isinstance(space, spaces.Dict):
        return {"dict": {key: _describe_space(subspace) for key, subspace in space.spaces.items()}}
    low: Array
    high: Array
    if isinstance(space, spaces.Discrete):
        low = space.start
        high = space.start + (space.n - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        low = space.start
        high = space.start + (space.nvec - 1)
    elif isinstance(space, spaces.MultiBinary):
        low = 0
        high = 1
    elif isinstance(space, spaces.Box):
        low = space.low
        high = space.high
    elif type(space).__name__ == "MissionSpace":
        raise InputError(
            "MiniGrid's MissionSpace holds text, which is not supported. To keep only the image, "
            "pass minigrid.wrappers.ImgObsWrapper(gymnasium.make(...)) as the environment."
        )
    else:
        raise InputError(
            f"The space {space} is not supported. Use Discrete, MultiDiscrete, MultiBinary, Box, "
            "or a Tuple or Dict of those; a wrapper such as TransformObservation can convert it."
        )
    low, high = (np.ravel(bound).astype(float) for bound in (low, high))
    return {
        "shape": [int(size) for size in space.shape or ()],
        "dtype": str(space.dtype),
        "categorical": not isinstance(space, spaces.Box),
        "low": (low[:1] if (low == low[0]).all() else low).tolist(),
        "high": (high[:1] if (high == high[0]).all() else high).tolist(),
    }


@dataclass(frozen=True)
class _Leaf:
    shape: list[int]
    dtype: str
    categorical: bool
    low: list[float]
    high: list[float]


def _build_leaf_tree(description: dict[str, Any]) -> PyTree:
    if "tuple" in description:
        return tuple(map(_build_leaf_tree, description["tuple"]))
    if "dict" in description:
        return {key: _build_leaf_tree(child) for key, child in description["dict"].items()}
    return _Leaf(**description)


class Coordinates(NamedTuple):
    """One entry for each scalar in a value. `Dict` spaces are flattened in sorted key order."""

    low: Array
    high: Array
    is_integer: Array
    is_categorical: Array


@dataclass(frozen=True)
class Space:
    """A hashable description of a Gymnasium space. `layout` is JSON, and is saved verbatim."""

    layout: str

    @classmethod
    def from_gymnasium(cls, space: gymnasium.Space[Any]) -> "Space":
        return cls(json.dumps(_describe_space(space)))

    @cached_property
    def _leaves_and_structure(self) -> tuple[list[_Leaf], Any]:
        return jax.tree.flatten(_build_leaf_tree(json.loads(self.layout)))

    @cached_property
    def coordinates(self) -> Coordinates:
        columns = [
            [
                np.broadcast_to(value, math.prod(leaf.shape))
                for value in (leaf.low, leaf.high, "float" not in leaf.dtype, leaf.categorical)
            ]
            for leaf in self._leaves_and_structure[0]
        ]
        low, high, is_integer, is_categorical = map(np.concatenate, zip(*columns, strict=True))
        low = np.where(low < -_MAX_FINITE_BOUND, -np.inf, low)
        high = np.where(high > _MAX_FINITE_BOUND, np.inf, high)
        return Coordinates(low, high, is_integer, is_categorical)

    @property
    def dimensions(self) -> int:
        return len(self.coordinates.low)

    @cached_property
    def sizes(self) -> Array:
        """The number of values of each coordinate; infinite for a continuous one."""
        low, high, is_integer, _ = self.coordinates
        return np.where(is_integer, high - low + 1, np.inf)

    @cached_property
    def value_count(self) -> int | None:
        """The number of values if they are coded as integers, else None."""
        if np.log(self.sizes).sum() > math.log(_MAX_CODE_COUNT):
            return None
        return math.prod(int(size) for size in self.sizes)

    @cached_property
    def discrete_start(self) -> int | None:
        """The `start` of a `Discrete` space, whose code is `value - start`; else None."""
        leaves, structure = self._leaves_and_structure
        is_scalar = structure.num_nodes == 1 and leaves[0].categorical and not leaves[0].shape
        return int(leaves[0].low[0]) if is_scalar and self.value_count else None

    @cached_property
    def compact_dtype(self) -> np.dtype[Any] | None:
        """The dtype of sampled vector codes if it is narrower than float32, as an image's uint8 is.

        float32 holds each of its values exactly, so computations on either give the same result.
        """
        dtype = np.result_type(*(leaf.dtype for leaf in self._leaves_and_structure[0]))
        is_narrow_integer = dtype.kind in "biu" and dtype.itemsize < 4
        return dtype if self.value_count is None and is_narrow_integer else None

    @cached_property
    def is_multi_binary(self) -> bool:
        leaves, structure = self._leaves_and_structure
        leaf = leaves[0]
        is_binary = leaf.categorical and (leaf.dtype, leaf.low, leaf.high) == ("int8", [0], [1])
        return structure.num_nodes == 1 and is_binary and bool(leaf.shape)

    @cached_property
    def mixed_radix(self) -> tuple[Array, Array, Array]:
        """For a finite space, the minimum, radix and stride of each coordinate."""
        sizes = self.sizes.astype(np.int32)
        strides = np.cumprod([1, *sizes[:0:-1]])[::-1].astype(np.int32)
        return self.coordinates.low.astype(np.int32), sizes, strides

    def encode(self, value: Any) -> Array:
        """Return the code of one value. In a composite finite space, an invalid value gives -1."""
        if self.discrete_start is not None:
            return value - self.discrete_start
        arrays = self._leaves_and_structure[1].flatten_up_to(value)
        xp = get_namespace(*arrays)
        flat = xp.concatenate([xp.asarray(array).ravel() for array in arrays])
        if self.value_count is None:
            return flat.astype(np.float32 if xp is np else float)
        low, sizes, strides = self.mixed_radix
        digits = flat.astype(np.int32) - low
        is_valid = (digits >= 0) & (digits < sizes) & (digits + low == flat)
        return xp.where(is_valid.all(), (digits * strides).sum(), -1)

    def to_coordinates(self, code: Array) -> Array:
        """Return the coordinates of codes, along a new last axis if the codes are integers."""
        if self.value_count is None:
            if self.compact_dtype is None or code.dtype != self.compact_dtype:
                return code
            # Arithmetic on narrow integers would overflow.
            return code.astype(np.float32 if get_namespace(code) is np else float)
        low, sizes, strides = self.mixed_radix
        return get_namespace(code).asarray(code)[..., None] // strides % sizes + low

    def decode(self, code: Array) -> Any:
        """Return the value of one code, with the environment's structure and dtypes."""
        if self.discrete_start is not None:
            return code + self.discrete_start
        return self.unflatten_coordinates(
            code if self.value_count is None else self.to_coordinates(code)
        )

    def unflatten_coordinates(self, vector: Array) -> Any:
        """Return the value with these coordinates, with the environment's structure and dtypes."""
        leaves, structure = self._leaves_and_structure
        on_host = get_namespace(vector) is np
        arrays = []
        start = 0
        for leaf in leaves:
            stop = start + math.prod(leaf.shape)
            array = vector[start:stop].reshape(leaf.shape)
            array = array.astype(
                leaf.dtype if on_host else jax.dtypes.canonicalize_dtype(leaf.dtype)
            )
            arrays.append(int(array) if on_host and leaf.categorical and not leaf.shape else array)
            start = stop
        return structure.unflatten(arrays)
