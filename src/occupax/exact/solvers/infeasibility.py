"""Finds the constraints that conflict, and the nearest bounds that are feasible."""

import decimal
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from occupax._support.errors import Infeasible
from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.mdp.polytope import OccupancyPolytope
from occupax.exact.mdp.stopping_criteria import Scale, StoppingCriteria
from occupax.exact.program.expression import Expression, OptimizationProblem
from occupax.exact.program.solver_state import (
    Candidate,
    InfeasibleProblemError,
    SolverState,
    compute_feasibility_tolerance,
)
from occupax.exact.solvers.reductions import solve_problem
from occupax.utilities.objective import BoundConstraint


@dataclass(frozen=True)
class Conflict:
    """Constraint `index` cannot be satisfied together with the constraints `other_indices`."""

    index: int
    other_indices: tuple[int, ...]
    violation: float
    margin: float
    """A further relaxation, which gives the feasible set an interior."""
    is_proven: bool


def find_conflicts(state: SolverState, margin_factor: float) -> list[Conflict]:
    """Maximise each constraint's slack under those before it, and relax it if that is negative.

    One policy satisfies all constraints so far at every stage, so the relaxed ones are feasible.
    That policy is submitted to `state`, for which it is feasible if nothing had to be relaxed.
    `margin_factor` is each `Conflict.margin`, in feasibility tolerances.
    """
    problem = state.problem
    criteria = state.criteria
    polytope = problem.polytope
    separate_states = [
        _maximize_slack(polytope, constraint, {}, criteria) for constraint in problem.constraints
    ]
    conflicts: list[Conflict] = []
    enforced: dict[int, Expression] = {}
    incumbent: Candidate | None = None
    # Nothing can be proven under a constraint that is not known to be convex, so those come last.
    for index, separate in sorted(
        enumerate(separate_states), key=lambda item: not item[1].is_global
    ):
        constraint = problem.constraints[index]
        joint = separate
        if enforced:
            joint = _maximize_slack(polytope, constraint, enforced, criteria, incumbent)
        incumbent = joint.incumbent or joint.update_incumbent(polytope.uniform_policy)
        x = incumbent.x
        violation = -incumbent.value
        if math.isinf(violation):
            continue
        if violation > compute_feasibility_tolerance(constraint, x):
            error = criteria.tolerance * max(violation, constraint.scale.unit)
            is_infeasible_alone = _get_proven_violation(separate) > max(violation - error, 0)
            others = () if is_infeasible_alone else _find_blocking_subset(joint, enforced, criteria)
            tolerance = compute_feasibility_tolerance(constraint.add_constant(violation), x)
            margin = margin_factor * tolerance
            # The policy may also have gained from the other constraints' feasibility tolerances.
            other_violations = [max(-other.evaluate(polytope, x), 0) for other in enforced.values()]
            margin += float(joint.lagrange_multipliers @ other_violations)
            is_proven = bool(_get_proven_violation(separate) or _get_proven_violation(joint))
            conflicts.append(Conflict(index, others, violation, margin, is_proven))
            constraint = constraint.add_constant(violation + margin)
        enforced[index] = constraint
    if incumbent is not None:
        state.update_incumbent(incumbent.policy, incumbent.x)
    return conflicts


def relax_constraints(
    problem: OptimizationProblem, conflicts: Sequence[Conflict], tolerance: float = 0.0
) -> OptimizationProblem:
    """Relax each constraint in conflict by (1 + `tolerance`) × its violation, plus its margin."""
    constraints = list(problem.constraints)
    for conflict in conflicts:
        relaxation = conflict.violation * (1 + tolerance) + conflict.margin
        constraints[conflict.index] = constraints[conflict.index].add_constant(relaxation)
    return replace(problem, constraints=tuple(constraints))


def _maximize_slack(
    polytope: OccupancyPolytope,
    constraint: Expression,
    enforced: dict[int, Expression],
    criteria: StoppingCriteria,
    incumbent: Candidate | None = None,
) -> SolverState:
    criteria = replace(criteria, scale=Scale(constraint.scale.unit)).scale_tolerance(0.01)
    state = SolverState(
        OptimizationProblem(polytope, constraint, tuple(enforced.values())), criteria
    )
    try:
        solve_problem(state)
    except InfeasibleProblemError:
        state.is_global = False
    if incumbent is not None:
        state.update_incumbent(incumbent.policy, incumbent.x)
    return state


def _get_proven_violation(state: SolverState) -> float:
    """Return minus the maximum slack if the dual bound proves it to be negative, and else 0."""
    incumbent = state.feasible_incumbent
    if incumbent is None or not state.is_global:
        return 0.0
    tolerance = compute_feasibility_tolerance(state.problem.objective, incumbent.x)
    return -incumbent.value if state.dual_bound < -tolerance else 0.0


def _find_blocking_subset(
    joint: SolverState, enforced: dict[int, Expression], criteria: StoppingCriteria
) -> tuple[int, ...]:
    """Return those of `enforced` whose removal would raise `joint`'s slack: a deletion filter."""
    problem = joint.problem
    violation = _get_proven_violation(joint)
    blocking = enforced
    for _, removed in sorted(zip(joint.lagrange_multipliers, enforced, strict=True))[:-1]:
        remaining = {index: other for index, other in blocking.items() if index != removed}
        trial = _maximize_slack(problem.polytope, problem.objective, remaining, criteria)
        if _get_proven_violation(trial) >= violation * (1 - 1e-6):
            blocking = remaining
    return tuple(blocking)


def _round_outwards(bound: float, is_upper_bound: bool) -> float:
    """Round `bound` to 7 digits, in the direction that keeps it feasible."""
    rounding = decimal.ROUND_CEILING if is_upper_bound else decimal.ROUND_FLOOR
    return float(decimal.Context(prec=7, rounding=rounding).create_decimal(f"{bound:.12g}"))


def make_infeasible_error(
    conflicts: Sequence[Conflict],
    constraints: Sequence[BoundConstraint],
    names: Sequence[str],
    divisors: FloatArray,
) -> Infeasible:
    """Describe `conflicts`. `divisors` convert the normalised constraints to the user's units."""
    nearest_bounds: dict[str, float] = {}
    sentences = ["No policy meets the constraints."]
    for conflict in conflicts:
        constraint = constraints[conflict.index]
        name = names[conflict.index]
        factor = float(divisors[conflict.index]) * (1 if constraint.is_upper_bound else -1)
        relaxed_bound = float(constraint.bound) + factor * conflict.violation
        for index in conflict.other_indices:
            nearest_bounds.setdefault(names[index], float(constraints[index].bound))
        nearest_bounds[name] = relaxed_bound + factor * conflict.margin
        other_names = " and ".join(names[index] for index in conflict.other_indices)
        extremum = "least" if constraint.is_upper_bound else "most"
        qualifier = "possible" if conflict.is_proven else "found"
        rounded_bound = _round_outwards(relaxed_bound, constraint.is_upper_bound)
        clause = f"the {extremum} {qualifier} is {rounded_bound:.7g}"
        sentences.append(
            f"{name} conflicts with {other_names}: subject to that, {clause}."
            if other_names
            else f"{name} cannot be met: {clause}."
        )
    return Infeasible(" ".join(sentences), nearest_bounds)
