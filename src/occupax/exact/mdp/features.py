"""Features on a known model, as sparse matrices: z = Φᵀλ."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from occupax._support.errors import InputError
from occupax.core.trajectory import Step
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.autodiff.host_calls import jit_on_host
from occupax.exact.linalg.arrays import FloatArray, IndexArray, SparseMatrix
from occupax.exact.mdp.occupancy import Occupancy
from occupax.pytrees import Array
from occupax.utilities.features import (
    Bins,
    DenseFeatures,
    Features,
    SignalFeatures,
    StateActionBins,
    StateBins,
)
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations

# Compiled code takes batches of a few fixed sizes, so that a model with a few more rows causes no
# recompilation, and the memory for a long feature vector is bounded.
_BATCH_SIZES = (1 << 12, 1 << 16)
_MAX_BATCH_ENTRIES = 1 << 24
_MAX_MATRIX_ENTRIES = 50_000_000

_add_steps = jit_on_host(lambda features, *arguments: features.add_steps(*arguments))
_compute_dense_values = jit_on_host(lambda features, steps: features.compute_values(steps))
_compute_bin_indices = jit_on_host(lambda features, steps: features.compute_indices(steps))
_compute_sparse_entries = jit_on_host(lambda features, steps: features.compute_entries(steps))


@dataclass(frozen=True)
class FeatureMatrix:
    pair_features: SparseMatrix
    """Shape (states × actions, features): the expected φ of a step from each pair."""
    absorbing_features: SparseMatrix
    """Shape (terminating rows, features): φ of a step in the state where each row terminates."""

    @classmethod
    def from_model(cls, model: TabularMDP, features: Features) -> "FeatureMatrix":
        pair_features = _sum_features_by_group(
            features, model.build_steps(), model.pair, model.probability, model.has_outcomes.size
        )
        row_count = int(model.terminated.sum())
        if not row_count or not features.includes_absorbing_mass:
            return cls(pair_features, sparse.csr_array((row_count, features.size)))
        steps, weights = _build_absorbing_steps(model, features)
        row = np.repeat(np.arange(row_count), weights.shape[1])
        absorbing = _sum_features_by_group(features, steps, row, weights.ravel(), row_count)
        return cls(pair_features, absorbing)

    def compute_expectations(self, model: TabularMDP, occupancy: Occupancy) -> Array:
        return (
            occupancy.pair_mass.ravel() @ self.pair_features
            + occupancy.absorbing_mass[model.terminated] @ self.absorbing_features
        )


def compute_feature_expectations(
    model: TabularMDP, objective: ConstrainedObjective, occupancy: Occupancy
) -> FeatureExpectations:
    """Return z for each of `objective.features`."""
    return tuple(
        _accumulate_features(model, features, occupancy) for features in objective.features
    )


def _accumulate_features(model: TabularMDP, features: Features, occupancy: Occupancy) -> Array:
    """Return z batch by batch, since the feature matrix may not fit in memory."""
    row_mass = occupancy.pair_mass[model.state, model.action] * model.probability
    if isinstance(features, SignalFeatures):
        return np.array([row_mass @ model.signals[features.name], row_mass.sum()])
    weighted_steps = [(model.build_steps(), row_mass)]
    if model.terminated.any() and features.includes_absorbing_mass:
        steps, weights = _build_absorbing_steps(model, features)
        step_mass = np.ravel(occupancy.absorbing_mass[model.terminated, None] * weights)
        weighted_steps.append((steps, step_mass))
    z = np.zeros(features.size)
    for steps, weights in weighted_steps:
        for _, batch, batch_weights in _iterate_batches(features, steps, weights):
            if isinstance(features, DenseFeatures):
                z = _add_steps(features, z, batch, batch_weights)
            else:
                indices, values = _compute_entries(features, batch)
                z += np.bincount(indices.ravel(), np.ravel(batch_weights[:, None] * values), len(z))
    return z


def _build_absorbing_steps(model: TabularMDP, features: Features) -> tuple[Step, FloatArray]:
    terminal_steps = model.build_steps(next_masks=features.reads_action)[model.terminated]
    return terminal_steps.build_absorbing_transitions(model.env_spaces, features.reads_action)


def _iterate_batches(
    features: Features, steps: Step, weights: FloatArray
) -> Iterator[tuple["slice | IndexArray", Step, FloatArray]]:
    """Yield (rows, their steps, their weights). The last row pads a batch, with weight 0."""
    if _is_numpy_only(features):
        yield slice(None), steps, weights
        return
    row_count = len(weights)
    batch_size = _BATCH_SIZES[row_count > 4 * _BATCH_SIZES[0]]
    while isinstance(features, DenseFeatures) and batch_size * features.size > _MAX_BATCH_ENTRIES:
        batch_size //= 2
    for start in range(0, row_count, batch_size):
        indices = np.arange(start, start + batch_size)
        rows = np.minimum(indices, row_count - 1)
        yield rows, steps[rows], weights[rows] * (indices < row_count)


def _sum_features_by_group(
    features: Features, steps: Step, group: Array, weights: FloatArray, group_count: int
) -> SparseMatrix:
    """Return Σ weight · φ(step) over the steps of each group. `group` is in ascending order."""
    chunks = []
    entry_count = 0
    for rows, batch, batch_weights in _iterate_batches(features, steps, weights):
        offsets = np.flatnonzero(np.diff(group[rows], prepend=-1, append=-1))
        if isinstance(features, DenseFeatures):
            aggregation = sparse.csr_array((batch_weights, np.arange(len(batch_weights)), offsets))
            sums = aggregation @ np.asarray(_compute_dense_values(features, batch), float)
            entry_count += int(np.count_nonzero(sums))
            if entry_count > _MAX_MATRIX_ENTRIES:
                raise InputError(
                    f"With {features.size:,} features for each state-action pair, this model's "
                    f"feature matrix exceeds the solver's maximum of {_MAX_MATRIX_ENTRIES:,} "
                    "entries. Use fewer features."
                )
            chunk = sparse.csr_array(sums)
            data = chunk.data
            indices = chunk.indices
            row_lengths = np.diff(chunk.indptr)
        else:
            indices, values = _compute_entries(features, batch)
            data = batch_weights[:, None] * values
            row_lengths = np.diff(offsets) * indices.shape[1]
        chunks.append((data.ravel(), indices.ravel(), group[rows][offsets[:-1]], row_lengths))
    data, indices, groups, row_lengths = map(np.concatenate, zip(*chunks, strict=True))
    indptr = np.append(0, np.cumsum(np.bincount(groups, row_lengths, group_count), dtype=int))
    matrix = sparse.csr_array((data, indices, indptr), (group_count, features.size))
    matrix.sum_duplicates()
    return matrix


def _is_numpy_only(features: Features) -> bool:
    """Return whether `features` can be computed without JAX."""
    bins = features.state_bins if isinstance(features, StateActionBins) else features
    return isinstance(bins, StateBins)


def _compute_entries(features: Features, steps: Step) -> tuple[IndexArray, FloatArray]:
    """Return the indices and the values of the nonzero entries of each step's φ."""
    if not isinstance(features, Bins):
        return tuple(_compute_sparse_entries(features, steps))
    if _is_numpy_only(features):
        indices = features.compute_indices(steps)[:, None]
    else:
        indices = _compute_bin_indices(features, steps)[:, None]
    return np.maximum(indices, 0), (indices >= 0) * 1.0
