"""The discounted occupancy polytope, and planning over it by modified policy iteration."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from occupax.core.criterion import Criterion
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.linalg.arrays import FloatArray, IndexArray
from occupax.exact.linalg.chain_solver import MAX_LU_BANDWIDTH, ChainSolver
from occupax.exact.mdp.polytope import OccupancyPolytope, PlanningResult
from occupax.exact.mdp.sparse_mdp import CHEAP_SOLVE_BANDWIDTH, EVALUATION_SWEEPS
from occupax.exact.mdp.stopping_criteria import ROUNDOFF, StoppingCriteria

_MAX_CONVERGENCE_CHECKS = 6
# Linear solves replace the sweeps when more than this many sweeps would still be needed.
_MAX_REMAINING_SWEEPS = 400


class DiscountedPolytope(OccupancyPolytope):
    def maximize_reward(
        self,
        reward: FloatArray,
        criteria: StoppingCriteria,
        warm_start: PlanningResult | None = None,
    ) -> PlanningResult:
        mdp = self.sparse_mdp
        uses_linear_solves = mdp.bandwidth <= MAX_LU_BANDWIDTH
        values = self._initialize_values(reward, warm_start, uses_linear_solves)
        evaluated_pairs = None
        rtol = 1e-2
        while True:
            q_values = mdp.transition @ values
            q_values += reward
            pairs = mdp.select_greedy_pairs(q_values)
            backed_up = q_values[pairs]
            residual = backed_up - values
            max_residual = residual.max()
            min_residual = residual.min()
            # MacQueen's bounds on the optimal value.
            start_value = float(mdp.start @ values)
            upper = start_value + self._bound_return(max_residual)
            lower = start_value - self._bound_return(-min_residual)
            gap = upper - lower
            magnitude = float(np.abs(backed_up).max() + max(max_residual, -min_residual))
            rounding_error = self._bound_return(ROUNDOFF * magnitude)
            gap_tolerance = criteria.compute_gap_tolerance(lower)
            target_gap = max(gap_tolerance / 2, 4 * rounding_error, 1e-300)
            is_stable = evaluated_pairs is not None and np.array_equal(pairs, evaluated_pairs)
            if gap <= target_gap or is_stable or criteria.deadline.is_expired:
                numerical_error = rounding_error + is_stable * gap
                if numerical_error > gap_tolerance / 10 and rounding_error < 1e-3 * magnitude:
                    return self._refine_plan(reward, criteria, values)
                policy = mdp.build_deterministic_policy(pairs)
                return PlanningResult(policy, upper + rounding_error, values)
            criteria.deadline.report_progress(gap / target_gap)
            if not uses_linear_solves:
                sweeps = mdp.iterate_evaluation_sweeps(reward, backed_up, pairs)
                values, log_rate = self._run_sweeps(sweeps, max(gap / 100, target_gap / 2))
                uses_linear_solves = math.log(target_gap / gap) < _MAX_REMAINING_SWEEPS * log_rate
            elif evaluated_pairs is not None and mdp.bandwidth > CHEAP_SOLVE_BANDWIDTH:
                values = mdp.improve_values(reward, backed_up)
                evaluated_pairs = None
            else:
                solver = ChainSolver(mdp.transition_rows[pairs], mdp.solver_hints)
                # Early policies will be replaced, so an iterative solve need not converge.
                rtol /= 3
                values = values + solver.solve_values(residual, rtol)
                evaluated_pairs = pairs if solver.factorization or rtol < 1e-12 else pairs[:0]

    def _initialize_values(
        self, reward: FloatArray, warm_start: PlanningResult | None, uses_linear_solves: bool
    ) -> FloatArray:
        mdp = self.sparse_mdp
        if warm_start and np.abs(warm_start.values).max() > 2 * self._bound_return(
            np.abs(reward).max()
        ):
            warm_start = None
        if warm_start is not None:
            return warm_start.values
        if uses_linear_solves and (reward == reward[0]).mean() > 0.5:
            # The uniform policy's values propagate a sparse reward to every state at once.
            mean_reward = mdp.sum_by_state(mdp.uniform_policy * reward)
            return ChainSolver(mdp.build_chain(mdp.uniform_policy)).solve_values(mean_reward)
        return np.zeros(mdp.state_count)

    def _refine_plan(
        self, reward: FloatArray, criteria: StoppingCriteria, values: FloatArray
    ) -> PlanningResult:
        """Plan again with the potential `values`, so that only visited states add rounding."""
        mdp = self.sparse_mdp
        rounding_error = ROUNDOFF * np.abs(values)
        upper_values = values + rounding_error
        start_value = float(mdp.start @ upper_values)
        shaping = mdp.transition @ upper_values - (values - rounding_error)[mdp.pair_state_index]
        shaped_reward = reward + shaping + ROUNDOFF * np.abs(reward)
        plan = self.maximize_reward(shaped_reward, criteria.add_offset(start_value))
        return PlanningResult(plan.policy, start_value + plan.dual_bound, values)

    def _run_sweeps(
        self, sweeps: Iterator[FloatArray], target_error: float
    ) -> tuple[FloatArray, float]:
        """Evaluate a policy partially. Return its values, and the log contraction of one sweep."""
        errors: list[float] = []
        while len(errors) < _MAX_CONVERGENCE_CHECKS:
            previous_values, values = islice(sweeps, EVALUATION_SWEEPS - 2, EVALUATION_SWEEPS)
            change = values - previous_values
            errors.append(self._bound_return(change.max()) + self._bound_return(-change.min()))
            if errors[-1] <= target_error:
                return values, -math.inf
        return values, math.log(errors[-1] / errors[-2]) / EVALUATION_SWEEPS

    def _bound_return(self, max_reward: float) -> float:
        """Return an upper bound on reward · x, if no pair's reward exceeds `max_reward`."""
        mass = self.criterion.mass
        if max_reward > 0:
            return float(max_reward * mass * (2 if self.has_restart_node else 1))
        return float(max_reward * (1 if self.has_termination else mass))

    def compute_occupancy_vector(self, policy: FloatArray) -> FloatArray:
        mdp = self.sparse_mdp
        return mdp.compute_state_visits(policy)[mdp.pair_state_index] * policy

    def compute_dual_bound(self, reward: FloatArray, duals: FloatArray) -> float:
        equations = self.equations
        max_residual = (reward[equations.variables] - duals @ equations.matrix).max()
        rounding_error = self._bound_return(ROUNDOFF * np.abs(duals).max())
        return float(equations.rhs @ duals) + self._bound_return(max_residual) + rounding_error


class UnrolledPolytope(DiscountedPolytope):
    """For a model whose states include the time, and whose last steps all terminate."""

    def __init__(self, model: TabularMDP, criterion: Criterion, times: IndexArray) -> None:
        super().__init__(model, criterion)
        termination_times = times[model.state[model.terminated]]
        self.has_fixed_step_count = bool(termination_times.min() + 1 == criterion.horizon)
        pair_times = times[self.pair_indices // model.shape[1]]
        self._absorbing_weights = np.zeros(self.size) + criterion.compute_absorbing_mass(pair_times)
