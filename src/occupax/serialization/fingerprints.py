"""Fingerprints of the user's data and JAX functions, from their values alone.

They hold no class name and no jaxpr, so they survive a refactoring and a JAX upgrade. Inputs come
from `np.random.RandomState`, whose stream NumPy guarantees never to change.
"""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.tracing import TracedFunction
from occupax.core.env_spaces import EnvSpaces, Labels
from occupax.policies.custom import Custom
from occupax.pytrees import Array, PyTree
from occupax.serialization.records import ARRAY_TYPES, PLAIN_TYPES, Deserializer, Record, serialize
from occupax.serialization.schema import find_record_type, map_stored_names

# Far above float32 rounding, which differs between compilers and processors.
_RELATIVE_TOLERANCE = 1e-4
PERTURBATION = 2e-6
"""A relative change in the inputs that is some ten times their float32 rounding."""
_MIN_POINTS = 4
_MAX_POINTS = 256
_MAX_INPUT_ELEMENTS = 2**20


class _OpaqueValueError(Exception):
    """The data holds a function, or another object whose contents cannot be read."""


def compute_data_digest(data: Any) -> str | None:
    """A hash of nested containers, dataclasses, plain values and arrays.

    None if `data` holds anything else, since equal hashes would then prove nothing.
    """
    digest = hashlib.sha256()
    try:
        for token in _iterate_tokens(data):
            digest.update(len(token).to_bytes(8) + token)
    except _OpaqueValueError:
        return None
    return digest.hexdigest()


def _iterate_tokens(data: Any) -> Iterator[bytes]:
    data = data.item() if isinstance(data, np.generic) else data
    if isinstance(data, (*PLAIN_TYPES, range)):
        yield repr(data).encode()
    elif callable(data):
        raise _OpaqueValueError
    elif isinstance(data, np.ndarray | jax.Array):
        if jnp.issubdtype(data.dtype, jax.dtypes.prng_key):
            data = jax.random.key_data(data)
        if data.dtype.kind in "biuf":
            yield repr(data.shape).encode() + np.asarray(data, "<f8").tobytes()
        else:
            yield from _iterate_tokens(data.tolist())
    elif (attributes := map_stored_names(type(data))) is not None:
        record_type = find_record_type(type(data))
        fields = {name: getattr(data, attribute) for name, attribute in attributes.items()}
        yield from _iterate_tokens(
            [record_type.tag if record_type else type(data).__name__, fields]
        )
    elif isinstance(data, Mapping):
        yield from _iterate_tokens(sorted(data.items(), key=lambda item: str(item[0])))
    elif isinstance(data, list | tuple | Labels):
        yield f"[{len(data)}]".encode()
        for item in data:
            yield from _iterate_tokens(item)
    else:
        raise _OpaqueValueError


def project_values(values: Array) -> Array:
    """One number for an array of any size, which changes if any element does."""
    weights = np.random.RandomState(0).uniform(0.5, 1.5, values.size)
    return (values.ravel() * weights).sum()


def compare_entries(first: Array, second: Array) -> Array:
    """Which entries of two (..., columns) arrays agree, each column at its own scale."""
    magnitudes = np.abs(np.nan_to_num(first, posinf=0, neginf=0), dtype=float)
    tolerance = _RELATIVE_TOLERANCE * magnitudes.reshape(-1, first.shape[-1]).mean(axis=0)
    return np.isclose(second, first, _RELATIVE_TOLERANCE, tolerance)


def are_fingerprints_close(stored: Array, current: Array) -> bool:
    """NaN marks an entry that rounding could change, which is not compared."""
    if stored.shape != current.shape:
        return False
    return bool((compare_entries(stored, current) | np.isnan(stored) | np.isnan(current)).all())


def find_traced_functions(node: Any) -> Iterator[TracedFunction]:
    """The user's functions inside an objective, an algorithm or a policy architecture."""
    if isinstance(node, TracedFunction):
        yield node
    elif isinstance(node, Custom):
        yield from find_traced_functions(node.traced)
    elif isinstance(node, list | tuple):
        for item in node:
            yield from find_traced_functions(item)
    elif attributes := map_stored_names(type(node)):
        values = [getattr(node, attributes[name]) for name in sorted(attributes)]
        yield from find_traced_functions(values)


