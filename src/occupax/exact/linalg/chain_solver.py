"""Solves linear systems in I − P, for the transition matrix P of one Markov chain."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import splu

from occupax.exact.linalg.arrays import FloatArray, IndexArray, SparseMatrix, compute_row_indices
from occupax.exact.linalg.ordering import find_band_ordering

Factorization = Callable[[FloatArray, bool], FloatArray]
"""Maps (rhs, is_transposed) to the solution for I − P, or for its transpose."""

MAX_LU_BANDWIDTH = 48
MAX_DENSE_STATES = 150
# A sparse factorisation costs at least as much as the minimum number of BiCGSTAB iterations.
_MIN_BICGSTAB_ITERATIONS = 80
_MAX_BICGSTAB_ITERATIONS = 10_000


@dataclass
class LinearSolverHints:
    """The choice of linear solver, cached across the chains of one model."""

    break_even_iterations: int | None = None
    """The number of BiCGSTAB iterations that cost as much as a factorisation."""
    should_factorize: bool = False


class ChainSolver:
    """Uses LU for a banded or small chain, and else BiCGSTAB until sparse LU would cost less."""

    def __init__(
        self, transition: "SparseMatrix | FloatArray", hints: LinearSolverHints | None = None
    ) -> None:
        self._hints = hints or LinearSolverHints()
        self.factorization: Factorization | None = None
        if isinstance(transition, np.ndarray):
            self.factorization = _factorize_dense(transition)
            return
        self._transition = transition
        size = transition.shape[0]
        diagonal_offsets = compute_row_indices(transition) - transition.indices
        lower = int(diagonal_offsets.max(initial=0))
        upper = -int(diagonal_offsets.min(initial=0))
        if lower + upper <= 2 * MAX_LU_BANDWIDTH and size * lower < 1e7:
            self.factorization = _factorize_banded(transition, diagonal_offsets, lower, upper)
        elif size <= MAX_DENSE_STATES:
            self.factorization = _factorize_dense(transition.toarray())
        elif lower == 0 or transition.nnz <= 1.5 * size or self._hints.should_factorize:
            self.factorization = _factorize_sparse(transition, reorder=lower > 0)

    def solve_values(self, reward: FloatArray, rtol: float = 0.0) -> FloatArray:
        """Return (I − P)⁻¹ reward. An iterative solve stops at the relative residual `rtol`."""
        return self._solve(reward, False, rtol)

    def solve_visits(self, start: FloatArray, rtol: float = 0.0) -> FloatArray:
        """Return (I − Pᵀ)⁻¹ start. An iterative solve stops at the relative residual `rtol`."""
        return self._solve(start, True, rtol)

    def _solve(self, rhs: FloatArray, is_transposed: bool, rtol: float) -> FloatArray:
        if self.factorization is None:
            transition = self._transition.T if is_transposed else self._transition
            with np.errstate(all="ignore"):
                solution = self._run_bicgstab(transition, rhs, rtol)
            if solution is not None:
                return solution
            self.factorization = _factorize_sparse(self._transition, reorder=True)
        return self.factorization(rhs, is_transposed)

    def _run_bicgstab(
        self, transition: SparseMatrix, rhs: FloatArray, rtol: float
    ) -> FloatArray | None:
        """Return the solution, or None if it is inaccurate or a factorisation is cheaper."""
        # SciPy's BiCGSTAB takes `rhs` as the shadow residual, and breaks down on a one-hot `rhs`.
        shadow = np.random.default_rng(0).random(len(rhs))
        solution = np.zeros(len(rhs))
        residual = rhs.copy()
        direction = residual.copy()
        previous_rho = shadow @ residual
        tolerance = (rtol + 1e-14) * np.linalg.norm(rhs)
        iteration = 0
        while residual @ residual > tolerance**2:
            iteration += 1
            if iteration > _MIN_BICGSTAB_ITERATIONS and iteration > self._estimate_break_even():
                self._hints.should_factorize = True
                return None
            direction_image = direction - transition @ direction
            alpha = previous_rho / (shadow @ direction_image)
            residual -= alpha * direction_image
            residual_image = residual - transition @ residual
            omega = (residual_image @ residual) / (residual_image @ residual_image or 1.0)
            solution += alpha * direction + omega * residual
            residual -= omega * residual_image
            rho = shadow @ residual
            direction -= omega * direction_image
            direction *= rho / previous_rho * alpha / omega
            direction += residual
            previous_rho = rho
        error = np.linalg.norm(rhs - solution + transition @ solution)
        return solution if error <= 10 * tolerance + 1e-14 * np.linalg.norm(solution) else None

    def _estimate_break_even(self) -> int:
        """Return the number of BiCGSTAB iterations that cost as much as a sparse factorisation."""
        if self._hints.break_even_iterations is None:
            ordering = find_band_ordering((self._transition + self._transition.T).tocsr())
            size = self._transition.shape[0]
            # A sparse factor ends in a dense block whose size is about the bandwidth.
            iterations = _MIN_BICGSTAB_ITERATIONS + ordering.bandwidth**3 // (5 * size)
            self._hints.break_even_iterations = min(iterations, size, _MAX_BICGSTAB_ITERATIONS)
        return self._hints.break_even_iterations


def _factorize_dense(transition: FloatArray) -> Factorization:
    matrix = -transition
    matrix.ravel()[:: len(matrix) + 1] += 1
    # The transpose needs no pivoting, so unreachable states get exact zeros.
    lu, pivots, _ = lapack.dgetrf(matrix.T, overwrite_a=True)
    return lambda rhs, is_transposed: lapack.dgetrs(lu, pivots, rhs, int(not is_transposed))[0]


def _factorize_banded(
    transition: SparseMatrix, diagonal_offsets: IndexArray, lower: int, upper: int
) -> Factorization:
    """`lower` and `upper` are the bandwidths, and `diagonal_offsets` each entry's row − column."""
    size = transition.shape[0]
    height = 2 * lower + upper + 1
    offsets = transition.indices.astype(np.int64) * height + (diagonal_offsets + (lower + upper))
    band = np.bincount(offsets, -transition.data, size * height).astype(float, copy=False)
    band[lower + upper :: height] += 1
    lu, pivots, _ = lapack.dgbtrf(band.reshape(size, height).T, lower, upper, overwrite_ab=True)
    return lambda rhs, is_transposed: lapack.dgbtrs(
        lu, lower, upper, rhs, pivots, trans=int(is_transposed)
    )[0]


def _factorize_sparse(transition: SparseMatrix, reorder: bool) -> Factorization:
    size = transition.shape[0]
    columns = (sparse.eye_array(size, format="csr") - transition).T
    ordering = "NATURAL"
    if reorder:
        # Minimum degree is quadratic in the degree of a hub, such as a state that all reset to.
        max_degree = int(max(np.diff(columns.indptr).max(), np.bincount(columns.indices).max()))
        ordering = "COLAMD" if max_degree**2 > 1_000 * size else "MMD_AT_PLUS_A"
    options = {"SymmetricMode": True}
    lu = splu(columns, ordering, diag_pivot_thresh=0, relax=1, panel_size=2, options=options)
    return lambda rhs, is_transposed: lu.solve(rhs, "N" if is_transposed else "T")
