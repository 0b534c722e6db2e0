"""The maximum-likelihood MDP of `TransitionCounts`, over the visited states only."""

import copy
import math
from dataclasses import replace

import numpy as np

from occupax.algorithms.model_based.counts import TransitionCounts
from occupax.algorithms.model_based.sparse_table import SparseTable
from occupax.core.trajectory import Step
from occupax.envs.tabular.model import TabularMDP
from occupax.policies.table import normalize_rows
from occupax.pytrees import Array

# A state with an untried action is rare if it has at most this many samples.
_MAX_RARE_STATE_SAMPLES = 3
# Rare states are pooled if this fraction of starts, or of repeated pairs' samples, enters one...
_MIN_RARE_ENTRY_FRACTION = 0.1
# ...or if this fraction of repeated pairs' samples has a next state that no other sample shares.
_MIN_UNIQUE_OUTCOME_FRACTION = 0.8


class EmpiricalModel(TabularMDP):
    """State i is `counts.states[i]`. Features read the environment's own observation codes.

    An untried pair is forbidden. A state that was entered but never left has one action, which
    stays there with the mean signals.

    Where no policy can stay among well-sampled states, the rare states are merged into one pooled
    state. It has all their samples, and also stands for the states that were never visited.

    Attributes:
        outcome_index: For each row, its outcome in `counts`, or -1 for a self-loop that was added.
        count: The number of samples of each row.
    """

    def __init__(self, counts: TransitionCounts, *, allow_pooling: bool = True) -> None:
        self.counts = counts
        state_count, action_count = counts.is_forbidden.shape
        self._pooled = _find_pooled_states(counts) if allow_pooling else np.zeros(0, int)
        self._representative = np.arange(state_count)
        self._representative[self._pooled] = self._pooled[:1]

        state, action, next_state, terminated = counts.indexed_outcomes
        dead_ends = np.setdiff1d(
            self._representative[next_state[~terminated]], self._representative[state]
        )
        state = np.append(state, dead_ends)
        action = np.append(action, counts.is_forbidden[dead_ends].argmin(axis=1))
        next_state = np.append(next_state, dead_ends)
        terminated = np.append(terminated, np.zeros(len(dead_ends), bool))
        pair = self._representative[state] * action_count + action
        order = np.argsort(pair, kind="stable")

        self.outcome_index = np.where(order < len(counts.outcome_counts), order, -1)
        self.count = self.get_row_values(counts.outcome_counts, 1.0)
        self._observation = counts.states[state[order]]
        self._next_observation = counts.states[next_state[order]]
        self._starts = np.bincount(self._representative, counts.start_counts, state_count)
        signals = {
            name: self.get_row_values(
                signal.mean, np.average(signal.mean, 0, counts.outcome_counts)
            )
            for name, signal in counts.signals.items()
        }
        super().__init__(
            range(state_count),
            range(action_count),
            state=self._representative[state[order]],
            action=action[order],
            next_state=np.where(terminated, next_state, self._representative[next_state])[order],
            terminated=terminated[order],
            probability=_normalize_by_pair(self.count, pair[order]),
            signals=signals,
            start=self._starts / self._starts.sum(),
            copy=False,
        )

    def build_steps(self, *, next_masks: bool = False) -> Step:
        steps = super().build_steps(next_masks=next_masks)
        return replace(
            steps, observation=self._observation, next_observation=self._next_observation
        )

    def get_row_values(self, by_outcome: Array, fill_value: Array) -> Array:
        """Return a column of `counts` by row, with `fill_value` for the added self-loops."""
        return np.concatenate([by_outcome, np.asarray(fill_value)[None]])[self.outcome_index]

    def resample(self, rng: np.random.Generator) -> "EmpiricalModel":
        """Draw transition and start probabilities from their Dirichlet posterior."""
        model = copy.copy(self)
        model.probability = _normalize_by_pair(np.maximum(rng.gamma(self.count), 1e-9), self.pair)
        model.start = normalize_rows(rng.gamma(self._starts))
        return model

    def restrict_policy(self, policy: SparseTable) -> Array:
        """Return the table of `policy` over this model's states and its tried actions."""
        table = policy.get_rows(self.counts.states) * self.action_mask
        return normalize_rows(table + self.action_mask * ~table.any(axis=-1, keepdims=True))

    def extend_policy(self, table: Array) -> SparseTable:
        """Extend a table over this model's states to every observation."""
        rows = normalize_rows(table[..., self._representative, :])
        if len(self._pooled):
            return SparseTable(self.counts.states, rows, rows[..., self._pooled[:1], :])
        return SparseTable.from_rows(self.counts.states, rows)


def _normalize_by_pair(weight: Array, pair: Array) -> Array:
    return weight / np.bincount(pair, weight)[pair]


def _find_pooled_states(counts: TransitionCounts) -> Array:
    """Return the indices of the rare states, or none if a policy can avoid them.

    Pooling lets a plan enter one rare state and leave from another, so it is a last resort.
    """
    state, action, next_state, terminated = counts.indexed_outcomes
    sample_counts = counts.pair_counts.sum(axis=1)
    is_rare = counts.is_untried.any(axis=1) & (sample_counts <= _MAX_RARE_STATE_SAMPLES)
    if not is_rare.any():
        return np.flatnonzero(is_rare)
    # Exploration seeks untried pairs, so only repeated ones show where a plan would lead.
    repeated_counts = counts.outcome_counts * (
        (counts.pair_counts[state, action] > 1) & ~terminated
    )
    # Outcomes that differ only in their signals count as one.
    offsets = np.flatnonzero(np.diff(counts.outcomes, axis=0, prepend=-1).any(axis=1))
    unique_count = int(np.count_nonzero(np.add.reduceat(repeated_counts, offsets) == 1))
    needs_pooling = (
        _exceeds_fraction(
            counts.start_counts @ is_rare, counts.start_counts.sum(), _MIN_RARE_ENTRY_FRACTION
        )
        or _exceeds_fraction(
            repeated_counts @ is_rare[next_state], repeated_counts.sum(), _MIN_RARE_ENTRY_FRACTION
        )
        or _exceeds_fraction(unique_count, int(repeated_counts.sum()), _MIN_UNIQUE_OUTCOME_FRACTION)
    )
    return np.flatnonzero(is_rare & needs_pooling)


def _exceeds_fraction(count: float, total: float, fraction: float) -> bool:
    """Return whether `count` exceeds `fraction` of `total` by two Poisson standard errors."""
    return bool(count - 2 * math.sqrt(count) > fraction * total)
