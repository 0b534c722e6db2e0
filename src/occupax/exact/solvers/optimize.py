"""The entry point of the solver, for `solve` and for learners that plan on an empirical model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from occupax._support.errors import Infeasible
from occupax.core.criterion import Criterion
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.mdp.average import AveragePolytope
from occupax.exact.mdp.discounted import DiscountedPolytope, UnrolledPolytope
from occupax.exact.mdp.horizon import HorizonPolytope
from occupax.exact.mdp.occupancy import Occupancy
from occupax.exact.mdp.polytope import OccupancyPolytope
from occupax.exact.mdp.stopping_criteria import ROUNDOFF, Deadline, StoppingCriteria
from occupax.exact.mdp.unrolled import UnrolledMDP
from occupax.exact.program.expression import (
    Expression,
    OptimizationProblem,
    build_expression,
    build_slack_expression,
)
from occupax.exact.program.normalization import normalize_expression
from occupax.exact.program.solver_state import (
    REPORT_TOLERANCE_FACTOR,
    InfeasibleProblemError,
    SolverState,
    compute_feasibility_tolerance,
)
from occupax.exact.solvers.infeasibility import (
    Conflict,
    find_conflicts,
    make_infeasible_error,
    relax_constraints,
)
from occupax.exact.solvers.interior_point.structure import fold_affine_terms
from occupax.exact.solvers.reductions import solve_problem
from occupax.utilities.objective import BoundConstraint, ConstrainedObjective

_get_threadpool_controller = cache(ThreadpoolController)
# How far a conflicting bound is relaxed past the nearest feasible one, in feasibility tolerances.
_NARROW_MARGIN = 10
_WIDE_MARGIN = 1_000


@dataclass(frozen=True)
class Optimum:
    """The result of `optimize_policy`, in the user's units.

    Attributes:
        policy_table: Probabilities of shape (states, actions), or (horizon, states, actions).
        occupancy: The exact occupancy of `policy_table`.
        value: The objective at `occupancy`.
        constraint_values: The value of each constraint function at `occupancy`.
        feasibility_tolerances: The violation of each constraint that is attributed to rounding.
        lagrange_multipliers: The increase in `value` for each unit by which a bound is relaxed.
        gap: The dual bound minus `value`. None if there is no global bound, or the policy is
            infeasible.
        is_local: Whether the search was local, because the problem is not known to be concave.
        is_feasible: Whether the policy satisfies the constraints, after any relaxation.
        is_solved: Whether the tolerance was reached: globally if there is a gap, and else locally.
        requires_nonstationary_policy: Whether the long-run optimum is known, but no stationary
            policy was found to attain it.
        is_slow_mixing: Whether the policy needs over a million steps to approach its average.
    """

    policy_table: FloatArray
    occupancy: Occupancy
    value: float
    constraint_values: FloatArray
    feasibility_tolerances: FloatArray
    lagrange_multipliers: FloatArray
    gap: float | None
    is_local: bool
    is_feasible: bool
    is_solved: bool
    requires_nonstationary_policy: bool
    is_slow_mixing: bool


def build_polytope(model: TabularMDP, criterion: Criterion) -> OccupancyPolytope:
    if isinstance(model, UnrolledMDP):
        return UnrolledPolytope(model, criterion, model.times)
    if criterion.average:
        return AveragePolytope(model, criterion)
    if criterion.horizon is None:
        return DiscountedPolytope(model, criterion)
    return HorizonPolytope(model, criterion)


def optimize_policy(
    model: TabularMDP,
    criterion: Criterion,
    objective: ConstrainedObjective,
    *,
    tolerance: float = 1e-6,
    deadline: Deadline | None = None,
    constraint_names: Sequence[str] = (),
    relax_infeasible: bool = False,
) -> Optimum:
    """Maximise `objective` over the policies of `model`.

    Args:
        model: The known or empirical model.
        criterion: The discount, horizon or long-run average.
        objective: The utility and the constraints, specialised to `model`.
        tolerance: The gap tolerance, relative to the objective's scale in any units and offset.
        deadline: When it expires, the incumbent is returned.
        constraint_names: The names by which `Infeasible` refers to the constraints.
        relax_infeasible: Whether to relax conflicting bounds to the nearest feasible ones.

    Raises:
        Infeasible: It is proven that the constraints conflict, and `relax_infeasible` is False.
    """
    polytope = build_polytope(model, criterion)
    utility, utility_divisor = prepare_expression(
        polytope, build_expression(polytope, objective.utility)
    )
    prepared = [
        prepare_expression(polytope, build_slack_expression(polytope, constraint))
        for constraint in objective.constraints
    ]
    problem = OptimizationProblem(polytope, utility, tuple(slack for slack, _ in prepared))
    divisors = np.array([divisor for _, divisor in prepared])
    scale = replace(utility.scale, baseline=utility.scale.baseline + utility.constant)
    criteria = StoppingCriteria(tolerance, deadline or Deadline(), scale=scale)
    state, is_infeasible = _run_solver(problem, criteria)
    if not state.is_feasible and (is_infeasible or not criteria.deadline.is_expired):
        conflicts = find_conflicts(state, _NARROW_MARGIN)
        if not (is_infeasible or any(conflict.is_proven for conflict in conflicts)):
            conflicts = []
        names = constraint_names or [f"constraint {index + 1}" for index in range(len(prepared))]
        if conflicts and not relax_infeasible:
            conflicts = _widen_if_unsolvable(state, conflicts)
            raise make_infeasible_error(conflicts, objective.constraints, names, divisors)
        if conflicts:
            state, _ = _run_solver(relax_constraints(problem, conflicts, tolerance), criteria)
        elif is_infeasible and not relax_infeasible:
            raise Infeasible(f"No policy meets all of {', '.join(names)}.")
    return _build_optimum(state, problem, objective.constraints, utility_divisor, divisors)


def prepare_expression(
    polytope: OccupancyPolytope, expression: Expression
) -> tuple[Expression, float]:
    """Return the expression as the solvers take it, and the factor back to the user's units."""
    return normalize_expression(polytope, fold_affine_terms(expression))


