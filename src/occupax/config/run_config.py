"""The serialisable configuration of a run, shared by flags, problem files and saved runs."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from occupax._support.errors import (
    InputError,
    make_unknown_name_error,
    parse_finite_float,
    reraise_conversion_errors,
    validate_int,
)

_KEYS_WITH_PATHS = ("env", "utility", "constraints", "policy", "sweep")
# Overriding a key resets the keys that conflict with it to their defaults.
_CONFLICTING_KEYS = {
    "average": ("discount", "horizon", "after_end"),
    "discount": ("average",),
    "horizon": ("average",),
    "episodes": ("steps",),
    "steps": ("episodes",),
}
_KEY_ALIASES = {"constraint": "constraints", "environment": "env"}
_TYPE_DESCRIPTIONS = {
    str: "a quoted string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    dict: "a table",
    tuple: "a list of strings",
}


@dataclass(frozen=True)
class RunConfig:
    """The keyword arguments of `Problem`, `learn` and `solve`, with expressions for objects."""

    env: str = ""
    """A Gymnasium id, the path of a transition table, or `module:name`."""
    env_args: dict[str, Any] = field(default_factory=dict)
    encoding: str | None = None
    """The encoding of the problem's CSV files, if they are not UTF-8."""
    start: str | int | dict[str, float] | None = None
    utility: str = "reward"
    constraints: tuple[str, ...] = ()
    parameters: dict[str, float] = field(default_factory=dict)
    """Named numbers, which the utility and the constraints may use."""
    discount: float | None = None
    horizon: int | None = None
    average: bool = False
    after_end: str | None = None
    masks: bool = True
    algorithm: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    episodes: int | None = None
    steps: int | None = None
    seed: int = 0
    policy: str | None = None
    evaluate: bool = True
    evaluation_steps: int | None = None
    tolerance: float | None = None
    time_limit: float | None = None
    sweep: dict[str, Any] = field(default_factory=dict)
    folders: dict[str, str] = field(default_factory=dict)
    """The base directory of each key whose value may name a file or a module."""

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "RunConfig":
        return cls().with_overrides(values)

    def to_json(self) -> dict[str, Any]:
        values: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(self)))
        return values

    def get_directory(self, key: str) -> str:
        """Return the base directory of the files and modules that the value of `key` names."""
        return self.folders.get(key, ".")

    def with_overrides(
        self, overrides: Mapping[str, Any], directory: str | None = None
    ) -> "RunConfig":
        """Return a copy with the validated `overrides`. A key `settings.NAME` sets one entry.

        `directory` is the base directory of the files and modules that the overrides name.
        """
        values = {key: getattr(self, key) for key in _FIELD_TYPES}
        targets = [_parse_key(raw_key) for raw_key in overrides]
        for (key, entry), value in zip(targets, overrides.values(), strict=True):
            if value is not None and value is not False:
                for conflicting_key in _CONFLICTING_KEYS.get(key, ()):
                    values[conflicting_key] = getattr(RunConfig, conflicting_key)
            if key == "algorithm" and self.algorithm not in (None, value):
                values["settings"] = {}
            if targets.count((key, entry)) > 1:
                raise InputError(f"{key} is given twice.")
        for (key, entry), value in zip(targets, overrides.values(), strict=True):
            values[key] = _validate_value(key, values[key] | {entry: value} if entry else value)
            if directory is not None and key in _KEYS_WITH_PATHS:
                values["folders"] = values["folders"] | {key: os.path.abspath(directory)}
        return RunConfig(**values)


_FIELD_TYPES: dict[str, Any] = {spec.name: spec.type for spec in dataclasses.fields(RunConfig)}


def _parse_key(raw_key: str) -> tuple[str, str]:
    """Split `raw_key` into a field name and a dict entry, which is "" if there is none."""
    name, _, entry = raw_key.partition(".")
    key = name.strip().lower().replace("-", "_")
    key = _KEY_ALIASES.get(key, key)
    if key not in _FIELD_TYPES:
        public_keys = [known_key for known_key in _FIELD_TYPES if known_key != "folders"]
        raise make_unknown_name_error("key", name, public_keys)
    if entry and get_origin(_FIELD_TYPES[key]) is not dict:
        raise InputError(f"{key} is not a table, so the key {raw_key!r} is invalid.")
    return key, entry


def _validate_value(key: str, value: Any) -> Any:
    """Return `value` converted to the type of the field `key`."""
    annotation = _FIELD_TYPES[key]
    members = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    types = [get_origin(member) or member for member in members]
    if types == [tuple] and isinstance(value, str | list | tuple):
        items = (value,) if isinstance(value, str) else tuple(value)
        if all(isinstance(item, str) for item in items):
            return items
    elif types[0] is int and type(value) in (int, float):
        return validate_int(key, value, minimum=0 if key == "seed" else 1)
    elif float in types and math.isfinite(parse_finite_float(value)):
        return float(value)
    elif type(value) in types and not isinstance(value, float):
        if key in ("start", "parameters") and isinstance(value, dict):
            for name, number in value.items():
                if math.isnan(parse_finite_float(number)):
                    raise InputError(f"In {key}, {name} must be a number, not {number!r}.")
            return {str(name): number for name, number in value.items()}
        with reraise_conversion_errors(
            f"{key} can hold only strings, finite numbers, lists and tables"
        ):
            json.dumps(value, allow_nan=False)
        return value
    expected = " or ".join(_TYPE_DESCRIPTIONS[cls] for cls in types if cls is not NoneType)
    raise InputError(f"{key} must be {expected}, not {value!r}.")
