"""Bring a stored tree from an earlier format version to the current one.

Every module of this package is imported, which registers its steps, when a run of an earlier
version is first read. A step names only tags and stored fields, never a class, so that it needs no
maintenance.
"""

import importlib
import pkgutil
from functools import cache

from occupax.pytrees import PyTree
from occupax.serialization.migrations.registry import MIGRATION_STEPS
from occupax.serialization.records import Record, iterate_nodes
from occupax.serialization.schema import FORMAT_VERSION


@cache
def _import_steps() -> None:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)


def migrate_tree(tree: PyTree, version: int) -> None:
    """Apply, in place, every step from `version` on to a stored tree with tagged records."""
    for from_version in range(version, FORMAT_VERSION):
        _import_steps()
        for node in iterate_nodes(tree):
            if isinstance(node, Record):
                for step in MIGRATION_STEPS[from_version, node.tag]:
                    step(node.fields)
