"""Decomposes a user's function of many features, by analysing its jaxpr.

A function of the occupancy is often c·z + g(Lz), where L takes sums or a few features, and g is
often separable. Solving with g and L keeps the KKT system sparse, and gives each kink its own
cutting planes. g is concave whenever the whole function is, so the certificate remains valid.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from occupax.core.criterion import Criterion
from occupax.exact.autodiff.derivatives import compute_value_and_gradient
from occupax.exact.autodiff.graph import ComputationGraph
from occupax.exact.autodiff.host_calls import jit_on_host, use_host_float64
from occupax.exact.linalg.arrays import FloatArray, SparseMatrix
from occupax.exact.program.expression import Expression, NonlinearTerm
from occupax.exact.solvers.interior_point.local_model import MAX_DENSE_FEATURES
from occupax.pytrees import Array, pytree, static
from occupax.utilities.custom import CustomTerm
from occupax.utilities.features import Bins, StateBins
from occupax.utilities.terms import SeparableTerm, Term

_MIN_DECOMPOSED_FEATURES = 10
_MAX_DENSE_MAP_ENTRIES = 20_000_000

Function = Callable[[Array], Array]
Summand = tuple[float, int]
"""A weight, and a node of a `ComputationGraph`."""


@pytree
class CustomSeparableTerm(SeparableTerm):
    """The separable part of a user's function, which need not be smooth."""

    function: Function = static()

    def evaluate_pointwise(self, z: Array, bins: Array) -> Array:
        return self.function(z)


def fold_affine_terms(expression: Expression) -> Expression:
    """Return the same function, with the user's affine terms moved into the linear part."""
    for term in expression.nonlinear_terms:
        custom = term.function
        if isinstance(custom, CustomTerm) and _is_affine(custom.function, custom.shape):
            constant, gradient = compute_value_and_gradient(custom, np.zeros(custom.features.size))
            expression = _replace_by_affine(expression, term, float(constant), gradient)
    return expression


def decompose_separable(expression: Expression, criterion: Criterion) -> Expression:
    """Return the same function, with the user's terms rewritten as k + c·z + Σ g(Lz)."""
    for term in expression.nonlinear_terms:
        custom = term.function
        if isinstance(custom, CustomTerm) and custom.features.size >= _MIN_DECOMPOSED_FEATURES:
            has_fixed_sum = isinstance(custom.features, Bins) and criterion.after_end != "stop"
            input_sum = criterion.mass if has_fixed_sum else None
            constant, gradient, factors = _decompose_function(
                custom.function, custom.shape, input_sum
            )
            is_coupled = len(factors) > 1 and term.is_concave
            terms = [NonlinearTerm(L @ term.matrix, g, term.weight, is_coupled) for L, g in factors]
            expression = _replace_by_affine(expression, term, constant, gradient).add_terms(*terms)
    return expression


def _replace_by_affine(
    expression: Expression, term: NonlinearTerm, constant: float, gradient: FloatArray
) -> Expression:
    """Replace the function of `term` by constant + gradient · z."""
    expression = expression.remove_term(term).add_constant(term.weight * constant)
    return expression.add_linear(term.weight * (gradient @ term.matrix))


@lru_cache(maxsize=16)
def _is_affine(function: Function, shape: tuple[int, ...]) -> bool:
    with use_host_float64():
        graph = _trace_graph(function, shape, None)
        return all(node in graph.affine_nodes for _, node in graph.find_summands())


def _trace_graph(
    function: Function, shape: tuple[int, ...], input_sum: float | None
) -> ComputationGraph:
    def evaluate_flat(z: Array) -> Array:
        return jnp.asarray(function(z.reshape(shape)), float).reshape(())

    return ComputationGraph(evaluate_flat, math.prod(shape), input_sum)


