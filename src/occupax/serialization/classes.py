"""The user's classes that a saved run may name. A name in a file never causes an import."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from occupax._support.errors import InputError
from occupax.policies.base import PolicyArchitecture
from occupax.serialization.schema import get_location, map_stored_names


def _is_record_class(candidate: Any) -> bool:
    return isinstance(candidate, type) and map_stored_names(candidate) is not None


def iterate_subclasses(cls: type) -> Iterator[type]:
    child: type
    for child in cls.__subclasses__():
        yield child
        yield from iterate_subclasses(child)


def find_architecture_class(location: str) -> type | None:
    """A policy architecture that the program has defined: all that a result may name."""
    classes = filter(_is_record_class, iterate_subclasses(PolicyArchitecture))
    return {get_location(cls): cls for cls in classes}.get(location)


def find_imported_class(location: str) -> type | None:
    """Any dataclass or named tuple that is imported already: algorithms define their own."""
    module, _, path = location.partition(":")
    target: Any = sys.modules.get(module)
    for name in path.split("."):
        target = getattr(target, "__dict__", {}).get(name)
    return target if _is_record_class(target) else find_architecture_class(location)


@dataclass(frozen=True)
class MissingArchitecture(PolicyArchitecture):
    """The placeholder for a policy architecture that is made of the user's code."""

    name: str

    def init(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"This policy needs your own code ({self.name}), which a saved run does not hold. "
            "Pass the object that learn was given: ox.load(folder, policy=...)."
        )

    apply = init
