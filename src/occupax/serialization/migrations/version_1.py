"""Format version 1, which stored module paths, attribute names and the objective's bare leaves.

`version_1_classes.json` describes the classes of occupax 0.1.0 and never changes: each one's tag,
the fields whose stored names differ, and for the parts of an objective the order of their leaves.
"""

import json
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any

from occupax.pytrees import PyTree
from occupax.serialization.migrations.registry import Fields, register_migration
from occupax.serialization.records import (
    FROM_TEMPLATE,
    ClassFinder,
    Code,
    Record,
    SchemaError,
    iterate_nodes,
)
from occupax.serialization.schema import find_record_type, is_builtin

CHECKPOINT_ENTRY_NAMES = {"config": "plan", "objective": "goal", "train_state": "progress"}
"""The version 1 names of the checkpoint entries that were renamed."""
STOPPED_BY_CALLBACK = "the callback asked to stop"
"""The status text, which was the only record that a finished run had budget left."""
_UNKNOWN_IDENTITY_FIELDS = (
    "transition_table_digest",
    "env_arguments_digest",
    "dynamics",
    "utility_digest",
    "utility_functions",
    "policy_functions",
    "algorithm_functions",
    "initial_params_digest",
)


@cache
def _read_classes() -> dict[str, dict[str, Any]]:
    text = resources.files(__package__).joinpath("version_1_classes.json").read_text("utf-8")
    classes: dict[str, dict[str, Any]] = json.loads(text)
    return classes


def _find_entry(tag: str | None) -> dict[str, Any]:
    return next((entry for entry in _read_classes().values() if entry["tag"] == tag), {})


def _get_tag(location: str) -> str:
    if location not in _read_classes():
        raise SchemaError(f"the class {location!r} is unknown")
    return str(_read_classes()[location]["tag"])


def assign_tags(tree: PyTree, find_user_class: ClassFinder) -> None:
    """Replace, in place, module paths by tags and attribute names by stored names."""
    for node in iterate_nodes(tree):
        if isinstance(node, Code) and is_builtin(node.name):
            node.name = _get_tag(node.name)
        elif isinstance(node, Record) and node.user_class:
            if is_builtin(node.user_class):
                node.tag = _get_tag(node.user_class)
                node.user_class = None
            elif (cls := find_user_class(node.user_class)) and (base := find_record_type(cls)):
                node.tag = base.tag
            renamed = _find_entry(node.tag).get("renamed", {})
            node.fields = {renamed.get(name, name): value for name, value in node.fields.items()}


def convert_identity(identity: Fields) -> Record:
    """Version 1 had no fingerprints. The names, spaces and criterion are in the result."""
    fields = {
        "constraints": identity["constraints"],
        "is_compiled": identity["sampler"] == "compiled",
        "model_checksum": identity["model"] or None,
    }
    return Record("identity", fields | dict.fromkeys(_UNKNOWN_IDENTITY_FIELDS))


def fill_objective(objective: Record, leaves: list[Any]) -> bool:
    """Write the stored `leaves`, in place, into the stored tree of a newly bound objective.

    Returns:
        Whether `objective` has exactly that many leaves.
    """
    remaining = iter(leaves)
    try:
        _fill_node(objective, remaining)
    except StopIteration:
        return False
    return not list(remaining)


def _fill_node(node: PyTree, leaves: Iterator[Any]) -> PyTree:
    if isinstance(node, Record):
        for name in _find_entry(node.tag).get("leaves", ()):
            # A field that no longer exists held one leaf, which its migration step removes.
            node.fields[name] = _fill_node(node.fields.get(name, FROM_TEMPLATE), leaves)
        return node
    if isinstance(node, list | tuple):
        return type(node)([_fill_node(item, leaves) for item in node])
    return None if node is None else next(leaves)


@register_migration("nvrpg_state", from_version=1)
def add_saturation_count(fields: Fields) -> None:
    """The earliest files of version 1 lack it."""
    fields.setdefault("saturated", FROM_TEMPLATE)
