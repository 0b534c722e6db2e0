"""How a module of this package declares a migration step."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from occupax._support.errors import InputError

Fields = dict[str, Any]
MigrationStep = Callable[[Fields], None]

MIGRATION_STEPS: defaultdict[tuple[int, str | None], list[MigrationStep]] = defaultdict(list)


class ObjectiveChangedError(InputError):
    """The utility's definition has changed since the run, so the run's estimates are invalid."""


def register_migration(tag: str, *, from_version: int) -> Callable[[MigrationStep], MigrationStep]:
    """Register a function that edits, in place, the fields of each record with this tag.

    Args:
        tag: The record's tag in the schema.
        from_version: The format version that the function reads. It produces the next one.

    Returns:
        A decorator. The function gets a dict from stored field names to stored trees, in which
        nested records are migrated already.

    Example:
        @register_migration("nvrpg_state", from_version=1)
        def add_saturation_count(fields: Fields) -> None:
            fields.setdefault("saturated", FROM_TEMPLATE)
    """

    def register_step(step: MigrationStep) -> MigrationStep:
        MIGRATION_STEPS[from_version, tag].append(step)
        return step

    return register_step
