"""The solvers' representation of a model: a sparse matrix from state-action pairs to states."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
from scipy import sparse

from occupax.exact.linalg.arrays import BoolArray, FloatArray, IndexArray, SparseMatrix
from occupax.exact.linalg.chain_solver import MAX_DENSE_STATES, ChainSolver, LinearSolverHints
from occupax.exact.mdp.visitation import compute_expected_visits, find_reachable_states

_LOOKAHEAD_ITERATIONS = 4
EVALUATION_SWEEPS = 8
CHEAP_SOLVE_BANDWIDTH = 8
"""Up to this bandwidth, a linear solve takes the time of a few sweeps."""


@dataclass(frozen=True, eq=False)
class SparseMDP:
    """Every state has at least one pair. A policy is one probability for each pair."""

    pair_state_index: IndexArray
    """The state of each pair, in ascending order."""
    transition: SparseMatrix
    """Shape (pairs, states), multiplied by the discount. A row's deficit from 1 terminates."""
    start: FloatArray
    solver_hints: LinearSolverHints = field(default_factory=LinearSolverHints)

    @property
    def state_count(self) -> int:
        return len(self.start)

    @property
    def pair_count(self) -> int:
        return len(self.pair_state_index)

    @cached_property
    def pair_offsets(self) -> IndexArray:
        """The index of each state's first pair, followed by `pair_count`."""
        counts = np.bincount(self.pair_state_index, minlength=self.state_count)
        return np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)

    @cached_property
    def uniform_policy(self) -> FloatArray:
        return 1.0 / np.diff(self.pair_offsets)[self.pair_state_index]

    @cached_property
    def transition_rows(self) -> "SparseMatrix | FloatArray":
        """`transition`, but dense where SciPy's overhead would exceed the arithmetic."""
        is_small = self.state_count <= MAX_DENSE_STATES and self.pair_count <= 10 * MAX_DENSE_STATES
        return self.transition.toarray() if is_small else self.transition

    @cached_property
    def bandwidth(self) -> int:
        """The maximum |next state − state|, or 0 for a model small enough for dense algebra."""
        if self.state_count <= MAX_DENSE_STATES:
            return 0
        entry_counts = np.diff(self.transition.indptr[self.pair_offsets])
        source = np.repeat(np.arange(self.state_count, dtype=np.int32), entry_counts)
        return int(np.abs(self.transition.indices - source).max(initial=0))

    @property
    def balance_matrix(self) -> SparseMatrix:
        """A, of shape (states, pairs): x ≥ 0 is a policy's occupancy if and only if A x = start."""
        pairs = np.arange(self.pair_count, dtype=np.int32)
        arrays = np.ones(self.pair_count), pairs, self.pair_offsets
        outflow = sparse.csr_array(arrays, (self.state_count, self.pair_count))
        return outflow - self.transition.T

    @cached_property
    def _has_equal_action_counts(self) -> bool:
        counts = np.diff(self.pair_offsets)
        return bool((counts == counts[0]).all())

    def select_greedy_pairs(self, q_values: FloatArray) -> IndexArray:
        """Return each state's first pair with the maximum of `q_values`."""
        starts = self.pair_offsets[:-1]
        if self._has_equal_action_counts:
            pairs: IndexArray = q_values.reshape(self.state_count, -1).argmax(axis=1) + starts
            return pairs
        maxima = np.maximum.reduceat(q_values, starts)
        ties = np.flatnonzero(q_values == maxima[self.pair_state_index])
        return ties[np.diff(self.pair_state_index[ties], prepend=-1) > 0]

    def iterate_evaluation_sweeps(
        self, reward: FloatArray, values: FloatArray, pairs: IndexArray
    ) -> Iterator[FloatArray]:
        """Yield `values` after each Bellman backup of the deterministic policy `pairs`."""
        chain = self.transition_rows[pairs]
        reward = reward[pairs]
        while True:
            values = chain @ values
            values += reward
            yield values

    def improve_values(self, reward: FloatArray, values: FloatArray) -> FloatArray:
        """Run a few iterations of modified policy iteration, which save most linear solves."""
        for _ in range(0 if self.bandwidth <= CHEAP_SOLVE_BANDWIDTH else _LOOKAHEAD_ITERATIONS):
            q_values = reward + self.transition @ values
            pairs = self.select_greedy_pairs(q_values)
            sweeps = self.iterate_evaluation_sweeps(reward, q_values[pairs], pairs)
            values = next(islice(sweeps, EVALUATION_SWEEPS - 1, None))
        return values

    def build_deterministic_policy(self, pairs: IndexArray) -> FloatArray:
        policy = np.zeros(self.pair_count)
        policy[pairs] = 1
        return policy

    def sum_by_state(self, pair_values: FloatArray) -> FloatArray:
        """Sum over each state's pairs, along the last axis."""
        return np.add.reduceat(pair_values, self.pair_offsets[:-1], axis=-1)

    def normalize_to_policy(self, weights: FloatArray, fallback: FloatArray) -> FloatArray:
        """Return the policy proportional to `weights`, or `fallback` at states with no weight."""
        totals = self.sum_by_state(weights)[..., self.pair_state_index]
        policy = np.array(np.broadcast_to(fallback, weights.shape))
        return np.divide(weights, totals, out=policy, where=totals > 0)

    def build_chain(self, policy: FloatArray) -> SparseMatrix:
        """Return the (states, states) transition matrix of `policy`."""
        support = np.flatnonzero(policy)
        if len(support) == self.state_count:
            return self.transition[support]
        # With 64-bit indices, SciPy would convert those of `transition` too.
        indptr = np.searchsorted(support, self.pair_offsets).astype(np.int32)
        arrays = policy[support], support.astype(np.int32), indptr
        return sparse.csr_array(arrays, (self.state_count, len(policy))) @ self.transition

    def compute_state_visits(self, policy: FloatArray) -> FloatArray:
        """Return the expected visits to each state, under a policy that terminates."""
        rows = self.transition_rows
        if not isinstance(rows, np.ndarray):
            return compute_expected_visits(self.build_chain(policy), self.start, self.solver_hints)
        chain = rows[policy != 0]
        if len(chain) > self.state_count:
            chain = np.add.reduceat(rows * policy[:, None], self.pair_offsets[:-1])
        return np.maximum(ChainSolver(chain).solve_visits(self.start), 0)

    def find_reachable_states(self, pair_mask: BoolArray) -> BoolArray:
        """Return whether each state is reachable from the start through the pairs in the mask."""
        return find_reachable_states(self.build_chain(pair_mask.astype(float)), self.start > 0)

    def restrict_to_pairs(self, pair_mask: BoolArray) -> tuple["SparseMDP", BoolArray]:
        """Return the sub-MDP of the pairs in `pair_mask`, and the mask of their states."""
        state_mask = np.zeros(self.state_count, bool)
        state_mask[self.pair_state_index[pair_mask]] = True
        if pair_mask.all():
            return self, state_mask
        new_state_index = np.cumsum(state_mask, dtype=np.int32) - 1
        restricted = SparseMDP(
            new_state_index[self.pair_state_index[pair_mask]],
            self.transition[pair_mask][:, state_mask],
            self.start[state_mask],
            self.solver_hints,
        )
        return restricted, state_mask
