"""Array types and small sparse helpers that the exact solvers share."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from scipy import sparse

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]
type SparseMatrix = sparse.csr_array[np.float64, tuple[int, int]]


def compute_row_indices(matrix: SparseMatrix) -> IndexArray:
    """Return the row index of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=matrix.indices.dtype), np.diff(matrix.indptr))
