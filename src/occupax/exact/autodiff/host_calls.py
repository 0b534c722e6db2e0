"""Calls JAX functions from NumPy code, in float64.

A solve calls each function a few dozen times, and XLA takes longer to compile one than a small
model takes to solve. So a jaxpr of simple primitives is interpreted with NumPy, and only the
others are compiled.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, wraps
from typing import Any

import jax
import numpy as np
from jax.extend import core

from occupax._support.devices import prefer_cpu
from occupax.exact.autodiff.operations import find_dependencies, flatten_jaxpr

_MAX_INTERPRETED_SIZE = 30_000

NUMPY_UFUNCS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": operator.and_,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": operator.or_,
    "pow": np.power,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}


@contextmanager
def use_host_float64() -> Iterator[None]:
    """Run JAX in float64 on the CPU, in this thread only. A GPU would only add transfers."""
    with jax.enable_x64(True), prefer_cpu():
        yield


def jit_on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` for NumPy arrays, traced once for each treedef, shape and dtype."""
    compiled = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})

    @lru_cache(maxsize=64)
    def get_interpreter(treedef: Any, signature: tuple[Any, ...]) -> Callable[..., Any] | None:
        arguments = jax.tree.unflatten(treedef, [jax.ShapeDtypeStruct(*spec) for spec in signature])
        with use_host_float64():
            jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        try:
            return _build_interpreter(jaxpr, jax.tree.structure(output_shapes))
        except NotImplementedError:
            return None

    @wraps(function)
    def call_on_host(*arguments: Any) -> Any:
        leaves, treedef = jax.tree.flatten(arguments)
        leaves = [np.asarray(leaf) for leaf in leaves]
        if max(leaf.size for leaf in leaves) <= _MAX_INTERPRETED_SIZE:
            with np.errstate(all="ignore"):
                signature = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
                if interpreter := get_interpreter(treedef, signature):
                    return interpreter(leaves)
        with use_host_float64():
            return jax.tree.map(np.asarray, compiled(*arguments))

    return call_on_host


def _build_interpreter(jaxpr: core.Jaxpr, output_treedef: Any) -> Callable[[list[Any]], Any]:
    """Return `jaxpr` as a NumPy function of the arguments' leaves, with constants folded."""
    nodes, outputs = flatten_jaxpr(jaxpr, ("jit", "custom_jvp_call"))
    constants = [None if node.constant is None else np.asarray(node.constant) for node in nodes]
    instructions = []
    for index in find_dependencies(nodes, outputs):
        node = nodes[index]
        if not node.equation:
            continue
        operation = _translate_to_numpy(node.equation)
        if node.is_variable:
            instructions.append((operation, node.inputs, index))
        else:
            constants[index] = np.asarray(operation(*[constants[i] for i in node.inputs]))

    def run(leaves: list[Any]) -> Any:
        values = leaves + constants[len(leaves) :]
        for operation, inputs, output in instructions:
            values[output] = operation(*[values[index] for index in inputs])
        return output_treedef.unflatten([np.asarray(values[index]) for index in outputs])

    return run


def _translate_to_numpy(equation: core.JaxprEqn) -> Callable[..., Any]:
    """Return the NumPy equivalent of `equation`, or raise `NotImplementedError`."""
    name = equation.primitive.name
    params = equation.params
    result: Any = equation.outvars[0].aval
    # XLA's integer division truncates, and NumPy's does not.
    if name in NUMPY_UFUNCS and (name != "div" or result.dtype.kind == "f"):
        return NUMPY_UFUNCS[name]
    match name:
        case "select_n" if len(equation.invars) == 3:
            return lambda condition, on_false, on_true: np.where(condition, on_true, on_false)
        case "integer_pow":
            return lambda base: base ** params["y"]
        case "convert_element_type":
            return partial(np.asarray, dtype=result.dtype)
        case "concatenate":
            return lambda *arrays: np.concatenate(arrays, params["dimension"])
        case "reduce_sum":
            return partial(np.add.reduce, axis=params["axes"])
        case "squeeze" | "reshape" if name == "squeeze" or params["dimensions"] is None:
            return lambda array: array.reshape(result.shape)
        case "slice" if params["strides"] is None:
            return operator.itemgetter(
                tuple(map(slice, params["start_indices"], params["limit_indices"]))
            )
        case "iota" if result.ndim == 1:
            return lambda: np.arange(result.size, dtype=result.dtype)
        case "broadcast_in_dim":
            input_axes = params["broadcast_dimensions"]
            axes = tuple(slice(None) if axis in input_axes else None for axis in range(result.ndim))
            return lambda array: np.full(result.shape, array[axes])
        case "gather" if (
            (params["slice_sizes"], result.ndim) == ((1,), 1)
            and params["dimension_numbers"].collapsed_slice_dims == (0,)
            and params["mode"].name == "PROMISE_IN_BOUNDS"
        ):
            return lambda table, index: table.take(index[:, 0], mode="clip")
    raise NotImplementedError(name)
