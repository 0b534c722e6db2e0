"""The occupancy polytope: the set of occupancies that policies attain under one criterion.

An occupancy vector x has one entry for each state-action pair, and under a horizon for each stage
too. The solvers work only with x, so each is written once for all three criteria.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from occupax.core.criterion import Criterion
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.linalg.arrays import BoolArray, FloatArray, IndexArray, SparseMatrix
from occupax.exact.mdp.occupancy import Occupancy
from occupax.exact.mdp.sparse_mdp import SparseMDP
from occupax.exact.mdp.stopping_criteria import StoppingCriteria


@dataclass(frozen=True)
class PlanningResult:
    """A deterministic policy for a linear reward, and an upper bound on every policy's value."""

    policy: FloatArray
    dual_bound: float
    values: FloatArray
    """The state values, as a warm start for a similar reward."""


@dataclass(frozen=True)
class BalanceEquations:
    """The polytope is the x ≥ 0 with matrix @ x[variables] = rhs, and zeros elsewhere."""

    variables: IndexArray
    pair_state_index: IndexArray
    matrix: SparseMatrix
    rhs: FloatArray

    @classmethod
    def from_mdp(cls, mdp: SparseMDP) -> "BalanceEquations":
        """Build one equation for each reachable state."""
        is_reachable = mdp.find_reachable_states(np.ones(mdp.pair_count, bool))
        pair_mask = is_reachable[mdp.pair_state_index]
        mdp, _ = mdp.restrict_to_pairs(pair_mask)
        return cls(np.flatnonzero(pair_mask), mdp.pair_state_index, mdp.balance_matrix, mdp.start)


