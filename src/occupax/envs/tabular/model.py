"""A known MDP: a sparse table of transitions, with labels and named signals."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.core.env_spaces import MAX_PAIR_COUNT, EnvSpaces, Labels
from occupax.core.trajectory import Step
from occupax.envs.tabular import validation
from occupax.envs.tabular.from_arrays import (
    ACTION_FIRST,
    STATE_FIRST,
    build_array_columns,
    is_cubic,
)
from occupax.envs.tabular.from_gymnasium import read_environment
from occupax.envs.tabular.from_rows import build_row_columns
from occupax.pytrees import Array


class TabularMDP:
    """A finite MDP, stored with one row for each outcome of each allowed state-action pair.

    A pair with no rows is forbidden. An outcome may appear in several rows with different signals,
    and their probabilities add. `from_rows`, `from_arrays`, `from_gymnasium` and `read_model` are
    usually more convenient than this constructor.

    Args:
        states: The state labels.
        actions: The action labels.
        state: For each row, an index into `states`.
        action: For each row, an index into `actions`.
        next_state: For each row, an index into `states`.
        probability: For each row, P(next_state | state, action).
        start: The initial state distribution: a label, a mapping from labels to probabilities, an
            array of probabilities, or "uniform" over the states that have rows.
        terminated: For each row, whether it terminates the episode. By default none does.
        signals: For each name, such as "reward" or "cost", a scalar or a vector in each row.
        name: The model's name in summaries.
        grid: (rows, columns), if the states are the cells of a map in row-major order.
        copy: If False, the model may keep references to the given arrays.

    Attributes:
        states: The state labels, as a sequence.
        actions: The action labels, as a sequence.
        state: The state index of each row. Rows are sorted by state and action, and those of
            probability zero are dropped.
        action: The action index of each row.
        next_state: The next-state index of each row.
        probability: The probability of each row.
        terminated: Whether each row terminates the episode.
        signals: The column of each signal, by name.
        start: The initial probability of each state.
        correction: The largest deviation from 1 of a pair's probabilities before normalisation.

    Raises:
        InputError: If the columns are inconsistent, the probabilities do not sum to 1 within
            rounding error, or a non-terminating row leads to a state without rows.

    Example:
        >>> import occupax as ox
        >>> columns = {"state": [0, 1], "action": [0, 0], "next_state": [1, 0]}
        >>> ox.TabularMDP(["on", "off"], ["flip"], **columns, probability=[1, 1], start="on")
        <TabularMDP model: 2 states, 1 actions>
    """

    def __init__(
        self,
        states: Sequence[Hashable],
        actions: Sequence[Hashable],
        *,
        state: Array,
        action: Array,
        next_state: Array,
        probability: Array,
        start: Any,
        terminated: Array | None = None,
        signals: Mapping[str, Array] | None = None,
        name: str = "model",
        grid: tuple[int, int] | None = None,
        copy: bool = True,
    ) -> None:
        self.states = Labels(states, "state")
        self.actions = Labels(actions, "action")
        self.name = name
        self.grid = grid
        if len(self.states) * len(self.actions) > MAX_PAIR_COUNT:
            raise InputError(
                f"{len(self.states):,} states × {len(self.actions):,} actions exceeds the maximum "
                f"of {MAX_PAIR_COUNT:,} pairs. Reuse the same action labels in different states."
            )
        self.state = validation.to_index_array(state, self.states)
        self.action = validation.to_index_array(action, self.actions)
        self.next_state = validation.to_index_array(next_state, self.states)
        self.probability = validation.to_float_array(probability, "probability")
        is_terminated = np.zeros(len(self.state), bool) if terminated is None else terminated
        self.terminated = validation.to_bool_array(is_terminated, "terminated")
        self.signals = {
            key: _build_signal_column(values, key)
            for key, values in _convert_signals_to_dict(signals).items()
        }
        validation.validate_columns(self)
        pair = self.pair.astype(np.intp)
        self.probability, self.correction = validation.normalize_probabilities(self, pair)
        validation.reject_dead_ends(self)
        self._sort_rows(pair, copy)
        self.start = validation.build_start_distribution(self, start)

    @classmethod
    def from_gymnasium(cls, env: Any, *, start: Any = None, masks: bool = True) -> "TabularMDP":
        """Read the transition table `P` of a Gymnasium environment.

        Unless the environment is an unmodified toy-text one, `P` is checked against a random walk.

        Args:
            env: An id, an `EnvSpec`, an environment or a factory. Its spaces must be `Discrete`.
            start: The initial state distribution. By default, the environment's.
            masks: Whether to forbid the actions that the environment masks.

        Returns:
            The model.

        Raises:
            InputError: If there is no table, it disagrees with `step`, or a wrapper or subclass may
                change the dynamics.

        Example:
            >>> import occupax as ox
            >>> ox.TabularMDP.from_gymnasium("FrozenLake-v1")
            <TabularMDP FrozenLake-v1: 16 states, 4 actions>
        """
        return read_environment(cls, env, start=start, masks=masks)[0]

    @classmethod
    def from_rows(
        cls,
        rows: Iterable[Any],
        *,
        start: Any,
        columns: Sequence[str] = ("reward",),
        name: str = "model",
        grid: tuple[int, int] | None = None,
    ) -> "TabularMDP":
        """Build a model from labelled transitions.

        Args:
            rows: `(state, action, next_state, probability, *columns)` tuples, or mappings with
                those keys. Labels are any hashable values, ordered by first appearance.
            start: A label, probabilities by label or in state order, or "uniform".
            columns: The names of a tuple's values after the probability. "terminated" marks the
                outcomes that end the episode, and every other name is a signal.
            name: The model's name in summaries.
            grid: (rows, columns), if the states are the cells of a map in row-major order.

        Returns:
            The model.

        Raises:
            InputError: If a row is malformed, or the probabilities are invalid.

        Example:
            >>> import occupax as ox
            >>> rows = [("new", "run", "worn", 1.0, 5.0), ("worn", "repair", "new", 1.0, -2.0)]
            >>> ox.TabularMDP.from_rows(rows, start="new").actions
            ['run', 'repair']
        """
        return cls(**build_row_columns(rows, columns), start=start, name=name, grid=grid)

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        reward: Any = None,
        *,
        start: Any,
        signals: Mapping[str, Any] | None = None,
        terminal: Iterable[Any] = (),
        states: Sequence[Hashable] | None = None,
        actions: Sequence[Hashable] | None = None,
        axes: Sequence[str] | None = None,
        name: str = "model",
        grid: tuple[int, int] | None = None,
    ) -> "TabularMDP":
        """Build a model from dense arrays, SciPy sparse arrays or data frames.

        Sparse arrays are never made dense. Series and frames are aligned by label. A row of
        zeros, or a reward of -inf, forbids a pair.

        Args:
            transitions: A (states, actions, states) array, a (states × actions, states) array, or
                a list or mapping of one (states, states) matrix for each action.
            reward: (states,), (states, actions), or laid out like `transitions`.
            start: A label, probabilities by label or in the order of `states`, or "uniform".
            signals: More signals by name, each in a form that `reward` takes.
            terminal: The labels or a mask of the states whose entry ends the episode. If `reward`
                is by state, or another signal by state is not zero there, the episode ends one
                step later, and that step earns the terminal state's values.
            states: State labels. By default those of `transitions`, or else indices.
            actions: Action labels, likewise.
            axes: The order of "state", "action" and "next_state" in `transitions` and in the
                signals laid out like it. Required for an (n, n, n) array if exchanging its first
                two axes gives another valid model.
            name: The model's name in summaries.
            grid: (rows, columns), if the states are the cells of a map in row-major order.

        Returns:
            The model.

        Raises:
            InputError: If the shapes or labels are inconsistent, the axis order is ambiguous, or
                the probabilities are invalid.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> transitions = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])  # Stay, switch.
            >>> axes = ("action", "state", "next_state")
            >>> ox.TabularMDP.from_arrays(transitions, [0, 1], start=0, axes=axes)
            <TabularMDP model: 2 states, 2 actions>
        """
        all_signals = ({} if reward is None else {"reward": reward}) | _convert_signals_to_dict(
            signals
        )
        if isinstance(terminal, Iterator):
            terminal = list(terminal)

        def build_model(axis_order: Sequence[str]) -> "TabularMDP":
            columns = build_array_columns(
                transitions,
                all_signals,
                states=states,
                actions=actions,
                axes=axis_order,
                terminal=terminal,
                start=start,
            )
            return cls(**columns, name=name, grid=grid)

        if axes is not None:
            return build_model(axes)
        model = build_model(STATE_FIRST)
        cubic_names = [
            key
            for key, values in ({"transitions": transitions} | all_signals).items()
            if is_cubic(values)
        ]
        if not cubic_names:
            return model
        try:
            alternative = build_model(ACTION_FIRST)
        except InputError:
            return model
        if not model._has_same_outcomes(alternative):
            raise InputError(
                f"{cubic_names[0]} has shape {(len(model.states),) * 3}, so its first axis could "
                f"be states or actions, and the two models differ. Pass axes={STATE_FIRST} or "
                f"axes={ACTION_FIRST}."
            )
        return model

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of states and of actions."""
        return len(self.states), len(self.actions)

    @property
    def pair(self) -> Array:
        """For each row, the index of its state-action pair in a flattened table."""
        return self.state * len(self.actions) + self.action

    @cached_property
    def has_outcomes(self) -> Array:
        """The (states, actions) mask of the pairs that have rows."""
        mask = np.zeros(self.shape, bool)
        mask.put(self.pair, True)
        return mask

    @cached_property
    def action_mask(self) -> Array:
        """`has_outcomes`, but with every action allowed in a state that has no rows."""
        return self.has_outcomes | ~self.has_outcomes.any(axis=1, keepdims=True)

    @cached_property
    def is_terminal(self) -> Array:
        """The mask of states without a decision.

        Such a state has no rows, or only terminating self-transitions with equal signals.
        """
        is_decision = ~self.terminated | (self.next_state != self.state)
        first_row = np.searchsorted(self.state, self.state)
        for column in self.signals.values():
            is_decision |= (column != column[first_row]).reshape(len(column), -1).any(axis=1)
        return np.bincount(self.state[is_decision], minlength=len(self.states)) == 0

    @cached_property
    def env_spaces(self) -> EnvSpaces:
        """The observation and action spaces."""
        return EnvSpaces.from_gymnasium(
            self.states.space, self.actions.space, not self.action_mask.all()
        )

    def build_steps(self, *, next_masks: bool = False) -> Step:
        """Return all rows as a batch of transitions at time zero, for evaluating features."""
        signals = dict(self.signals)
        zeros = np.broadcast_to(0.0, len(self.state))
        includes_masks = next_masks and self.env_spaces.has_action_mask
        return Step(
            observation=self.state,
            action=self.action,
            reward=signals.pop("reward", zeros),
            next_observation=self.next_state,
            terminated=self.terminated,
            signals=signals,
            time=np.broadcast_to(np.int32(0), len(self.state)),
            earned=zeros,
            next_mask=self.action_mask[self.next_state] if includes_masks else None,
        )

    def _has_same_outcomes(self, other: "TabularMDP") -> bool:
        names = ("state", "action", "next_state", "probability", "terminated", "start")
        columns = [(getattr(self, name), getattr(other, name)) for name in names]
        columns += [(column, other.signals[name]) for name, column in self.signals.items()]
        return all(np.array_equal(column, other_column) for column, other_column in columns)

    def _sort_rows(self, pair: Array, copy: bool) -> None:
        """Sort the rows by state-action pair, and drop those of probability zero."""
        order: Array = self.probability > 0
        if (pair[1:] < pair[:-1]).any():
            order = np.flatnonzero(order)[np.argsort(pair[order], kind="stable")]
        elif order.all() and not copy:
            return
        self.state = self.state[order]
        self.action = self.action[order]
        self.next_state = self.next_state[order]
        self.terminated = self.terminated[order]
        self.probability = self.probability[order]
        self.signals = {key: column[order] for key, column in self.signals.items()}

    def __repr__(self) -> str:
        states, actions = self.shape
        return f"<TabularMDP {self.name}: {states:,} states, {actions:,} actions>"


def _convert_signals_to_dict(signals: Mapping[str, Any] | None) -> dict[str, Any]:
    with reraise_conversion_errors("signals must map each name to its numbers"):
        return {} if signals is None else dict(signals)


def _build_signal_column(values: Any, name: str) -> Array:
    """A signal with one number in each row is a scalar, as it is in the samplers."""
    column = validation.to_float_array(values, name)
    return column.ravel() if column.ndim > 1 and column.size == len(column) else column
