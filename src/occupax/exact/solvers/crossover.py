"""Moves an interior-point solution of a linear programme to a vertex, by the simplex method.

A vertex randomises in at most one state for each binding constraint. The planner's policy at the
interior point's multipliers is an almost optimal basis, so few pivots remain.
"""

import time

import highspy
import numpy as np
from scipy import sparse

from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.linalg.ordering import find_band_ordering
from occupax.exact.mdp.polytope import OccupancyPolytope
from occupax.exact.program.solver_state import SolverState
from occupax.exact.solvers.column_generation import create_highs

_BINDING_FRACTION = 1e-4
"""A slack below this fraction of its `Scale.spread` is taken to be 0 in the first basis."""
_MAX_FACTORIZATION_FLOPS = 1e9
"""The simplex method has no iterative form for a basis that costs more to factorise."""


def move_to_vertex(state: SolverState) -> None:
    """Replace the incumbent by a vertex, if that is feasible and within the gap tolerance."""
    criteria = state.criteria
    if not state.incumbent or criteria.deadline.is_expired or state.dual_bound < criteria.cutoff:
        return
    basis_policy = _plan_at_multipliers(state, state.lagrange_multipliers)
    if _is_factorization_too_large(state.problem.polytope, basis_policy):
        return
    solution = _run_simplex(state, basis_policy)
    if solution is None:
        return
    x, multipliers = solution
    vertex = state.update_from_occupancy(x, _plan_at_multipliers(state, multipliers))
    if vertex.violation == 0 and state.dual_bound - vertex.value <= state.gap_tolerance:
        state.incumbent = vertex
        state.lagrange_multipliers = multipliers


def _plan_at_multipliers(state: SolverState, multipliers: FloatArray) -> FloatArray:
    """Return the best deterministic policy for the Lagrangian, and update the dual bound."""
    problem = state.problem
    weights = np.append(1.0, multipliers)
    reward = weights @ [expression.linear for expression in problem.expressions]
    constant = float(weights @ [expression.constant for expression in problem.expressions])
    criteria = state.criteria.add_offset(constant).scale_tolerance(0.01)
    plan = problem.polytope.maximize_reward(reward, criteria)
    state.update_dual_bound(constant + plan.dual_bound, multipliers)
    return plan.policy


def _is_factorization_too_large(polytope: OccupancyPolytope, policy: FloatArray) -> bool:
    if polytope.criterion.horizon:
        # The basis is triangular.
        return False
    chain = polytope.sparse_mdp.build_chain(policy)
    return find_band_ordering((chain + chain.T).tocsr()).flop_count > _MAX_FACTORIZATION_FLOPS


def _run_simplex(
    state: SolverState, basis_policy: FloatArray
) -> tuple[FloatArray, FloatArray] | None:
    """Return an optimal vertex and its multipliers, or None if HiGHS finds none."""
    problem = state.problem
    equations = problem.polytope.equations
    variables = equations.variables
    constraint_rows = sparse.csr_array(np.array([g.linear[variables] for g in problem.constraints]))
    matrix = sparse.vstack([equations.matrix, constraint_rows], format="csc")
    lower = np.append(equations.rhs, [-g.constant for g in problem.constraints])
    upper = np.append(equations.rhs, np.full(len(problem.constraints), np.inf))
    highs = create_highs()
    highs.setOptionValue("solver", "simplex")
    # Steepest-edge weights would cost one linear solve for each state. 1 is Devex.
    highs.setOptionValue("simplex_dual_edge_weight_strategy", 1)
    remaining_seconds = state.criteria.deadline.expiry_time - time.monotonic()
    highs.setOptionValue("time_limit", max(remaining_seconds, 0))
    highs.addRows(len(lower), lower, upper, 0, *np.zeros((3, 0)))
    # HiGHS's dual tolerance of 1e-9 a step then costs at most 1% of the gap tolerance.
    cost_factor = 1e-7 * problem.polytope.criterion.mass / state.gap_tolerance
    costs = -cost_factor * problem.objective.linear[variables]
    bounds = np.zeros(len(costs)), np.full(len(costs), np.inf)
    highs.addCols(
        len(costs), costs, *bounds, matrix.nnz, matrix.indptr, matrix.indices, matrix.data
    )
    highs.setBasis(_guess_basis(state, basis_policy))
    highs.run()
    # A fresh factorisation removes the rounding error that the pivots accumulated.
    highs.setBasis(highs.getBasis())
    highs.run()
    if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    solution = highs.getSolution()
    x = np.zeros(problem.polytope.size)
    x[variables] = solution.col_value
    # Degenerate basic variables are zero up to rounding.
    x[x < 1e-15 * x.sum()] = 0
    return x, np.maximum(solution.row_dual[len(equations.rhs) :], 0) / cost_factor


def _guess_basis(state: SolverState, policy: FloatArray) -> highspy.HighsBasis:
    """Return the policy's pairs, and the next most visited pair for each binding constraint."""
    assert state.incumbent is not None
    polytope = state.problem.polytope
    equations = polytope.equations
    x = state.incumbent.x
    is_binding = [
        constraint.evaluate(polytope, x) < _BINDING_FRACTION * constraint.scale.spread
        for constraint in state.problem.constraints
    ]
    is_basic = policy > 0
    is_basic[np.argsort(-x * ~is_basic)[: sum(is_binding)]] = True
    basic = highspy.HighsBasisStatus.kBasic
    nonbasic = highspy.HighsBasisStatus.kLower
    basis = highspy.HighsBasis()
    basis.col_status = [basic if flag else nonbasic for flag in is_basic[equations.variables]]
    is_tight = [True] * len(equations.rhs) + is_binding
    basis.row_status = [nonbasic if flag else basic for flag in is_tight]
    return basis