def fingerprint_functions(node: Any, env_spaces: EnvSpaces) -> list[Array]:
    """For each of the user's functions in `node`, its outputs at fixed pseudo-random inputs."""
    state_count = min(env_spaces.observation_space.value_count or 2, 2**31)
    integer_bounds = {
        "observation": state_count,
        "next_observation": state_count,
        "action": env_spaces.action_count or 2,
        "time": 16,
    }
    fingerprints = []
    for function in find_traced_functions(node):
        examples = jax.tree.map(_make_zeros, function.examples)
        element_count = sum(np.size(leaf) for leaf in jax.tree.leaves(examples))
        point_count = int(np.clip(_MAX_INPUT_ELEMENTS // element_count, _MIN_POINTS, _MAX_POINTS))
        inputs = _sample_inputs(serialize(examples), "", point_count, integer_bounds)
        arguments = Deserializer(lambda _: None).deserialize(inputs, examples)
        fingerprints.append(_evaluate_stable_outputs(function, arguments, point_count))
    return fingerprints


def _evaluate_stable_outputs(
    function: TracedFunction, arguments: PyTree, point_count: int
) -> Array:
    def perturb_array(array: Array) -> Array:
        signs = np.random.RandomState(0).choice([-1, 1], array.shape)
        return array * (1 + PERTURBATION * signs) if array.dtype.kind == "f" else array

    try:
        outputs = np.asarray(_evaluate_function(function, arguments))
        perturbed = np.asarray(_evaluate_function(function, jax.tree.map(perturb_array, arguments)))
    except (jax.errors.JaxRuntimeError, ValueError):
        # A callback into Python may reject inputs that the problem never produces.
        return np.full((point_count, len(jax.tree.leaves(function.output_shapes))), np.nan)
    return np.where(compare_entries(outputs, perturbed), outputs, np.nan)


def _make_zeros(example: Any) -> Array:
    return np.zeros(np.shape(example), jnp.result_type(example))


def _sample_inputs(
    node: PyTree, path: str, point_count: int, integer_bounds: dict[str, int]
) -> PyTree:
    """Each array is seeded by its stored path, so a new field does not change the others."""

    def sample_child(child: PyTree, key: Any) -> PyTree:
        return _sample_inputs(child, f"{path}/{key}", point_count, integer_bounds)

    match node:
        case Record():
            return dataclasses.replace(node, fields=sample_child(node.fields, ""))
        case dict():
            return {key: sample_child(value, key) for key, value in node.items()}
        case list() | tuple():
            return type(node)(sample_child(item, index) for index, item in enumerate(node))
    if not isinstance(node, ARRAY_TYPES):
        return node
    random = np.random.RandomState(zlib.crc32(path.encode()))
    shape = (point_count, *node.shape)
    point_index = np.arange(point_count).reshape(-1, *[1] * node.ndim)
    uniform = random.uniform(size=shape)
    if node.dtype.kind == "b":
        return uniform < 0.5
    if node.dtype.kind in "iu":
        # An input that is not a field of a step may be any of them, so each range gets some points.
        any_bound = random.choice(list(integer_bounds.values()), point_index.shape)
        return (uniform * integer_bounds.get(path.rpartition("/")[2], any_bound)).astype(np.int32)
    # Half of the points are positive, as an occupancy is. Their scales range from 0.1 to 10.
    values = np.where(point_index % 2, 2 * uniform - 1, uniform)
    # Larger weight matrices would saturate a network.
    fan_in = max(node.shape) if node.ndim > 1 else 1
    return values * 10.0 ** (point_index % 3 - 1) / np.sqrt(max(fan_in, 1))


@partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def _evaluate_function(function: TracedFunction, arguments: PyTree) -> Array:
    def evaluate_point(point: PyTree) -> Array:
        outputs = [jnp.asarray(leaf, float) for leaf in jax.tree.leaves(function(*point))]
        finite = [jnp.where(jnp.isfinite(output), output, 0) for output in outputs]
        return jnp.stack([project_values(output) for output in finite])

    return jax.lax.map(evaluate_point, arguments)
