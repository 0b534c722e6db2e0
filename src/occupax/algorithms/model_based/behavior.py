"""The behaviour policies with which model-based learners collect samples."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from occupax.algorithms.model_based.counts import TransitionCounts
from occupax.algorithms.model_based.sparse_table import SparseTable
from occupax.core.criterion import MAX_ROLLOUT_LENGTH, Criterion
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.linalg.chain_solver import ChainSolver
from occupax.exact.mdp.stopping_criteria import StoppingCriteria
from occupax.exact.solvers.optimize import build_polytope
from occupax.policies.table import normalize_rows
from occupax.pytrees import Array, pytree

_MIN_PLANNING_HORIZON = 20
_PLANNING_TOLERANCE = 1e-3
# Exploration may lengthen rollouts by this factor, past which a discount leaves 1e-12 of the mass.
_MAX_ROLLOUT_FACTOR = 4
# A state is unreachable if the environment truncated this many visits, and allowed no action.
_MAX_TRUNCATED_VISITS = 5


@pytree
class Behavior:
    """A policy to sample, and the step count at which its rollouts are truncated."""

    policy: SparseTable
    rollout_length: int


def find_frontier(counts: TransitionCounts, criterion: Criterion) -> Array:
    """Return, for each of `counts.states`, whether a rollout can take an untried action there."""
    has_untried = counts.is_untried.any(axis=1)
    has_samples = counts.pair_counts.any(axis=1)
    if not (has_untried & ~has_samples).any():
        return has_untried
    depth = _compute_distances(counts, unweighted=True)
    is_in_range = depth < _get_max_rollout_length(criterion)
    is_reachable = is_in_range & (counts.truncation_counts < _MAX_TRUNCATED_VISITS)
    return has_untried & (has_samples | is_reachable)


def perturb_policy(
    counts: TransitionCounts, criterion: Criterion, policy: SparseTable, noise: float
) -> Behavior:
    """Return `policy`, but with probability `noise` an action that favours the least tried."""
    rows = (1 - noise) * policy.get_rows(counts.states) + noise * _compute_noise_policy(counts)
    return Behavior(SparseTable.from_rows(counts.states, rows), criterion.compute_rollout_length())


def plan_exploration(
    counts: TransitionCounts, criterion: Criterion, state_occupancy: Array, noise: float
) -> Behavior:
    """Plan a policy that reaches untried pairs, and otherwise the least sampled ones.

    Args:
        counts: The samples so far.
        criterion: The problem's criterion, which limits the length of a rollout.
        state_occupancy: The current plan's occupancy of each of `counts.states`.
        noise: The expected number of steps by which noise may delay the policy, at each step.
    """
    is_frontier = find_frontier(counts, criterion)
    pair_counts = counts.pair_counts
    is_actionable = is_frontier | pair_counts.any(axis=1)
    travel_time = _compute_distances(counts, unweighted=False)
    max_length = _get_max_rollout_length(criterion)
    horizon = max(_MIN_PLANNING_HORIZON, min(travel_time[is_actionable].max(), max_length))

    # One more sample shrinks a pair's error by about n^(-3/2), which matters where the plan goes.
    relevance = 1 + normalize_rows(state_occupancy) * pair_counts.any(axis=1).sum()
    bonus = relevance[:, None] / (1 + pair_counts) ** 1.5
    greedy, delay = _plan_for_bonus(counts, is_frontier, bonus, horizon)
    greedy = np.where(
        counts.is_untried.any(axis=1)[:, None], normalize_rows(counts.is_untried), greedy
    )
    # Constant noise would survive a path of n steps with probability (1 - noise)^n.
    deviation = noise * _compute_noise_policy(counts) / np.maximum(delay, 1)
    rows = (1 - deviation.sum(axis=1, keepdims=True)) * greedy + deviation

    min_counts = np.where(counts.is_forbidden | ~is_actionable[:, None], np.inf, pair_counts).min(
        axis=1
    )
    target_time = travel_time[min_counts == min_counts.min()].min()
    rollout_length = int(np.clip(2 * target_time, criterion.compute_rollout_length(), max_length))
    return Behavior(SparseTable.from_rows(counts.states, rows), rollout_length)


def _get_max_rollout_length(criterion: Criterion) -> int:
    return criterion.horizon or min(
        _MAX_ROLLOUT_FACTOR * criterion.compute_rollout_length(), MAX_ROLLOUT_LENGTH
    )


def _compute_noise_policy(counts: TransitionCounts) -> Array:
    return normalize_rows(~counts.is_forbidden / (1 + counts.pair_counts) ** 2)


def _compute_distances(counts: TransitionCounts, unweighted: bool) -> Array:
    """Return each state's distance from a start. An edge of probability p has length 1 / p."""
    state, action, next_state, terminated = counts.indexed_outcomes
    probability = counts.outcome_counts / counts.pair_counts[state, action]
    edges = (state[~terminated], next_state[~terminated])
    graph = sparse.csr_array((probability[~terminated], edges), (len(counts.states),) * 2)
    graph.data = 1 / np.minimum(graph.data, 1)
    starts = np.flatnonzero(counts.start_counts)
    return csgraph.dijkstra(graph, indices=starts, unweighted=unweighted, min_only=True)


