"""Fill-reducing orderings of the normal equations: a band, or nested dissection.

Each state couples a few equations. Where the state graph is about planar, recursive bisection
leaves small separators, and eliminating those last gives a far smaller factor than any band.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from occupax.exact.linalg.arrays import IndexArray, SparseMatrix, compute_row_indices

_MAX_HUB_COUNT = 200
_NARROW_BANDWIDTH = 8
# Costs are in the floating-point operations of a banded factorisation.
_CHEAP_BAND_FLOPS = 1.5e8
_FRONT_OVERHEAD_FLOPS = 2e6
_UPDATE_FLOPS_PER_ENTRY = 50
_MIN_FRONT_SIZE = 64
_LANDMARK_COUNT = 8
_SMOOTHING_ITERATIONS = 6


@dataclass(frozen=True)
class BandOrdering:
    """`band_size` rows that form a band, followed by the hubs: the rows of high degree."""

    order: IndexArray
    band_size: int
    bandwidth: int

    @property
    def flop_count(self) -> float:
        """The estimated cost of one banded Cholesky factorisation, bordered by the hubs."""
        hub_count = float(len(self.order) - self.band_size)
        border_flops = hub_count * (1_000 + 30 * self.bandwidth + 2 * hub_count)
        return self.band_size * (self.bandwidth**2 + border_flops)


@dataclass(frozen=True)
class FrontalOrdering:
    """Contiguous ranges of `order`, the fronts, each of which is eliminated as one dense block."""

    order: IndexArray
    starts: IndexArray
    borders: list[IndexArray]
    """For each front, the later indices into `order` at which it causes fill-in."""
    flop_count: float

    @classmethod
    def from_pattern(
        cls, pattern: SparseMatrix, order: IndexArray, starts: IndexArray
    ) -> "FrontalOrdering":
        """Run the symbolic factorisation of `pattern`."""
        inverse_order = np.argsort(order)
        pattern = pattern[order]
        child_borders: list[list[IndexArray]] = [[] for _ in starts]
        borders = []
        flop_count = 0.0
        for (start, stop), children in zip(pairwise(starts.tolist()), child_borders, strict=False):
            columns = inverse_order[pattern.indices[pattern.indptr[start] : pattern.indptr[stop]]]
            is_nonzero = np.zeros(len(order), bool)
            is_nonzero[np.concatenate([columns, *children])] = True
            border = stop + np.flatnonzero(is_nonzero[stop:])
            borders.append(border)
            if len(border):
                parent = np.searchsorted(starts, border[0], "right") - 1
                child_borders[parent].append(border)
            front_size = stop - start
            border_size = len(border)
            dense_flops = ((front_size + border_size) ** 3 - border_size**3) / 3
            update_flops = _UPDATE_FLOPS_PER_ENTRY * border_size**2
            flop_count += dense_flops + update_flops + _FRONT_OVERHEAD_FLOPS
        return cls(order, starts, borders, flop_count)


def find_band_ordering(pattern: SparseMatrix) -> BandOrdering:
    """Order a symmetric `pattern` by reverse Cuthill-McKee, if that narrows its band."""
    degree = np.diff(pattern.indptr)
    hubs = np.flatnonzero(degree > max(60.0, 8 * degree.mean()))
    hubs = hubs[np.argsort(-degree[hubs])[:_MAX_HUB_COUNT]]
    band_rows = np.delete(np.arange(len(degree)), hubs)
    if len(hubs):
        pattern = pattern[band_rows][:, band_rows]
    rows = compute_row_indices(pattern)
    columns = pattern.indices
    bandwidth = int(np.abs(rows - columns).max(initial=0))
    if bandwidth > _NARROW_BANDWIDTH:
        order = csgraph.reverse_cuthill_mckee(pattern, symmetric_mode=True)
        inverse_order = np.argsort(order)
        reordered_bandwidth = int(np.abs(inverse_order[rows] - inverse_order[columns]).max())
        if reordered_bandwidth < bandwidth:
            band_rows = band_rows[order]
            bandwidth = reordered_bandwidth
    return BandOrdering(np.append(band_rows, hubs), len(band_rows), bandwidth)


def choose_ordering(
    columns: SparseMatrix, pair_state_index: IndexArray, state_count: int
) -> BandOrdering | FrontalOrdering:
    """Return the cheapest ordering of the matrix that couples all equations of each state's pairs.

    Args:
        columns: The transposed constraint matrix, of shape (pairs, equations).
        pair_state_index: The state of each pair, in ascending order.
        state_count: The number of balance equations. They precede the equations of features.
    """
    offsets = columns.indptr[np.flatnonzero(np.diff(pair_state_index, prepend=-1, append=-1))]
    starts = offsets[:-1][np.diff(offsets) > 0]
    size = columns.shape[1]
    max_rows = np.maximum.reduceat(columns.indices, starts)
    min_rows = np.minimum.reduceat(columns.indices, starts)
    band = BandOrdering(np.arange(size), size, int((max_rows - min_rows).max()))
    is_narrow = band.bandwidth <= max(columns.nnz / len(starts), 2 * _NARROW_BANDWIDTH)
    if is_narrow or band.flop_count < _CHEAP_BAND_FLOPS / 10:
        return band
    arrays = np.ones(columns.nnz, bool), columns.indices.copy(), np.append(starts, [columns.nnz])
    incidence = sparse.csr_array(arrays, shape=(len(starts), size))
    incidence.sum_duplicates()
    pattern = incidence.T.tocsr() @ incidence
    band = find_band_ordering(pattern)
    if band.flop_count < _CHEAP_BAND_FLOPS:
        return band
    leading = band
    if state_count < size:
        # Under a horizon each feature couples all stages, so it is best eliminated after them.
        leading = find_band_ordering(pattern[:state_count, :state_count])
    front_size = max(_MIN_FRONT_SIZE, min(leading.bandwidth + size - leading.band_size, 1_000) // 3)
    orders = [(np.r_[leading.order, state_count:size], np.r_[0:size:front_size, size])]
    partitions = _bisect_graph(incidence[:, leading.order[: leading.band_size]])
    orders += [_order_nested_dissection(incidence, partition) for partition in partitions]
    candidates: list[BandOrdering | FrontalOrdering] = [band]
    candidates += [FrontalOrdering.from_pattern(pattern, *order) for order in orders]
    return min(candidates, key=lambda ordering: ordering.flop_count)


def _bisect_graph(incidence: SparseMatrix) -> Iterator[IndexArray]:
    """Yield partitions of the states by recursive bisection, each of shape (2ᵏ, part size).

    `incidence` has shape (states, equations). The two halves of a bisection share few equations.
    """
    state_count = incidence.shape[0]
    graph = sparse.block_array([[None, incidence], [incidence.T, None]], format="csr", dtype=float)
    # Inertial bisection, with the distances from a few remote landmark states as coordinates.
    coordinates = np.zeros((state_count, _LANDMARK_COUNT))
    min_distance = np.full(state_count, np.inf)
    for coordinate in coordinates.T:
        distance = csgraph.dijkstra(graph, indices=min_distance.argmax())[:state_count]
        coordinate[:] = np.nan_to_num(distance, posinf=-state_count)
        min_distance = np.minimum(min_distance, distance)
    degree = np.maximum(incidence @ incidence.sum(axis=0), 1)[:, None]
    for _ in range(_SMOOTHING_ITERATIONS):
        coordinates = incidence @ (incidence.T @ coordinates) / degree
    depth = (state_count // _MIN_FRONT_SIZE // 2).bit_length()
    # Some states are repeated, so that all parts have one size.
    padded_count = -(-state_count >> depth) << depth
    padded_indices = np.linspace(0, state_count - 1, padded_count).round().astype(int)
    partition = padded_indices
    for level in range(depth):
        partition = partition.reshape(1 << level, -1)
        centered = coordinates[partition] - coordinates[partition].mean(axis=1, keepdims=True)
        principal_axis = np.linalg.eigh(centered.mT @ centered)[1][:, :, -1:]
        projection = centered @ principal_axis
        partition = np.take_along_axis(partition, np.argsort(projection[..., 0], kind="stable"), 1)
    yield partition.reshape(1 << depth, -1)
    if incidence.nnz <= 4 * state_count:
        # A tree has no principal axis, but depth-first order keeps its subtrees contiguous.
        tree = csgraph.minimum_spanning_tree(-1.0 * incidence @ incidence.T)
        preorder = csgraph.depth_first_order(tree, 0, directed=False)[0]
        order = np.append(preorder, np.delete(np.arange(state_count), preorder))
        yield order[padded_indices].reshape(1 << depth, -1)


def _order_nested_dissection(
    incidence: SparseMatrix, partition: IndexArray
) -> tuple[IndexArray, IndexArray]:
    """Return the order of the equations, and the start of each front in it.

    An equation follows the smallest subtree of the bisection that contains all of its states.
    """
    state_leaf = np.zeros(incidence.shape[0], int)
    state_leaf[partition] = np.arange(len(partition))[:, None]
    by_equation = incidence.tocsc()
    entry_leaf = np.append(state_leaf[by_equation.indices], 0)
    min_leaf = np.minimum.reduceat(entry_leaf, by_equation.indptr)[:-1]
    max_leaf = np.maximum.reduceat(entry_leaf, by_equation.indptr)[:-1]
    height = np.frexp(min_leaf ^ max_leaf)[1]
    postorder_key = (max_leaf | (1 << height) - 1) * 64 + height
    order = np.lexsort((min_leaf, postorder_key))
    return order, np.flatnonzero(np.diff(postorder_key[order], prepend=-1, append=-1))
