"""Undiscounted policy iteration, for the average reward and for the total until termination."""

import numpy as np

from occupax.exact.linalg.arrays import FloatArray, IndexArray
from occupax.exact.linalg.chain_solver import ChainSolver
from occupax.exact.mdp.components import build_reaching_policy
from occupax.exact.mdp.sparse_mdp import CHEAP_SOLVE_BANDWIDTH, SparseMDP
from occupax.exact.mdp.stopping_criteria import ROUNDOFF, StoppingCriteria
from occupax.exact.mdp.visitation import (
    REGULARIZATION,
    REGULARIZING_DISCOUNT,
    compute_stationary_distribution,
)

_MAX_ITERATIONS = 10_000
_MAX_HEURISTIC_ITERATIONS = 64
_MULTICHAIN_BIAS_RATIO = 1e-4 / REGULARIZATION
"""A difference in bias above this multiple of the reward comes from a difference in gain."""


def compute_group_maxima(group: IndexArray, values: FloatArray) -> FloatArray:
    maxima = np.full(group.max() + 1, -np.inf)
    np.maximum.at(maxima, group, values)
    return maxima


def maximize_gain(
    mdp: SparseMDP,
    component: IndexArray,
    reward: FloatArray,
    durations: FloatArray,
    bias: FloatArray,
    criteria: StoppingCriteria,
) -> tuple[IndexArray, FloatArray]:
    """Return the gain-optimal pairs and their bias, starting from `bias`.

    Each `component` must be an end component. If a policy has several recurrent classes in one,
    the better class gets a very large bias, so the next iteration leads the other states to it.
    """
    state_index = mdp.pair_state_index
    bias = mdp.improve_values(reward - reward.mean() * durations[state_index], bias)
    pairs = mdp.select_greedy_pairs(reward + mdp.transition @ bias)
    stable_count = 0
    for iteration in range(_MAX_ITERATIONS):
        chain = mdp.transition[pairs]
        solver = ChainSolver(chain * REGULARIZING_DISCOUNT, mdp.solver_hints)
        distribution = compute_stationary_distribution(
            solver, chain, np.ones(mdp.state_count), component, 1e-5
        )
        mean_reward = np.bincount(component, distribution * reward[pairs])
        gain = mean_reward / np.bincount(component, distribution * durations)
        centered_reward = reward - (gain[component] * durations)[state_index]
        bias = bias if stable_count else np.zeros(mdp.state_count)
        bias = bias + solver.solve_values(centered_reward[pairs] + chain @ bias - bias, 1e-9)
        bias -= np.bincount(component, distribution * bias)[component]

        q_values = centered_reward + mdp.transition @ bias
        greedy_pairs = mdp.select_greedy_pairs(q_values)
        reference_gains = gain.max(), gain[np.abs(gain).argmin()]
        tolerance = min(map(criteria.compute_gap_tolerance, reference_gains)) / 10
        margin = np.maximum(tolerance, 8 * ROUNDOFF * np.abs(bias))
        is_improved = q_values[greedy_pairs] > q_values[pairs] + margin
        stable_count = 0 if is_improved.any() else stable_count + 1
        if (q_values - bias[state_index]).max() <= 2 * tolerance or stable_count > 2:
            break
        if criteria.deadline.is_expired:
            break
        pairs = np.where(is_improved, greedy_pairs, pairs)

        # The rest is heuristic. Only plain policy iteration is guaranteed to terminate.
        if not is_improved.any() or iteration > _MAX_HEURISTIC_ITERATIONS:
            continue
        max_bias = compute_group_maxima(component, bias)[component]
        has_lower_gain = bias < max_bias - _MULTICHAIN_BIAS_RATIO * np.abs(centered_reward).max()
        if has_lower_gain.any() and iteration.bit_count() == 1:
            # Rounding hides the differences of a large bias, except next to the better class.
            policy = build_reaching_policy(mdp, np.ones(mdp.pair_count, bool), ~has_lower_gain)
            pairs = np.where(has_lower_gain, np.flatnonzero(policy), pairs)
        elif mdp.bandwidth > CHEAP_SOLVE_BANDWIDTH:
            improved_bias = mdp.improve_values(centered_reward, q_values[pairs])
            q_values = centered_reward + mdp.transition @ improved_bias
            greedy_pairs = mdp.select_greedy_pairs(q_values)
            pairs = np.where(q_values[greedy_pairs] > q_values[pairs] + margin, greedy_pairs, pairs)
    return pairs, bias


def maximize_total_reward(
    mdp: SparseMDP, reward: FloatArray
) -> tuple[IndexArray, FloatArray, float]:
    """Return the optimal pairs, values and Bellman residual, if every policy terminates."""
    pairs = mdp.select_greedy_pairs(reward)
    for _ in range(_MAX_ITERATIONS):
        solver = ChainSolver(mdp.transition[pairs] * REGULARIZING_DISCOUNT)
        values = solver.solve_values(reward[pairs])
        q_values = reward + mdp.transition @ values
        greedy_pairs = mdp.select_greedy_pairs(q_values)
        rounding_error = ROUNDOFF * np.abs(values).max()
        is_improved = q_values[greedy_pairs] > q_values[pairs] + 100 * rounding_error
        if not is_improved.any():
            break
        pairs = np.where(is_improved, greedy_pairs, pairs)
    return pairs, values, float(max((q_values[greedy_pairs] - values).max(), 0) + rounding_error)