@lru_cache(maxsize=16)
def _decompose_function(
    function: Function, shape: tuple[int, ...], input_sum: float | None
) -> tuple[float, FloatArray, list[tuple[SparseMatrix, Term]]]:
    """Return k, c and the pairs (L, g) such that function(z) = k + c·z + Σ g(Lz).

    There are several pairs only where a single g would have too large a Hessian.
    """
    size = math.prod(shape)
    with use_host_float64():
        graph = _trace_graph(function, shape, input_sum)
        summands = graph.find_summands()
        affine = [(weight, node) for weight, node in summands if node in graph.affine_nodes]
        nonlinear = [(weight, node) for weight, node in summands if node not in graph.affine_nodes]
        constant = 0.0
        gradient = np.zeros(size)
        if affine:
            differentiate = jax.value_and_grad(
                lambda z: _evaluate_sum(graph, affine, graph.input, z)
            )
            constant, gradient = jit_on_host(differentiate)(np.zeros(size))
        factors = [_factor_summands(graph, nonlinear, size)] if nonlinear else []
        if any(
            L.shape[0] > MAX_DENSE_FEATURES and not isinstance(g, SeparableTerm) for L, g in factors
        ):
            factors = [_factor_summands(graph, [summand], size) for summand in nonlinear]
    return float(constant), gradient, factors


def _evaluate_sum(
    graph: ComputationGraph, summands: list[Summand], root: int, root_value: Array
) -> Array:
    outputs = graph.evaluate(root, root_value, [node for _, node in summands])
    return sum(weight * output.sum() for (weight, _), output in zip(summands, outputs, strict=True))


def _factor_summands(
    graph: ComputationGraph, summands: list[Summand], size: int
) -> tuple[SparseMatrix, Term]:
    """Return L and g such that the sum of `summands` is g(Lz), with g separable if possible."""
    nodes = [node for _, node in summands]
    roots = graph.find_affine_dominators(nodes)
    separable_roots = [
        root for root in roots if all(graph.find_elementwise_factors(node, root) for node in nodes)
    ]
    for root in separable_roots + roots:
        affine_map = _extract_affine_map(partial(graph.evaluate, graph.input, outputs=[root]), size)
        if affine_map:
            break
    assert affine_map, "the input itself is always a dominator"
    matrix, offset = affine_map
    bins = StateBins(len(offset))
    factor_nodes = [graph.find_elementwise_factors(node, root) for node in nodes]
    if not all(factor_nodes):
        evaluate = partial(_evaluate_sum, graph, summands, root)
        return matrix, CustomTerm(bins, 1.0, lambda u: evaluate(u + offset), offset.shape, False)

    def evaluate_pointwise(u: Array) -> Array:
        return sum(
            weight * math.prod(graph.evaluate(root, u + offset, factors))
            for (weight, _), factors in zip(summands, factor_nodes, strict=True)
        )

    return matrix, CustomSeparableTerm(bins, 1.0, evaluate_pointwise)


def _extract_affine_map(
    function: Callable[[Array], list[Array]], size: int
) -> tuple[SparseMatrix, FloatArray] | None:
    """Return the matrix and the offset of an affine `function`, unless that takes too many VJPs."""

    @jit_on_host
    def compute_offset_and_vjp(probes: Array) -> tuple[Array, Array]:
        offset, transpose = jax.vjp(lambda z: function(z)[0], jnp.zeros(size))
        return offset, jax.vmap(transpose)(probes)[0]

    # If each input feeds one output, two probes give its weight and that output. A third verifies.
    output_count = jax.eval_shape(function, np.zeros(size))[0].size
    random_probe = np.random.default_rng(0).uniform(1, 2, output_count)
    probes = np.stack([np.ones(output_count), np.arange(output_count), random_probe])
    offset, (weights, weighted_rows, expected) = compute_offset_and_vjp(probes)
    columns = np.flatnonzero(weights)
    rows = np.rint(weighted_rows[columns] / weights[columns])
    rows = np.clip(rows, 0, output_count - 1).astype(np.int32)
    matrix = sparse.csr_array((weights[columns], (rows, columns)), shape=(output_count, size))
    if np.allclose(random_probe @ matrix, expected, rtol=1e-13, atol=0):
        return matrix, offset
    if output_count * size <= _MAX_DENSE_MAP_ENTRIES:
        return sparse.csr_array(compute_offset_and_vjp(np.eye(output_count))[1]), offset
    return None