class OccupancyPolytope(ABC):
    """The polytope of a model's states that have outcomes, and of their allowed actions.

    A restart from several start states passes through an extra restart node, which has one pair
    and takes no time, so that the transition matrix stays sparse.

    Attributes:
        pair_indices: The index of each of the model's pairs in a flattened (states, actions) table.
        has_termination: Whether some outcome ends the episode without a restart.
        has_fixed_step_count: Whether every policy takes `criterion.mass` discounted steps.
        warm_start: The latest plan of a linear solve, from which the next one starts.
        size: The length of x.
    """

    def __init__(self, model: TabularMDP, criterion: Criterion, horizon: int | None = None) -> None:
        self.model = model
        self.criterion = criterion
        self._horizon = horizon
        self.pair_indices = np.flatnonzero(model.has_outcomes)
        is_new_pair = (model.action[1:] != model.action[:-1]) | (
            model.state[1:] != model.state[:-1]
        )
        is_boundary = np.concatenate([[True], is_new_pair, [True]])
        self._row_offsets = np.flatnonzero(is_boundary).astype(np.int32)
        self.has_termination = bool(model.terminated.any()) and criterion.after_end != "restart"
        self.has_fixed_step_count = not self.has_termination
        self.sparse_mdp = self._build_sparse_mdp()
        self.has_restart_node = self.sparse_mdp.pair_count > len(self.pair_indices)
        self.warm_start: PlanningResult | None = None
        stage_count = horizon or 1
        self.size = stage_count * self.sparse_mdp.pair_count
        self._shape = (stage_count, self.sparse_mdp.pair_count)
        # The decisions, and the absorbing mass of a termination, for each unit of x.
        # Both broadcast to `_shape`.
        self._decision_weights: BoolArray | float = 1.0
        absorbing_mass = criterion.compute_absorbing_mass(np.arange(stage_count)[:, None])
        self._absorbing_weights = np.zeros((stage_count, 1)) + absorbing_mass

    def _build_sparse_mdp(self) -> SparseMDP:
        model = self.model
        state_count, action_count = model.shape
        has_pairs = np.bincount(self.pair_indices // action_count, minlength=state_count) > 0
        state_index = np.cumsum(has_pairs, dtype=np.int32) - 1
        pair_state_index = state_index[self.pair_indices // action_count]
        start = model.start[has_pairs]
        start_states = np.flatnonzero(start).astype(np.int32)
        next_state: IndexArray = state_index.take(np.asarray(model.next_state))
        probability = self.criterion.discount * model.probability
        indptr = self._row_offsets
        if self.has_termination:
            next_state[model.terminated] = 0
            probability[model.terminated] = 0
        elif len(start_states) == 1:
            next_state[model.terminated] = start_states[0]
        elif model.terminated.any():
            restart_node = len(start)
            next_state[model.terminated] = restart_node
            next_state = np.append(next_state, start_states)
            probability = np.append(probability, start[start_states])
            pair_state_index = np.append(pair_state_index, [restart_node])
            indptr = np.append(indptr, [len(next_state)])
            start = np.append(start, 0.0)
        arrays = probability, next_state, indptr.astype(np.int32)
        transition = sparse.csr_array(arrays, (len(pair_state_index), len(start)))
        if self.has_termination or self.criterion.discount == 0:
            transition.eliminate_zeros()
        return SparseMDP(pair_state_index, transition, start)

    @abstractmethod
    def maximize_reward(
        self,
        reward: FloatArray,
        criteria: StoppingCriteria,
        warm_start: PlanningResult | None = None,
    ) -> PlanningResult:
        """Maximise reward · x over the polytope."""

    @abstractmethod
    def compute_occupancy_vector(self, policy: FloatArray) -> FloatArray:
        """Return the x of `policy`."""

    def extract_policies(self, x: FloatArray, fallback: FloatArray) -> Iterator[FloatArray]:
        """Yield policies with about the occupancy `x`, the likeliest first.

        They follow `fallback` at the states that `x` does not visit.
        """
        x, fallback = np.reshape([x, fallback], (2, *self._shape))
        yield self.sparse_mdp.normalize_to_policy(x, fallback).ravel()

    @cached_property
    def equations(self) -> BalanceEquations:
        return BalanceEquations.from_mdp(self.sparse_mdp)

    def compute_dual_bound(self, reward: FloatArray, duals: FloatArray) -> float:
        """Return an upper bound on reward · x, which is valid for any `duals` of `equations`."""
        return self.maximize_reward(reward, StoppingCriteria()).dual_bound

    def expand_reward(
        self, pair_reward: FloatArray, absorbing_reward: FloatArray | float = 0.0
    ) -> FloatArray:
        """Return the coefficients of x, from each pair's reward and that of an absorbed step."""
        return np.ravel(
            self._decision_weights * pair_reward + self._absorbing_weights * absorbing_reward
        )

    def expand_features(
        self, pair_features: SparseMatrix, absorbing_features: SparseMatrix
    ) -> SparseMatrix:
        """Apply `expand_reward` to each column of two (pairs, features) matrices."""
        pairs = np.arange(self.size) % self._shape[1]

        def expand_rows(
            matrix: SparseMatrix, weights: BoolArray | FloatArray | float
        ) -> SparseMatrix:
            matrix = matrix[pairs]
            matrix.data *= np.repeat(np.broadcast_to(weights, self._shape), np.diff(matrix.indptr))
            return matrix

        decisions = expand_rows(pair_features, self._decision_weights)
        return decisions + expand_rows(absorbing_features, self._absorbing_weights)

    def is_slow_mixing(self, policy: FloatArray, x: FloatArray) -> bool:
        """Return whether `policy` takes very many steps to approach its occupancy `x`."""
        return False

    @property
    def uniform_policy(self) -> FloatArray:
        return np.tile(self.sparse_mdp.uniform_policy, self._shape[0])

    @cached_property
    def uniform_occupancy(self) -> FloatArray:
        return self.compute_occupancy_vector(self.uniform_policy)

    @cached_property
    def step_weights(self) -> FloatArray:
        """step_weights · x is the discounted number of steps."""
        return self.expand_reward(self.pad_restart_pair(np.ones(len(self.pair_indices))))

    @cached_property
    def termination_matrix(self) -> SparseMatrix:
        """Shape (pairs, terminating rows): the probability that a pair terminates by that row."""
        rows = np.flatnonzero(self.model.terminated)
        pairs = np.searchsorted(self._row_offsets, rows, side="right") - 1
        arrays = self.model.probability[rows], (pairs, np.arange(len(rows)))
        return sparse.csr_array(arrays, shape=(self.sparse_mdp.pair_count, len(rows)))

    def compute_pair_means(self, row_values: FloatArray) -> FloatArray:
        """Return each pair's expectation of `row_values`, which has an entry for each row."""
        means = np.add.reduceat(self.model.probability * row_values, self._row_offsets[:-1])
        return self.pad_restart_pair(means)

    def pad_restart_pair(self, pair_values: FloatArray) -> FloatArray:
        """Append a zero for the restart node's pair, if there is one."""
        return np.append(pair_values, 0.0) if self.has_restart_node else pair_values

    def to_occupancy(self, x: FloatArray) -> Occupancy:
        model = self.model
        stages = x.reshape(self._shape)
        pair_mass = np.zeros(model.shape)
        decisions = (self._decision_weights * stages).sum(axis=0)
        pair_mass.ravel()[self.pair_indices] = decisions[: len(self.pair_indices)]
        absorbing_mass = np.zeros(len(model.state))
        if self.has_termination:
            weighted = (self._absorbing_weights * stages).sum(axis=0)
            absorbing_mass[model.terminated] = weighted @ self.termination_matrix
        return Occupancy(pair_mass, absorbing_mass)

    def to_policy_table(self, policy: FloatArray) -> FloatArray:
        """Return probabilities of shape (states, actions), or (horizon, states, actions)."""
        model = self.model
        stages = policy.reshape(self._shape)
        table = np.tile(model.action_mask.ravel() / model.shape[1], (len(stages), 1))
        table[:, self.pair_indices] = stages[:, : len(self.pair_indices)]
        shape = (self._horizon, *model.shape) if self._horizon else model.shape
        return np.asarray(table).reshape(shape)
