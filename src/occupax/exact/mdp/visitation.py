"""The expected visits and the stationary distributions of a Markov chain."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from occupax.exact.linalg.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    SparseMatrix,
    compute_row_indices,
)
from occupax.exact.linalg.chain_solver import ChainSolver, LinearSolverHints

# I − P is singular for a chain that never terminates, so this probability of termination is added.
# Iterative refinement removes the error, unless a transition has a still smaller probability.
REGULARIZATION = 1e-13
REGULARIZING_DISCOUNT = 1 - REGULARIZATION
_MAX_REFINEMENT_ITERATIONS = 40


def find_reachable_states(transition: SparseMatrix, is_source: BoolArray) -> BoolArray:
    """Return whether each state is on some path from a source."""
    size = len(is_source)
    sources = np.flatnonzero(is_source).astype(transition.indices.dtype)
    if len(sources) > 1:
        # An extra root state leads to all the sources.
        indices = np.concatenate([transition.indices, sources])
        indptr = np.append(transition.indptr, [len(indices)]).astype(indices.dtype)
        transition = sparse.csr_array((np.ones(len(indices)), indices, indptr), (size + 1,) * 2)
    root = sources[0] if len(sources) == 1 else size
    is_reachable = np.zeros(size + 1, bool)
    is_reachable[csgraph.breadth_first_order(transition, root, return_predecessors=False)] = True
    return is_reachable[:size]


def compute_expected_visits(
    transition: SparseMatrix, start: FloatArray, hints: LinearSolverHints | None = None
) -> FloatArray:
    """Return the expected visits in a chain that terminates. Unreachable states get exactly 0."""
    is_reachable = find_reachable_states(transition, start > 0)
    if is_reachable.mean() > 0.8:
        return np.maximum(ChainSolver(transition, hints).solve_visits(start), 0) * is_reachable
    solver = ChainSolver(transition[is_reachable][:, is_reachable], hints)
    visits = np.zeros(len(start))
    visits[is_reachable] = np.maximum(solver.solve_visits(start[is_reachable]), 0)
    return visits


def compute_long_run_visits(
    transition: SparseMatrix,
    start: FloatArray,
    durations: FloatArray,
    hints: LinearSolverHints | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Return the long-run visits per unit of time, and the total visits to the transient states.

    Each recurrent class has its stationary distribution, weighted by its absorption probability.
    `durations` is the time that a visit to each state takes.
    """
    # SciPy's `connected_components` requires that no edge is duplicated.
    transition = transition.copy()
    transition.sum_duplicates()
    _, state_class = csgraph.connected_components(transition, connection="strong")
    source = state_class[compute_row_indices(transition)]
    target = state_class[transition.indices]
    has_exit = np.zeros(len(start), bool)
    has_exit[source[source != target]] = True
    is_transient = has_exit[state_class] | (np.diff(transition.indptr) == 0)
    transient_visits = np.zeros(len(start))
    inflow = start
    if start[is_transient].any():
        chain = transition[is_transient][:, is_transient] * REGULARIZING_DISCOUNT
        transient_visits[is_transient] = compute_expected_visits(chain, start[is_transient], hints)
        inflow = start + transient_visits @ transition
    absorption = np.bincount(state_class, inflow * ~is_transient)
    recurrent = np.flatnonzero(absorption[state_class] > 0)
    chain = transition if len(recurrent) == len(start) else transition[recurrent][:, recurrent]
    state_class = state_class[recurrent]
    solver = ChainSolver(chain * REGULARIZING_DISCOUNT, hints)
    stationary = compute_stationary_distribution(solver, chain, inflow[recurrent], state_class)
    mean_duration = np.bincount(state_class, stationary * durations[recurrent])
    frequencies = np.zeros(len(start))
    frequencies[recurrent] = (
        stationary * absorption[state_class] / (absorption.sum() * mean_duration[state_class])
    )
    return frequencies, transient_visits


def compute_stationary_distribution(
    solver: ChainSolver,
    transition: SparseMatrix,
    start: FloatArray,
    group: IndexArray,
    tolerance: float = 1e-12,
) -> FloatArray:
    """Return the limit of `start` under `transition`, normalised within each closed `group`.

    `solver` is that of `transition` × `REGULARIZING_DISCOUNT`.
    """
    source = compute_row_indices(transition)
    target = transition.indices
    distribution = _normalize_by_group(start, group)
    size = len(distribution)
    for _ in range(_MAX_REFINEMENT_ITERATIONS):
        # Rounding in these sums would hide a rare transition between two frequent sets of states.
        # Multiples of 2⁻⁵⁰ add exactly, and the rounding of the remainders is negligible.
        flux = distribution[source] * transition.data
        offset = 4 * distribution.sum()
        coarse_flux = (flux + offset) - offset
        residual = sum(
            np.bincount(target, term, size) - np.bincount(source, term, size)
            for term in (coarse_flux, flux - coarse_flux)
        )
        previous = distribution
        # The system is nearly singular, so this may add any multiple of the limit, of either sign.
        distribution = distribution + solver.solve_visits(np.asarray(residual), 1e-7)
        distribution = np.maximum(_normalize_by_group(distribution, group), 0)
        distribution = _normalize_by_group(distribution, group)
        if np.bincount(group, np.abs(distribution - previous)).max() <= tolerance:
            break
    return distribution


def _normalize_by_group(weights: FloatArray, group: IndexArray) -> FloatArray:
    return np.asarray(weights / np.bincount(group, weights)[group])
