"""The stored format is independent of the code's names, and changes only with its version."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import typing
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
import pytest
import safetensors.numpy

import occupax as ox
from occupax.policies.base import PolicyArchitecture
from occupax.serialization import schema
from occupax.serialization.classes import find_imported_class, iterate_subclasses
from occupax.serialization.encoding import decode_tree, encode_tree
from occupax.serialization.migrations import version_1
from occupax.serialization.records import Deserializer, Record, SchemaError, serialize
from occupax.serialization.schema.record_type import RecordType
from occupax.utilities.base import BaseUtility
from occupax.utilities.features import Features
from occupax.utilities.terms import Term
from tests.serialization.saved import cases, snapshot
from tests.support.problems import make_machine_problem

# The solver's own terms, and the components of a configured algorithm, which `resume` builds again.
_NEVER_STORED = (
    "occupax.exact.",
    "occupax.estimators.model_rewards",
    "occupax.estimators.occupancy_models.models",
)


def read_layout(run_directory):
    arrays = safetensors.numpy.load_file(next(Path(run_directory).glob("*.safetensors")))
    return arrays.pop("layout").tobytes().decode(), arrays


def edit_layout(run_directory, edit):
    text, arrays = read_layout(run_directory)
    layout = json.loads(text)
    edit(layout)
    arrays["layout"] = np.frombuffer(json.dumps(layout).encode(), np.uint8)
    data = safetensors.numpy.save(arrays)
    name = f"arrays-{zlib.crc32(data):08x}.safetensors"
    Path(run_directory, name).write_bytes(data)
    index_path = Path(run_directory, "run.json")
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | {"arrays": name}))


def round_trip(tree):
    arrays = {}
    layout = json.dumps(encode_tree(serialize(tree), "tree", arrays), allow_nan=False)
    return decode_tree(json.loads(layout), arrays)


def test_layout_matches_the_snapshot_of_its_version():
    assert snapshot.describe_layout() == snapshot.SNAPSHOT_PATH.read_text().splitlines(), (
        "The stored layout has changed. After a rename, map the new attribute to its old stored "
        "name in the schema. Otherwise see 'Changing the format' in docs/runs.md."
    )


def test_schema_entries_name_existing_classes_and_fields():
    assert len(schema.BY_TAG) == len(schema.RECORD_TYPES)
    for record_type in schema.RECORD_TYPES:
        assert schema.get_location(record_type.cls) == record_type.location
        attributes = schema.get_saved_attributes(record_type.cls) or []
        stored_names = schema.map_stored_names(record_type.cls) or {}
        assert set(record_type.stored_names) <= set(attributes), record_type.tag
        assert len(stored_names) == len(attributes), record_type.tag
        assert not [name for name in stored_names if name.startswith("_")], record_type.tag


def iterate_annotated_classes(annotation):
    if isinstance(annotation, type):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from iterate_annotated_classes(argument)


def test_schema_has_a_tag_for_every_class_that_a_run_can_hold():
    for package in ("algorithms", "utilities", "policies"):
        path = importlib.import_module(f"occupax.{package}").__path__
        for module in pkgutil.walk_packages(path, f"occupax.{package}."):
            importlib.import_module(module.name)
    bases = (ox.Algorithm, PolicyArchitecture, BaseUtility, Term, Features)
    classes = {cls for base in bases for cls in iterate_subclasses(base)}
    for record_type in schema.RECORD_TYPES:
        if dataclasses.is_dataclass(record_type.cls):
            for field in dataclasses.fields(record_type.cls):
                classes.update(iterate_annotated_classes(field.type))
    untagged = [
        schema.get_location(cls)
        for cls in classes
        if dataclasses.is_dataclass(cls)
        and schema.is_builtin(schema.get_location(cls))
        and not (inspect.isabstract(cls) or cls.__subclasses__())
        and not cls.__module__.startswith(_NEVER_STORED)
        and not schema.find_record_type(cls)
    ]
    assert not untagged


def test_saved_run_holds_no_module_path_and_only_strict_json():
    ox.learn(cases.make_constrained_problem(), episodes=20, out="run")
    text, arrays = read_layout("run")
    assert "occupax" not in text
    assert '"_' not in text
    assert not [name for name in arrays if "/_" in name]
    for document in (text, Path("run/run.json").read_text()):
        json.loads(document, parse_constant=pytest.fail)


def test_deserializer_follows_a_moved_class_with_a_renamed_field(monkeypatch):
    stored = round_trip(ox.Network((3, 2)))

    @dataclasses.dataclass(frozen=True)
    class Perceptron:
        layer_widths: tuple = ()
        reads_time: bool = False

    location = "occupax.architectures:Perceptron"
    Perceptron.__module__, Perceptron.__qualname__ = location.split(":")
    record_type = RecordType(stored.tag, location, layer_widths="hidden_sizes")
    record_type.cls = Perceptron
    monkeypatch.setitem(schema.BY_TAG, stored.tag, record_type)
    monkeypatch.setitem(schema._BY_LOCATION, location, record_type)
    restored = Deserializer(find_imported_class).deserialize(stored)
    assert restored == Perceptron((3, 2), True)
    assert serialize(restored) == stored


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda result: result["fields"].pop("gap"), "'result' lacks the field 'gap'"),
        (lambda result: result["fields"].update(bonus=1), "has the unknown field 'bonus'"),
        (lambda result: result.update(tag="outcome"), "the tag 'outcome' is unknown"),
    ],
)
def test_load_rejects_an_unknown_or_missing_name(edit, message):
    ox.evaluate(make_machine_problem(), "uniform").save("run")
    edit_layout("run", lambda layout: edit(layout["result"]))
    with pytest.raises(ox.InputError, match=message):
        ox.load("run")


class Moments(NamedTuple):
    mean: object
    count: int = 0


@dataclasses.dataclass(frozen=True)
class UserState:
    moments: Moments
    optimizer: object
    _scale: float = np.inf


def test_user_classes_round_trip_without_a_template():
    state = UserState(Moments(1.5, 3), optax.ScaleByAdamState(1, 2.0, 3.0))
    restored = Deserializer(find_imported_class).deserialize(round_trip(state))
    assert restored == state
    assert type(restored.optimizer) is optax.ScaleByAdamState


def test_user_class_is_found_in_the_template_after_its_module_moved():
    stored = round_trip(optax.ScaleByAdamState(1, 2.0, 3.0))
    stored.user_class = "optax._former_module:ScaleByAdamState"
    template = optax.ScaleByAdamState(0, 0.0, 0.0)
    assert Deserializer(find_imported_class).deserialize(stored, template) == (1, 2.0, 3.0)


def test_user_class_with_a_new_field_is_rejected_despite_its_default():
    stored = round_trip(Moments(1.5))
    del stored.fields["count"]
    with pytest.raises(SchemaError, match="lacks the field 'count'"):
        Deserializer(find_imported_class).deserialize(stored)


@ox.pytree
class TunedNVRPG(ox.NVRPG):
    momentum: float = 0.5


def test_version_1_subclass_of_an_algorithm_gets_its_base_names():
    stored = Record(None, {"_room": 7, "momentum": 0.1}, schema.get_location(TunedNVRPG))
    version_1.assign_tags(stored, find_imported_class)
    assert (stored.tag, stored.fields) == ("nvrpg", {"max_rollout_length": 7, "momentum": 0.1})
    assert stored.fields.keys() <= serialize(TunedNVRPG()).fields.keys()
