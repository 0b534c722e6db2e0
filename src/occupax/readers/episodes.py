"""Split a flat sequence of recorded steps into episodes, and validate their consistency."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from occupax._support.errors import InputError
from occupax.datasets.demonstrations import MAX_OBSERVATIONS, Demonstrations
from occupax.pytrees import Array
from occupax.readers.row_order import TIME_COLUMNS, SortKey
from occupax.readers.tables.headers import TableSchema

DEMONSTRATION_SCHEMA = TableSchema(
    required=("episode", "state"),
    optional=("action", "next_state", "terminated", "truncated", *TIME_COLUMNS),
    labels=("episode", "state", "action", "next_state", "terminated", "truncated", "date"),
    vectors=("state", "action", "next_state"),
    max_rows=MAX_OBSERVATIONS,
)


@dataclass(frozen=True)
class MaskedColumn:
    """One value per row, with the mask of the rows whose cell is not empty."""

    values: Array
    is_present: Array

    @classmethod
    def from_values(cls, values: Array) -> "MaskedColumn":
        return cls(values, np.ones(len(values), bool))

    def __getitem__(self, rows: Array) -> "MaskedColumn":
        return MaskedColumn(self.values[rows], self.is_present[rows])


@dataclass(frozen=True)
class StepRecords:
    """Recorded steps, with one entry per row in the file's order."""

    episode_indices: Array
    """Indices into `episode_names`. Every index occurs."""
    episode_names: Any
    states: Array
    actions: MaskedColumn | None
    next_states: MaskedColumn | None
    terminated: Array
    sort_key: SortKey | None
    build_error: Callable[[int, str], InputError]
    """Builds an error from a row index and a message."""


def compute_terminations(terminated: Array, truncated: Array, titles: Mapping[str, str]) -> Array:
    """Return the termination flags. A column titled `done` is also true on truncation."""
    is_done_flag = "done" in titles.get("terminated", "").lower()
    return terminated & ~truncated if is_done_flag else terminated


def attach_column_names(
    demonstrations: Demonstrations, titles: Mapping[str, str]
) -> Demonstrations:
    """Record the names of the columns or arrays that held the observations and the actions."""
    state_names = DEMONSTRATION_SCHEMA.find_columns("state", list(titles))
    action_names = DEMONSTRATION_SCHEMA.find_columns("action", list(titles))
    return replace(demonstrations, parts=(state_names, action_names))


def apply_time_limit(
    demonstrations: Demonstrations, titles: Mapping[str, str], time_limit: int | None
) -> Demonstrations:
    """Mark episodes of `time_limit` steps as truncated, unless the flag's title is `terminated`."""
    if time_limit is None:
        return demonstrations
    step_counts = demonstrations.decisions
    for index in np.flatnonzero(step_counts > time_limit)[:1].tolist():
        raise InputError(
            f"Episode {demonstrations.names[index]!r} has {step_counts[index]} steps, more than "
            f"time_limit={time_limit}."
        )
    if "terminat" in titles.get("terminated", "terminated").lower():
        return demonstrations
    has_step_counts = any(
        DEMONSTRATION_SCHEMA.find_columns(quantity, list(titles))
        for quantity in ("action", "next_state", "length", "mask")
    )
    if not has_step_counts and step_counts.max() < time_limit:
        # There are only states, and no episode has a row for the state after step `time_limit`.
        step_counts = demonstrations.sizes
    terminated = demonstrations.terminated & (step_counts < time_limit)
    return replace(demonstrations, terminated=terminated)


