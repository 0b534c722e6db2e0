"""An open-addressing hash table that gives each inserted grid cell a bin of its own.

Cells are inserted on the host and looked up in compiled code. A cell is identified by its initial
slot and a 32-bit fingerprint, and collisions are resolved by double hashing.
"""

import jax
import jax.numpy as jnp
import numpy as np

from occupax.pytrees import Array, get_namespace, pytree, take_rows

MAX_LOAD_FACTOR = 7 / 8
_EMPTY = 0


def compute_fingerprints(cells: Array) -> Array:
    """A nonzero uint32 for each row of integers, independent of its initial slot."""
    xp = get_namespace(cells)
    multipliers = np.random.default_rng(1).integers(2**32, size=cells.shape[-1], dtype=np.uint32)
    # The offset keeps the all-zero cell, which is common, from being a special case.
    terms = (cells.astype(np.uint32) + np.uint32(1)) * (multipliers | 1)
    return xp.maximum(terms.sum(axis=-1, dtype=np.uint32), 1)


@pytree
class HashTable:
    fingerprints: Array
    """The fingerprint in each slot, or 0. The length is a power of two."""
    is_full: Array
    """Whether insertion has reached `MAX_LOAD_FACTOR`, so that cells may share a slot."""

    @classmethod
    def init(cls, slot_count: int) -> "HashTable":
        return cls(np.zeros(slot_count, np.uint32), np.asarray(False))

    def insert_keys(self, slots: Array, fingerprints: Array) -> "HashTable":
        """A table that also holds these keys, up to capacity. Earlier keys keep their slots."""
        table = np.array(self.fingerprints)
        capacity = int(MAX_LOAD_FACTOR * len(table))
        while len(slots) and (free_count := capacity - np.count_nonzero(table)):
            claims = np.flatnonzero(table[slots] == _EMPTY)[:free_count]
            table[slots[claims]] = fingerprints[claims]
            is_pending = table[slots] != fingerprints
            slots = slots[is_pending]
            fingerprints = fingerprints[is_pending]
            # A key may pass only occupied slots, since a lookup stops at the first empty one.
            slots = np.where(table[slots] == _EMPTY, slots, self._probe_next(slots, fingerprints))
        return HashTable(table, np.asarray(np.count_nonzero(table) == capacity))

    def find_slots(self, initial_slots: Array, fingerprints: Array) -> Array:
        """Each key's slot. An absent key gets an empty one, or its initial one if `is_full`."""

        def is_collision(slots: Array) -> Array:
            stored = take_rows(self.fingerprints, slots)
            return (stored != _EMPTY) & (stored != fingerprints)

        slots = jax.lax.while_loop(
            lambda slots: is_collision(slots).any(),
            lambda slots: jnp.where(
                is_collision(slots), self._probe_next(slots, fingerprints), slots
            ),
            initial_slots,
        )
        # Spreading absent keys over all slots merges fewer than the last empty slots would.
        is_absent = take_rows(self.fingerprints, slots) == _EMPTY
        return jnp.where(is_absent & self.is_full, initial_slots, slots)

    def _probe_next(self, slots: Array, fingerprints: Array) -> Array:
        # An odd stride visits every slot.
        strides = (fingerprints >> 16).astype(np.int32) | 1
        return (slots + strides) % len(self.fingerprints)
