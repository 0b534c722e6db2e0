"""Reduces each class of optimisation problem to linear or concave subproblems."""

import math
from dataclasses import replace

import numpy as np

from occupax._support.errors import InputError
from occupax.exact.autodiff.derivatives import compute_transform_derivatives
from occupax.exact.mdp.average import AveragePolytope
from occupax.exact.mdp.stopping_criteria import Scale, StoppingCriteria
from occupax.exact.program.expression import Expression, NonlinearTerm, OptimizationProblem
from occupax.exact.program.solver_state import SolverState
from occupax.exact.solvers.branch_and_bound import branch_on_threshold
from occupax.exact.solvers.column_generation import solve_by_column_generation
from occupax.exact.solvers.crossover import move_to_vertex
from occupax.exact.solvers.interior_point.concave import solve_by_interior_point
from occupax.exact.solvers.stationary_search import search_stationary_policy
from occupax.utilities.terms import MaxAffineTerm, MonotoneTransformTerm

# With more constraints, column generation takes more iterations than the interior-point method.
_MAX_COLUMN_GENERATION_CONSTRAINTS = 6
_MAX_DINKELBACH_ITERATIONS = 50


def solve_problem(state: SolverState) -> None:
    """Solve `state.problem` in place. Raises `InfeasibleProblemError` where that is proven."""
    problem = state.problem
    for index, expression in enumerate(problem.expressions):
        for term in expression.nonlinear_terms:
            if isinstance(term.function, MaxAffineTerm) and term.weight > 0:
                return branch_on_threshold(state, index, term, solve_problem)
    if any(expression.numerator is not None for expression in problem.expressions):
        return _solve_fractional(state)
    objective = problem.objective
    if len(objective.nonlinear_terms) == 1 and not objective.linear.any():
        (term,) = objective.nonlinear_terms
        function = term.function
        if isinstance(function, MonotoneTransformTerm) and term.weight > 0 and not term.is_concave:
            return _solve_without_transform(state, term, function)
    _solve_directly(state)
    if isinstance(problem.polytope, AveragePolytope):
        search_stationary_policy(state, problem.polytope, _solve_directly)
    return None


def _solve_directly(state: SolverState) -> None:
    is_linear = not state.problem.has_nonlinear_terms
    if is_linear and len(state.problem.constraints) <= _MAX_COLUMN_GENERATION_CONSTRAINTS:
        solve_by_column_generation(state)
    else:
        solve_by_interior_point(state)
        if is_linear:
            move_to_vertex(state)


def _solve_fractional(state: SolverState) -> None:
    """Dinkelbach's method: a mean exceeds ρ if and only if its total exceeds ρ × the step count."""
    problem = state.problem
    polytope = problem.polytope
    for expression in problem.expressions:
        if expression.numerator is not None and (
            expression.nonlinear_terms or expression.linear.any()
        ):
            raise InputError(
                "Episodes terminate in this model, so Mean and per-step risk divide by a step "
                "count that depends on the policy. The solver cannot certify an optimum of their "
                "sum with another kind of term. Use Total, make one of the terms a constraint, or "
                "pass after_end='restart'."
            )

    def clear_denominator(expression: Expression) -> Expression:
        if expression.numerator is None:
            return expression
        linear = expression.numerator + expression.constant * polytope.step_weights
        return replace(expression, linear=linear, constant=0.0, numerator=None)

    constraints = tuple(map(clear_denominator, problem.constraints))
    is_mean = problem.objective.numerator is not None
    ratio = problem.objective.evaluate(polytope, polytope.uniform_occupancy) if is_mean else 0.0
    for _ in range(_MAX_DINKELBACH_ITERATIONS):
        criteria = state.criteria
        if is_mean:
            criteria = criteria.with_absolute_tolerance(criteria.compute_gap_tolerance(ratio) / 2)
        objective = clear_denominator(problem.objective.add_constant(-ratio))
        inner = SolverState(OptimizationProblem(polytope, objective, constraints), criteria)
        solve_problem(inner)
        state.merge_branch(inner)
        if state.incumbent is None:
            # The dual bound is below `StoppingCriteria.cutoff`, so no policy was evaluated.
            state.update_dual_bound(inner.dual_bound, inner.lagrange_multipliers)
            return
        # Every policy takes at least one step, and at most the criterion's mass.
        bound = ratio + max(inner.dual_bound, inner.dual_bound / polytope.criterion.mass)
        state.update_dual_bound(bound if is_mean else inner.dual_bound, state.lagrange_multipliers)
        step_count = float(polytope.step_weights @ state.incumbent.x)
        objective_denominator, *denominators = (
            1.0 if expression.numerator is None else step_count
            for expression in problem.expressions
        )
        multipliers = inner.lagrange_multipliers * np.array(denominators)
        state.lagrange_multipliers = multipliers / objective_denominator
        has_converged = state.incumbent.value == ratio
        if not is_mean or state.should_stop or has_converged or not state.is_feasible:
            return
        ratio = state.incumbent.value


def _solve_without_transform(
    state: SolverState, term: NonlinearTerm, function: MonotoneTransformTerm
) -> None:
    """An increasing function of a concave function has the same maximiser."""
    problem = state.problem
    inner_term = NonlinearTerm(term.matrix, function.inner_term, 1.0)
    concave_objective = Expression(problem.objective.linear, 0.0, (inner_term,))
    for factor in (0.25, 1e-3):
        tolerance = state.criteria.tolerance * factor
        criteria = StoppingCriteria(tolerance, state.criteria.deadline, scale=Scale(unit=0.0))
        inner = SolverState(problem.replace_expression(0, concave_objective), criteria)
        solve_problem(inner)
        state.merge_branch(inner)
        value, derivative, _ = compute_transform_derivatives(function, np.float64(inner.dual_bound))
        if math.isfinite(value):
            bound = problem.objective.constant + term.weight * value
            state.update_dual_bound(bound, inner.lagrange_multipliers * term.weight * derivative)
        if state.should_stop:
            return
