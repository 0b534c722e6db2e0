"""The stored layout of the current format version, as one line for each tag.

While that version is unreleased, update its file with:

    python -m tests.serialization.saved.snapshot
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from occupax.results.run_directory import METADATA_FILENAME
from occupax.results.saved_run import read_run
from occupax.serialization import schema
from occupax.serialization.records import Record, iterate_nodes, serialize
from tests.serialization.saved.archives import ARCHIVES, extract_archive

SNAPSHOT_PATH = Path(__file__).with_name(f"layout-{schema.FORMAT_VERSION}.txt")
# The keys of these dicts are the user's signals, the settings, or an environment's own state.
_USER_KEYED_FIELDS = {"signals", "settings", "env_state"}


def iterate_dict_keys(node):
    """The keys in the dicts of one field, without those of nested records."""
    if isinstance(node, dict):
        yield from node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for item in node:
            yield from iterate_dict_keys(item)


def collect_dict_keys(trees):
    """For each (tag, field), the keys that its dicts have in these stored trees."""
    keys = defaultdict(set)
    for node in iterate_nodes(trees):
        if isinstance(node, Record) and node.tag:
            for name in node.fields.keys() - _USER_KEYED_FIELDS:
                keys[node.tag, name].update(iterate_dict_keys(node.fields[name]))
    return keys


def read_migrated_trees():
    """Archived runs must resume, so their migrated state has the keys that the code now uses."""
    trees = []
    with tempfile.TemporaryDirectory() as directory:
        for path in extract_archive(ARCHIVES[-1], directory).glob(
            f"unfinished/*/{METADATA_FILENAME}"
        ):
            saved = read_run(path)
            trees += [serialize(saved.read_result()), saved.read_checkpoint_entry("train_state")]
    return trees


def describe_layout():
    dict_keys = collect_dict_keys(read_migrated_trees())
    lines = []
    for tag, record_type in sorted(schema.BY_TAG.items()):
        fields = []
        for name in sorted(schema.map_stored_names(record_type.cls) or ()):
            keys = ",".join(sorted(dict_keys[tag, name]))
            fields.append(f"{name}{{{keys}}}" if keys else name)
        lines.append(" ".join([f"{tag}:", *fields]))
    return lines


def is_format_released():
    with tempfile.TemporaryDirectory() as directory:
        metadata_path = extract_archive(ARCHIVES[-1], directory) / "solved" / METADATA_FILENAME
        return json.loads(metadata_path.read_text())["format_version"] == schema.FORMAT_VERSION


if __name__ == "__main__":
    if is_format_released():
        sys.exit(f"Format version {schema.FORMAT_VERSION} is released. Increase FORMAT_VERSION.")
    SNAPSHOT_PATH.write_text("\n".join(describe_layout()) + "\n")
