"""`solve` for risk measures of the return."""

from dataclasses import replace
from typing import Any

import numpy as np

from occupax.evaluation.evaluate import evaluate
from occupax.evaluation.exact import build_optimum_result
from occupax.exact.solvers.optimize import Optimum
from occupax.exact.solvers.return_risk import optimize_return_risk
from occupax.policies.base import PolicySpec
from occupax.policies.policy import Policy
from occupax.policies.return_table import AccumulatedReturnTable
from occupax.policies.table import Table
from occupax.problem import Problem
from occupax.results.result import Result

# A policy with rounded returns is evaluated on about this many steps, and at least these episodes.
_EVALUATION_STEPS = 2_000_000
_MIN_EVALUATION_EPISODES = 2_000


def solve_return_risk(problem: Problem, **settings: Any) -> tuple[Optimum, Result]:
    """Return the optimum, and its policy's evaluation. `settings` go to `optimize_return_risk`."""
    model = problem.model
    criterion = problem.criterion
    solution = optimize_return_risk(model, criterion, problem.model_objective, **settings)
    spec = PolicySpec(Table(), model.env_spaces, criterion)
    table_shape = Table.compute_shape(spec)
    params = solution.params
    if criterion.horizon and table_shape and not problem.model_objective.reads_accumulated_return:
        # There is one row for each reachable (time, state). The others are uniform.
        params = np.zeros(table_shape)
        params[solution.params["time"], solution.params["state"]] = solution.params["logits"]
    else:
        spec = PolicySpec(
            AccumulatedReturnTable(), model.env_spaces, criterion, observes_accumulated_return=True
        )
    policy = Policy(
        spec,
        params,
        action_mask=model.action_mask if model.env_spaces.has_action_mask else None,
        states=model.states,
        actions=model.actions,
    )
    optimum = solution.optimum
    if not solution.return_resolution:
        return optimum, build_optimum_result(problem, policy, optimum)
    episodes = max(
        _EVALUATION_STEPS // criterion.compute_rollout_length(), _MIN_EVALUATION_EPISODES
    )
    result = evaluate(problem, policy, episodes=episodes)
    note = (
        "The accumulated return takes too many values to enumerate, so the policy rounds it to "
        f"multiples of {solution.return_resolution:.2g}. There is no certificate, and the value "
        "is a Monte Carlo estimate."
    )
    return optimum, replace(result, notes=(*result.notes, note))
