"""Convert the forms of a policy that only `evaluate` accepts: functions, mappings, tables."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from occupax._support.errors import (
    InputError,
    reraise_as_input_error,
    reraise_conversion_errors,
    reraise_user_code_errors,
)
from occupax.core.alignment import (
    align_by_label,
    are_labels,
    extract_labels,
    is_pair_key,
    split_pair_keys,
)
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import Labels
from occupax.core.trajectory import Step
from occupax.evaluation.policy_choices import ChoiceParser, reads_time
from occupax.evaluation.policy_functions import wrap_function
from occupax.export.policy_table import get_axis_labels
from occupax.policies.base import PolicyArchitecture
from occupax.policies.conversion import to_policy
from occupax.policies.policy import Policy
from occupax.policies.table import Table
from occupax.pytrees import Array
from occupax.utilities.encoders import make_hashable

# A function is called at least twice for each state, and this often in all, to detect randomness.
_MIN_CALLS = 2_000
_OMITTED = "It is omitted."


@dataclass(frozen=True)
class PartialPolicy:
    """A policy that may be undefined in states that it never reaches, such as terminal ones."""

    policy: Policy
    errors: dict[int, str] = field(default_factory=dict)
    """For the index of each undefined state, the error to raise if a decision is taken there."""
    support: Array | None = None
    """(states, actions): which actions the user's policy takes, where it is defined."""

    def validate_states(self, reached: Array) -> None:
        """Raise `InputError` if the policy is undefined in any of these states."""
        if self.errors and (undefined := self.errors.keys() & np.unique(reached).tolist()):
            raise InputError(self.errors[min(undefined)])

    def validate_steps(self, steps: Step) -> None:
        """Also detects masks that only sampling reveals."""
        if self.support is not None:
            self.validate_states(steps.observation)
            if not (is_taken := self.support[steps.observation, steps.action]).all():
                state = get_axis_labels(self.policy)[0][steps.observation[is_taken.argmin()]]
                raise InputError(f"In state {state!r}, the mask forbids the policy's actions.")


@dataclass(frozen=True)
class _PolicyFile:
    columns: Mapping[str, Any]


def read_if_path(policy: Any, encoding: str | None) -> Any:
    """Read a policy file for `convert_policy`; return any other form unchanged."""
    if not (isinstance(policy, os.PathLike) or (isinstance(policy, str) and "." in policy)):
        return policy
    from occupax.readers.policy_rows import read_policy_columns  # It imports polars.

    return _PolicyFile(read_policy_columns(policy, encoding))


def convert_policy(policy: Any, env: Any, criterion: Criterion) -> PartialPolicy:
    """Convert any form that `evaluate` accepts, for a model or a sampler."""
    is_file = isinstance(policy, _PolicyFile)
    is_labelled = isinstance(policy, Mapping) or extract_labels(policy) is not None
    is_function = callable(policy) and not isinstance(policy, PolicyArchitecture | type)
    shape = env.env_spaces.table_shape
    if is_function and shape is None:
        return PartialPolicy(wrap_function(policy, env.env_spaces, criterion))
    if not (is_file or is_labelled or is_function or _is_action_vector(policy, env)):
        return PartialPolicy(to_policy(policy, env, criterion))
    if shape is None:
        raise InputError(
            "A policy by state needs observations and actions that can be enumerated. For this "
            "environment, pass a function from an observation to an action."
        )
    builder = _TableBuilder(env, criterion)
    if is_file:
        return builder.from_columns(policy.columns)
    if is_function:
        return builder.from_function(policy)
    if isinstance(policy, Mapping):
        return builder.from_items(policy.items())
    return builder.from_frame(policy) if is_labelled else builder.from_vector(policy)


def _is_action_vector(policy: Any, env: Any) -> bool:
    if not isinstance(policy, list | tuple):
        return getattr(policy, "ndim", None) == 1
    if not policy or not env.env_spaces.action_count:
        return False
    first = make_hashable(policy[0])
    # An action may be a tuple too, but then it is a label or has fewer entries than a table row.
    if not isinstance(first, tuple) or env.actions is not None:
        return not isinstance(first, tuple) or are_labels([first], env.actions)
    return bool(
        1 < len(first) == env.env_spaces.action_space.dimensions != env.env_spaces.action_count
    )


