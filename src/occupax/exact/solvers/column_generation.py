"""Linear objectives under a few linear constraints, by Dantzig-Wolfe column generation.

Every occupancy is a mixture of those of deterministic policies. The restricted master problem, a
small linear programme, mixes the policies found so far and gives the Lagrange multipliers. The
pricing problem, an MDP, gives the best policy for those multipliers, and with it a dual bound.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import highspy
import numpy as np

from occupax.exact.linalg.arrays import FloatArray, IndexArray
from occupax.exact.mdp.polytope import PlanningResult
from occupax.exact.program.expression import OptimizationProblem
from occupax.exact.program.solver_state import (
    InfeasibleProblemError,
    SolverState,
    compute_feasibility_tolerance,
)

_MAX_COLUMNS = 2_000


@dataclass(frozen=True)
class MasterSolution:
    weights: FloatArray
    value: float
    lagrange_multipliers: FloatArray


class RestrictedMaster:
    """Each column is a policy's occupancy. Row 0 is the objective, and the constraints follow."""

    def __init__(self, state: SolverState, problem: OptimizationProblem) -> None:
        self._state = state
        self._problem = problem
        self._criteria = state.criteria
        self._columns: list[tuple[IndexArray, FloatArray]] = []
        self._column_values = np.zeros((len(problem.expressions), 0))
        self._lower_bounds: list[float] = []
        """For each constraint that is enforced so far, 0 or a negative slack within tolerance."""
        self.latest_plan: PlanningResult | None = None

    def add_column(self, x: FloatArray) -> None:
        support = np.flatnonzero(x).astype(np.int32)
        self._columns.append((support, x[support]))
        values = [row.constant + row.linear @ x for row in self._problem.expressions]
        self._column_values = np.column_stack([self._column_values, values])

    def mix_columns(self, solution: MasterSolution) -> FloatArray:
        x = np.zeros(self._problem.polytope.size)
        for weight, (support, entries) in zip(solution.weights, self._columns, strict=False):
            if weight > 0:
                x[support] += weight * entries
        return x

    def find_feasible_point(self) -> FloatArray:
        """Run phase 1, which maximises each constraint's slack subject to those before it.

        If the deadline expires, the point that is returned may be infeasible.
        """
        for row, constraint in enumerate(self._problem.constraints, start=1):
            solution = self._solve_master(row)
            bound = math.inf
            while solution.value < 0 and len(self._columns) < _MAX_COLUMNS:
                tolerance = compute_feasibility_tolerance(constraint, self.mix_columns(solution))
                if bound < -tolerance:
                    raise InfeasibleProblemError
                if self._criteria.deadline.is_expired:
                    return self.mix_columns(solution)
                if solution.value >= -tolerance / 2:
                    break
                previous = solution.value, bound
                gap = min(-solution.value, bound - solution.value)
                bound = min(bound, self._generate_column(row, solution, max(gap, tolerance) / 10))
                solution = self._solve_master(row)
                if previous == (solution.value, bound):
                    break
            self._lower_bounds.append(min(solution.value, 0.0))
        return self.mix_columns(solution)

    def maximize_objective(self) -> MasterSolution:
        """Run phase 2. `find_feasible_point` must be called first."""
        state = self._state
        solution = self._solve_master(0)
        while not self._criteria.deadline.is_expired and len(self._columns) < _MAX_COLUMNS:
            gap_tolerance = self._criteria.compute_gap_tolerance(solution.value)
            gap = state.dual_bound - solution.value
            if gap <= gap_tolerance / 2:
                break
            previous = solution.value, state.dual_bound
            bound = self._generate_column(0, solution, max(gap / 20, gap_tolerance / 4))
            state.update_dual_bound(bound, solution.lagrange_multipliers)
            solution = self._solve_master(0)
            if previous == (solution.value, state.dual_bound):
                break
        # The dual bound's multipliers are accurate only to the tolerance. The basis's are exact.
        state.lagrange_multipliers = solution.lagrange_multipliers
        return solution

    def _generate_column(self, row: int, solution: MasterSolution, gap_tolerance: float) -> float:
        """Add the best policy for the Lagrangian of `row`, and return the dual bound it gives."""
        problem = self._problem
        reward = problem.expressions[row].linear
        constant = problem.expressions[row].constant
        multipliers = solution.lagrange_multipliers
        for multiplier, constraint in zip(multipliers, problem.constraints, strict=False):
            reward = reward + multiplier * constraint.linear
            constant = constant + multiplier * constraint.constant
        criteria = self._criteria.with_absolute_tolerance(gap_tolerance)
        self.latest_plan = problem.polytope.maximize_reward(reward, criteria, self.latest_plan)
        self.add_column(self._state.update_incumbent(self.latest_plan.policy).x)
        return self.latest_plan.dual_bound + constant

    def _solve_master(self, row: int) -> MasterSolution:
        """Return the mixture that maximises `row`, subject to the constraints enforced so far."""
        values = self._column_values[row]
        slacks = self._column_values[1 : 1 + len(self._lower_bounds)]
        column_count = len(values)
        best_column = int(values.argmax())
        if (slacks[:, best_column] >= self._lower_bounds).all():
            weights = np.eye(1, column_count, best_column)[0]
            return MasterSolution(weights, values[best_column], np.zeros(len(slacks)))
        value_scale = np.ptp(values) or 1.0
        row_scales = np.maximum(np.abs(slacks).max(axis=1), 1e-300)
        row_count = len(slacks) + 1
        highs = self._highs
        highs.clearModel()
        row_lower = np.append(self._lower_bounds / row_scales, 1.0)
        row_upper = np.append(np.inf * row_scales, 1.0)
        highs.addRows(row_count, row_lower, row_upper, 0, *np.zeros((3, 0)))
        # Large costs keep HiGHS's absolute tolerance from hiding the last small improvements.
        costs = 1e3 * (values.max() - values) / value_scale
        bounds = np.zeros(column_count), np.full(column_count, np.inf)
        entries = np.vstack([slacks / row_scales[:, None], np.ones(column_count)]).T.ravel()
        starts = np.arange(column_count) * row_count
        indices = np.arange(len(entries)) % row_count
        highs.addCols(column_count, costs, *bounds, len(entries), starts, indices, entries)
        highs.run()
        solution = highs.getSolution()
        weights = np.maximum(solution.col_value, 0)
        weights /= weights.sum()
        multipliers = np.maximum(solution.row_dual[:-1], 0) * value_scale / (1e3 * row_scales)
        return MasterSolution(weights, float(weights @ values), multipliers)

    @cached_property
    def _highs(self) -> highspy.Highs:
        return create_highs()


def create_highs() -> highspy.Highs:
    highs = highspy.Highs()  # type: ignore[no-untyped-call]
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("presolve", "off")
    highs.setOptionValue("small_matrix_value", 1e-12)
    highs.setOptionValue("primal_feasibility_tolerance", 1e-10)
    highs.setOptionValue("dual_feasibility_tolerance", 1e-9)
    return highs


def solve_by_column_generation(state: SolverState) -> None:
    problem = state.problem
    polytope = problem.polytope
    objective = problem.objective
    criteria = state.criteria.add_offset(objective.constant)
    plan = polytope.maximize_reward(objective.linear, criteria, polytope.warm_start)
    polytope.warm_start = plan
    state.update_dual_bound(
        plan.dual_bound + objective.constant, np.zeros(len(problem.constraints))
    )
    if state.dual_bound < criteria.cutoff:
        return
    unconstrained = state.update_incumbent(plan.policy)
    if unconstrained.violation == 0:
        return
    master = RestrictedMaster(state, problem)
    master.latest_plan = plan
    master.add_column(unconstrained.x)
    x = master.find_feasible_point()
    if not criteria.deadline.is_expired:
        x = master.mix_columns(master.maximize_objective())
    state.update_from_occupancy(x, master.latest_plan.policy)
