"""Evaluate parsed expressions into utilities, constraints and policy architectures."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from occupax import policies, utilities
from occupax._support.errors import InputError, make_unknown_name_error, reraise_user_code_errors
from occupax.config.references import resolve_reference
from occupax.config.syntax import (
    REFERENCE_PATTERN,
    Call,
    ExpressionParser,
    Terms,
    get_constant_value,
    normalize_name,
)
from occupax.policies.base import PolicyArchitecture
from occupax.readers.paths import TABLE_OPTIONS, TABLE_SUFFIXES
from occupax.utilities.base import BaseUtility, Constraint, SumUtility, as_utility

_SCALAR_TYPES = (bool, int, float, str)
_READER_OPTIONS = (*TABLE_OPTIONS, "time_limit")


@cache
def _discover_classes(package: ModuleType, base: type) -> dict[str, type]:
    """Return the public concrete subclasses of `base` in `package`, by kebab-case name."""
    classes = {}
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for name, cls in vars(importlib.import_module(module.name)).items():
            is_candidate = isinstance(cls, type) and issubclass(cls, base) and cls is not SumUtility
            if is_candidate and not inspect.isabstract(cls) and not name.startswith("_"):
                classes[re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "-", name).lower()] = cls
    return dict(sorted(classes.items()))


def get_utility_classes() -> dict[str, type]:
    """Return the utility classes by their names in expressions, such as `log-coverage`."""
    return _discover_classes(utilities, BaseUtility)


class ExpressionEvaluator:
    """Builds the objects that expressions describe.

    Args:
        directory: The base directory of the files and modules that expressions name.
        parameters: The named numbers that expressions may use.
        encoding: The default encoding of CSV files.
    """

    def __init__(
        self,
        directory: str | Path = ".",
        parameters: Mapping[str, float] | None = None,
        encoding: str | None = None,
    ) -> None:
        self.directory = Path(directory).absolute()
        self.parameters = dict(parameters or {})
        self.encoding = encoding

    def build_utility(self, text: str) -> BaseUtility:
        utility = self._evaluate_terms(self._parse_text(text, ExpressionParser.parse_sum))
        if not isinstance(utility, BaseUtility):
            raise InputError(f"The utility {text!r} is a constant. Add a term such as 'reward'.")
        return utility

    def build_constraints(self, text: str) -> list[Constraint]:
        """Build one constraint per comparison: `1 <= mean(cost) <= 2` gives two."""
        if re.fullmatch(REFERENCE_PATTERN, text.strip()):
            imported = resolve_reference(text.strip(), self.directory)
            return list(imported) if isinstance(imported, list | tuple) else [imported]
        constraints = []
        comparisons = self._parse_text(text, ExpressionParser.parse_comparison)
        for left_terms, is_less_equal, right_terms in comparisons:
            left = self._evaluate_terms(left_terms)
            right = self._evaluate_terms(right_terms)
            if isinstance(left, BaseUtility):
                constraints.append(Constraint.from_comparison(left, right, is_less_equal))
            elif isinstance(right, BaseUtility):
                constraints.append(Constraint.from_comparison(right, left, not is_less_equal))
            else:
                raise InputError(f"The constraint {text!r} compares two numbers.")
        return constraints

    def build_policy(self, text: str) -> Any:
        """Build an architecture such as `network(hidden=[32, 32])`. A bare name stays a string."""
        call = self._parse_text(text, ExpressionParser.parse_call)
        if "(" not in text and ":" not in text:
            return call.name
        return self._evaluate_call(call, "policy", _discover_classes(policies, PolicyArchitecture))

    def _parse_text(self, text: str, rule: Any) -> Any:
        utility_names = {normalize_name(name) for name in get_utility_classes()}
        return ExpressionParser(text, self.parameters, utility_names).parse_all(rule)

    def _evaluate_terms(self, terms: Terms) -> BaseUtility | float:
        if (constant := get_constant_value(terms)) is not None:
            return constant
        summands = [
            (weight, as_utility(self._evaluate_call(call, "utility", get_utility_classes())))
            for weight, call in terms
            if call
        ]
        first_weight, first_utility = summands[0]
        if len(terms) == 1 and first_weight == 1:
            return first_utility
        offset = sum(weight for weight, call in terms if call is None)
        return sum((weight * utility for weight, utility in summands), SumUtility(())) + offset

    def _evaluate_call(self, call: Call, category: str, classes: Mapping[str, type]) -> Any:
        if ":" in call.name:
            factory = resolve_reference(call.name, self.directory)
            if call == Call(call.name) and not isinstance(factory, type):
                return factory
        else:
            factory = self._find_class(call.name, category, classes)
        with reraise_user_code_errors(call.name):
            bound = self._bind_arguments(call, inspect.signature(factory))
            return factory(*bound.args, **bound.kwargs)

    def _find_class(self, name: str, category: str, classes: Mapping[str, type]) -> type:
        for class_name, cls in classes.items():
            if normalize_name(class_name) == normalize_name(name):
                return cls
        message = str(make_unknown_name_error(category, name, [*classes, *self.parameters]))
        if category == "utility":
            message += f" For a signal, write total({name}) or mean({name})."
        raise InputError(message)

    def _bind_arguments(self, call: Call, signature: inspect.Signature) -> inspect.BoundArguments:
        """Bind and convert the arguments of `call`, reading the files that they name."""
        parameters = signature.parameters
        keywords = dict(call.keywords)
        reader_options = {}
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in call.keywords:
                if key in parameters:
                    continue
                if key not in _READER_OPTIONS:
                    raise make_unknown_name_error(f"argument of {call.name}", key, parameters)
                reader_options[key] = keywords.pop(key)
        try:
            bound = signature.bind(*call.arguments, **keywords)
        except TypeError as error:
            accepted = ", ".join(parameters) or "no arguments"
            raise InputError(f"{call.name}: {error}. It takes {accepted}.") from None
        unused_options = set(reader_options)
        for key, value in bound.arguments.items():
            if option_names := _get_reader_options(parameters[key], value):
                options = {name: reader_options.get(name) for name in option_names}
                bound.arguments[key] = self._read_file(key, value, **options)
                unused_options -= set(option_names)
            else:
                bound.arguments[key] = self._convert_argument(call, parameters[key], value)
        if unused_options:
            raise InputError(f"{call.name} names no file that {min(unused_options)}= applies to.")
        return bound

    def _convert_argument(self, call: Call, parameter: inspect.Parameter, value: Any) -> Any:
        """Check `value` against the annotation of `parameter`, and resolve a `module:name`."""
        annotation = parameter.annotation
        if annotation is str and isinstance(value, str | int):
            return str(value)
        if annotation in _SCALAR_TYPES:
            is_numeric = annotation in (int, float) and type(value) in (int, float)
            if type(value) is not annotation and not is_numeric:
                expected = {bool: "true or false", str: "a string"}.get(annotation, "a number")
                raise InputError(
                    f"In {call.name}, {parameter.name} must be {expected}, not {value!r}."
                )
        elif isinstance(value, list) and str(annotation).startswith("tuple"):
            return tuple(value)
        elif isinstance(value, str) and re.fullmatch(REFERENCE_PATTERN, value):
            return resolve_reference(value, self.directory)
        return value

    def _read_file(
        self, parameter_name: str, path: str, sheet: Any, encoding: Any, time_limit: Any = None
    ) -> Any:
        # Deferred, because the readers import polars.
        from occupax.readers.by_label import read_labelled_values
        from occupax.readers.demonstrations import read_demonstrations

        sheet = None if sheet is None else str(sheet)
        encoding = self.encoding if encoding is None else str(encoding)
        if parameter_name == "demonstrations":
            return read_demonstrations(
                path, sheet=sheet, encoding=encoding, time_limit=time_limit, folder=self.directory
            )
        full_path = self.directory / Path(path).expanduser()
        return read_labelled_values(full_path, parameter_name, sheet=sheet, encoding=encoding)


def _get_reader_options(parameter: inspect.Parameter, value: Any) -> tuple[str, ...]:
    """Return the reader's keywords for the file that `value` names, or () if it names no file."""
    is_scalar = parameter.annotation in _SCALAR_TYPES
    if is_scalar or not isinstance(value, str) or re.fullmatch(REFERENCE_PATTERN, value):
        return ()
    if parameter.name == "demonstrations":
        return _READER_OPTIONS
    return TABLE_OPTIONS if value.lower().endswith((*TABLE_SUFFIXES, ".npy")) else ()
