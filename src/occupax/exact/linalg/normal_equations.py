"""Assembles the normal equations as a sum of small dense products, one for each state.

The sparsity pattern is fixed, so the destination of each product's entries is computed once. That
is several times faster than a sparse matrix product at every iteration.
"""

from dataclasses import dataclass

import numpy as np

from occupax.exact.linalg.arrays import FloatArray, IndexArray, SparseMatrix, compute_row_indices

_MAX_BATCH_ENTRIES = 1 << 15
"""Small enough for a batch to stay in the CPU cache."""


@dataclass(frozen=True)
class BlockBatch:
    """The dense blocks of some states, padded to one shape. In `pairs` and `rows`, -1 pads."""

    pairs: IndexArray
    rows: IndexArray
    entries: FloatArray
    """Shape (states, pairs, rows)."""

    def compute_products(self, inverse_factors: FloatArray) -> FloatArray:
        """Return each entriesᵀ (diag(θ) + u vᵀ) entries. `inverse_factors` is [θ] or [θ, u, v]."""
        theta, *rank_one_factors = inverse_factors.take(self.pairs, axis=1)
        if not rank_one_factors:
            return np.asarray(self.entries.mT @ (self.entries * theta[..., None]))
        inverse = np.einsum("si,sj->sij", *rank_one_factors)
        inverse.reshape(len(inverse), -1)[:, :: inverse.shape[1] + 1] += theta
        return np.asarray(self.entries.mT @ (inverse @ self.entries))


def build_block_batches(columns: SparseMatrix, pair_state_index: IndexArray) -> list[BlockBatch]:
    """Split `columns`, of shape (pairs, rows) with each state's pairs adjacent, into blocks."""
    pair_offsets = np.flatnonzero(np.diff(pair_state_index, prepend=-1, append=-1))
    pair_counts = np.diff(pair_offsets)
    pair_block = np.repeat(np.arange(len(pair_counts)), pair_counts)
    pair_slot = np.arange(len(pair_state_index)) - pair_offsets[pair_block]
    entry_pair = compute_row_indices(columns)
    # A key identifies one row of one block.
    keys, entry_key = np.unique(
        pair_block[entry_pair] * columns.shape[1] + columns.indices, return_inverse=True
    )
    key_block, key_row = np.divmod(keys, columns.shape[1])
    row_counts = np.bincount(key_block, minlength=len(pair_counts))
    key_slot = np.arange(len(keys)) - (np.cumsum(row_counts) - row_counts)[key_block]
    shape_classes = _classify_sizes(row_counts) * 64 + _classify_sizes(pair_counts)
    batches = []
    for shape_class in np.unique(shape_classes):
        block_mask = shape_classes == shape_class
        pair_mask = block_mask[pair_block]
        key_mask = block_mask[key_block]
        entry_mask = pair_mask[entry_pair]
        index_in_class = np.cumsum(block_mask) - 1
        pairs = np.full((int(block_mask.sum()), int(pair_counts[block_mask].max())), -1)
        rows = np.full((len(pairs), max(int(row_counts[block_mask].max()), 1)), -1)
        flat_index = index_in_class[pair_block] * pairs.shape[1] + pair_slot
        pairs.ravel()[flat_index[pair_mask]] = np.flatnonzero(pair_mask)
        rows[index_in_class[key_block[key_mask]], key_slot[key_mask]] = key_row[key_mask]
        entries = np.zeros((*pairs.shape, rows.shape[1]))
        flat_index = (flat_index[entry_pair] * rows.shape[1] + key_slot[entry_key])[entry_mask]
        entries.ravel()[flat_index] = columns.data[entry_mask]
        batch_size = max(_MAX_BATCH_ENTRIES // max(entries[0].size, rows.shape[1] ** 2), 1)
        for start in range(0, len(rows), batch_size):
            blocks = slice(start, start + batch_size)
            batches.append(BlockBatch(pairs[blocks], rows[blocks], entries[blocks]))
    return batches


def _classify_sizes(sizes: IndexArray) -> IndexArray:
    """Return class 0 for sizes up to 1.5 times the median, and one more for each doubling."""
    base_size = max(1.5 * float(np.median(sizes)), 1.0)
    return np.asarray(np.ceil(np.log2(np.maximum(sizes / base_size, 1))), np.int64)
