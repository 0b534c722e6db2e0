"""Solve an empirical model, with each constraint tightened by its confidence margin."""

from dataclasses import replace

import numpy as np

from occupax.algorithms.model_based.empirical_model import EmpiricalModel
from occupax.algorithms.model_based.margins import compute_margins
from occupax.algorithms.model_based.sparse_table import SparseTable
from occupax.exact.mdp.features import compute_feature_expectations
from occupax.exact.solvers.optimize import optimize_policy
from occupax.exact.solvers.return_risk import optimize_return_risk
from occupax.policies.table import normalize_rows
from occupax.pytrees import Array, PyTree, pytree
from occupax.task import Task
from occupax.utilities.objective import FeatureExpectations

_TOLERANCE = 1e-4
# A plan is solved again unless its slack lies between these multiples of its own margin.
_MIN_MARGIN_RATIO = 0.9
_MAX_MARGIN_RATIO = 1.5
_MAX_SOLVES = 3


@pytree
class PlanningResult:
    """The solution of an empirical model.

    Attributes:
        params: The `AccumulatedReturnTable` parameters, if the policy has that architecture.
        action_probabilities: The policy. With `params`, it is averaged over the time and the
            accumulated return.
        state_occupancy: The occupancy of each state in `action_probabilities`.
        feature_expectations: The policy's feature expectations on the model.
        value: The objective.
        lagrange_multipliers: The Lagrange multiplier of each constraint.
    """

    params: PyTree | None
    action_probabilities: SparseTable
    state_occupancy: Array
    feature_expectations: FeatureExpectations
    value: float
    lagrange_multipliers: Array

    def get_state_occupancy(self, states: Array) -> Array:
        """Return the occupancy of each of the sorted `states`, which include the plan's own."""
        return np.bincount(
            np.searchsorted(states, self.action_probabilities.states),
            self.state_occupancy,
            len(states),
        )


def solve_model(
    task: Task, model: EmpiricalModel, previous: SparseTable, seed: list[int], *, is_final: bool
) -> PlanningResult:
    """Return the best plan whose constraints hold on `model` with a margin.

    A margin depends on the policy, so that of the `previous` policy is only a first guess. The
    secant method then seeks the margins that equal those of the plan that they produce.
    `seed` and `is_final` are those of `compute_margins`.
    """
    if not task.goal.constraints:
        return _solve_with_margins(task, model, np.zeros(0))[0]

    def compute_policy_margins(policy: SparseTable) -> Array:
        return compute_margins(task, model, model.restrict_policy(policy), seed, is_final=is_final)

    margins = compute_policy_margins(previous)
    safe_plan = None
    attempts: list[tuple[Array, Array]] = []
    for _ in range(_MAX_SOLVES):
        plan, slack = _solve_with_margins(task, model, margins)
        required = compute_policy_margins(plan.action_probabilities)
        is_unsafe = np.maximum(slack, margins) < _MIN_MARGIN_RATIO * required
        is_active = plan.lagrange_multipliers > 0
        is_loose = (np.minimum(slack, margins) > _MAX_MARGIN_RATIO * required) & is_active
        if not is_unsafe.any():
            safe_plan = plan
        if not (is_unsafe | is_loose).any():
            break
        attempts.append((slack, required))
        margins = np.where(is_unsafe | is_loose, _estimate_fixed_point(attempts), margins)
    return safe_plan or plan


def _estimate_fixed_point(attempts: list[tuple[Array, Array]]) -> Array:
    """Return the slack that equals its own required margin, from (slack, required) pairs."""
    slack, required = attempts[-1]
    if len(attempts) == 1:
        return required
    previous_slack, previous_required = attempts[-2]
    error = slack - required
    previous_error = previous_slack - previous_required
    is_bracketed = np.sign(error) * np.sign(previous_error) < 0
    weight = np.divide(error, error - previous_error, out=np.zeros(len(error)), where=is_bracketed)
    return required + weight * (previous_required - required)


def _solve_with_margins(
    task: Task, model: EmpiricalModel, margins: Array
) -> tuple[PlanningResult, Array]:
    """Return the plan, and each constraint's slack against its original bound."""
    constraints = task.goal.constraints
    bounds = np.array([float(constraint.bound) for constraint in constraints])
    signs = np.array([1.0 if constraint.is_upper_bound else -1.0 for constraint in constraints])
    tightened = zip(constraints, (bounds - signs * margins).tolist(), strict=True)
    objective = replace(
        task.goal,
        constraints=tuple(replace(constraint, bound=bound) for constraint, bound in tightened),
    )
    if objective.observes_accumulated_return:
        solution = optimize_return_risk(
            model, task.criterion, objective, tolerance=_TOLERANCE, relax_infeasible=True
        )
        optimum = solution.optimum
        params = solution.params | {"state": model.counts.states[solution.params["state"]]}
        table = normalize_rows(optimum.occupancy.pair_mass)
    else:
        objective = objective.specialize_to_model(model.build_steps())
        optimum = optimize_policy(
            model, task.criterion, objective, tolerance=_TOLERANCE, relax_infeasible=True
        )
        params = None
        table = optimum.policy_table
    plan = PlanningResult(
        params=params,
        action_probabilities=model.extend_policy(table),
        state_occupancy=optimum.occupancy.pair_mass.sum(axis=1),
        feature_expectations=compute_feature_expectations(model, task.goal, optimum.occupancy),
        value=optimum.value,
        lagrange_multipliers=optimum.lagrange_multipliers,
    )
    return plan, signs * (bounds - optimum.constraint_values)
