"""The tabular softmax policy, and conversions between logits and probabilities."""

import math
from dataclasses import dataclass

import numpy as np

from occupax._support.errors import InputError
from occupax.core.env_spaces import MAX_PAIR_COUNT
from occupax.core.trajectory import Step
from occupax.policies.base import PolicyArchitecture, PolicySpec
from occupax.pytrees import Array, get_namespace, take_rows


def normalize_rows(weights: Array) -> Array:
    """Scale each row to sum to 1. A row of zeros becomes uniform."""
    weights = weights + ~weights.any(axis=-1, keepdims=True)
    return weights / weights.sum(axis=-1, keepdims=True)


def to_logits(table: Array) -> Array:
    # Finite logits keep the softmax defined if a mask forbids every action of positive probability.
    return np.log(np.maximum(table, 1e-30))


def to_probabilities(logits: Array) -> Array:
    return normalize_rows(np.exp(logits - logits.max(axis=-1, keepdims=True)))


@dataclass(frozen=True)
class Table(PolicyArchitecture):
    """A tabular softmax policy architecture, initialised to the uniform policy.

    The parameters are the logits, of shape (states, actions), or (horizon, states, actions) under a
    finite horizon. Both spaces must be finite. `policy="table"` is equivalent to `policy=Table()`.

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1")
        >>> ox.solve(problem).policy.spec.architecture == ox.Table()
        True
    """

    is_tabular = True

    @staticmethod
    def compute_shape(spec: PolicySpec) -> tuple[int, ...] | None:
        """Return the shape of the logits, or None if a table cannot represent `spec`."""
        table_shape = spec.env_spaces.table_shape
        horizon = spec.criterion.horizon
        if table_shape is None or spec.observes_accumulated_return:
            return None
        shape = (horizon, *table_shape) if horizon else table_shape
        return shape if math.prod(shape) <= MAX_PAIR_COUNT else None

    def init(self, spec: PolicySpec, seed: int, sample: Step | None) -> Array:
        """Return zero logits."""
        shape = self.compute_shape(spec)
        if shape is None:
            raise InputError(
                f"A table policy needs finite spaces with at most {MAX_PAIR_COUNT:,} entries, and "
                "cannot observe the accumulated return (the reward so far). Use policy='network'."
            )
        return np.zeros(shape)

    def apply(
        self,
        spec: PolicySpec,
        params: Array,
        observation: Array,
        time: Array,
        accumulated_return: Array,
    ) -> Array:
        """Return the logits of one state at one time."""
        row = observation + time * params.shape[1] if params.ndim == 3 else observation
        rows = params.reshape(-1, params.shape[-1])
        return rows[row] if get_namespace(params, row) is np else take_rows(rows, row)
