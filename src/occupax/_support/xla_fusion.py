"""Fuse a loop of small operations into one XLA CPU kernel.

XLA's CPU runtime dispatches each operation of a loop body separately, which costs far more than
the few flops in one step of a small environment. It emits a whole call as one function if the call
has the `xla_cpu_small_call` attribute and needs none of the runtime's services.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from occupax._support.devices import is_on_cpu

# Primitives known to compile inside a fused call. Any other primitive disables fusion.
_FUSIBLE_PRIMITIVES = frozenset(
    """abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp
    closed_call concatenate cond convert_element_type copy cos custom_jvp_call custom_vjp_call
    div dot_general dynamic_slice dynamic_update_slice eq erf erf_inv exp expm1 floor gather ge
    gt integer_pow iota is_finite jit le log log1p logistic lt max min mul mulhi ne neg
    nextafter not optimization_barrier or pad philox4x32 pow random_bits random_fold_in
    random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_sum
    rem reshape rev round rsqrt scan select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin slice split sqrt square squeeze stack stop_gradient sub tan
    tanh tile transpose unstack while xla_metadata_value xor""".split()  # noqa: SIM905
)
# XLA calls a library for larger reductions and products, and for any matrix-matrix product.
_MAX_REDUCTION_SIZE = 4_095
_MAX_MATRIX_SIZE = 4_096


@lru_cache(maxsize=256)
def _is_fusible(jaxpr: core.Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = [cast(Any, variable.aval) for variable in equation.invars]
        inner_jaxprs = core.jaxprs_in_params(equation.params)
        if name not in _FUSIBLE_PRIMITIVES or not all(map(_is_fusible, inner_jaxprs)):
            return False
        if name.startswith(("reduce", "arg")) and operands[0].size > _MAX_REDUCTION_SIZE:
            return False
        if name == "dot_general" and (
            min(operand.ndim for operand in operands) > 1
            or max(operand.size for operand in operands) > _MAX_MATRIX_SIZE
        ):
            return False
    return True


def fuse_call[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, as one kernel if the device and the primitives allow it."""
    # XLA aborts on a kernel with an unused argument. So every argument is also returned, barriers
    # keep either end from being optimised away, and empty arrays are not passed at all.
    argument_leaves, argument_structure = jax.tree.flatten(arguments)

    @jax.jit
    def call_function(inputs: list[Any]) -> tuple[T, list[Any]]:
        filled = [
            jnp.zeros_like(leaf) if passed is None else passed
            for leaf, passed in zip(argument_leaves, inputs, strict=True)
        ]
        return function(*jax.tree.unflatten(argument_structure, filled)), inputs

    inputs = jax.lax.optimization_barrier(
        [leaf if jnp.size(leaf) else None for leaf in argument_leaves]
    )
    result = call_function(inputs)
    if is_on_cpu() and _is_fusible(call_function.trace(inputs).jaxpr):
        leaves, structure = jax.tree.flatten(result)
        # The attribute attaches to the operation that produced the value, which is the call.
        leaves[0] = set_xla_metadata(leaves[0], xla_cpu_small_call="true", inlineable="false")
        result = jax.tree.unflatten(structure, jax.lax.optimization_barrier(leaves))
    return cast(T, result[0])
