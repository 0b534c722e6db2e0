"""The global optimum of mean-variance and CVaR, by branch and bound over their threshold.

With the threshold fixed, such a term is linear. Every policy's value is concave in the threshold,
so a secant, extrapolated past its two points, bounds the next interval to second order.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np

from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.program.expression import NonlinearTerm
from occupax.exact.program.normalization import remove_offset
from occupax.exact.program.solver_state import InfeasibleProblemError, Solver, SolverState
from occupax.utilities.terms import MaxAffineTerm

_MAX_BRANCH_NODES = 5_000


class _Interval(NamedTuple):
    """An open interval of thresholds. Its bound is negated, because `heapq` is a min-heap."""

    negated_bound: float
    low: float
    high: float


def branch_on_threshold(
    state: SolverState, expression_index: int, term: NonlinearTerm, solve: Solver
) -> None:
    """Branch best first on `term`, a `MaxAffineTerm` of the expression at `expression_index`."""
    profile = _ThresholdProfile(state, expression_index, term, solve)
    low, high = profile.function.threshold_range
    profile.solve_at(low)
    profile.solve_at(high)
    heap = [profile.bound_interval(low, high)]
    for _ in range(_MAX_BRANCH_NODES):
        interval_bound = -heap[0].negated_bound
        bound = max(interval_bound, *profile.dual_bounds.values())
        if bound == -math.inf:
            raise InfeasibleProblemError
        state.dual_bound = min(bound, state.dual_bound)
        state.lagrange_multipliers = profile.lagrange_multipliers
        if state.should_stop or interval_bound < bound:
            return
        _, low, high = heapq.heappop(heap)
        middle = profile.choose_branch_point(low, high)
        assert middle is not None
        profile.solve_at(middle)
        heapq.heappush(heap, profile.bound_interval(low, middle))
        heapq.heappush(heap, profile.bound_interval(middle, high))


class _ThresholdProfile:
    """The optimal value as a function of the threshold."""

    def __init__(
        self, state: SolverState, expression_index: int, term: NonlinearTerm, solve: Solver
    ) -> None:
        assert isinstance(term.function, MaxAffineTerm)
        self.function = term.function
        self._state = state
        self._expression_index = expression_index
        self._term = term
        self._solve = solve
        self._best_value = -math.inf
        self.dual_bounds: dict[float, float] = {}
        self.lagrange_multipliers = state.lagrange_multipliers

    def solve_at(self, threshold: float) -> None:
        branch = self._solve_affine(*self.function.compute_affine_piece(threshold))
        self.dual_bounds[threshold] = branch.dual_bound
        incumbent = branch.feasible_incumbent
        if incumbent is not None and incumbent.value > self._best_value:
            self._best_value = incumbent.value
            self.lagrange_multipliers = branch.lagrange_multipliers

    def choose_branch_point(self, low: float, high: float) -> float | None:
        """Return the candidate threshold nearest to the midpoint, or None if there is none."""
        midpoint = (low + high) / 2
        thresholds = self.function.thresholds
        if thresholds is None:
            is_narrow = high - low <= 1e-9 * np.ptp(self.function.threshold_range)
            return None if is_narrow else midpoint
        interior = thresholds[(thresholds > low) & (thresholds < high)]
        return float(interior[np.abs(interior - midpoint).argmin()]) if len(interior) else None

    def bound_interval(self, low: float, high: float) -> _Interval:
        return _Interval(-self._compute_interval_bound(low, high), low, high)

    def _compute_interval_bound(self, low: float, high: float) -> float:
        """Return an upper bound on the profile strictly between `low` and `high`."""
        if self.choose_branch_point(low, high) is None:
            return -math.inf
        left = self.dual_bounds[low]
        right = self.dual_bounds[high]
        if self._expression_index == 0 and self.function.thresholds is None:
            # The profile is convex minus a known quadratic, so its chord bounds it without a solve.
            curvature = self._term.weight * self.function.quadratic_coefficient * (high - low) ** 2
            if curvature == 0 or not abs(right - left) < curvature:
                return max(left, right)
            return (left + right) / 2 + curvature / 4 + (right - left) ** 2 / (4 * curvature)
        coefficients, constant = self.function.compute_affine_piece(low)
        outer_coefficients, outer_constant = self.function.compute_affine_piece(2 * low - high)
        secant = self._solve_affine(
            2 * coefficients - outer_coefficients, 2 * constant - outer_constant
        )
        return max(left, secant.dual_bound)

    def _solve_affine(self, coefficients: FloatArray, constant: float) -> SolverState:
        """Solve the problem with the term's function replaced by coefficients · z + constant."""
        problem = self._state.problem
        polytope = problem.polytope
        term = self._term
        expression = problem.expressions[self._expression_index].remove_term(term)
        reward = term.weight * (np.asarray(coefficients, float) @ term.matrix)
        if self.function.is_per_step:
            # As a reward at each step, the constant cancels before it can inflate the state values.
            step_reward = term.weight * constant * polytope.step_weights
            numerator = reward * float(self.function.mass) + step_reward
            expression = remove_offset(polytope, expression.add_mean(polytope, numerator))
        else:
            expression = expression.add_linear(reward).add_constant(term.weight * constant)
        subproblem = problem.replace_expression(self._expression_index, expression)
        branch = self._state.create_branch(subproblem, 0.25)
        try:
            self._solve(branch)
        except InfeasibleProblemError:
            branch.dual_bound = -math.inf
        self._state.merge_branch(branch)
        return branch
