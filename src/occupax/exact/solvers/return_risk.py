"""Optimises an objective that involves the risk of the return, on a known or empirical model."""

from dataclasses import dataclass, replace
from typing import Any

from occupax.core.criterion import Criterion
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.mdp.unrolled import TooManyReturnsError, UnrolledMDP
from occupax.exact.solvers.optimize import Optimum, optimize_policy
from occupax.policies.return_table import AccumulatedReturnTable
from occupax.pytrees import PyTree
from occupax.utilities.objective import ConstrainedObjective


@dataclass(frozen=True)
class ReturnOptimum:
    optimum: Optimum
    """Its occupancy is over the base model, and its policy table over the unrolled one."""
    params: PyTree
    """The policy, as the parameters of `AccumulatedReturnTable`."""
    return_resolution: float
    """The spacing to which the accumulated return was rounded, which voids the gap, or 0."""


def optimize_return_risk(
    model: TabularMDP, criterion: Criterion, objective: ConstrainedObjective, **settings: Any
) -> ReturnOptimum:
    """Run `optimize_policy`, with `settings`, on the unrolled model."""
    try:
        unrolled = UnrolledMDP(model, criterion, tracks_return=objective.reads_accumulated_return)
    except TooManyReturnsError:
        if not objective.reads_accumulated_return:
            raise
        unrolled = UnrolledMDP(model, criterion, is_rounded=True)
        # The rounded model cannot prove infeasibility, and makes a tighter tolerance meaningless.
        settings |= {"relax_infeasible": True, "tolerance": max(settings.get("tolerance", 0), 1e-3)}
    objective = objective.specialize_to_model(unrolled.build_steps())
    optimum = optimize_policy(unrolled, unrolled.criterion, objective, **settings)
    optimum = replace(
        optimum,
        occupancy=unrolled.marginalize_occupancy(optimum.occupancy),
        gap=None if unrolled.return_resolution else optimum.gap,
    )
    params = AccumulatedReturnTable.build_params(
        unrolled.times, unrolled.base_state, unrolled.accumulated_return, optimum.policy_table
    )
    return ReturnOptimum(optimum, params, unrolled.return_resolution)
