"""A tabular policy whose size follows the visited states, not the observation space."""

import numpy as np

from occupax.policies.table import to_logits, to_probabilities
from occupax.pytrees import Array, pytree


@pytree
class SparseTable:
    """Action probabilities for some states, and one default row for all the others.

    Attributes:
        states: Sorted observation codes.
        rows: (len(states), actions), with a leading time axis if the policy depends on the time.
        default: Shaped like `rows`, with a single state.
    """

    states: Array
    rows: Array
    default: Array

    @classmethod
    def from_rows(cls, states: Array, rows: Array) -> "SparseTable":
        """Build a table that is uniform outside `states`."""
        action_count = rows.shape[-1]
        return cls(states, rows, np.full((*rows.shape[:-2], 1, action_count), 1 / action_count))

    @classmethod
    def from_logits(cls, logits: Array) -> "SparseTable":
        """Build a table from dense logits, keeping the states that have a nonzero one."""
        logits = np.asarray(logits)
        states = np.unique(np.flatnonzero(logits) // logits.shape[-1] % logits.shape[-2])
        return cls.from_rows(states, to_probabilities(logits[..., states, :]))

    @classmethod
    def init_uniform(cls, action_count: int) -> "SparseTable":
        """Build the uniform policy."""
        return cls.from_rows(np.zeros(0, int), np.zeros((0, action_count)))

    def get_rows(self, states: Array) -> Array:
        """Return the action probabilities of the observation codes `states`."""
        index = np.searchsorted(self.states, states)
        is_stored = np.append(self.states, [-1])[index] == states
        rows = np.concatenate([self.rows, self.default], axis=-2)
        return rows[..., np.where(is_stored, index, -1), :]

    def to_logits(self, shape: tuple[int, ...]) -> Array:
        """Return dense logits of `shape`, the parameters of a `Table` policy."""
        # Pages of `np.zeros` that are never written cost no time or memory.
        logits = np.zeros(shape)
        if np.ptp(self.default, axis=-1).any():
            logits[...] = to_logits(self.default)
        logits[..., self.states, :] = to_logits(self.rows)
        return logits
