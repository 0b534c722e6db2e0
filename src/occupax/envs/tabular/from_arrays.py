"""The columns of a `TabularMDP`, from transition arrays or data frames."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.core.alignment import align_by_label, are_labels, extract_labels, split_pair_keys
from occupax.core.env_spaces import Labels
from occupax.envs.tabular.from_rows import compact_labels
from occupax.envs.tabular.validation import to_float_array
from occupax.pytrees import Array

STATE_FIRST = ("state", "action", "next_state")
ACTION_FIRST = ("action", "state", "next_state")


@dataclass(frozen=True)
class _Layout:
    """The labels and axis order in which the transitions and outcome signals are given."""

    states: Labels | None
    actions: Labels | None
    axes: tuple[str, ...]


def build_array_columns(
    transitions: Any,
    signals: Mapping[str, Any],
    *,
    states: Sequence[Hashable] | None,
    actions: Sequence[Hashable] | None,
    axes: Sequence[str],
    terminal: Any,
    start: Any,
) -> dict[str, Any]:
    """The keyword arguments of `TabularMDP` for those of `TabularMDP.from_arrays`."""
    inferred_states, inferred_actions = _infer_labels(transitions)
    layout = _Layout(
        _build_labels(inferred_states if states is None else states, "state"),
        _build_labels(inferred_actions if actions is None else actions, "action"),
        _validate_axes(axes),
    )
    matrix = _build_pair_matrix(transitions, "transitions", layout).tocoo()
    shape = (matrix.shape[1], matrix.shape[0] // matrix.shape[1])
    state_labels = _validate_label_count(layout.states, shape[0], "state")
    action_labels = _validate_label_count(layout.actions, shape[1], "action")
    signals = _align_signals(signals, layout, state_labels, action_labels)
    layout = _Layout(state_labels, action_labels, layout.axes)
    pair, next_state = matrix.coords
    values = {
        name: _gather_outcome_values(signal, name, layout, shape, pair, next_state)
        for name, signal in signals.items()
    }
    # A reward of minus infinity is the usual way to forbid a pair in an array.
    is_kept = (matrix.data != 0) & ~np.isneginf(values.get("reward", 0.0))
    state, action = np.divmod(pair[is_kept], shape[1])
    is_terminal = _build_terminal_mask(terminal, state_labels)
    columns = {
        "states": state_labels.names,
        "actions": action_labels.names,
        "state": state,
        "action": action,
        "next_state": next_state[is_kept],
        "probability": matrix.data[is_kept],
        "terminated": is_terminal[next_state[is_kept]],
        "signals": {name: column[is_kept] for name, column in values.items()},
        "start": start,
    }
    state_signals = {
        name: signal
        for name, signal in signals.items()
        if isinstance(signal, np.ndarray) and signal.shape == shape[:1]
    }
    has_terminal_value = any(signal[is_terminal].any() for signal in state_signals.values())
    if is_terminal.any() and ("reward" in state_signals or has_terminal_value):
        return _add_terminal_steps(columns, is_terminal, state_signals)
    return columns


def is_cubic(value: Any) -> bool:
    """Whether `value` is one (n, n, n) array, whose shape does not show its axis order."""
    if _is_per_action(value):
        return False
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    return len(shape) == 3 and shape[0] == shape[1] == shape[2] > 1


def _validate_axes(axes: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(axes, list | tuple) or sorted(map(str, axes)) != sorted(STATE_FIRST):
        raise InputError(f"axes must be a permutation of {STATE_FIRST}; got {axes!r}.")
    return tuple(axes)


def _infer_labels(transitions: Any) -> tuple[Any, Any]:
    """The state and action labels that `transitions` carries, or None for each that it lacks."""
    actions = list(transitions) if isinstance(transitions, Mapping) else None
    matrices = [transitions]
    if _is_per_action(transitions):
        matrices = list(transitions.values() if actions is not None else transitions)
    frame = next(filter(None, map(extract_labels, matrices)), None)
    if frame is None or frame.column_keys is None:
        return None, actions
    row_keys = frame.row_keys
    if not _is_per_action(transitions) and len(row_keys) and isinstance(row_keys[0], tuple):
        state_keys, action_keys = split_pair_keys(row_keys, "transitions")
        states = list(dict.fromkeys([*state_keys, *frame.column_keys]))
        return states, list(dict.fromkeys(action_keys))
    keys = frame.column_keys if isinstance(row_keys, range) else row_keys
    return (None if isinstance(keys, range) else keys), actions


def _build_labels(names: Any, axis_name: str) -> Labels | None:
    if names is None:
        return None
    with reraise_conversion_errors(f"{axis_name}s must be a sequence of hashable labels"):
        labels = names.tolist() if isinstance(names, np.ndarray) else list(names)
        if len(set(labels)) != len(labels):
            raise InputError(f"{axis_name}s has duplicates; give {len(labels)} different labels.")
    return Labels(compact_labels(labels), axis_name)


def _validate_label_count(labels: Labels | None, count: int, axis_name: str) -> Labels:
    if labels is None:
        return Labels(range(count), axis_name)
    if len(labels) != count:
        raise InputError(
            f"The transitions have {count} {axis_name}s, so give {count} different labels."
        )
    return labels


def _align_signals(
    signals: Mapping[str, Any], layout: _Layout, states: Labels, actions: Labels
) -> dict[str, Any]:
    """Convert each signal by state or by pair to a float array in the order of the labels."""
    state_orders = []
    action_orders = []
    for labelled in filter(None, map(extract_labels, signals.values())):
        if len(labelled.row_keys) == len(states):
            state_orders.append(labelled.row_keys)
        if labelled.column_keys is not None and len(labelled.column_keys) == len(actions):
            action_orders.append(labelled.column_keys)
    if layout.states is None:
        states = _find_common_order(state_orders, states)
    if layout.actions is None:
        actions = _find_common_order(action_orders, actions)
    aligned = {}
    for name, signal in signals.items():
        if _is_per_action(signal) or _is_outcome_frame(signal, states, actions):
            aligned[name] = signal
        elif hasattr(signal, "toarray"):
            is_by_pair = signal.shape in ((len(states),), (len(states), len(actions)))
            aligned[name] = to_float_array(signal.toarray(), name) if is_by_pair else signal
        else:
            # An omitted label is NaN, which the model rejects unless its pairs are forbidden.
            array = align_by_label(
                signal, states, name, actions=actions, columns=actions, fill_value=np.nan
            )
            aligned[name] = to_float_array(array, name)
    return aligned


def _is_outcome_frame(signal: Any, states: Labels, actions: Labels) -> bool:
    """Whether `signal` is a frame with a row for each pair and a column for each next state."""
    frame = extract_labels(signal)
    if frame is None or frame.column_keys is None or len(frame.column_keys) != len(states):
        return False
    is_by_pair = len(frame.row_keys) <= len(states) and are_labels(frame.row_keys, states)
    has_pair_rows = len(frame.row_keys) == len(states) * len(actions) > len(states)
    has_pair_keys = len(frame.row_keys) > 0 and isinstance(frame.row_keys[0], tuple)
    return len(states) > 1 and not is_by_pair and (has_pair_rows or has_pair_keys)


def _find_common_order(orders: list[Sequence[Hashable]], indices: Labels) -> Labels:
    """The labels of an axis that the transitions leave unlabelled, if all signals agree on them."""
    labelled_orders = [list(keys) for keys in orders if not are_labels(keys, indices)]
    if any(keys != labelled_orders[0] for keys in labelled_orders):
        raise InputError(
            f"The signals list the {indices.axis_name}s in different orders, and transitions has "
            f"no labels. Pass {indices.axis_name}s= in the order of its axis."
        )
    return Labels(labelled_orders[0], indices.axis_name) if labelled_orders else indices


def _build_terminal_mask(terminal: Any, states: Labels) -> Array:
    with reraise_conversion_errors("terminal must list states"):
        items = [terminal] if isinstance(terminal, str | int | np.integer) else list(terminal)
        is_boolean = np.asarray(items[:1]).dtype == bool
        # A list of labels would not repeat 0 or 1.
        is_mask = (is_boolean or len(items) > 2) and all(item in (0, 1) for item in items)
        labelled = extract_labels(terminal)
        if labelled is not None and not is_mask and len(items) == len(states):
            is_mask = not isinstance(labelled.row_keys, range) and set(items) <= {0, 1}
        if is_mask and labelled is not None:
            return np.asarray(align_by_label(terminal, states, "terminal", fill_value=0), bool)
        if is_mask and len(items) == len(states):
            return np.array(items, bool)
    if is_boolean:
        raise InputError(f"terminal is a mask of length {len(items)}, for {len(states)} states.")
    mask = np.zeros(len(states), bool)
    mask[[states.position(label) for label in items]] = True
    return mask


def _add_terminal_steps(
    columns: dict[str, Any], is_terminal: Array, state_signals: Mapping[str, Array]
) -> dict[str, Any]:
    """Replace each terminal state's rows with one step that earns its values and terminates."""
    has_rows = np.zeros((len(columns["states"]), len(columns["actions"])), bool)
    has_rows[columns["state"], columns["action"]] = True
    has_actions = has_rows.any(axis=1)
    state, action = np.nonzero(is_terminal[:, None] & (has_rows | ~has_actions[:, None]))
    is_kept = ~is_terminal[columns["state"]]
    added = {
        "state": state,
        "action": action,
        "next_state": state,
        "probability": np.ones(len(state)),
    }
    updated: dict[str, Any] = {
        name: np.append(columns[name][is_kept], rows) for name, rows in added.items()
    }
    updated["terminated"] = is_terminal[updated["state"]]
    zeros = np.zeros(len(is_terminal))
    updated["signals"] = {
        name: np.append(column[is_kept], state_signals.get(name, zeros)[state])
        for name, column in columns["signals"].items()
    }
    start = columns["start"]
    is_uniform = isinstance(start, str) and start == "uniform" and start not in columns["states"]
    if is_uniform and has_actions.any():  # The added rows make no state a start state.
        updated["start"] = has_actions / has_actions.sum()
    return columns | updated