class _TableBuilder:
    def __init__(self, env: Any, criterion: Criterion) -> None:
        self._env = env
        self._criterion = criterion
        self._uniform = to_policy("uniform", env, criterion)
        state_names, action_names = get_axis_labels(self._uniform)
        self._states = Labels(state_names, "state")
        self._actions = Labels(action_names, "action")
        self._parser = ChoiceParser(env.env_spaces, env.actions)
        self._reasons: dict[int, str] = {}

    def from_function(self, function: Callable[..., Any]) -> PartialPolicy:
        is_time_dependent = reads_time(function, self._criterion)
        if is_time_dependent and Table.compute_shape(self._uniform.spec) is None:
            return PartialPolicy(wrap_function(function, self._env.env_spaces, self._criterion))
        calls = (
            [{"time": time} for time in range(self._criterion.horizon or 0)]
            if is_time_dependent
            else [{}]
        )
        space = self._env.env_spaces.observation_space
        observations = self._env.states or [space.decode(code) for code in range(space.value_count)]

        def build_table_once() -> Array:
            table = np.zeros((len(calls), len(self._states), len(self._actions)))
            for time, state in np.ndindex(table.shape[:2]):
                try:
                    with reraise_user_code_errors("The function"):
                        choice = function(observations[state], **calls[time])
                    table[time, state] = self._parser.parse_choice(choice)
                except InputError as error:
                    self._reasons[state] = str(error)
            return table

        table = build_table_once()
        for _ in range(math.ceil(_MIN_CALLS / len(calls) / len(observations))):
            if len(changes := np.argwhere(build_table_once() != table)):
                raise InputError(
                    "The policy function returned different actions for state "
                    f"{self._states[changes[0, 1]]!r}. A random policy must return its "
                    "probabilities, as a vector or as {action: probability}."
                )
        return self._build_policy(table if is_time_dependent else table[0])

    def from_items(self, items: Iterable[tuple[Any, Any]]) -> PartialPolicy:
        """From (state, choice) or ((state, action), probability) items."""
        items = list(items)
        if items and is_pair_key(items[0][0], self._states):
            states, actions = split_pair_keys([key for key, _ in items], "The policy")
            probabilities = [probability for _, probability in items]
            return self.from_columns(
                {"state": states, "action": actions, "probability": probabilities}
            )
        choices = {self._states.position(make_hashable(key)): choice for key, choice in items}
        if len(choices) < len(items):
            raise InputError("The policy lists a state more than once.")
        table = np.zeros((len(self._states), len(self._actions)))
        for state, choice in choices.items():
            try:
                table[state] = self._parser.parse_choice(choice)
            except InputError as error:
                self._reasons[state] = str(error)
        return self._build_policy(table)

    def from_vector(self, vector: Any) -> PartialPolicy:
        """From one action for each state, in the order of the states."""
        actions = [make_hashable(action) for action in vector]
        state_count = len(self._states)
        if len(actions) != state_count:
            raise InputError(
                f"A vector of actions needs one for each of the {state_count:,} states; got "
                f"{len(actions):,}. Probabilities need shape ({state_count}, {len(self._actions)})."
            )
        hint = "Pass a mapping {state: action}."
        is_float = all(isinstance(action, float) for action in actions)
        if is_float and state_count == len(self._actions) > 1 and math.isclose(sum(actions), 1):
            raise InputError(f"The vector {actions} may be actions or probabilities. {hint}")
        for labels, keys in ((self._actions, set(actions)), (self._states, range(state_count))):
            are_indices = all(
                isinstance(key, int | float) and 0 <= key < len(labels) for key in keys
            )
            is_ambiguous = are_indices and are_labels(list(keys), labels)
            if is_ambiguous and any(labels.position(key) != key for key in keys):
                raise InputError(
                    f"A vector is ambiguous here: the {labels.axis_name}s are labelled by integers "
                    f"that differ from their indices. {hint}"
                )
        return self.from_items(zip(self._states, actions, strict=True))

    def from_frame(self, data: Any) -> PartialPolicy:
        """From a pandas series, or a pandas or polars frame."""
        names = set(getattr(data, "columns", ()))
        if {"state", "action"} <= names and (len(names) != 3 or names & {"time", "probability"}):
            from occupax.readers.policy_rows import extract_policy_columns  # It imports polars.

            return self.from_columns(extract_policy_columns(data))
        labelled = extract_labels(data)
        assert labelled is not None
        keys = labelled.row_keys
        column_keys = labelled.column_keys
        # A lone column holds actions, unless an action's label is its title.
        if column_keys is None or (
            len(column_keys) == 1 < len(self._actions)
            and (isinstance(column_keys, range) or not are_labels(column_keys, self._actions))
        ):
            values = labelled.values.ravel().tolist()
            if isinstance(keys, range) and not are_labels(keys, self._states):
                return self.from_vector(values)
            return self.from_items(zip(keys, values, strict=True))
        table = align_by_label(
            data, self._states, "The policy", columns=self._actions, fill_value=0
        )
        with reraise_conversion_errors("The policy's probabilities must be numbers"):
            return self._build_policy(np.asarray(table, float))

    def from_columns(self, columns: Mapping[str, list[Any]]) -> PartialPolicy:
        """From the columns of a policy CSV file."""
        from occupax.readers.policy_rows import build_policy_by_return, build_probability_table

        with reraise_as_input_error(
            lambda error: f"The policy's rows are invalid: {error}", TypeError, ValueError
        ):
            if "reward_so_far_up_to" in columns:
                return PartialPolicy(
                    build_policy_by_return(columns, self._states, self._actions, self._uniform)
                )
            table, weights = build_probability_table(
                columns, self._states, self._actions, self._criterion
            )
        return self._build_policy(table, weights)

    def _build_policy(self, table: Array, weights: Array | None = None) -> PartialPolicy:
        """A row of zeros is undefined. `weights` belong to a leading axis of mixture members."""
        leading_axes = tuple(range(table.ndim - 2))
        action_mask = self._uniform.action_mask
        is_omitted = ~table.any(axis=-1)
        reasons = dict.fromkeys(np.flatnonzero(is_omitted.any(leading_axes)).tolist(), _OMITTED)
        if action_mask is not None:
            is_forbidden = ~is_omitted & ~(table * action_mask).any(axis=-1)
            states = np.flatnonzero(is_forbidden.any(leading_axes)).tolist()
            reasons |= dict.fromkeys(states, "The action that it chooses is not allowed there.")
        errors = {
            state: f"The policy reaches state {self._states[state]!r} and has no valid action "
            f"for it. {reason}"
            for state, reason in (reasons | self._reasons).items()
        }
        support = (table > 0).any(leading_axes)
        table = np.where(is_omitted[..., None], 1 / len(self._actions), table)
        members = [
            to_policy(member_table, self._env, self._criterion)
            for member_table in ([table] if weights is None else table)
        ]
        if weights is None:
            return PartialPolicy(members[0], errors, support)
        params = np.stack([member.params for member in members])
        return PartialPolicy(replace(members[0], params=params, weights=weights), errors, support)
