"""Exception types, argument validators, and context managers that translate errors."""

import difflib
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_MAX_MAGNITUDE: Any = 1e300


class OccupaxError(Exception):
    """The base class of the errors that occupax raises with a message for the user.

    Args:
        *args: The error message, as for `Exception`.

    Example:
        >>> import occupax as ox
        >>> issubclass(ox.Infeasible, ox.OccupaxError)
        True
    """


class InputError(OccupaxError, ValueError):
    """An invalid argument, file or environment. It is also a `ValueError`.

    Args:
        *args: The error message, which names the invalid input and how to correct it.

    Example:
        >>> import occupax as ox
        >>> try:
        ...     ox.Problem("FrozenLake-v1", discount=2)
        ... except ox.InputError as error:
        ...     print(error)
        discount must be at least 0 and below 1, not 2.
    """


class NoModelError(InputError):
    """The environment has no transition model, or one that disagrees with its `step`."""

    step_count = 0
    """The number of environment steps spent on checking the model."""


class Infeasible(OccupaxError):
    """No policy satisfies the constraints.

    Args:
        message: The error message.
        nearest: Relaxed bounds for the conflicting constraints.

    Attributes:
        nearest: A relaxed bound for each conflicting constraint, keyed by the constraint's text.
            These bounds are jointly feasible.

    Example:
        >>> import occupax as ox
        >>> model = ox.TabularMDP.from_rows([("s", "a", "s", 1.0, 3.0)], start="s")
        >>> try:
        ...     ox.solve(ox.Problem(model, constraints=ox.Mean("reward") <= 2))
        ... except ox.Infeasible as error:
        ...     print(round(error.nearest["mean(reward) <= 2"], 2))
        3.0
    """

    def __init__(self, message: str, nearest: dict[str, float] | None = None) -> None:
        super().__init__(message)
        self.nearest = nearest or {}


def make_unknown_name_error(category: str, name: object, known: Iterable[object]) -> InputError:
    """Return the error for a `name` that is not in `known`, suggesting the closest match."""
    names = [str(candidate) for candidate in known]
    matches = difflib.get_close_matches(str(name), names[:10_000], n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    listing = ", ".join(names[:20]) + (", …" if len(names) > 20 else "")
    return InputError(f"Unknown {category} {name!r}.{hint} Known: {listing or 'none'}.")


def parse_finite_float(value: Any) -> float:
    """Return a finite scalar of any array library as a float, and any other value as NaN."""
    value = value.item() if getattr(value, "shape", None) == () else value
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return float(value) if is_real and abs(value) < _MAX_MAGNITUDE else math.nan


def validate_int(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`. Integral floats such as 1e4 are valid."""
    if parse_finite_float(value).is_integer() and value >= minimum:
        return int(value)
    raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def validate_positive_float(name: str, value: object) -> float:
    """Return `value` as a finite float above 0."""
    if parse_finite_float(value) > 0:
        return parse_finite_float(value)
    raise InputError(f"{name} must be a positive number, not {value!r}.")


def validate_bool(name: str, value: Any) -> bool:
    """Return `value` as a bool. Other truthy values, such as the string "false", are invalid."""
    scalar = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(scalar, int | float) and scalar in (0, 1):
        return bool(scalar)
    raise InputError(f"{name} must be True or False, not {value!r}.")


@contextmanager
def reraise_as_input_error(
    message: Callable[[Any], str], *error_types: type[Exception]
) -> Iterator[None]:
    """Re-raise `error_types` (default: any exception) as `InputError(message(error))`."""
    caught_types = error_types or (Exception,)
    try:
        yield
    except OccupaxError:
        raise
    except caught_types as error:
        raise InputError(message(error)) from error


def reraise_conversion_errors(requirement: str) -> AbstractContextManager[None]:
    """Re-raise a failed type conversion as an `InputError` that states `requirement`."""
    return reraise_as_input_error(
        lambda error: f"{requirement} ({error}).", TypeError, ValueError, OverflowError
    )


def reraise_user_code_errors(description: str) -> AbstractContextManager[None]:
    """Re-raise an exception from user code as an `InputError` that starts with `description`."""
    return reraise_as_input_error(
        lambda error: f"{description} failed with {type(error).__name__}: {error}"
    )


def reraise_write_errors(path: object) -> AbstractContextManager[None]:
    """Re-raise an `OSError` as an `InputError` that names `path`."""
    return reraise_as_input_error(
        lambda error: f"{path} cannot be written: {error.strerror or error}.", OSError
    )
