"""Runs the interior-point method until a policy is certified.

Each term starts with a Taylor model. A term with a zero Hessian, or one that keeps causing
backtracking, is taken to be nonsmooth and gets cutting planes, which are refined between runs.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.linalg import LinAlgError

from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.program.expression import OptimizationProblem
from occupax.exact.program.solver_state import SolverState, compute_feasibility_tolerance
from occupax.exact.solvers.column_generation import RestrictedMaster
from occupax.exact.solvers.interior_point.cutting_planes import CuttingPlaneModel
from occupax.exact.solvers.interior_point.local_model import LocalModel
from occupax.exact.solvers.interior_point.predictor_corrector import InteriorPointMethod
from occupax.exact.solvers.interior_point.smooth_model import SmoothModel
from occupax.exact.solvers.interior_point.structure import CustomSeparableTerm, decompose_separable
from occupax.utilities.terms import MonotoneTransformTerm, SeparableTerm

_MAX_ITERATIONS = 120
_MAX_RUNS = 150
_MAX_STALLED_ITERATIONS = 12
_MAX_RANDOM_STARTS = 4
_MAX_CENTERING_STEPS = 3
_MAX_FAILED_EXTRACTIONS = 8
_MIN_DAMPING = 1e-12
# Where a whole face is optimal at a kink, the KKT system is singular without more damping.
_DEGENERATE_MIN_DAMPING = 1e-6


def solve_by_interior_point(state: SolverState) -> None:
    """Find the global optimum of a concave problem, or else the best of a few local optima."""
    polytope = state.problem.polytope
    objective, *constraints = (
        decompose_separable(expression, polytope.criterion)
        for expression in state.problem.expressions
    )
    problem = OptimizationProblem(polytope, objective, tuple(constraints))
    uniform_occupancy = polytope.uniform_occupancy
    _satisfy_linear_constraints(state)
    mass = polytope.criterion.mass
    variables = polytope.equations.variables
    initial_x = 0.6 * np.minimum(uniform_occupancy[variables], mass) + 0.4 * mass / len(variables)
    # Termination forfeits all later rewards, and initial duals that are far too small stall.
    dual_scale = max(1.0, polytope.has_termination * mass / 100)
    if not all(expression.is_concave for expression in state.problem.expressions):
        _run_multistart(state, problem, initial_x, dual_scale)
        return
    _solve_from_point(state, problem, initial_x, dual_scale)
    if state.incumbent and not (
        state.should_stop or state.is_target_unattained or state.is_target_fractional
    ):
        # The initial residual can stall the method, and so can a feasible set with no interior.
        # Relaxing the constraints by less than their tolerance keeps the dual bound valid.
        x = (uniform_occupancy + state.incumbent.x) / 2
        relaxed = tuple(
            g.add_constant(compute_feasibility_tolerance(g, x) / 4) for g in constraints
        )
        problem = replace(problem, constraints=relaxed)
        _solve_from_point(state, problem, x[variables] + 1e-9 * initial_x, 1e3 * dual_scale)


def _run_multistart(
    state: SolverState, problem: OptimizationProblem, initial_x: FloatArray, dual_scale: float
) -> None:
    """Solve from random perturbations of `initial_x`, until two local optima agree."""
    state.is_global = False
    rng = np.random.default_rng(0)
    for noise_scale in np.linspace(0.3, 2.5, _MAX_RANDOM_STARTS):
        previous = state.incumbent
        was_solved = state.is_solved
        local = SolverState(state.problem, state.criteria)
        local.is_global = False
        x = initial_x * np.exp(noise_scale * rng.normal(size=len(initial_x)))
        _solve_from_point(local, problem, x * (initial_x.sum() / x.sum()), dual_scale)
        candidate = state.merge_branch(local)
        if candidate is state.incumbent:
            state.dual_bound = local.dual_bound
            state.lagrange_multipliers = local.lagrange_multipliers
        is_repeated = (
            candidate and previous and abs(candidate.value - previous.value) <= local.gap_tolerance
        )
        if (was_solved and is_repeated) or state.criteria.deadline.is_expired:
            return


def _satisfy_linear_constraints(state: SolverState) -> None:
    """Prove early that the linear constraints conflict, or find an incumbent that meets them."""
    constraints = tuple(g for g in state.problem.constraints if not g.nonlinear_terms)
    if constraints:
        master = RestrictedMaster(state, replace(state.problem, constraints=constraints))
        master.add_column(state.problem.polytope.uniform_occupancy)
        state.update_from_occupancy(master.find_feasible_point())


def _build_models(problem: OptimizationProblem, x: FloatArray) -> list[LocalModel]:
    variables = problem.polytope.equations.variables
    models: list[LocalModel] = []
    for row, expression in enumerate(problem.expressions):
        for term in expression.nonlinear_terms:
            model = SmoothModel(term, variables, row)
            model.initialize(x)
            is_piecewise_linear = model.has_zero_hessian and not term.is_coupled
            models.append(CuttingPlaneModel(term, variables, row) if is_piecewise_linear else model)
    return models


def _solve_from_point(
    state: SolverState, problem: OptimizationProblem, x: FloatArray, dual_scale: float
) -> None:
    """Run the method from `x` repeatedly, and improve the models between runs."""
    variables = problem.polytope.equations.variables
    models = _build_models(problem, x)
    method = InteriorPointMethod(problem, models)
    stalled_count = 0
    min_error = math.inf
    min_damping = _MIN_DAMPING
    for _ in range(_MAX_RUNS):
        method.initialize(x, dual_scale, min_damping)
        has_converged = _run_iterations(state, method)
        if state.should_stop or state.is_target_unattained or method.is_diverging:
            return
        possibly_nonsmooth = [model for model in models if _may_be_nonsmooth(model)]
        plane_models = [model for model in models if isinstance(model, CuttingPlaneModel)]
        if possibly_nonsmooth and not (has_converged and plane_models):
            worst = max(possibly_nonsmooth, key=lambda model: model.backtrack_count)
            models[models.index(worst)] = CuttingPlaneModel(worst.term, variables, worst.row)
            method = InteriorPointMethod(problem, models)
            continue
        if not has_converged:
            min_damping = _DEGENERATE_MIN_DAMPING
        feasible = state.feasible_incumbent
        error = state.gap if feasible or state.incumbent is None else state.incumbent.violation
        has_improved = error < 0.9 * min_error or math.isinf(min_error)
        stalled_count = 0 if has_improved else stalled_count + 1
        min_error = min(min_error, error)
        if not plane_models or stalled_count >= _MAX_STALLED_ITERATIONS:
            return
        for model in plane_models:
            model.refine_planes(model.matrix @ feasible.x[variables] if feasible else None)


def _may_be_nonsmooth(model: LocalModel) -> bool:
    function = model.term.function
    is_smooth = isinstance(function, SeparableTerm | MonotoneTransformTerm) and not isinstance(
        function, CustomSeparableTerm
    )
    return isinstance(model, SmoothModel) and not (is_smooth or model.term.is_coupled)


def _run_iterations(state: SolverState, method: InteriorPointMethod) -> bool:
    """Return whether the gap reaches its tolerance, or falls well below the planes' error."""
    criteria = state.criteria
    has_planes = any(isinstance(model, CuttingPlaneModel) for model in method.models)
    merits: list[float] = []
    centering_count = 0
    failed_extractions = 0
    for _ in range(_MAX_ITERATIONS):
        if criteria.deadline.is_expired or method.is_diverging:
            break
        try:
            with np.errstate(all="ignore"):
                if centering_count or failed_extractions:
                    step_length = method.take_centering_step(min(failed_extractions, 1))
                else:
                    step_length = method.step()
        except (LinAlgError, ValueError):
            break
        gap = method.complementarity
        residual = method.relative_residual
        value = method.model_value
        merits.append(gap * (1 + 1e3 * residual))
        gap_tolerance = criteria.compute_gap_tolerance(value)
        criteria.deadline.report_progress(gap / gap_tolerance)
        window = _MAX_STALLED_ITERATIONS
        is_stalled = len(merits) > window and merits[-1] > 0.8 * merits[-1 - window]
        if step_length == 0 or is_stalled or gap < 1e-7 * gap_tolerance:
            break
        if has_planes and residual < 1e-3 and gap < method.compute_overestimate() / 30:
            _certify_iterate(state, method)
            return True
        if centering_count or (gap <= gap_tolerance and residual <= 10 * criteria.tolerance):
            _certify_iterate(state, method, max_bound=value + 2 * gap_tolerance)
            # A long-run policy attains x only once the residual is below the rarest transition.
            failed_extractions += state.is_target_unattained
            max_failures = 0 if state.is_target_fractional else _MAX_FAILED_EXTRACTIONS
            if state.is_solved or failed_extractions > max_failures:
                return True
            # The dual bound depends on the worst gradient at any state, however rarely visited.
            is_bound_loose = state.dual_bound > value + gap_tolerance + 2 * gap
            if is_bound_loose and not has_planes:
                centering_count = (centering_count + 1) % (_MAX_CENTERING_STEPS + 1)
            else:
                centering_count = 0
    _certify_iterate(state, method, is_final=True)
    return method.complementarity <= state.gap_tolerance


