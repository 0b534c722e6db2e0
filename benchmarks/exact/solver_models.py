"""Models for the solver's benchmarks, and their optimisation problems in matrix form."""

from dataclasses import dataclass

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from scipy import sparse, stats

import occupax as ox


def _build_model(shape, state, action, next_state, probability, is_terminal=None, **signals):
    columns = np.broadcast_arrays(state, action, next_state, probability, *signals.values())
    state, action, next_state, probability, *columns = (column.ravel() for column in columns)
    return ox.TabularMDP(
        range(shape[0]),
        range(shape[1]),
        state=state,
        action=action,
        next_state=next_state,
        probability=probability,
        terminated=None if is_terminal is None else is_terminal[next_state],
        signals=dict(zip(signals, columns, strict=True)),
        start=0,
    )


def make_lake_model(state_count):
    """Gymnasium's slippery lake. Its goal is too far to matter, so cells have random rewards."""
    side = round(state_count**0.5)
    cells = np.array([list(row) for row in generate_random_map(side, 0.95, seed=1)]).ravel()
    is_terminal = (cells == "H") | (cells == "G")
    state = np.flatnonzero(~is_terminal)[:, None, None]
    action = np.arange(4)[:, None]
    heading = (action + np.arange(-1, 2)) % 4
    row = np.clip(state // side + np.array([0, 1, 0, -1])[heading], 0, side - 1)
    column = np.clip(state % side + np.array([-1, 0, 1, 0])[heading], 0, side - 1)
    next_state = row * side + column
    reward, cost = np.random.default_rng(0).random((2, side**2, 1, 1))[:, ~is_terminal]
    return _build_model(
        (side**2, 4), state, action, next_state, 1 / 3, is_terminal, reward=reward**8, cost=cost
    )


def make_queue_model(state_count):
    """One server with four speeds. Waiting loses reward, and speed costs."""
    state = np.arange(state_count)[:, None, None]
    action = np.arange(4)[:, None]
    service = np.array([0.2, 0.35, 0.5, 0.6])[:, None]
    probability = np.hstack([service, 0.65 - service, np.full((4, 1), 0.35)])
    next_state = np.clip(state + np.arange(-1, 2), 0, state_count - 1)
    reward = -np.sqrt(state) / 10 - service**2
    return _build_model(
        (state_count, 4), state, action, next_state, probability, reward=reward, cost=service
    )


def make_inventory_model(state_count):
    """Order up to 7 packs of two against a binomial demand. Stock has a holding cost."""
    state = np.arange(state_count)[:, None, None]
    action = np.arange(8)[:, None]
    demand = np.arange(11)
    stock = np.minimum(state + 2 * action, state_count - 1)
    sold = np.minimum(stock, demand)
    reward = (sold - 0.6 * action - 1.0 * (action > 0) - 0.02 * stock) / 3
    probability = stats.binom.pmf(demand, 10, 0.5)
    remaining_stock = stock - sold
    return _build_model(
        (state_count, 8),
        state,
        action,
        remaining_stock,
        probability,
        reward=reward,
        cost=remaining_stock / 10,
    )


def make_random_model(state_count):
    """Five uniformly drawn successors, so that factorisations fill in."""
    rng = np.random.default_rng(0)
    state = np.arange(state_count)[:, None, None]
    action = np.arange(4)[:, None]
    next_state = rng.integers(state_count, size=(state_count, 4, 5))
    probability = rng.dirichlet(np.ones(5), (state_count, 4))
    reward, cost = rng.random((2, state_count, 4, 1))
    return _build_model(
        (state_count, 4), state, action, next_state, probability, reward=reward, cost=cost
    )


FAMILIES = {
    "lake": make_lake_model,
    "queue": make_queue_model,
    "inventory": make_inventory_model,
    "random": make_random_model,
}


@dataclass(frozen=True)
class Matrices:
    """Matrices over the allowed pairs, for the well-scaled x = (1 − γ) λ of nonterminal states."""

    balance: sparse.csr_array
    start: np.ndarray
    state_distribution: sparse.csr_array
    reward: np.ndarray
    cost: np.ndarray
    state: np.ndarray
    action: np.ndarray
    transitions: sparse.csr_array

    @classmethod
    def from_model(cls, model, discount):
        pairs, pair = np.unique(model.pair, return_inverse=True)
        state, action = np.divmod(pairs, model.shape[1])
        shape = (len(pairs), model.shape[0])

        def build_transition_matrix(is_selected):
            arrays = (
                model.probability[is_selected],
                (pair[is_selected], model.next_state[is_selected]),
            )
            return sparse.csr_array(arrays, shape)

        pair_to_state = sparse.csr_array(
            (np.ones(len(pairs)), (np.arange(len(pairs)), state)), shape
        )
        transitions = build_transition_matrix(~model.terminated)
        nonterminal_states = np.unique(state)
        state_distribution = (
            pair_to_state + discount / (1 - discount) * build_transition_matrix(model.terminated)
        ).T.tocsr()
        reward, cost = (
            np.bincount(pair, model.probability * model.signals[name]) / (1 - discount)
            for name in ("reward", "cost")
        )
        return cls(
            balance=(pair_to_state - discount * transitions)[:, nonterminal_states].T.tocsr(),
            start=(1 - discount) * model.start[nonterminal_states],
            state_distribution=state_distribution[np.diff(state_distribution.indptr) > 0],
            reward=reward,
            cost=cost,
            state=np.searchsorted(nonterminal_states, state),
            action=action,
            transitions=transitions[:, nonterminal_states],
        )