class _RowOrder:
    """The permutation that sorts step records by episode, and then by time."""

    def __init__(self, records: StepRecords) -> None:
        self.records = records
        episodes = records.episode_indices
        keys = [episodes]
        is_descending = episodes[1:] < episodes[:-1]
        if records.sort_key is not None:
            times = records.sort_key.values
            keys = [times, episodes]
            is_descending |= (episodes[1:] == episodes[:-1]) & (times[1:] < times[:-1])
        self.is_permuted = is_descending.any()
        # Rows are usually sorted already, and a slice then avoids every copy.
        self.rows: Array = np.lexsort(keys) if self.is_permuted else slice(None)
        episodes = episodes[self.rows]
        self.is_last = np.append(episodes[1:] != episodes[:-1], True)

    def sort_column(self, column: MaskedColumn | None) -> MaskedColumn | None:
        """Return the sorted column, or None if it is absent or has only empty cells."""
        return column[self.rows] if column is not None and column.is_present.any() else None

    def reject_rows(self, is_invalid: Array, message: str) -> None:
        """Raise `message` for the earliest row of the file in the sorted mask `is_invalid`."""
        if is_invalid.any():
            file_rows = np.arange(len(is_invalid))[self.rows]
            raise self.records.build_error(int(file_rows[is_invalid].min()), message)

    def validate_order(self, has_next_states: bool) -> None:
        """Reject duplicate or missing steps, and an order that the file leaves ambiguous."""
        sort_key = self.records.sort_key
        has_successor = ~self.is_last
        row_deltas = np.diff(self.rows, append=0) if self.is_permuted else np.ones(1, int)
        time_deltas = (
            np.zeros(1) if sort_key is None else np.diff(sort_key.values[self.rows], append=0)
        )
        # A date that is constant within each episode does not order its rows.
        if sort_key is None or not time_deltas[has_successor].any():
            if not has_next_states and self.is_permuted:
                self.reject_rows(
                    np.roll(has_successor & (row_deltas != 1), 1),
                    "the episode's rows are not contiguous. Give each episode a unique name, or "
                    "add a step column.",
                )
            return
        is_tied = has_successor & (time_deltas == 0)
        is_reordered = has_successor & (row_deltas < 0)
        if (
            sort_key.may_count_steps
            and 2 * (time_deltas[has_successor] == 1).sum() >= has_successor.sum()
        ):
            self.reject_rows(np.roll(is_tied, 1), "the episode has a duplicate of this step.")
            self.reject_rows(has_successor & (time_deltas > 1), "the next step is missing.")
        elif sort_key.unsortable_reason:
            self.reject_rows(
                is_reordered,
                f"the step or time decreases, and {sort_key.unsortable_reason}. Add a step "
                "column, or rename that column if the rows are in order.",
            )
        elif is_reordered.any():
            self.reject_rows(
                is_tied,
                "the episode has another row at this time, and the rows are not in ascending "
                "order of time. Sort them, or add a step column.",
            )


def build_demonstrations(records: StepRecords) -> Demonstrations:
    """Sort and validate the rows, and group them into episodes."""
    order = _RowOrder(records)
    is_last = order.is_last
    states = records.states[order.rows]
    terminated = records.terminated[order.rows]
    actions = order.sort_column(records.actions)
    next_states = order.sort_column(records.next_states)
    order.validate_order(has_next_states=next_states is not None)

    # A last row with neither an action nor a next state records only the final observation.
    is_final_state = is_last if actions is None else is_last & ~actions.is_present
    if next_states is not None:
        is_consistent = _compare_rows(next_states.values, np.roll(states, -1, axis=0))
        order.reject_rows(
            ~is_last & next_states.is_present & ~is_consistent,
            "next_state is not the state of the episode's next row. Check for missing or "
            "unsorted rows.",
        )
        is_final_state = is_final_state & ~next_states.is_present
    if actions is not None:
        order.reject_rows(
            ~actions.is_present & ~is_final_state, "the action is empty, but the episode continues."
        )
    order.reject_rows(
        terminated & ~is_last & ~np.roll(is_final_state, -1),
        "the episode terminates here, but has more rows. Give each episode a unique name.",
    )

    stops = np.flatnonzero(is_last) + 1
    observation_counts = np.diff(stops, prepend=0)
    episode_terminated = np.logical_or.reduceat(terminated, stops - observation_counts)
    step_counts = observation_counts - is_final_state[stops - 1]
    if next_states is not None:
        has_final_state = next_states.is_present[stops - 1]
        states = insert_final_states(states, next_states.values, stops[has_final_state])
        observation_counts = observation_counts + has_final_state
    action_rows: Array = ~is_final_state if is_final_state.any() else slice(None)
    return Demonstrations(
        states,
        None if actions is None else actions.values[action_rows],
        observation_counts,
        step_counts,
        episode_terminated,
        records.episode_names,
    )


def insert_final_states(states: Array, next_states: Array, stops: Array) -> Array:
    """Append its last next state to each episode. `stops` are the exclusive end indices."""
    states = states.astype(np.result_type(states, next_states), copy=False)
    return np.insert(states, stops, next_states[stops - 1], axis=0)


def _compare_rows(first: Array, second: Array) -> Array:
    """Return the mask of equal rows. Floats may differ by rounding."""
    is_equal = first == second
    if first.dtype.kind == "f" and not is_equal.all():
        # The two arrays may have been saved with different precision.
        differs = ~is_equal
        scale = np.broadcast_to(np.fmax.reduce(np.abs(first), axis=0), first.shape)[differs]
        is_equal[differs] = np.isclose(
            first[differs], second[differs], rtol=1e-4, atol=1e-6 * scale
        )
    return is_equal.reshape(len(first), -1).all(axis=1)
