"""A tabular policy with its state and action labels: as columns, as records and as CSV."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from occupax._support.errors import InputError
from occupax.core.spaces import Space
from occupax.envs.tabular.model import TabularMDP
from occupax.policies.distributions import Categorical
from occupax.policies.policy import Policy
from occupax.policies.return_table import AccumulatedReturnTable
from occupax.policies.table import Table
from occupax.pytrees import Array


def _get_default_labels(space: Space) -> Sequence[Any]:
    count = space.value_count or 0
    if space.discrete_start is not None:
        return range(space.discrete_start, space.discrete_start + count)
    return [tuple(coordinates) for coordinates in space.to_coordinates(np.arange(count)).tolist()]


def get_axis_labels(policy: Policy) -> tuple[Sequence[Any], Sequence[Any]]:
    """The labels of the states and of the actions."""
    env_spaces = policy.spec.env_spaces
    return (
        _get_default_labels(env_spaces.observation_space)
        if policy.states is None
        else policy.states.names,
        _get_default_labels(env_spaces.action_space)
        if policy.actions is None
        else policy.actions.names,
    )


def find_terminal_states(model: TabularMDP) -> Array:
    """Mask of the states with no decision, including those whose entry always ends an episode."""
    state_count = len(model.states)
    is_possible = model.probability > 0
    has_entry = np.bincount(model.next_state, is_possible, state_count) > 0
    continues = np.bincount(model.next_state, is_possible & ~model.terminated, state_count) > 0
    has_no_decision = model.is_terminal | (has_entry & ~continues)
    return ~model.has_outcomes.any(axis=1) | (has_no_decision & (model.start == 0))


def has_table(policy: Policy) -> bool:
    """Whether `build_policy_columns` supports `policy`."""
    if isinstance(policy.spec.architecture, AccumulatedReturnTable) and policy.weights is None:
        return True
    return Table.compute_shape(policy.spec) is not None


def build_policy_columns(policy: Policy, terminal_states: Array | None = None) -> dict[str, Array]:
    """One row for each action of positive probability, with states and actions as indices.

    The states in the mask `terminal_states` have no rows.
    """
    if not has_table(policy):
        raise InputError(
            "This policy has no table: its observations or actions cannot be listed. Export it "
            "as .onnx."
        )
    if isinstance(policy.spec.architecture, AccumulatedReturnTable):
        return _build_return_table_columns(policy)
    tables = np.stack([member.table() for member in policy.members])
    is_positive = tables > 0
    if terminal_states is not None:
        is_positive[..., terminal_states, :] = False
    member_index, *indices = np.nonzero(is_positive)
    columns = dict(zip(("time", "state", "action")[-len(indices) :], indices, strict=True))
    if policy.weights is not None:
        weights = np.asarray(policy.weights)[member_index]
        columns = {"member": member_index, "weight": weights} | columns
    return columns | {"probability": tables[is_positive]}


def _build_return_table_columns(policy: Policy) -> dict[str, Array]:
    """A row applies to accumulated returns between the previous row's threshold and its own."""
    params = policy.params
    logits = np.asarray(params["logits"], float)
    mask = None if policy.action_mask is None else policy.action_mask[params["state"]]
    probabilities = Categorical(logits.shape[-1]).compute_probabilities(logits, mask)
    row_index, action = np.nonzero(probabilities)
    thresholds = params["up_to"][row_index].tolist()
    return {
        "time": params["time"][row_index],
        "state": params["state"][row_index],
        "reward_so_far_up_to": [None if value > 1e37 else value for value in thresholds],
        "action": action,
        "probability": probabilities[row_index, action],
    }


def write_policy_csv(
    policy: Policy, path: str | Path, terminal_states: Array | None = None
) -> None:
    """Write `build_policy_columns` as CSV, with labels that stay text in a spreadsheet."""
    from occupax.export.spreadsheet import build_label_column, write_csv  # It imports polars.

    columns = build_policy_columns(policy, terminal_states)
    for name, labels in zip(("state", "action"), get_axis_labels(policy), strict=True):
        columns[name] = build_label_column(labels, columns[name])
    write_csv(columns, path)


def build_policy_records(
    policy: Policy, terminal_states: Array | None = None
) -> list[dict[str, Any]]:
    """The rows of `build_policy_columns` as labelled, JSON-compatible dicts."""
    arrays = build_policy_columns(policy, terminal_states)
    columns = {name: array.tolist() for name, array in arrays.items()}
    for name, labels in zip(("state", "action"), get_axis_labels(policy), strict=True):
        columns[name] = [labels[index] for index in columns[name]]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
