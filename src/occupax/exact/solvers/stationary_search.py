"""Searches for a stationary policy, when none was extracted from the optimal long-run occupancy."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from occupax._support.errors import InputError
from occupax.exact.mdp.average import AveragePolytope
from occupax.exact.program.solver_state import InfeasibleProblemError, Solver, SolverState

# The loss in value that tightening the constraints may cause, in gap tolerances.
_TIGHTENING_COSTS = (0.5, 4, 40, 1e3)
# Above this many fractional components, one branch fixes all of them.
_MAX_SEPARATE_COMPONENTS = 4
_MAX_BRANCH_NODES = 12


def search_stationary_policy(state: SolverState, polytope: AveragePolytope, solve: Solver) -> None:
    """Improve the incumbent of `state`, and leave its dual bound unchanged."""
    state.requires_nonstationary_policy = state.is_target_unattained or (
        state.is_target_fractional and not state.should_stop
    )
    if state.is_target_fractional:
        _branch_on_components(state, polytope, solve)
    elif state.lagrange_multipliers.any() and state.is_target_unattained:
        _solve_with_tightened_constraints(state, solve)


def _solve_with_tightened_constraints(state: SolverState, solve: Solver) -> None:
    """Reserve slack for the circulation between recurrent classes, in increasing amounts."""
    problem = state.problem
    multipliers = state.lagrange_multipliers
    gap_tolerance = state.criteria.compute_gap_tolerance(state.dual_bound)
    for cost in np.multiply(_TIGHTENING_COSTS, gap_tolerance):
        if state.should_stop or state.gap <= cost:
            return
        slacks = np.divide(
            cost, multipliers * len(multipliers), where=multipliers > 0, out=0 * multipliers
        )
        constraints = tuple(
            constraint.add_constant(-slack)
            for constraint, slack in zip(problem.constraints, slacks, strict=True)
        )
        criteria = state.criteria.scale_tolerance(0.1)
        tightened = SolverState(replace(problem, constraints=constraints), criteria)
        with suppress(InfeasibleProblemError):
            solve(tightened)
        if tightened.target_occupancy is not None:
            state.update_from_occupancy(tightened.target_occupancy)


def _branch_on_components(state: SolverState, polytope: AveragePolytope, solve: Solver) -> None:
    """Branch on whether to stay in each fractional end component or to exit it, depth first."""
    stack = [(state.target_occupancy, polytope)]
    for _ in range(_MAX_BRANCH_NODES):
        if not stack:
            return
        x, polytope = stack.pop()
        assert x is not None
        components, is_staying = polytope.find_fractional_components(x)
        if len(components) > _MAX_SEPARATE_COMPONENTS:
            assignments = [is_staying, is_staying | True]
        else:
            assignments = [~is_staying[:1], is_staying[:1]]
        for must_stay in assignments:
            if state.should_stop:
                return
            face = polytope.fix_components(components[: len(must_stay)], must_stay)
            branch = state.create_branch(replace(state.problem, polytope=face))
            # A branch may be infeasible, or exclude a state whose logarithm the objective takes.
            with suppress(InfeasibleProblemError, InputError):
                solve(branch)
                state.merge_branch(branch)
                if branch.is_target_fractional and not branch.is_solved:
                    stack.append((branch.target_occupancy, face))
