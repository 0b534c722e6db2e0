"""One decision as users write it: an action, probabilities, or probabilities by action."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.core.alignment import align_by_label, are_labels
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces, Labels
from occupax.policies.conversion import find_invalid_rows
from occupax.pytrees import Array
from occupax.utilities.encoders import encode_values, make_hashable


@dataclass(frozen=True)
class ChoiceParser:
    """Parses decisions among actions that can be enumerated."""

    env_spaces: EnvSpaces
    actions: Labels | None

    @cached_property
    def _accepts_indices(self) -> bool:
        """Whether an integer can only be an index, because no action's label is a number."""
        names = () if self.actions is None else self.actions.names
        return bool(names) and not any(isinstance(name, numbers.Real) for name in names)

    def find_action(self, action: Any) -> int:
        """The index of an action that is given as the environment takes it."""
        if self.actions is not None and self._accepts_indices:
            key = make_hashable(action)
            is_index = type(key) is int and 0 <= key < len(self.actions)
            if is_index and not are_labels([key], self.actions):
                return int(key)
        return int(encode_values(self.env_spaces.action_space, self.actions, [action], "action")[0])

    def parse_choice(self, choice: Any) -> Array:
        """The probability of each action."""
        row = np.zeros(self.env_spaces.action_count or 0)
        if self.actions is not None:
            choice = align_by_label(choice, self.actions, "The probabilities", fill_value=0)
        with reraise_conversion_errors("A choice is one action, or a probability for each action"):
            if isinstance(choice, Mapping) and not self._is_dict_action(choice):
                for action, probability in choice.items():
                    row[self.find_action(action)] += probability
            elif self._is_probability_vector(choice):
                row[:] = choice
            else:
                row[self.find_action(choice)] = 1
        if len(find_invalid_rows(row[None])):
            raise InputError(f"{choice!r} is not probabilities, which are ≥ 0 and add up to 1.")
        return row

    def _is_dict_action(self, choice: Mapping[Any, Any]) -> bool:
        return self.actions is None and isinstance(self.env_spaces.action_space.decode(0), dict)

    def _is_probability_vector(self, choice: Any) -> bool:
        if not isinstance(choice, list | tuple) and np.ndim(choice) != 1:
            return False
        if self.actions is not None:
            return len(choice) == len(self.actions) and not are_labels(
                [make_hashable(choice)], self.actions
            )
        return (
            len(choice) == self.env_spaces.action_count != self.env_spaces.action_space.dimensions
        )


def reads_time(function: Callable[..., Any], criterion: Criterion) -> bool:
    """Whether a policy function has an argument `time`, which needs a horizon."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False
    if "time" not in parameters:
        return False
    if criterion.horizon is None and parameters["time"].default is inspect.Parameter.empty:
        raise InputError("The policy function has an argument time, so the problem needs horizon=.")
    return criterion.horizon is not None
