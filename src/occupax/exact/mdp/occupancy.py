"""The exact occupancy of a policy on a known model."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from occupax.core.criterion import Criterion
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.mdp.visitation import compute_expected_visits, compute_long_run_visits
from occupax.pytrees import Array


@dataclass(frozen=True)
class Occupancy:
    """The occupancy measure λ, with the absorbing mass after termination stored separately."""

    pair_mass: Array
    """Shape (states, actions): the discounted number of decisions."""
    absorbing_mass: Array
    """For each row of the model, the discounted time spent in the state where it terminates."""

    def to_table(self, model: TabularMDP) -> Array:
        """Return λ as utilities see it, with absorbing mass split over the allowed actions."""
        if not self.absorbing_mass.any():
            return self.pair_mass
        state_mass = np.bincount(model.next_state, self.absorbing_mass, len(model.states))
        mass_per_action = state_mass / model.action_mask.sum(axis=1)
        return self.pair_mass + model.action_mask * mass_per_action[:, None]


def compute_occupancy(model: TabularMDP, criterion: Criterion, table: Array) -> Occupancy:
    """Return λ of the policy `table`, of shape (states, actions) or (horizon, states, actions)."""
    if criterion.horizon is not None:
        return _compute_horizon_occupancy(model, criterion, table)
    row_probability = table[model.state, model.action] * model.probability
    chain = _build_chain(model, criterion, row_probability)
    size = chain.shape[0]
    start = np.append(model.start, np.zeros(size - len(model.start)))
    is_model_state = np.arange(size) < len(model.start)
    if criterion.average:
        frequencies, _ = compute_long_run_visits(chain, start, is_model_state.astype(float))
        return Occupancy(frequencies[is_model_state][:, None] * table, np.zeros(len(model.state)))
    visits = compute_expected_visits(chain, start)[is_model_state]
    terminations = visits[model.state] * row_probability * model.terminated
    return Occupancy(visits[:, None] * table, terminations * criterion.compute_absorbing_mass(0))


def _build_chain(
    model: TabularMDP, criterion: Criterion, row_probability: Array
) -> sparse.csr_array:
    """Return γP. Restarts pass through an extra state that takes no time, so P stays sparse."""
    state_count = len(model.states)
    has_restarts = criterion.after_end == "restart"
    row_mask = (criterion.discount * row_probability > 0) & (has_restarts | ~model.terminated)
    source = model.state[row_mask]
    target = np.where(model.terminated, state_count, model.next_state)[row_mask]
    weight = criterion.discount * row_probability[row_mask]
    if has_restarts:
        start_states = np.flatnonzero(model.start)
        source = np.append(source, np.full(len(start_states), state_count))
        target = np.append(target, start_states)
        weight = np.append(weight, model.start[start_states])
    return sparse.csr_array((weight, (source, target)), shape=(state_count + has_restarts,) * 2)


def _compute_horizon_occupancy(model: TabularMDP, criterion: Criterion, tables: Array) -> Occupancy:
    pair_mass = np.zeros(model.shape)
    absorbing_mass = np.zeros(len(model.state))
    state_mass = model.start
    tables = np.broadcast_to(tables, (criterion.compute_rollout_length(), *model.shape))
    for time, table in enumerate(tables):
        decisions = state_mass[:, None] * table
        row_mass = decisions[model.state, model.action] * model.probability
        terminations = row_mass * model.terminated
        pair_mass += decisions
        absorbing_mass += terminations * criterion.compute_absorbing_mass(time)
        state_mass = np.bincount(model.next_state, row_mass - terminations, len(state_mass))
        if criterion.after_end == "restart":
            state_mass += terminations.sum() * model.start
        state_mass = state_mass * criterion.discount
    return Occupancy(pair_mass, absorbing_mass)
