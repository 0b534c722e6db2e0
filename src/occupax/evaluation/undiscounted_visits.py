"""The expected number of decisions in each state and action, with no discount."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from occupax.envs.tabular.model import TabularMDP
from occupax.evaluation.exact import get_masked_table
from occupax.evaluation.return_risk import compute_node_probabilities, unroll_for_policy
from occupax.exact.mdp.occupancy import compute_occupancy
from occupax.exact.mdp.unrolled import UnrolledMDP
from occupax.policies.policy import Policy
from occupax.problem import Problem
from occupax.pytrees import Array

# A state distribution that moves by less than this in a step, in total variation, is stationary.
_STATIONARY_CHANGE = 1e-13


def count_undiscounted_visits(problem: Problem, policy: Policy, window: int) -> tuple[Array, int]:
    """The (states, actions) counts over at most `window` steps, and the steps that they cover."""
    model = problem.model
    criterion = problem.criterion
    members = policy.members
    if (
        policy.spec.observes_accumulated_return
        or problem.model_objective.observes_accumulated_return
    ):
        unrolled = unroll_for_policy(problem, policy)
        window = min(window, int(unrolled.times[-1]) + 1)
        counts = [_count_unrolled_visits(unrolled, member, window) for member in members]
    elif criterion.horizon:
        undiscounted = replace(criterion, discount=1.0)
        counts = [
            compute_occupancy(model, undiscounted, get_masked_table(problem, member)).pair_mass
            for member in members
        ]
    else:
        restarts = criterion.after_end == "restart"
        counts = [
            _count_stationary_visits(model, get_masked_table(problem, member), window, restarts)
            for member in members
        ]
    return np.average(counts, axis=0, weights=policy.weights), window


def _count_unrolled_visits(unrolled: UnrolledMDP, policy: Policy, window: int) -> Array:
    discounted = unrolled.compute_occupancy(compute_node_probabilities(unrolled, policy))
    weights = unrolled.criterion.compute_step_weight(unrolled.times)
    scales = np.divide(1, weights, np.zeros(len(weights)), where=weights > 0)
    pair_mass = discounted.pair_mass * (scales * (unrolled.times < window))[:, None]
    return unrolled.marginalize_occupancy(replace(discounted, pair_mass=pair_mass)).pair_mass


def _count_stationary_visits(model: TabularMDP, table: Array, window: int, restarts: bool) -> Array:
    state_count = len(model.start)
    flow = table[model.state, model.action] * model.probability
    transitions = sparse.csr_array(
        (flow * ~model.terminated, (model.next_state, model.state)), (state_count, state_count)
    )
    termination = np.bincount(model.state, flow * model.terminated, state_count)
    distribution = model.start
    visits = np.zeros(state_count)
    for time in range(window):
        visits += distribution
        next_distribution = transitions @ distribution
        if restarts:
            next_distribution += (termination @ distribution) * model.start
        if np.abs(next_distribution - distribution).sum() < _STATIONARY_CHANGE:
            visits += (window - time - 1) * next_distribution
            break
        distribution = next_distribution
    return visits[:, None] * table
