"""The tags and field names under which occupax's classes are stored.

To move or rename a class, update its `location`. To rename a field, map the new attribute to the
old stored name. Neither changes a saved file. Adding or removing a field does, and needs a step in
`migrations`.
"""

from occupax.serialization.schema import (
    algorithms,
    checkpoints,
    distributions,
    environments,
    model_based,
    objectives,
    results,
    training,
)
from occupax.serialization.schema.record_type import RecordType, get_saved_attributes

FORMAT_VERSION = 2

_TABLES = (
    algorithms,
    checkpoints,
    distributions,
    environments,
    model_based,
    objectives,
    results,
    training,
)
RECORD_TYPES = tuple(record_type for table in _TABLES for record_type in table.RECORD_TYPES)
BY_TAG = {record_type.tag: record_type for record_type in RECORD_TYPES}
_BY_LOCATION = {record_type.location: record_type for record_type in RECORD_TYPES}


def get_location(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_builtin(location: str) -> bool:
    """Whether the class at `location` is part of occupax."""
    return location.startswith("occupax.")


def find_record_type(cls: type) -> RecordType | None:
    """The entry of a built-in class or, for a user's class, of its nearest base that has one."""
    candidates = [cls] if is_builtin(get_location(cls)) else cls.__mro__
    entries = (_BY_LOCATION.get(get_location(candidate)) for candidate in candidates)
    return next(filter(None, entries), None)


def map_stored_names(cls: type) -> dict[str, str] | None:
    """The attribute for each stored field name. None if `cls` is not stored field by field."""
    attributes = get_saved_attributes(cls)
    if attributes is None:
        return None
    record_type = find_record_type(cls)
    stored_names = record_type.stored_names if record_type else {}
    return {stored_names.get(attribute, attribute): attribute for attribute in attributes}
