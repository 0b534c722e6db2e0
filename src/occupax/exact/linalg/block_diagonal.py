"""The block of the KKT matrix that has a closed-form inverse, with one block for each state."""

import numpy as np
from scipy import sparse

from occupax.exact.linalg.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    SparseMatrix,
    compute_row_indices,
)


class BlockDiagonalKKT:
    """Θ⁻¹ + Φᵀ diag(h) Φ, over the features that leave each block's inverse as diag(θ) + c v vᵀ.

    Those are the singleton features, of one pair each, and for each state one of the following:

    - One local feature, all of whose pairs belong to that state.
    - Any shifted features: one of the state's pairs plus a sum that they share, such as the
      absorbing mass. The shared sum is an auxiliary variable, after the pairs, with one equation.

    So entropy needs an equation only for a state where episodes end, and only one for each.

    Attributes:
        variable_state_index: The block of each pair, and then of each auxiliary variable.
        equations: The rows of the other features, and then those that define the shared sums.
        regularization: For each of `equations`, 1 / h of a feature, or 0. Set by `update`.
        theta: The diagonal θ of the inverse. Set by `update`.
    """

    def __init__(
        self, features: SparseMatrix, pair_state_index: IndexArray, excluded_pairs: IndexArray
    ) -> None:
        entry_counts = np.diff(features.indptr)
        self._pair_count = len(pair_state_index)
        self._singleton_rows = np.flatnonzero(entry_counts == 1)
        self._singleton_pairs = features.indices[features.indptr[self._singleton_rows]]
        self._singleton_values = features.data[features.indptr[self._singleton_rows]]

        indices, shared_sums = _find_shifted_features(features, pair_state_index, excluded_pairs)
        self._shifted_rows, self._shifted_pairs, self._shifted_sums, sum_states = indices
        self._sum_states = sum_states
        self.variable_state_index = np.append(pair_state_index, sum_states)

        reserved_states = np.append(pair_state_index[excluded_pairs], sum_states)
        self._local_rows, self._local_states = _find_local_features(
            features, pair_state_index, np.isin(pair_state_index, reserved_states)
        )
        is_local = np.bincount(self._local_rows, None, len(entry_counts))
        self._local_values = np.append(is_local @ features, 0.0 * sum_states)

        inverted_rows = np.concatenate([self._singleton_rows, self._shifted_rows, self._local_rows])
        self._remaining_rows = np.delete(np.arange(len(entry_counts)), inverted_rows)
        self.equations = features[self._remaining_rows]
        if len(sum_states):
            blocks = [[self.equations, None], [shared_sums, -sparse.eye_array(len(sum_states))]]
            self.equations = sparse.block_array(blocks, format="csr")

        self._has_rank_one = bool(len(sum_states) + len(self._local_states))
        indptr = np.arange(len(self.variable_state_index) + 1)
        arrays = self._local_values.copy(), self.variable_state_index, indptr
        self._rank_one_columns = sparse.csr_array(arrays)
        self._rank_one_rows = self._rank_one_columns.T

    def update(self, theta: FloatArray, curvature: FloatArray) -> None:
        """Invert the blocks for the diagonal Θ = `theta` and h = `curvature`."""
        curvature = np.maximum(curvature, 1e-100)
        state_index = self.variable_state_index
        size = len(state_index)
        auxiliary_zeros = np.zeros(size - self._pair_count)
        theta = np.append(theta, auxiliary_zeros)
        diagonal = np.bincount(
            self._singleton_pairs, curvature[self._singleton_rows] * self._singleton_values**2, size
        )
        theta /= 1 + diagonal * theta
        self._inverse_curvature = 1 / curvature
        self.regularization = np.append(
            self._inverse_curvature[self._remaining_rows], auxiliary_zeros
        )

        # The Sherman-Morrison formula, for the local features.
        rank_one = theta * self._local_values
        coefficients = np.zeros(self._rank_one_rows.shape[0])
        quadratic_forms = np.bincount(state_index, rank_one * self._local_values)
        coefficients[self._local_states] = -1 / (
            self._inverse_curvature[self._local_rows] + quadratic_forms[self._local_states]
        )
        if len(self._shifted_rows):
            diagonal = np.bincount(self._shifted_pairs, curvature[self._shifted_rows], size)
            reduced = diagonal / (1 + diagonal * theta)
            coefficients[self._sum_states] = 1 / np.bincount(state_index, reduced)[self._sum_states]
            rank_one -= reduced * theta
            rank_one[self._pair_count :] = 1
            theta /= 1 + diagonal * theta
        self.theta = theta
        self._rank_one_coefficients = coefficients
        self._rank_one_rows.data = rank_one
        self._rank_one_columns.data = rank_one

    def solve(
        self, rhs: FloatArray, theta: FloatArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the solution for `rhs`, or for each of its rows, and each block's c vᵀ rhs."""
        solution = (self.theta if theta is None else theta) * rhs
        if not self._has_rank_one:
            return solution, np.zeros(0)
        rank_one_weights = self._rank_one_coefficients * (self._rank_one_rows @ rhs.T).T
        solution += (self._rank_one_columns @ rank_one_weights.T).T
        return solution, rank_one_weights

    def compute_schur_diagonal(self, rows: SparseMatrix) -> FloatArray:
        """Return the diagonal of rows · inverse · rowsᵀ."""
        diagonal_term = rows.power(2) @ self.theta
        rank_one_term = (rows @ self._rank_one_columns).power(2) @ self._rank_one_coefficients
        return np.asarray(np.maximum(diagonal_term + rank_one_term, 1e-14 * diagonal_term))

    def gather_inverse_factors(self, theta: FloatArray, variables: IndexArray) -> FloatArray:
        """Return [θ] or [θ, v, c v] at `variables`, each followed by a zero for padding."""
        factors = [theta]
        if self._has_rank_one:
            rank_one = self._rank_one_rows.data
            factors += [rank_one, self._rank_one_coefficients[self.variable_state_index] * rank_one]
        return np.array([np.append(factor[variables], 0.0) for factor in factors])

    def compute_feature_steps(
        self, step: FloatArray, rank_one_weights: FloatArray, equation_duals: FloatArray
    ) -> FloatArray:
        """Return Φ dx from the duals, since a large curvature would amplify the rounding in dx."""
        feature_steps = self._inverse_curvature.copy()
        feature_steps[self._remaining_rows] *= equation_duals[: len(self._remaining_rows)]
        feature_steps[self._local_rows] *= -rank_one_weights[self._local_states]
        feature_steps[self._singleton_rows] = self._singleton_values * step[self._singleton_pairs]
        pair_steps = step[self._shifted_pairs] * (self._shifted_pairs < self._pair_count)
        feature_steps[self._shifted_rows] = step[self._shifted_sums] + pair_steps
        return feature_steps


def _find_local_features(
    features: SparseMatrix, pair_state_index: IndexArray, is_reserved: BoolArray
) -> tuple[IndexArray, IndexArray]:
    """Return each state's first row with several entries, all in that state, and those states."""
    rows = compute_row_indices(features)
    columns = features.indices
    row_states = pair_state_index[columns[features.indptr[:-1]]]
    is_outside = (pair_state_index[columns] != row_states[rows]) | is_reserved[columns]
    outside_counts = np.bincount(rows, is_outside, len(row_states))
    local_rows = np.flatnonzero((np.diff(features.indptr) > 1) & (outside_counts == 0))
    states, first_index = np.unique(row_states[local_rows], return_index=True)
    return local_rows[first_index], states


def _find_shifted_features(
    features: SparseMatrix, pair_state_index: IndexArray, excluded_pairs: IndexArray
) -> tuple[tuple[IndexArray, ...], SparseMatrix]:
    """Find adjacent rows that are one shared sum plus a pair of one state, or that sum alone.

    A row that is the sum alone takes the auxiliary variable as its pair, in a block of its own.

    Returns:
        Four index arrays: those rows, each row's pair, each row's auxiliary variable, and the
        state of each auxiliary variable. Then the shared sums, as the rows of a matrix.
    """
    pair_count = len(pair_state_index)
    # Random weights that depend only on the state give all such rows the same hash.
    weights = np.random.default_rng(0).random(pair_count + pair_state_index[-1])
    rows = np.flatnonzero(np.diff(features.indptr) > 1)
    row_hashes = (features @ weights[pair_state_index])[rows]
    if not (np.abs(np.diff(row_hashes)) <= 1e-9 * np.abs(row_hashes[1:])).any():
        return (rows[:0],) * 4, features

    differences = features[rows[1:]] - features[rows[:-1]]
    differences.sort_indices()
    entry_counts = np.diff(differences.indptr)
    pair, state = np.full((2, len(rows)), -1)
    # Two rows differ by a swap if one has a pair where the other has another of the same state.
    candidates = np.flatnonzero(entry_counts == 2)
    offsets = differences.indptr[candidates] + np.arange(2)[:, None]
    swapped = differences.indices[offsets]
    is_swap = np.isclose(differences.data[offsets].T, [-1, 1], 0, 1e-9).all(axis=1)
    is_same_state = pair_state_index[swapped[0]] == pair_state_index[swapped[1]]
    is_swap &= is_same_state & ~np.isin(swapped, excluded_pairs).any(axis=0)
    pair[candidates[is_swap]], pair[candidates[is_swap] + 1] = swapped[:, is_swap]
    duplicates = np.flatnonzero(entry_counts == 0)
    new_states = pair_state_index[-1] + 1 + np.cumsum(entry_counts > 0)[duplicates]
    state[duplicates] = new_states
    state[duplicates + 1] = new_states
    state = np.where(pair < 0, state, pair_state_index[pair])

    is_shifted = state >= 0
    rows = rows[is_shifted]
    pair = pair[is_shifted]
    state = state[is_shifted]
    sum_states, first_index, sum_index = np.unique(state, return_index=True, return_inverse=True)
    arrays = 1.0 * (pair >= 0), np.maximum(pair, 0), np.arange(len(pair) + 1)
    sums = features[rows] - sparse.csr_array(arrays, (len(pair), pair_count))
    # Two terms may give one state different sums. Only the first is used.
    sum_hashes = sums @ weights[:pair_count]
    is_first_sum = np.isclose(sum_hashes, sum_hashes[first_index][sum_index], 1e-9, 0)
    auxiliary = sum_index + pair_count
    pair = np.where(pair < 0, auxiliary, pair)
    indices = rows[is_first_sum], pair[is_first_sum], auxiliary[is_first_sum], sum_states
    return indices, sums[first_index]
