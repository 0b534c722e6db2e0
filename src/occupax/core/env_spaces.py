"""An environment's observation and action spaces, and the labels of its states and actions."""

import re
import unicodedata
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from occupax._support.errors import InputError, make_unknown_name_error, reraise_conversion_errors
from occupax.core.spaces import Space
from occupax.pytrees import Array, get_namespace

MAX_PAIR_COUNT = 50_000_000
"""The maximum number of entries in a (states, actions) table."""

# A product of a few coordinates has more states than samples can cover. Above this many pairs,
# policies and models use function approximation over the coordinates.
_MAX_PRODUCT_PAIR_COUNT = 1_000_000
# Above this many joint actions, the components of an action are sampled independently.
_MAX_JOINT_ACTION_COUNT = 1_024
_UNIT_PATTERN = re.compile(r"(?<=\S)\s*[(\[](?!\d+[)\]])[^()\[\]]*[)\]]\s*$")


@dataclass(frozen=True)
class EnvSpaces:
    """The observation and action spaces of an environment, and whether it masks actions.

    If `action_count` is not None, an action's code is an integer. Otherwise it is a vector with a
    zero-based index for each discrete coordinate and, for each continuous one, the policy's
    unclipped sample, scaled so that the bounds are ±1.
    """

    observation_space: Space
    action_space: Space
    has_action_mask: bool = False

    @classmethod
    def from_gymnasium(
        cls,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        has_action_mask: bool = False,
    ) -> "EnvSpaces":
        env_spaces = cls(
            Space.from_gymnasium(observation_space),
            Space.from_gymnasium(action_space),
            has_action_mask,
        )
        if has_action_mask and env_spaces.mask_size is None:
            raise InputError(
                "Action masks need an action space whose parts are all discrete, not "
                f"{action_space}. Use masks=False."
            )
        return env_spaces

    @cached_property
    def action_count(self) -> int | None:
        """The number of actions if the policy is one categorical distribution, else None."""
        count = self.action_space.value_count
        if count and (count <= _MAX_JOINT_ACTION_COUNT or self.action_space.dimensions == 1):
            return count
        return None

    @cached_property
    def mask_size(self) -> int | None:
        """The length of a mask: `action_count`, or else the sum of the components' sizes."""
        if self.action_count:
            return self.action_count
        return int(self.action_space.sizes.sum()) if self.is_discrete_coordinate.all() else None

    @property
    def table_shape(self) -> tuple[int, int] | None:
        """(states, actions) if both spaces are enumerable and the table is small enough."""
        states = self.observation_space.value_count
        actions = self.action_count
        max_pair_count = (
            MAX_PAIR_COUNT if self.observation_space.dimensions == 1 else _MAX_PRODUCT_PAIR_COUNT
        )
        return (
            (states, actions) if states and actions and states * actions <= max_pair_count else None
        )

    @cached_property
    def is_discrete_coordinate(self) -> Array:
        """For each coordinate of a vector action, whether its distribution is categorical."""
        return self.action_space.coordinates.is_categorical | (
            self.action_space.sizes <= _MAX_JOINT_ACTION_COUNT
        )

    @cached_property
    def action_scale(self) -> tuple[Array, Array]:
        """The offset and scale that map a vector action's code to the environment's units."""
        low, high, _, _ = self.action_space.coordinates
        is_bounded = np.isfinite(low) & np.isfinite(high)
        finite_low = np.where(is_bounded, low, -1.0)
        finite_high = np.where(is_bounded, high, 1.0)
        offset = np.where(
            is_bounded, (finite_low + finite_high) / 2, np.clip(0.0, low + 1, high - 1)
        )
        is_discrete = self.is_discrete_coordinate
        return np.where(is_discrete, low, offset), np.where(
            is_discrete, 1.0, (finite_high - finite_low) / 2
        )

    def to_action_coordinates(self, code: Array) -> Array:
        """Return the coordinates of actions in the environment's units, clipped to its bounds."""
        if self.action_count:
            return self.action_space.to_coordinates(code)
        xp = get_namespace(code)
        low, high, is_integer, _ = self.action_space.coordinates
        offset, scale = self.action_scale
        if xp is not np:
            # JAX caches each array's 32- or 64-bit conversion, and these are traced in both.
            low, high, offset, scale = map(np.array, (low, high, offset, scale))
        vector = offset + scale * code
        return xp.minimum(xp.maximum(xp.where(is_integer, xp.round(vector), vector), low), high)

    def decode_action(self, code: Array) -> Any:
        """Return the action for one code, in the form that `env.step` accepts."""
        if self.action_count:
            return self.action_space.decode(code)
        return self.action_space.unflatten_coordinates(self.to_action_coordinates(code))


def to_signal_name(title: str) -> str:
    """Convert a column header to a signal name: `Repair Cost (EUR)` to `repair_cost`."""
    title = unicodedata.normalize("NFKC", title).strip().strip('"')
    return re.sub(r"\W+", "_", _UNIT_PATTERN.sub("", title).lower()).strip("_")


class Labels(Sequence[Any]):
    """The labels of a model's states or actions, in axis order."""

    def __init__(self, names: Sequence[Hashable], axis_name: str) -> None:
        with reraise_conversion_errors(f"The {axis_name}s must be a list of labels"):
            self.names = names if isinstance(names, range) else list(names)
        self.axis_name = axis_name

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return self.names[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self.names) == list(other)

    def __repr__(self) -> str:
        return repr(self.names)

    @cached_property
    def _indices(self) -> dict[Hashable, int]:
        # A label typed on a command line is a string, whatever its type in the model.
        indices_by_text: dict[Hashable, int] = {str(name): i for i, name in enumerate(self.names)}
        with reraise_conversion_errors(
            f"Each {self.axis_name} must be text, a number or a tuple of those"
        ):
            return indices_by_text | {name: i for i, name in enumerate(self.names)}

    def position(self, name: Any) -> int:
        name = name.item() if getattr(name, "shape", None) == () else name
        if isinstance(self.names, range) and isinstance(name, int) and name in self.names:
            return self.names.index(name)
        # Tables with empty cells often hold 3 as 3.0.
        for key in (name, str(name), str(name).removesuffix(".0")):
            with suppress(KeyError, TypeError):
                return self._indices[key]
        raise make_unknown_name_error(self.axis_name, name, self.names)

    @property
    def space(self) -> gymnasium.Space[Any]:
        """The `Discrete` space of the labels if they are consecutive integers, else of indices."""
        is_consecutive = isinstance(self.names, range) and self.names.step == 1
        return gymnasium.spaces.Discrete(len(self), start=self[0] if is_consecutive else 0)


def make_default_action(env_spaces: EnvSpaces) -> Any:
    """Return the first discrete action, or the centre of a continuous range, for `env.step`."""
    return env_spaces.decode_action(
        0 if env_spaces.action_count else np.zeros(env_spaces.action_space.dimensions)
    )
