"""The maximal end components of an MDP, and policies that reach given states within them."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from occupax.exact.linalg.arrays import BoolArray, FloatArray, IndexArray, compute_row_indices
from occupax.exact.mdp.sparse_mdp import SparseMDP


def find_end_components(mdp: SparseMDP, pair_mask: BoolArray) -> tuple[IndexArray, BoolArray]:
    """Return each state's maximal end component, and whether each pair stays inside its own.

    Only the pairs in `pair_mask` count. A state in no end component is a component by itself.
    """
    edge_pair = compute_row_indices(mdp.transition)
    source = mdp.pair_state_index[edge_pair]
    target = mdp.transition.indices
    is_internal = pair_mask.copy()
    edge_mask = (source != target) & is_internal[edge_pair]
    while True:
        edge_pair = edge_pair[edge_mask]
        source = source[edge_mask]
        target = target[edge_mask]
        graph = sparse.csr_array((np.ones(len(source)), (source, target)), (mdp.state_count,) * 2)
        _, component = csgraph.connected_components(graph, connection="strong")
        exits = np.unique(edge_pair[component[source] != component[target]])
        if not len(exits):
            return component, is_internal
        _remove_attractor(mdp, is_internal, exits, edge_pair, target)
        edge_mask = is_internal[edge_pair]


def _remove_attractor(
    mdp: SparseMDP,
    is_internal: BoolArray,
    exits: IndexArray,
    edge_pair: IndexArray,
    edge_target: IndexArray,
) -> None:
    """Clear `exits` in `is_internal`, and then each pair that leads to a state with no out-edge.

    Recomputing the strongly connected components would do the same, but one layer at a time.
    """
    state_index = mdp.pair_state_index
    out_degree = np.bincount(state_index[np.unique(edge_pair)], minlength=mdp.state_count)
    incoming_pairs = edge_pair[np.argsort(edge_target, kind="stable")]
    offsets = np.append(0, np.cumsum(np.bincount(edge_target, minlength=mdp.state_count)))
    while len(exits):
        is_internal[exits] = False
        states, counts = np.unique(state_index[exits], return_counts=True)
        out_degree[states] -= counts
        sinks = states[out_degree[states] == 0]
        predecessors = [incoming_pairs[offsets[sink] : offsets[sink + 1]] for sink in sinks]
        exits = np.unique(np.concatenate([exits[:0], *predecessors]))
        exits = exits[is_internal[exits]]


def build_reaching_policy(mdp: SparseMDP, pair_mask: BoolArray, is_goal: BoolArray) -> FloatArray:
    """Return a policy within `pair_mask` that reaches a goal almost surely, wherever one can."""
    transition = mdp.transition
    edge_pair = compute_row_indices(transition)
    source = mdp.pair_state_index[edge_pair]
    edge_mask = pair_mask[edge_pair]
    reversed_edges = np.ones(edge_mask.sum()), (transition.indices[edge_mask], source[edge_mask])
    graph = sparse.csr_array(reversed_edges, (mdp.state_count,) * 2)
    goals = np.flatnonzero(is_goal)
    distance = csgraph.dijkstra(graph, indices=goals, unweighted=True, min_only=True)
    distance = np.minimum(distance, mdp.state_count)
    is_nearer = distance[transition.indices] < distance[source]
    can_advance = pair_mask & (np.bincount(edge_pair, is_nearer, len(pair_mask)) > 0)
    q_values = np.where(can_advance, -(transition @ distance), -np.inf)
    return mdp.build_deterministic_policy(mdp.select_greedy_pairs(q_values))
