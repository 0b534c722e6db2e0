"""Recorded episodes that are not yet bound to an environment."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors, validate_bool
from occupax.core.env_spaces import to_signal_name
from occupax.pytrees import Array

MAX_OBSERVATIONS = 20_000_000
_REQUIREMENT = (
    "demonstrations must be a list of Episode(observations, actions, terminated), or of tuples "
    "or mappings of those arguments. To read a file, use read_demonstrations(path)"
)


@dataclass(frozen=True, eq=False)
class Episode:
    """One recorded episode, without padding.

    Attributes:
        observations: A list or array with one label, or value of the observation space, for each
            step. It may have one more entry than `actions`: the final observation.
        actions: One action for each step, or None for a state-only episode.
        terminated: Whether the episode terminated in its final observation. Otherwise it is treated
            as truncated.

    Example:
        >>> import occupax as ox
        >>> episode = ox.Episode([0, 4, 5], actions=[1, 2], terminated=True)
        >>> ox.Imitation([episode]).demonstrations
        <Demonstrations: 1 episodes, 2 steps>
    """

    observations: Sequence[Any] | Array
    actions: Sequence[Any] | Array | None = None
    terminated: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Demonstrations:
    """Episodes of varying length, concatenated. Iteration yields each as an `Episode`.

    Create one with `read_demonstrations` or `Demonstrations.of`.

    Attributes:
        observations: The observations of all episodes, concatenated.
        actions: The actions of all episodes, concatenated; None for state-only episodes.
        sizes: The number of observations in each episode.
        decisions: The number of actions in each episode. Ignored if `actions` is None.
        terminated: Whether each episode terminated, as opposed to being truncated.
        names: The identifier of each episode, for error messages.
        parts: The names of the source columns or arrays of the observations and of the actions.

    Raises:
        InputError: If an episode is empty, its observation and action counts are inconsistent, or
            there are more than 20 million observations.

    Example:
        >>> import occupax as ox
        >>> demonstrations = ox.Demonstrations.of([([0, 4, 8], [1, 1]), ([0, 1], [2])])
        >>> [episode.actions for episode in demonstrations]
        [[1, 1], [2]]
    """

    observations: Sequence[Any] | Array
    actions: Sequence[Any] | Array | None
    sizes: Array
    decisions: Array
    terminated: Array
    names: Sequence[Any]
    parts: tuple[Sequence[str], Sequence[str]] = (), ()

    def __post_init__(self) -> None:
        validate_observation_count(len(self.observations))
        extra_counts = self.sizes - self.lengths
        for index in np.flatnonzero((self.lengths < 1) | (extra_counts < 0) | (extra_counts > 1))[
            :1
        ].tolist():
            if self.lengths[index] < 1:
                raise InputError(f"Episode {self.names[index]!r} has no steps.")
            raise InputError(
                f"Episode {self.names[index]!r} has {self.sizes[index]} observations and "
                f"{self.lengths[index]} actions. Expected one observation for each action, and "
                "optionally a final observation."
            )

    @classmethod
    def of(cls, episodes: Iterable[Any], names: Sequence[Any] | None = None) -> "Demonstrations":
        """Concatenate episodes.

        Args:
            episodes: `Episode`s, or tuples or mappings of their arguments. A `Demonstrations` is
                returned unchanged.
            names: The identifier of each episode, for error messages. By default, its index.

        Returns:
            The validated demonstrations.

        Raises:
            InputError: If there are no episodes, one is malformed, or only some have actions.

        Example:
            >>> import occupax as ox
            >>> ox.Demonstrations.of([{"observations": [0, 4, 8], "actions": [1, 1]}])
            <Demonstrations: 1 episodes, 2 steps>
        """
        if isinstance(episodes, Demonstrations):
            return episodes
        with reraise_conversion_errors(_REQUIREMENT):
            if not (episode_list := [_as_episode(episode) for episode in episodes]):
                raise InputError("The demonstrations contain no episodes.")
            terminated = np.array(
                [validate_bool("terminated", episode.terminated) for episode in episode_list]
            )
            episode_observations, state_columns = _align_columns(
                [episode.observations for episode in episode_list], "state"
            )
            observations, sizes = _concatenate_episodes(episode_observations)
            episode_actions = [
                episode.actions for episode in episode_list if episode.actions is not None
            ]
            if 0 < len(episode_actions) < len(episode_list):
                raise InputError(
                    f"Only {len(episode_actions)} of {len(episode_list)} episodes have actions. "
                    "Pass actions for all episodes or for none."
                )
            episode_actions, action_columns = _align_columns(episode_actions, "action")
            actions, lengths = (
                _concatenate_episodes(episode_actions) if episode_actions else (None, sizes)
            )
        names = names or range(len(episode_list))
        return cls(
            observations,
            actions,
            sizes,
            lengths,
            terminated,
            names,
            (state_columns, action_columns),
        )

    @cached_property
    def lengths(self) -> Array:
        """The number of steps in each episode."""
        return self.sizes - self.terminated if self.actions is None else self.decisions

    @property
    def steps(self) -> int:
        """The total number of steps."""
        return int(self.lengths.sum())

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Episode]:
        observation_start = action_start = 0
        for size, length, terminated in zip(self.sizes, self.lengths, self.terminated, strict=True):
            actions = (
                None if self.actions is None else self.actions[action_start : action_start + length]
            )
            yield Episode(
                self.observations[observation_start : observation_start + size],
                actions,
                bool(terminated),
            )
            observation_start = observation_start + size
            action_start = action_start + length

    def __repr__(self) -> str:
        suffix = ", states alone" if self.actions is None else ""
        return f"<Demonstrations: {len(self):,} episodes, {self.steps:,} steps{suffix}>"


def validate_observation_count(observation_count: int) -> None:
    """Raise `InputError` if `observation_count` exceeds `MAX_OBSERVATIONS`."""
    if observation_count > MAX_OBSERVATIONS:
        raise InputError(
            f"The demonstrations contain {observation_count:,} observations, and the limit is "
            f"{MAX_OBSERVATIONS:,}. Use a subset of the episodes."
        )


def _as_episode(episode: Any) -> Episode:
    if isinstance(episode, Mapping):
        return Episode(**episode)
    episode = Episode(*episode) if isinstance(episode, tuple) else episode
    if not isinstance(episode, Episode):
        raise TypeError(f"got an element of type {type(episode).__name__}")
    return episode


def _align_columns(episodes: list[Any], prefix: str) -> tuple[list[Any], Sequence[str]]:
    """Reorder each data frame's columns to match the first, and return the prefixed names."""
    columns = next(
        (list(values.columns) for values in episodes if hasattr(values, "columns")), None
    )
    if columns is None:
        return episodes, ()
    aligned = []
    for index, values in enumerate(episodes):
        if hasattr(values, "columns") and set(values.columns) != set(columns):
            raise InputError(
                f"Episode {index} has {prefix} columns {list(values.columns)}; expected {columns}."
            )
        aligned.append(values[columns] if hasattr(values, "columns") else values)
    return aligned, [f"{prefix}_{to_signal_name(str(column))}" for column in columns]


def _concatenate_episodes(episodes: list[Any]) -> tuple[Sequence[Any] | Array, Array]:
    """Return the concatenated values (an array if dtypes and shapes agree), and the lengths."""
    episodes = [
        np.asarray(episode) if hasattr(episode, "__array__") else episode for episode in episodes
    ]
    lengths = np.array([len(episode) for episode in episodes])
    array_types = {
        isinstance(episode, np.ndarray) and (episode.dtype, episode.shape[1:])
        for episode in episodes
    }
    if len(array_types) == 1 and all(array_types):
        return np.concatenate(episodes), lengths
    return [value for episode in episodes for value in episode], lengths