def _is_per_action(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return isinstance(value, Mapping) or (is_list and len(getattr(value[0], "shape", ())) == 2)


def _align_matrix(matrix: Any, name: str, states: Labels | None, actions: Labels | None) -> Any:
    """A frame whose columns are next states, as an array in the order of the labels."""
    frame = extract_labels(matrix)
    if frame is None or frame.column_keys is None:
        return matrix
    if states is None:
        states = Labels(range(len(frame.column_keys)), "state")
    for keys, other in ((frame.row_keys, frame.column_keys), (frame.column_keys, frame.row_keys)):
        is_positional = isinstance(keys, range) and not are_labels(keys, states)
        if is_positional and not isinstance(other, range) and states != list(other):
            raise InputError(
                f"{name} has labels on one axis only, in another order than the states. Label "
                "both its index and its columns."
            )
    if isinstance(frame.row_keys, range) and len(frame.row_keys) > len(states):
        rows = Labels(frame.row_keys, "row")
        return align_by_label(matrix, rows, name, columns=states, fill_value=0)
    return align_by_label(matrix, states, name, actions=actions, columns=states, fill_value=0)


def _build_pair_matrix(value: Any, name: str, layout: _Layout) -> Any:
    """A sparse (states × actions, next states) matrix, from any layout that transitions take."""
    from scipy import sparse  # Slow to import, and most models never need it.

    axes = layout.axes
    if _is_per_action(value):
        stacked = _stack_action_matrices(value, name, layout)
        return _interleave_actions(stacked)
    frame = extract_labels(value)
    if frame is not None and not isinstance(frame.row_keys, range):
        axes = STATE_FIRST
    value = _align_matrix(value, name, layout.states, layout.actions)
    array = value if sparse.issparse(value) else to_float_array(value, name)
    given_shape = array.shape
    if len(given_shape) == 3:
        array = array.transpose([axes.index(axis) for axis in STATE_FIRST])
        if 0 not in given_shape and array.shape[0] == array.shape[2]:
            return sparse.csr_array(array.reshape(-1, array.shape[2]))
    elif len(given_shape) == 2 and 0 not in given_shape and given_shape[0] % given_shape[1] == 0:
        if axes[2] != "next_state":
            raise InputError(f"{name} has 2 axes, so axes must end in 'next_state'; got {axes}.")
        matrix = sparse.csr_array(array)
        return _interleave_actions(matrix) if axes == ACTION_FIRST else matrix
    raise InputError(
        f"{name} has shape {given_shape}, not (states, actions, states) or (states × actions, "
        f"states). If its first axis is the action, pass axes={ACTION_FIRST}."
    )


def _stack_action_matrices(value: Any, name: str, layout: _Layout) -> Any:
    from scipy import sparse

    if isinstance(value, Mapping):
        if layout.actions is None or set(value) != set(layout.actions):
            raise InputError(f"{name} needs one matrix for each of the actions {layout.actions}.")
        value = [value[action] for action in layout.actions]
    is_transposed = layout.axes.index("next_state") < layout.axes.index("state")
    matrices = []
    with reraise_conversion_errors(f"{name} needs a (states, states) matrix for each action"):
        for action_matrix in value:
            array = _align_matrix(action_matrix, name, layout.states, None)
            matrix = sparse.csr_array(
                array if sparse.issparse(array) else to_float_array(array, name)
            )
            matrices.append(matrix.T if is_transposed else matrix)
    count = matrices[0].shape[0] if matrices else 0
    if not count or any(matrix.shape != (count, count) for matrix in matrices):
        raise InputError(f"{name} needs a (states, states) matrix for each action, all alike.")
    return sparse.vstack(matrices, "csr")


def _interleave_actions(matrix: Any) -> Any:
    """Reorder the rows from action-major to state-major."""
    return matrix[np.arange(matrix.shape[0]).reshape(-1, matrix.shape[1]).T.ravel()]


def _gather_outcome_values(
    signal: Any, name: str, layout: _Layout, shape: tuple[int, int], pair: Array, next_state: Array
) -> Array:
    """A signal's value on each outcome."""
    state_count, action_count = shape
    if isinstance(signal, np.ndarray):
        if signal.shape == (state_count,):
            return signal[pair // action_count]
        if signal.shape == shape:
            return signal.ravel()[pair]
        if signal.shape == (state_count * action_count,):
            is_action_major = layout.axes.index("action") < layout.axes.index("state")
            return (signal.reshape(shape[::-1]).T if is_action_major else signal).ravel()[pair]
    outcome_shape = (state_count * action_count, state_count)
    cube_shape = tuple(action_count if axis == "action" else state_count for axis in layout.axes)
    is_labelled = _is_per_action(signal) or extract_labels(signal) is not None
    if is_labelled or signal.shape in (outcome_shape, cube_shape):
        matrix = _build_pair_matrix(signal, name, layout)
        if matrix.shape == outcome_shape:
            return matrix[pair, next_state]
    raise InputError(
        f"{name} needs one number for each state, shape {shape[:1]}; for each pair, shape {shape}; "
        "or for each outcome, laid out like the transitions."
    )
