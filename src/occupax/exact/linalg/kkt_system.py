"""The KKT system of one interior-point iteration.

With Θ the inverse of the barrier's Hessian, A the balance equations, Φ the sparse features with
curvature h, and R any dense rows with regularisation δ, it is

    (Θ⁻¹ + Φᵀ diag(h) Φ) dx + Aᵀ dy + Rᵀ du = dual_rhs
    A dx = balance_rhs
    R dx − δ du = dense_rhs

Eliminating dx gives the normal equations, about one for each state. They are factorised if the
fill-in is small. Otherwise conjugate gradients solve them, for as long as that is cheaper.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, pinvh

from occupax.exact.linalg.arrays import FloatArray, IndexArray, SparseMatrix
from occupax.exact.linalg.block_diagonal import BlockDiagonalKKT
from occupax.exact.linalg.cholesky import BandCholesky, Cholesky, MultifrontalCholesky
from occupax.exact.linalg.normal_equations import build_block_batches
from occupax.exact.linalg.ordering import BandOrdering, choose_ordering

Preconditioner = Callable[[FloatArray], FloatArray]

# Costs are in the floating-point operations of a banded factorisation.
_CG_ITERATION_FLOPS = 6e6
_CG_FLOPS_PER_ENTRY = 250
_MIN_CG_ITERATIONS = 30
_MAX_CG_ITERATIONS = 20_000
_PLANAR_FLOP_FACTOR = 2e3
"""A planar graph of n equations costs at most this × n^1.5 to factorise, and CG is slow on it."""
_MAX_REFINEMENT_ITERATIONS = 3


class KKTSolution(NamedTuple):
    """dx, Φ dx, dy and du."""

    step: FloatArray
    feature_steps: FloatArray
    balance_duals: FloatArray
    dense_duals: FloatArray


class KKTSystem:
    """The constructor analyses the sparsity pattern, and `update` takes each iteration's values."""

    def __init__(
        self, balance: SparseMatrix, features: SparseMatrix, pair_state_index: IndexArray
    ) -> None:
        self._state_count, self._pair_count = balance.shape
        self.balance_transpose = balance.T.tocsr()
        self._dense_columns = _find_dense_columns(balance)
        self._blocks = BlockDiagonalKKT(features, pair_state_index, self._dense_columns)
        state_index = self._blocks.variable_state_index
        self._auxiliary_zeros = np.zeros(len(state_index) - len(pair_state_index))
        arrays = balance.data, balance.indices, balance.indptr
        balance = sparse.csr_array(arrays, (self._state_count, len(state_index)))
        rows = sparse.vstack([balance, self._blocks.equations], format="csr")
        by_state = np.argsort(state_index, kind="stable")
        self._sparse_columns = by_state[np.isin(by_state, self._dense_columns, invert=True)]
        """The variables that enter the factor, sorted by state."""
        columns = rows.T.tocsr()[self._sparse_columns]
        ordering = choose_ordering(columns, state_index[self._sparse_columns], self._state_count)
        self._ordering = ordering
        self._order = ordering.order
        self._inverse_order = np.argsort(ordering.order)
        self._rows = rows[self._order]
        self._rows_transpose = self._rows.T.tocsr()
        self._cholesky: Cholesky | None = None
        break_even = ordering.flop_count / (_CG_ITERATION_FLOPS + _CG_FLOPS_PER_ENTRY * rows.nnz)
        self._max_cg_iterations = min(int(break_even), _MAX_CG_ITERATIONS)
        is_planar = ordering.flop_count < _PLANAR_FLOP_FACTOR * rows.shape[0] ** 1.5
        if break_even < _MIN_CG_ITERATIONS or is_planar:
            self._allocate_cholesky()

    @property
    def is_iterative(self) -> bool:
        """Whether it is solved by conjugate gradients, which need a well-conditioned system."""
        return self._cholesky is None

    def update(
        self,
        theta: FloatArray,
        curvature: FloatArray,
        dense_rows: FloatArray,
        dense_regularization: FloatArray,
    ) -> None:
        """Set Θ, h, R and δ, and factorise or build the preconditioner."""
        self._blocks.update(theta, curvature)
        regularization = np.concatenate([np.zeros(self._state_count), self._blocks.regularization])
        self._regularization = np.concatenate([regularization[self._order], dense_regularization])
        padding = np.zeros((len(dense_rows), len(self._auxiliary_zeros)))
        self._dense_rows = np.hstack([dense_rows, padding])
        self._precondition = self._build_jacobi() if self.is_iterative else self._factorize()
        self._warm_start = np.zeros(len(self._regularization))

    def solve_homogeneous(self, dual_rhs: FloatArray, tolerance: float) -> KKTSolution:
        """Solve with `balance_rhs` and `dense_rhs` zero, leaving the warm start unchanged."""
        warm_start = self._warm_start
        self._warm_start = np.zeros(len(warm_start))
        dense_rhs = 0 * warm_start[len(self._order) :]
        solution = self.solve(dual_rhs, np.zeros(self._state_count), dense_rhs, tolerance)
        self._warm_start = warm_start
        return solution

    def solve(
        self, dual_rhs: FloatArray, balance_rhs: FloatArray, dense_rhs: FloatArray, tolerance: float
    ) -> KKTSolution:
        """Solve until the 1-norm of the normal equations' residual is at most `tolerance`."""
        row_count = len(self._order)
        blocks = self._blocks
        row_rhs = np.concatenate([balance_rhs, np.zeros(row_count - self._state_count)])
        row_rhs = np.concatenate([row_rhs[self._order], dense_rhs])
        padded_rhs = np.append(dual_rhs, self._auxiliary_zeros)
        duals = self._warm_start
        if not self.is_iterative:
            duals = self._precondition(self._multiply_rows(blocks.solve(padded_rhs)[0]) - row_rhs)
        step, rank_one_weights = blocks.solve(padded_rhs - self._multiply_rows_transpose(duals))
        if tolerance < np.inf and not self._run_conjugate_gradients(
            step, rank_one_weights, duals, row_rhs, tolerance
        ):
            self._allocate_cholesky()
            self._precondition = self._factorize()
            return self.solve(dual_rhs, balance_rhs, dense_rhs, tolerance)
        equation_duals = duals[self._inverse_order[self._state_count :]]
        return KKTSolution(
            step=step[: self._pair_count],
            feature_steps=blocks.compute_feature_steps(step, rank_one_weights, equation_duals),
            balance_duals=duals[self._inverse_order[: self._state_count]],
            dense_duals=duals[row_count:].copy(),
        )

    def _run_conjugate_gradients(
        self,
        step: FloatArray,
        rank_one_weights: FloatArray,
        duals: FloatArray,
        row_rhs: FloatArray,
        tolerance: float,
    ) -> bool:
        """Update the first three arguments in place. Return False if factorising is cheaper."""
        # SciPy's and JAX's `cg` stop on the 2-norm, so using them would change the results.
        residual = self._multiply_rows(step) - self._regularization * duals - row_rhs
        direction = np.zeros(len(duals))
        previous_rho = 1.0
        for _ in range(
            self._max_cg_iterations if self.is_iterative else _MAX_REFINEMENT_ITERATIONS
        ):
            if np.abs(residual).sum() <= tolerance:
                return True
            preconditioned = self._precondition(residual)
            rho = float(preconditioned @ residual)
            direction = preconditioned + (rho / previous_rho) * direction
            previous_rho = rho
            step_change, weight_change = self._blocks.solve(
                self._multiply_rows_transpose(direction)
            )
            image = self._multiply_rows(step_change) + self._regularization * direction
            curvature = float(direction @ image)
            if not (rho > 0 and curvature > 0):
                return True
            alpha = rho / curvature
            duals += alpha * direction
            step -= alpha * step_change
            rank_one_weights -= alpha * weight_change
            residual -= alpha * image
        # A factor that costs more than the maximum number of iterations would hardly fit in memory.
        return not self.is_iterative or self._max_cg_iterations == _MAX_CG_ITERATIONS

    def _multiply_rows(self, step: FloatArray) -> FloatArray:
        image: FloatArray = self._rows @ step
        return np.concatenate([image, self._dense_rows @ step]) if len(self._dense_rows) else image

    def _multiply_rows_transpose(self, duals: FloatArray) -> FloatArray:
        row_count = self._rows.shape[0]
        image: FloatArray = self._rows_transpose @ duals[:row_count]
        return image + duals[row_count:] @ self._dense_rows if len(self._dense_rows) else image

    def _allocate_cholesky(self) -> None:
        ordering = self._ordering
        state_index = self._blocks.variable_state_index[self._sparse_columns]
        columns = self._rows_transpose[self._sparse_columns]
        if isinstance(ordering, BandOrdering):
            batches = build_block_batches(columns[:, : ordering.band_size], state_index)
            self._cholesky = BandCholesky(batches, ordering.band_size, ordering.bandwidth)
        else:
            batches = build_block_batches(columns, state_index)
            self._cholesky = MultifrontalCholesky(batches, ordering)

    def _build_jacobi(self) -> Preconditioner:
        """Return the Jacobi preconditioner, with one block for all the dense rows."""
        row_count = self._rows.shape[0]
        diagonal = self._blocks.compute_schur_diagonal(self._rows)
        scale = 1 / (diagonal + self._regularization[:row_count])
        if not len(self._dense_rows):
            return lambda rhs: scale * rhs
        dense_block = self._dense_rows @ self._blocks.solve(self._dense_rows)[0].T
        dense_block += np.diag(self._regularization[row_count:])
        equilibration = np.sqrt(np.outer(np.diag(dense_block), np.diag(dense_block)))
        inverse = pinvh(dense_block / equilibration) / equilibration
        return lambda rhs: np.concatenate([scale * rhs[:row_count], inverse @ rhs[row_count:]])

    def _factorize(self) -> Preconditioner:
        assert self._cholesky is not None
        size = self._cholesky.size
        dense_columns = self._dense_columns
        theta = self._blocks.theta.copy()
        theta[dense_columns] = 0
        inverse_factors = self._blocks.gather_inverse_factors(theta, self._sparse_columns)
        self._cholesky.factorize(inverse_factors, self._regularization[:size])
        solve_sparse = self._cholesky.solve
        border_row_count = len(self._regularization) - size
        if not border_row_count + len(dense_columns):
            return solve_sparse

        # Hubs, dense rows and dense columns would fill the factor, so they border it instead.
        rows = self._rows
        dense_rows = self._dense_rows
        has_hubs = size < rows.shape[0]
        border_rows = np.vstack([rows[size:].toarray(), dense_rows]) if has_hubs else dense_rows
        scaled_rows = self._blocks.solve(border_rows, theta)[0].T
        columns = np.vstack([rows @ scaled_rows, dense_rows @ scaled_rows])
        border = columns[:size]
        corner = columns[size:] + np.diag(self._regularization[size:])
        if len(dense_columns):
            columns = np.vstack(
                [self._rows_transpose[dense_columns].toarray().T, dense_rows[:, dense_columns]]
            )
            border = np.hstack([border, columns[:size]])
            coupling = columns[size:]
            column_block = np.diag(-1 / self._blocks.theta[dense_columns])
            corner = np.block([[corner, coupling], [coupling.T, column_block]])
        solved_border = solve_sparse(border)
        corner[np.diag_indices(len(corner))] *= 1 + 1e-15
        schur_lu, pivots, _ = lapack.dgetrf(corner - border.T @ solved_border)

        def solve_bordered(rhs: FloatArray) -> FloatArray:
            leading = solve_sparse(rhs[:size])
            schur_rhs = (
                np.concatenate([rhs[size:], np.zeros(len(dense_columns))]) - leading @ border
            )
            trailing = lapack.dgetrs(schur_lu, pivots, schur_rhs)[0]
            return np.concatenate([leading - solved_border @ trailing, trailing[:border_row_count]])

        return solve_bordered


def _find_dense_columns(balance: SparseMatrix) -> IndexArray:
    """Return the few pairs with very many next states, such as a restart from a uniform start."""
    entry_counts = np.bincount(balance.indices, minlength=balance.shape[1])
    columns = np.flatnonzero(entry_counts > max(60.0, 10 * entry_counts.mean()))
    return columns if len(columns) <= 50 else columns[:0]
