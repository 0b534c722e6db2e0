"""What a checkpoint records about its problem."""

from occupax.serialization.schema.record_type import RecordType

RECORD_TYPES = (RecordType("identity", "occupax.api.identity:Identity"),)