def _build_optimum(
    state: SolverState,
    problem: OptimizationProblem,
    constraints: Sequence[BoundConstraint],
    utility_divisor: float,
    divisors: FloatArray,
) -> Optimum:
    """Convert `state` to the user's units. `problem` has the bounds before any relaxation."""
    polytope = problem.polytope
    incumbent = state.incumbent or state.update_incumbent(polytope.uniform_policy)
    x = incumbent.x
    bounds = np.array([float(constraint.bound) for constraint in constraints])
    signs = np.array([-1.0 if constraint.is_upper_bound else 1.0 for constraint in constraints])
    slacks = np.array([g.evaluate(polytope, x) for g in problem.constraints])
    tolerances = [compute_feasibility_tolerance(g, x) for g in problem.constraints]
    # An interior point leaves a small multiplier on the constraints that are not binding.
    multipliers = state.lagrange_multipliers
    is_binding = slacks < [1e-2 * max(abs(g.constant), g.scale.spread) for g in problem.constraints]
    is_binding |= slacks * multipliers > state.gap_tolerance
    # Moving an offset to the constant rounds it.
    gap = utility_divisor * (state.gap + ROUNDOFF * abs(problem.objective.constant))
    return Optimum(
        policy_table=polytope.to_policy_table(incumbent.policy),
        occupancy=polytope.to_occupancy(x),
        value=utility_divisor * incumbent.value,
        constraint_values=bounds + signs * divisors * slacks,
        feasibility_tolerances=REPORT_TOLERANCE_FACTOR * divisors * tolerances,
        lagrange_multipliers=np.where(is_binding, multipliers * utility_divisor / divisors, 0.0),
        gap=float(gap) if state.is_global and math.isfinite(state.gap) else None,
        is_local=not state.is_global,
        is_feasible=state.is_feasible,
        is_solved=state.is_solved,
        requires_nonstationary_policy=state.requires_nonstationary_policy and not state.is_solved,
        is_slow_mixing=polytope.is_slow_mixing(incumbent.policy, x),
    )


def _widen_if_unsolvable(state: SolverState, conflicts: list[Conflict]) -> list[Conflict]:
    """Use the wide margin if the interior-point method fails on the narrowly relaxed problem."""
    if not state.problem.has_nonlinear_terms:
        return conflicts
    relaxed, _ = _run_solver(relax_constraints(state.problem, conflicts), state.criteria)
    if relaxed.should_stop or relaxed.requires_nonstationary_policy:
        return conflicts
    return find_conflicts(state, _WIDE_MARGIN) or conflicts


def _run_solver(
    problem: OptimizationProblem, criteria: StoppingCriteria
) -> tuple[SolverState, bool]:
    """Return the final state, and whether `problem` was proven infeasible."""
    state = SolverState(problem, criteria)
    try:
        # NumPy and SciPy each have a BLAS thread pool, and the two busy-wait against each other.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            solve_problem(state)
    except InfeasibleProblemError:
        return state, True
    return state, False
