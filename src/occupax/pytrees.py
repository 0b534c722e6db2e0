"""Frozen dataclasses registered as JAX pytrees, and arithmetic on pytrees."""

import dataclasses
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

type PyTree = Any
"""Any nested container of arrays."""

type Array = Any
"""A NumPy or a JAX array. Much of the numerical code accepts both."""

_HOST_TYPES = frozenset({np.ndarray, int, float, type(None)})


def static(default: Any = dataclasses.MISSING) -> Any:
    """Mark a field of a `pytree` dataclass as static.

    A static field is not traced. It must be hashable, and each new value triggers recompilation.
    Any field that determines an array shape must be static.

    Args:
        default: The default value. If omitted, the field is required.

    Returns:
        A dataclass field.

    Example:
        >>> import jax
        >>> from occupax.pytrees import pytree, static
        >>> @pytree
        ... class Settings:
        ...     learning_rate: float = 0.1
        ...     batch_size: int = static(default=8)
        >>> jax.tree.leaves(Settings())
        [0.1]
    """
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass, and register it as a JAX pytree.

    Fields are traced, so a new value needs no recompilation, unless they are marked `static()`.

    Args:
        cls: A class with annotated fields.

    Returns:
        The same class.

    Example:
        >>> import jax
        >>> import occupax as ox
        >>> @ox.pytree
        ... class Point:
        ...     x: float
        ...     y: float
        >>> jax.tree.map(lambda leaf: 2 * leaf, Point(1.0, 2.0))
        Point(x=2.0, y=4.0)
    """
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def get_namespace(*arrays: Array) -> Any:
    """Return `jax.numpy` if any array is a JAX array, else `numpy`, which has no dispatch cost."""
    for array in arrays:
        # Python loops call this at every step, and isinstance(x, jax.Array) is slow.
        if type(array) not in _HOST_TYPES and isinstance(array, jax.Array):
            return jnp
    return np


def combine(*pairs: tuple[Array, PyTree]) -> PyTree:
    """Compute the linear combination Σ weight · tree of pytrees.

    Args:
        *pairs: One or more `(weight, tree)` pairs. The weights are scalars, and the trees have the
            same structure.

    Returns:
        A pytree of that structure.

    Raises:
        ValueError: If the trees' structures differ.

    Example:
        >>> from occupax.pytrees import combine
        >>> combine((1, {"weight": 2.0}), (0.5, {"weight": 4.0}))
        {'weight': 4.0}
    """
    weights, trees = zip(*pairs, strict=True)
    return jax.tree.map(
        lambda *leaves: sum(weight * leaf for weight, leaf in zip(weights, leaves, strict=True)),
        *trees,
    )


# Not optax.tree: its import would add 0.1 s to every program that only solves or evaluates.
def tree_vdot(left: PyTree, right: PyTree) -> Array:
    return sum(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).sum(), left, right)))


def tree_where(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def tree_zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def tree_norm(tree: PyTree) -> Array:
    """Return the L2 norm, without the float32 overflow of `optax.tree.norm`."""
    return tree_vdot(tree, tree_normalize(tree))


def tree_normalize(tree: PyTree) -> PyTree:
    """Scale a nonzero `tree` to unit L2 norm. L1 scaling first keeps the squares within float32."""
    l1_norm = sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(tree))
    scaled = combine((jnp.where(l1_norm > 1e-36, 1 / l1_norm, 0), tree))
    return combine((jax.lax.rsqrt(jnp.maximum(tree_vdot(scaled, scaled), 1e-30)), scaled))


def is_key_array(leaf: Array) -> bool:
    """Whether `leaf` holds typed PRNG keys, which have no NumPy form and cannot be cast."""
    dtype: Any = getattr(leaf, "dtype", None)
    return not isinstance(dtype, np.dtype | None) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def to_host[T](tree: T) -> T:
    """Convert all leaves but typed keys to NumPy. Faster than `jax.device_get` for small arrays."""
    converted: T = jax.tree.map(lambda leaf: leaf if is_key_array(leaf) else np.asarray(leaf), tree)
    return converted


def cast_like(template: PyTree, tree: PyTree) -> PyTree:
    """Cast `tree` to the dtypes of `template`, as a loop carry requires."""
    return jax.tree.map(
        lambda old, new: new if is_key_array(new) else jnp.asarray(new).astype(old.dtype),
        template,
        tree,
    )


def take_rows(column: Array, rows: Array) -> Array:
    """Return `column[rows]` without bounds checks. The indices must be in range."""
    return jnp.asarray(column).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put_row(columns: PyTree, values: PyTree, row: Array) -> PyTree:
    """Write `values` at index `row` of `columns`. The update is in place in compiled code."""

    def write_column(column: Array, value: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(
            column, value, row, 0, allow_negative_indices=False
        )

    return jax.tree.map(write_column, columns, values)
