"""Stored trees: objects in a form that depends on no class of occupax.

A stored tree nests lists, tuples, dicts, plain values, arrays, labels, `Record` and `Code`.
Deserializing one runs no code that it names: the fields of a class are filled without calling its
constructor. A function is never stored. It is taken from the same position in a template, which
is an object that the caller has built.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import numpy as np

from occupax._support.errors import OccupaxError
from occupax.core.env_spaces import Labels
from occupax.pytrees import PyTree
from occupax.serialization import schema

PLAIN_TYPES = (str, int, float, bool, type(None))
ARRAY_TYPES = (np.ndarray, np.generic, jax.Array)
ClassFinder = Callable[[str], type | None]


class SchemaError(ValueError):
    """A stored record does not have the tag or the fields that this version expects."""


class Marker(enum.Enum):
    ABSENT = enum.auto()
    FROM_TEMPLATE = enum.auto()


FROM_TEMPLATE = Marker.FROM_TEMPLATE
"""In a migration, the value that a new run of the same problem has at this position."""


@dataclass
class Record:
    """A dataclass or a named tuple.

    Attributes:
        tag: The tag of its class or, for a user's class, of the nearest base that has one.
        fields: Its values, by stored name.
        user_class: `module:name` for a class that is not part of occupax.
    """

    tag: str | None
    fields: dict[str, Any]
    user_class: str | None = None


@dataclass
class Code:
    """An object that cannot be stored, such as a function. Of a pytree, the leaves are stored."""

    name: str
    leaves: list[Any] | None = None


def serialize(node: PyTree) -> PyTree:
    """The stored tree of `node`. It shares its arrays with `node`."""
    cls = type(node)
    if cls in PLAIN_TYPES or isinstance(node, (*ARRAY_TYPES, Labels)):
        return node
    if cls in (list, tuple):
        return cls(map(serialize, node))
    if cls is dict:
        return {key: serialize(value) for key, value in node.items()}
    if (attributes := schema.map_stored_names(cls)) is not None:
        fields = {name: serialize(getattr(node, key)) for name, key in attributes.items()}
        location = schema.get_location(cls)
        return Record(_get_tag(cls), fields, None if schema.is_builtin(location) else location)
    leaves = jax.tree.leaves(node)
    is_leaf = len(leaves) == 1 and leaves[0] is node
    return Code(_get_code_name(cls), None if is_leaf else serialize(leaves))


def _get_tag(cls: type) -> str | None:
    record_type = schema.find_record_type(cls)
    if record_type is None and schema.is_builtin(location := schema.get_location(cls)):
        raise OccupaxError(f"{location} cannot be saved: it has no tag in {schema.__name__}.")
    return record_type.tag if record_type else None


def _get_code_name(cls: type) -> str:
    location = schema.get_location(cls)
    return str(_get_tag(cls)) if schema.is_builtin(location) else location


def get_children(node: PyTree) -> list[PyTree]:
    if isinstance(node, Record):
        return list(node.fields.values())
    if isinstance(node, Code):
        return node.leaves or []
    if isinstance(node, dict):
        return list(node.values())
    return list(node) if isinstance(node, list | tuple) else []


def iterate_nodes(node: PyTree) -> Iterator[PyTree]:
    """Every node of a stored tree, children before their parent."""
    for child in get_children(node):
        yield from iterate_nodes(child)
    yield node


def strip_module(location: str) -> str:
    """Libraries move their classes between private modules, so only the name is compared."""
    return location.rpartition(":")[2]


@dataclass
class Deserializer:
    find_user_class: ClassFinder
    missing_names: list[str] = field(default_factory=list)
    """The user's functions and classes that were not found. Each is deserialized as None."""

    def deserialize(self, node: PyTree, template: PyTree = Marker.ABSENT) -> PyTree:
        match node:
            case Record():
                return self._build_instance(node, template)
            case Code():
                return self._restore_code(node, template)
            case list() | tuple():
                return type(node)(self._deserialize_sequence(node, template))
            case dict():
                templates = template if isinstance(template, dict) else {}
                return {
                    key: self.deserialize(value, templates.get(key, Marker.ABSENT))
                    for key, value in node.items()
                }
            case Marker():
                if template is Marker.ABSENT:
                    raise SchemaError("a migrated field has no initial value")
                return template
        return node

    def _deserialize_sequence(self, nodes: Any, template: PyTree) -> list[PyTree]:
        matches = isinstance(template, list | tuple) and len(template) == len(nodes)
        templates = template if matches else [Marker.ABSENT] * len(nodes)
        return list(map(self.deserialize, nodes, templates))

    def _restore_code(self, code: Code, template: PyTree) -> Any:
        record_type = schema.BY_TAG.get(code.name)
        expected_name = strip_module(record_type.location if record_type else code.name)
        if template is Marker.ABSENT or type(template).__qualname__ != expected_name:
            self.missing_names.append(code.name)
            return None
        if code.leaves is None:
            return template
        leaves, structure = jax.tree.flatten(template)
        return jax.tree.unflatten(structure, self._deserialize_sequence(code.leaves, leaves))

    def _find_class(self, record: Record, template: PyTree) -> type | None:
        if record.user_class is None:
            if record.tag not in schema.BY_TAG:
                raise SchemaError(f"the tag {record.tag!r} is unknown")
            return cast(type, schema.BY_TAG[record.tag].cls)
        if type(template).__qualname__ == strip_module(record.user_class):
            return type(template)
        if (cls := self.find_user_class(record.user_class)) is None:
            self.missing_names.append(record.user_class)
        return cls

    def _build_instance(self, record: Record, template: PyTree) -> Any:
        cls: Any = self._find_class(record, template)
        if cls is None:
            return None
        attributes = schema.map_stored_names(cls)
        name = record.user_class or record.tag
        if attributes is None:
            raise SchemaError(f"{name!r} is not a dataclass or a named tuple")
        if unknown := sorted(record.fields.keys() - attributes.keys()):
            raise SchemaError(f"{name!r} has the unknown field {unknown[0]!r}")
        if absent := sorted(attributes.keys() - record.fields.keys()):
            raise SchemaError(f"{name!r} lacks the field {absent[0]!r}")
        template = template if isinstance(template, cls) else None
        values = {
            key: self.deserialize(
                record.fields[stored_name],
                Marker.ABSENT if template is None else getattr(template, key),
            )
            for stored_name, key in attributes.items()
        }
        if issubclass(cls, tuple):
            return tuple.__new__(cls, values.values())
        instance = object.__new__(cls)
        for spec in dataclasses.fields(cls):
            value = values[spec.name] if spec.name in values else _make_default(spec)
            object.__setattr__(instance, spec.name, value)
        return instance


def _make_default(spec: dataclasses.Field[Any]) -> Any:
    """The value of a field that is marked as not saved."""
    return spec.default if spec.default_factory is dataclasses.MISSING else spec.default_factory()
