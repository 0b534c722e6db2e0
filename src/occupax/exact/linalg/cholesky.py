"""Banded and multifrontal Cholesky factorisations of matrices with one fixed block pattern."""

from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack

from occupax.exact.linalg.arrays import FloatArray, IndexArray
from occupax.exact.linalg.normal_equations import BlockBatch
from occupax.exact.linalg.ordering import FrontalOrdering

# Rounding can make a matrix indefinite. These relative shifts of the diagonal are tried in order.
_DIAGONAL_SHIFTS = (1e-15, 1e-12, 1e-9, 1e-6, 1e-3)
_ROW_CHUNK_SIZE = 128


class Cholesky(ABC):
    """Assembles the lower triangle in a buffer of `entry_count` floats, and factorises in place."""

    def __init__(self, batches: list[BlockBatch], size: int, entry_count: int) -> None:
        self.size = size
        self._buffer = np.zeros(entry_count)
        self._diagonal_offsets = self._compute_offsets(np.arange(size), np.arange(size))
        self._batches = []
        for batch in batches:
            block_size = batch.rows.shape[1]
            first, second = np.nonzero(np.tri(block_size, dtype=bool).T)
            rows = batch.rows[:, second].ravel()
            # Padding holds zeros, which may be added at any offset.
            columns = batch.rows[:, first].ravel() * (rows >= 0)
            offsets = self._compute_offsets(np.maximum(rows, 0), columns)
            self._batches.append((batch, first * block_size + second, offsets))

    def factorize(self, inverse_factors: FloatArray, diagonal: FloatArray) -> None:
        """Factorise the sum of `BlockBatch.compute_products`, plus diag(`diagonal`)."""
        buffer = self._buffer
        for shift in _DIAGONAL_SHIFTS:
            buffer.fill(0)
            for batch, triangle, offsets in self._batches:
                products = batch.compute_products(inverse_factors)
                entries = products.reshape(len(products), -1).take(triangle, 1)
                np.add.at(buffer, offsets, entries.ravel())
            pivots = buffer[self._diagonal_offsets] + diagonal
            # A large pivot drops a row that cancelled to zero.
            buffer[self._diagonal_offsets] = np.where(pivots > 0, pivots * (1 + shift), 1e100)
            if self._factorize_buffer():
                return
        raise LinAlgError("the normal equations are not positive definite")

    @abstractmethod
    def solve(self, rhs: FloatArray) -> FloatArray: ...

    @abstractmethod
    def _compute_offsets(self, rows: IndexArray, columns: IndexArray) -> IndexArray:
        """Return the index in the buffer of each entry of the lower triangle."""

    @abstractmethod
    def _factorize_buffer(self) -> bool:
        """Factorise in place, and return whether the matrix was positive definite."""


class BandCholesky(Cholesky):
    def __init__(self, batches: list[BlockBatch], size: int, bandwidth: int) -> None:
        self._bandwidth = bandwidth
        super().__init__(batches, size, size * (bandwidth + 1))
        self._band = self._buffer.reshape(size, -1).T

    def _compute_offsets(self, rows: IndexArray, columns: IndexArray) -> IndexArray:
        return columns * self._bandwidth + rows

    def _factorize_buffer(self) -> bool:
        return not lapack.dpbtrf(self._band, lower=True, overwrite_ab=True)[1]

    def solve(self, rhs: FloatArray) -> FloatArray:
        return np.asarray(lapack.dpbtrs(self._band, rhs, lower=True)[0])


class MultifrontalCholesky(Cholesky):
    """Each front factorises a dense panel of columns, and passes an update matrix to its parent."""

    def __init__(self, batches: list[BlockBatch], ordering: FrontalOrdering) -> None:
        self._front_sizes = np.diff(ordering.starts)
        self._column_front = np.repeat(np.arange(len(self._front_sizes)), self._front_sizes)
        size = len(self._column_front)
        pivot_slices = [slice(*bounds) for bounds in pairwise(ordering.starts.tolist())]
        fronts = list(zip(pivot_slices, ordering.borders, strict=True))
        front_rows = [np.r_[pivots, border] for pivots, border in fronts]
        heights = np.array([len(rows) for rows in front_rows])
        self._row_keys = np.concatenate(
            [front * size + rows for front, rows in enumerate(front_rows)]
        )
        offsets = np.append(0, np.cumsum(heights * self._front_sizes))
        self._base_offsets = (
            offsets[:-1] - ordering.starts[:-1] - (np.cumsum(heights) - heights) * self._front_sizes
        )
        super().__init__(batches, size, offsets[-1])
        self._fronts = []
        self._parents = []
        for front, (pivots, border) in enumerate(fronts):
            panel = self._buffer[offsets[front] : offsets[front + 1]].reshape(heights[front], -1)
            pivot_block, border_block = np.hsplit(panel.T, panel.shape[1:])
            self._fronts.append((pivots, border, panel, pivot_block, border_block))
            parent = self._column_front[border[0]] if len(border) else front
            self._parents.append((parent, np.searchsorted(front_rows[parent], border)))

    def _compute_offsets(self, rows: IndexArray, columns: IndexArray) -> IndexArray:
        front = self._column_front[columns]
        row = np.searchsorted(self._row_keys, front * len(self._column_front) + rows)
        return np.asarray(self._base_offsets[front] + row * self._front_sizes[front] + columns)

    def _factorize_buffer(self) -> bool:
        pending_updates: list[list[tuple[IndexArray, FloatArray]]] = [[] for _ in self._fronts]
        for front, (_, border, panel, pivot_block, border_block) in enumerate(self._fronts):
            update_matrix = np.zeros((len(border),) * 2)
            pivot_count = len(pivot_block)
            while pending_updates[front]:
                rows, child_update = pending_updates[front].pop()
                split = np.searchsorted(rows, pivot_count)
                _extend_add(panel, rows, child_update[:, :split])
                _extend_add(update_matrix, rows[split:] - pivot_count, child_update[split:, split:])
            if lapack.dpotrf(pivot_block, clean=False, overwrite_a=True)[1]:
                return False
            if len(border):
                blas.dtrsm(1.0, pivot_block, border_block, trans_a=1, overwrite_b=True)
                blas.dsyrk(-1.0, border_block, 1.0, update_matrix.T, trans=1, overwrite_c=True)
                parent, rows = self._parents[front]
                pending_updates[parent].append((rows, update_matrix))
        return True

    def solve(self, rhs: FloatArray) -> FloatArray:
        solution = rhs.copy()
        for pivots, border, _, pivot_block, border_block in self._fronts:
            forward = lapack.dtrtrs(pivot_block, solution[pivots], trans=1)[0]
            solution[pivots] = forward
            solution[border] -= border_block.T @ forward
        for pivots, border, _, pivot_block, border_block in reversed(self._fronts):
            reduced_rhs = solution[pivots] - border_block @ solution[border]
            solution[pivots] = lapack.dtrtrs(pivot_block, reduced_rhs)[0]
        return solution


def _extend_add(target: FloatArray, rows: IndexArray, block: FloatArray) -> None:
    """Add `block` to the first columns of target[rows, rows], at least in the lower triangle."""
    for start in range(0, len(rows), _ROW_CHUNK_SIZE):
        chunk = block[start : start + _ROW_CHUNK_SIZE, : start + _ROW_CHUNK_SIZE]
        offsets = rows[start : start + len(chunk), None] * target.shape[1] + rows[: chunk.shape[1]]
        np.add.at(target.ravel(), offsets.ravel(), chunk.ravel())