def _certify_iterate(
    state: SolverState,
    method: InteriorPointMethod,
    max_bound: float = math.inf,
    is_final: bool = False,
) -> None:
    """Update the dual bound, and then the incumbent, unless that bound exceeds `max_bound`."""
    polytope = state.problem.polytope
    anchor = state.feasible_incumbent
    with np.errstate(all="ignore"):
        constant, reward, duals = method.linearize_lagrangian()
    if np.isfinite(reward).all():
        bound = polytope.compute_dual_bound(reward, duals)
        # Damped steps leave dual errors at rare states. Planning removes them from the bound.
        if is_final or method.kkt_system.is_iterative or constant + bound > max_bound:
            criteria = state.criteria.add_offset(constant).scale_tolerance(0.2)
            bound = min(bound, polytope.maximize_reward(reward, criteria).dual_bound)
        state.update_dual_bound(constant + bound, method.lagrange_multipliers)
    if state.dual_bound > max_bound:
        return
    candidate = state.update_from_occupancy(method.x)
    if is_final and anchor is not None and candidate.violation > 0:
        # A concave constraint holds on the segment from `anchor` for as long as its chord does.
        constraints = state.problem.constraints
        anchor_slacks = np.array([g.evaluate(polytope, anchor.x) for g in constraints])
        slacks = np.array([g.evaluate(polytope, candidate.x) for g in constraints])
        fractions = np.maximum(anchor_slacks, 0) / np.maximum(anchor_slacks - slacks, 1e-300)
        fraction = fractions[slacks < 0].min(initial=1)
        state.update_from_occupancy(anchor.x + fraction * (candidate.x - anchor.x))