def _plan_for_bonus(
    counts: TransitionCounts, is_frontier: Array, bonus: Array, horizon: float
) -> tuple[Array, Array]:
    """Maximise the discounted `bonus`. As in R-max, the frontier absorbs. It pays 1 a step.

    Returns:
        The greedy policy, and the regret of each action in steps' worth of its state's value.
        Both are (states, actions), and zero on the frontier.
    """
    state_count, action_count = bonus.shape
    model = _build_exploration_model(counts, is_frontier)
    polytope = build_polytope(model, Criterion(1 - 1 / horizon, after_end="restart"))
    rewards = np.vstack([bonus, np.full(action_count, 1.0 if is_frontier.any() else bonus.min())])
    reward = polytope.expand_reward(
        polytope.pad_restart_pair(rewards.ravel()[polytope.pair_indices])
    )
    reward = reward / reward.max()
    mdp = polytope.sparse_mdp
    policy = polytope.maximize_reward(reward, StoppingCriteria(_PLANNING_TOLERANCE)).policy
    solver = ChainSolver(mdp.build_chain(policy), mdp.solver_hints)
    values = solver.solve_values(reward[policy > 0])
    regret = 1 - (reward + mdp.transition @ values) / values[mdp.pair_state_index]
    tables = np.zeros((2, rewards.size))
    pair_count = len(polytope.pair_indices)
    tables[:, polytope.pair_indices] = np.stack([policy, horizon * regret])[:, :pair_count]
    greedy, delay = tables.reshape(2, -1, action_count)[:, :state_count]
    return greedy, delay


def _build_exploration_model(counts: TransitionCounts, is_frontier: Array) -> TabularMDP:
    """Build the empirical MDP with the frontier merged into one last, absorbing state."""
    state, action, next_state, terminated = counts.indexed_outcomes
    absorbing_index, action_count = counts.is_forbidden.shape
    merged_index = np.where(is_frontier, absorbing_index, np.arange(absorbing_index))
    # Entering a state in which no rollout can act ends the episode.
    terminated = terminated | ~(is_frontier | counts.pair_counts.any(axis=1))[next_state]
    probability = counts.outcome_counts / counts.pair_counts[state, action]
    is_retained = ~is_frontier[state]
    return TabularMDP(
        range(absorbing_index + 1),
        range(action_count),
        state=np.append(state[is_retained], [absorbing_index]),
        action=np.append(action[is_retained], [0]),
        next_state=np.append(merged_index[next_state[is_retained]], [absorbing_index]),
        terminated=np.append(terminated[is_retained], [False]),
        probability=np.append(probability[is_retained], [1.0]),
        start=normalize_rows(np.bincount(merged_index, counts.start_counts, absorbing_index + 1)),
        copy=False,
    )
