"""Validation of the columns and the initial state distribution of a `TabularMDP`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.core.alignment import align_by_label
from occupax.core.env_spaces import Labels
from occupax.pytrees import Array

if TYPE_CHECKING:
    from occupax.envs.tabular.model import TabularMDP

# Probabilities rounded to three decimals are each off by at most half a unit in the last place.
_ROUNDING_PER_OUTCOME = 5e-4
_MAX_ROUNDING_ERROR = 0.0101
# Learners square signals in single precision.
_MAX_MAGNITUDE = 1e18


class RowError(InputError):
    """An error in the row at index `row` of the input. File readers add its line number."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message)
        self.row = row


def _make_row_error(model: "TabularMDP", row: Any, message: str) -> RowError:
    state = model.states[model.state[row]]
    action = model.actions[model.action[row]]
    return RowError(f"State {state!r}, action {action!r}: {message}", int(row))


def to_float_array(values: Any, name: str) -> Array:
    with reraise_conversion_errors(f"{name} must be numbers, the same count of them everywhere"):
        return np.asarray(values, float)


def to_bool_array(values: Any, name: str) -> Array:
    """Convert 0 and 1 to bool. A cast would turn NaN, a data frame's missing value, into True."""
    if isinstance(values, np.ndarray) and values.dtype == bool:
        return values
    if not np.isin(numbers := to_float_array(values, name), (0, 1)).all():
        raise InputError(f"{name} must be true or false in every row.")
    return numbers == 1


def to_index_array(column: Any, labels: Labels) -> Array:
    requirement = f"Each {labels.axis_name} must be an index from 0 to {len(labels) - 1}"
    with reraise_conversion_errors(requirement):
        column = np.asarray(column)
        is_integer_vector = column.ndim == 1 and column.dtype.kind in "iu"
        if not is_integer_vector or column.min() < 0 or column.max() >= len(labels):
            raise InputError(f"{requirement}.")
    return column.astype(np.int32, copy=False)


def validate_columns(model: "TabularMDP") -> None:
    scalar_columns = (model.action, model.next_state, model.terminated, model.probability)
    shapes = {column.shape for column in scalar_columns} | {
        column.shape[:1] for column in model.signals.values()
    }
    if shapes != {model.state.shape}:
        raise InputError("A model needs columns of equal length, and only signals may be vectors.")
    for key, column in {"probability": model.probability, **model.signals}.items():
        if column.size and not -_MAX_MAGNITUDE <= column.min() <= column.max() <= _MAX_MAGNITUDE:
            row = (np.abs(column) <= _MAX_MAGNITUDE).reshape(len(column), -1).all(axis=1).argmin()
            raise _make_row_error(
                model,
                row,
                f"{key} is {column[row]}, not a finite number within ±{_MAX_MAGNITUDE:g}. To "
                "forbid an action, leave its rows out.",
            )
    if (invalid := np.flatnonzero(model.probability < 0)).size:
        raise _make_row_error(
            model, invalid[0], f"the probability {model.probability[invalid[0]]:g} is negative."
        )


def normalize_probabilities(model: "TabularMDP", pair: Array) -> tuple[Array, float]:
    """Return probabilities that sum to 1 for each pair, and the largest correction."""
    probability = model.probability
    has_outcomes = model.has_outcomes.ravel()
    if len(has_outcomes) > 4 * len(pair):  # Most pairs are forbidden, and need no total.
        pairs, pair = np.unique(pair, return_inverse=True)
        has_outcomes = has_outcomes[pairs]
    totals = np.bincount(pair, probability, len(has_outcomes))
    error = np.abs(totals - 1) * has_outcomes
    if error.max() > 1e-6:
        rows = np.flatnonzero(error[pair] > 1e-6)
        row_probability = probability[rows]
        total = totals[pair[rows]]
        count = np.bincount(pair)[pair[rows]]
        tolerance = np.minimum(count * _ROUNDING_PER_OUTCOME, _MAX_ROUNDING_ERROR)
        # Accept equal probabilities rounded to two decimals, such as three of 0.33.
        tolerance[(np.abs(row_probability * count - total) < 1e-12) & (row_probability < 0.4)] = (
            _MAX_ROUNDING_ERROR
        )
        if (invalid := np.flatnonzero(np.abs(total - 1) > tolerance)).size:
            message = f"the probabilities add up to {total[invalid[0]]:.6g}, not 1."
            raise _make_row_error(model, rows[invalid[0]], message)
    return probability / totals[pair] if error.max() > 1e-15 else probability, float(error.max())


def reject_dead_ends(model: "TabularMDP") -> None:
    """Raise if a non-terminating transition leads to a state without rows."""
    if (has_rows := model.has_outcomes.any(axis=1)).all():
        return
    is_dead_end = ~has_rows[model.next_state] & ~model.terminated & (model.probability > 0)
    if (invalid := np.flatnonzero(is_dead_end)).size:
        raise _make_row_error(
            model,
            invalid[0],
            f"it leads to {model.states[model.next_state[invalid[0]]]!r}, which has no rows of its "
            "own. Check the spelling, add its rows, or mark the outcome in a column 'terminated'.",
        )


def build_start_distribution(model: "TabularMDP", start: Any) -> Array:
    states = model.states
    has_rows = model.has_outcomes.any(axis=1)
    names = () if isinstance(states.names, range) else states.names
    weights = np.zeros(len(states))
    start = align_by_label(start, states, "start", columns=Labels((), "column"), fill_value=0)
    if isinstance(start, str) and start in names:
        weights[names.index(start)] = 1  # Faster than building the label index.
    elif isinstance(start, str) and start == "uniform":
        return has_rows / has_rows.sum()
    elif isinstance(start, Mapping):
        with reraise_conversion_errors("start must map states to probabilities"):
            for label, probability in start.items():
                weights[states.position(label)] += float(probability)
    elif isinstance(start, list) or getattr(start, "ndim", 0) > 0:
        weights = to_float_array(start, "start")
    else:
        weights[states.position(start)] = 1
    is_normalized = abs(weights.sum() - 1) <= _MAX_ROUNDING_ERROR
    if weights.shape != has_rows.shape or (weights < 0).any() or not is_normalized:
        raise InputError(
            f"start must give the {len(states)} states probabilities that add up to 1; it has "
            f"{weights.size} that add up to {weights.sum():g}."
        )
    if (invalid := np.flatnonzero((weights > 0) & ~has_rows)).size:
        raise InputError(f"The start state {states[invalid[0]]!r} has no actions.")
    return weights / weights.sum()
