"""One entry of the schema."""

import dataclasses
import pkgutil
from functools import cached_property


class RecordType:
    """Binds a stored tag and stored field names to the class that holds them now.

    Args:
        tag: The name of the class in saved files. It never changes.
        location: Where the class is now, as `module:name`. It is imported on first use.
        stored_names: `attribute="stored name"`, for each field whose two names differ.
    """

    def __init__(self, tag: str, location: str, /, **stored_names: str) -> None:
        self.tag = tag
        self.location = location
        self.stored_names = stored_names

    @cached_property
    def cls(self) -> type:
        cls: type = pkgutil.resolve_name(self.location)
        return cls


def get_saved_attributes(cls: type) -> list[str] | None:
    """The saved fields of a dataclass or a named tuple. None for any other class."""
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        return [field.name for field in fields if field.metadata.get("saved", True)]
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return list(cls._fields)
    return None
