"""Trace user-supplied JAX functions, so that they can be static arguments of compiled code.

A function may close over variables that change between runs. Each run therefore traces it, which
takes milliseconds, and then evaluates only the jaxpr. Equal jaxprs share compiled code.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from occupax._support.errors import reraise_as_input_error, reraise_user_code_errors
from occupax.pytrees import Array, PyTree


class _Program(NamedTuple):
    jaxpr: core.Jaxpr
    constants: list[Array]
    inputs: list[str]
    """The key paths of the argument leaves that the jaxpr uses."""
    output_shapes: PyTree


class TracedFunction:
    """A hashable snapshot of `function`, traced for arguments shaped like `examples`.

    Args:
        description: The name of the function in error messages.
        function: A JAX-traceable function.
        *examples: Arguments with the shapes and dtypes of later calls.
        needs_float64: Whether to trace in float64 too, as exact evaluation of a utility requires.
        needs_gradient: Whether it is differentiated with respect to its first argument.
    """

    def __init__(
        self,
        description: str,
        function: Callable[..., Any],
        *examples: PyTree,
        needs_float64: bool = True,
        needs_gradient: bool = False,
    ) -> None:
        self._function = function
        self._examples = examples
        self._retrace = partial(
            TracedFunction,
            description,
            function,
            *examples,
            needs_float64=needs_float64,
            needs_gradient=needs_gradient,
        )
        self._programs: dict[bool, _Program] = {}
        with explain_tracing_errors(description):
            default_program = self._get_program()
            with jax.enable_x64(needs_float64 or jax.enable_x64.value):
                self._get_program()
        self.used_inputs = default_program.inputs
        self.output_shapes = default_program.output_shapes
        tokens = [
            token for program in self._programs.values() for token in _iterate_tokens(program)
        ]
        if needs_gradient and any(token.startswith("custom_") for token in tokens):
            # Two functions may differ only in their custom derivative rules.
            gradient_function = jax.grad(lambda *arguments: self(*arguments).sum())
            with suppress(Exception):
                tokens += _iterate_tokens(_trace_program(gradient_function, examples))
        self._digest = hashlib.sha256(" ".join(tokens).encode()).hexdigest()
        # A host callback runs Python code that the jaxpr does not contain.
        self._key = (
            object() if any(token.endswith("callback") for token in tokens) else self._digest
        )

    @property
    def examples(self) -> tuple[PyTree, ...]:
        """The arguments whose shapes the function was traced with."""
        return self._examples

    def _get_program(self) -> _Program:
        x64 = bool(jax.enable_x64.value)
        if x64 not in self._programs:
            self._programs[x64] = _trace_program(self._function, self._examples)
        return self._programs[x64]

    def __call__(self, *arguments: PyTree) -> Any:
        program = self._get_program()
        leaves = _get_leaves_by_path(arguments)
        pairs = zip(program.inputs, program.jaxpr.invars[len(program.constants) :], strict=True)
        inputs = [
            jnp.asarray(leaves[path], cast(Any, variable.aval).dtype) for path, variable in pairs
        ]
        outputs = jax.core.eval_jaxpr(program.jaxpr, [], *program.constants, *inputs)
        return jax.tree.unflatten(jax.tree.structure(program.output_shapes), outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedFunction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Traced({self._digest})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._retrace, ()


def _get_leaves_by_path(tree: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _trace_program(function: Callable[..., Any], examples: PyTree) -> _Program:
    # A new lambda avoids JAX's trace cache, which would return a stale jaxpr.
    traced, output_shapes = jax.make_jaxpr(
        lambda *arguments: function(*arguments), return_shape=True
    )(*examples)
    pruned, is_used_by_leaf = dce_jaxpr(traced, used_outputs=True)
    # A NumPy constant may be mutated, and JAX caches its 32-bit conversion while a trace refers to
    # it. The program therefore holds copies, and the original trace is discarded.
    constants = [np.array(x) if isinstance(x, np.ndarray) else x for x in traced.consts]
    variables = [*pruned.constvars, *pruned.invars]
    debug_info = pruned.debug_info.with_unknown_names()
    equations = [
        equation.replace(invars=list(map(_copy_literal, equation.invars)))
        for equation in pruned.eqns
    ]
    jaxpr = core.Jaxpr([], variables, pruned.outvars, equations, pruned.effects, debug_info)
    inputs = [
        path
        for path, is_used in zip(_get_leaves_by_path(examples), is_used_by_leaf, strict=True)
        if is_used
    ]
    return _Program(jaxpr, constants, inputs, output_shapes)


def _copy_literal(atom: Any) -> Any:
    is_array = isinstance(getattr(atom, "val", None), np.ndarray) and not atom.aval.weak_type
    return core.Literal(np.array(atom.val), atom.aval) if is_array else atom


def _iterate_tokens(item: Any) -> Iterator[str]:
    """Yield tokens that identify a program. A printed jaxpr would omit its constants."""
    if isinstance(item, core.Jaxpr):
        variable_indices: dict[Any, int] = {}

        def describe_atoms(*atoms: Any) -> list[Any]:
            return [
                (atom.aval, np.asarray(atom.val))
                if isinstance(atom, core.Literal)
                else f"{variable_indices.setdefault(atom, len(variable_indices))}:{atom.aval}"
                for atom in atoms
            ]

        yield from _iterate_tokens([item.consts, describe_atoms(*item.constvars, *item.invars)])
        for equation in item.eqns:
            yield equation.primitive.name
            yield from _iterate_tokens(
                [describe_atoms(*equation.invars, *equation.outvars), *equation.params.items()]
            )
        yield from _iterate_tokens(describe_atoms(*item.outvars))
    elif isinstance(item, tuple | list):
        yield f"({len(item)})"
        for element in item:
            yield from _iterate_tokens(element)
    elif isinstance(item, jax.Array | np.ndarray):
        is_key = jnp.issubdtype(item.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(item) if is_key else item)
        yield hashlib.sha256(data.tobytes()).hexdigest()
    else:
        yield re.sub(r" at 0x\w+", "", repr(item))


@contextmanager
def explain_tracing_errors(description: str) -> Iterator[None]:
    """Re-raise a failure to trace a user's function as an `InputError` that names the cause."""
    message = (
        f"{description} cannot be traced by JAX, so it has no gradient. It calls NumPy, float() "
        "or a Python `if` on its argument: use jax.numpy and jnp.where instead."
    )
    error_types = jax.errors.JAXTypeError, jax.errors.JAXIndexError
    with (
        reraise_user_code_errors(description),
        reraise_as_input_error(lambda _: message, *error_types),
    ):
        yield
