"""Tables as text for a terminal."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from occupax.envs.tabular.model import TabularMDP
from occupax.export.policy_table import find_terminal_states, get_axis_labels
from occupax.policies.policy import Policy
from occupax.pytrees import Array

_MIN_PROBABILITY = 5e-4


def escape_control_characters(label: Any) -> str:
    """`label` as text, with the control characters that a terminal would interpret escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(label))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the cells of `rows` in columns, by their display width."""
    from rich.cells import cell_len, set_cell_size

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def format_policy(
    policy: Policy, occupancy: Array | None = None, env: object = None, max_states: int = 40
) -> str:
    """A table of the action distributions in the `max_states` most visited non-terminal states."""
    table = policy.table()
    states, actions = get_axis_labels(policy)
    visits = np.ones(len(states)) if occupancy is None else np.asarray(occupancy).sum(axis=1)
    candidates = np.arange(table.shape[-2])
    if isinstance(env, TabularMDP):
        candidates = np.flatnonzero(~find_terminal_states(env))
    shown_states = np.sort(candidates[np.argsort(-visits[candidates], kind="stable")[:max_states]])

    rows = [("state", "share", "time", "action")]
    for state in shown_states:
        label = escape_control_characters(states[state])
        fraction = f"{visits[state] / visits.sum():6.1%}"
        first_span, *later_spans = _format_time_spans(np.atleast_2d(table[..., state, :]), actions)
        rows.append((label, fraction, *first_span))
        rows += [("", "", *span) for span in later_spans]
    column_mask = (True, occupancy is not None, table.ndim == 3, True)
    text = format_table([list(itertools.compress(row, column_mask)) for row in rows])
    omitted_count = len(candidates) - len(shown_states)
    return f"{text}\n… and {omitted_count:,} more" if omitted_count else text


def _format_time_spans(probabilities: Array, actions: Sequence[Any]) -> list[tuple[str, str]]:
    """(times, distribution) for each run of equal rows in a (times, actions) array."""
    change_times = np.flatnonzero(np.diff(probabilities.round(3), axis=0).any(axis=1)) + 1
    spans = list(itertools.pairwise([0, *change_times, len(probabilities)]))
    is_abridged = len(spans) > 8
    rows = []
    for start, stop in spans[:4] + spans[-3:] if is_abridged else spans:
        times = f"{start}" if stop == start + 1 else f"{start}-{stop - 1}"
        rows.append((times, _format_distribution(probabilities[start], actions)))
    if is_abridged:
        rows.insert(4, ("…", "…"))
    return rows


def _format_distribution(probabilities: Array, actions: Sequence[Any]) -> str:
    support_size = max(1, (probabilities >= _MIN_PROBABILITY).sum())
    support = np.argsort(-probabilities, kind="stable")[:support_size]
    if probabilities[support[0]] > 1 - _MIN_PROBABILITY:
        return escape_control_characters(actions[support[0]])
    items = [
        f"{escape_control_characters(actions[index])} ({probabilities[index]:.1%})"
        for index in support[:6]
    ]
    return ", ".join(items + ["…"] * (len(support) > 6))
