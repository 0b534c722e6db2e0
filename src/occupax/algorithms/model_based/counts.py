"""Sufficient statistics of sampled transitions. Their size follows the visited states."""

from functools import cached_property

import jax
import numpy as np

from occupax.core.trajectory import Trajectory
from occupax.pytrees import Array, pytree
from occupax.task import Task
from occupax.utilities.features import Bins, SignalFeatures


@pytree
class SignalStatistics:
    """The mean, variance and range of one signal in each group of samples."""

    mean: Array
    variance: Array
    minimum: Array
    maximum: Array

    @classmethod
    def from_samples(cls, values: Array) -> "SignalStatistics":
        """Build one group for each sample."""
        values = np.asarray(values, float)
        return cls(values, np.zeros_like(values), values, values)

    def merge_groups(self, count: Array, offsets: Array) -> "SignalStatistics":
        """Merge the runs of groups that begin at `offsets`. The groups have `count` samples."""
        weight = count.reshape(-1, *[1] * (self.mean.ndim - 1))
        run_lengths = np.diff(offsets, append=len(count))

        def compute_mean(values: Array) -> Array:
            return np.add.reduceat(weight * values, offsets) / np.add.reduceat(weight, offsets)

        # Deviations from the minimum keep a constant signal exact, whatever its offset.
        minimum = np.minimum.reduceat(self.minimum, offsets)
        mean = minimum + compute_mean(self.mean - np.repeat(minimum, run_lengths, axis=0))
        deviation = self.mean - np.repeat(mean, run_lengths, axis=0)
        variance = compute_mean(self.variance + deviation**2)
        return SignalStatistics(mean, variance, minimum, np.maximum.reduceat(self.maximum, offsets))


@pytree
class TransitionCounts:
    """Each distinct outcome that was sampled, and each state that was observed.

    Attributes:
        outcomes: Sorted rows of (state, action, next state, terminated), as observation codes.
        signals: The statistics of each signal, by outcome.
        outcome_counts: The number of samples of each outcome.
        states: The sorted codes of the observed states. The fields below have a row for each.
        start_counts: The number of episodes that began in the state.
        truncation_counts: The number of episodes that the environment truncated in the state.
        is_forbidden: (states, actions) flags of the actions that the latest action mask excludes.
    """

    outcomes: Array
    signals: dict[str, SignalStatistics]
    outcome_counts: Array
    states: Array
    start_counts: Array
    truncation_counts: Array
    is_forbidden: Array

    @classmethod
    def init(cls, action_count: int) -> "TransitionCounts":
        """Build the counts of no samples."""
        return cls(
            outcomes=np.zeros((0, 4), np.int32),
            signals={},
            outcome_counts=np.zeros(0),
            states=np.zeros(0, np.int32),
            start_counts=np.zeros(0),
            truncation_counts=np.zeros(0),
            is_forbidden=np.zeros((0, action_count), bool),
        )

    @cached_property
    def indexed_outcomes(self) -> tuple[Array, Array, Array, Array]:
        """The columns of `outcomes`, with indices into `states` in place of codes."""
        state, action, next_state, terminated = self.outcomes.T
        return (
            np.searchsorted(self.states, state),
            action,
            np.searchsorted(self.states, next_state),
            terminated == 1,
        )

    @cached_property
    def pair_counts(self) -> Array:
        """(states, actions): the number of samples of each pair."""
        state, action, _, _ = self.indexed_outcomes
        pair = np.ravel_multi_index((state, action), self.is_forbidden.shape)
        flat_counts = np.bincount(pair, self.outcome_counts, self.is_forbidden.size)
        return flat_counts.reshape(self.is_forbidden.shape)

    @cached_property
    def is_untried(self) -> Array:
        """(states, actions): allowed pairs with no sample, except in states that are terminal."""
        _, _, next_state, terminated = self.indexed_outcomes
        is_nonterminal = self.pair_counts.any(axis=1)
        is_nonterminal[next_state[~terminated]] = True
        return (self.pair_counts == 0) & ~self.is_forbidden & is_nonterminal[:, None]

    def update(self, task: Task, trajectory: Trajectory, rollout_length: int) -> "TransitionCounts":
        """Add a NumPy trajectory, whose rollouts were limited to `rollout_length` steps."""
        steps = trajectory.steps
        states = np.union1d(self.states, np.append(steps.observation, steps.next_observation))
        state = np.searchsorted(states, steps.observation)
        next_state = np.searchsorted(states, steps.next_observation)

        def expand_rows(column: Array) -> Array:
            expanded = np.zeros((len(states), *column.shape[1:]), column.dtype)
            expanded[np.searchsorted(states, self.states)] = column
            return expanded

        is_restart = np.append(False, (steps.terminated & ~trajectory.is_last)[:-1])
        is_start = (steps.time == 0) | is_restart
        ends = trajectory.episode_ends[: int(trajectory.finished_count)]
        truncated = ends[~steps.terminated[ends] & (steps.time[ends] + 1 < rollout_length)]
        is_forbidden = expand_rows(self.is_forbidden)
        if steps.mask is not None and steps.next_mask is not None:
            is_forbidden[next_state] = ~steps.next_mask
            is_forbidden[state] = ~steps.mask
        return TransitionCounts(
            *self._merge_outcomes(task, trajectory),
            states=states,
            start_counts=expand_rows(self.start_counts)
            + np.bincount(state[is_start], minlength=len(states)),
            truncation_counts=expand_rows(self.truncation_counts)
            + np.bincount(next_state[truncated], minlength=len(states)),
            is_forbidden=is_forbidden & ~is_forbidden.all(axis=1, keepdims=True),
        )

    def _merge_outcomes(
        self, task: Task, trajectory: Trajectory
    ) -> tuple[Array, dict[str, SignalStatistics], Array]:
        steps = trajectory.steps
        columns = [steps.observation, steps.action, steps.next_observation, steps.terminated]
        outcomes = np.concatenate([self.outcomes, np.stack(columns, axis=1).astype(np.int32)])
        count = np.append(self.outcome_counts, np.ones(len(steps.reward)))
        signals = {
            name: SignalStatistics.from_samples(values)
            for name, values in {"reward": steps.reward, **steps.signals}.items()
        }
        if self.signals:
            signals = jax.tree.map(lambda *arrays: np.concatenate(arrays), self.signals, signals)
        keys = outcomes
        # Totals of a signal need only its moments; risk and users' features need each value.
        if not all(isinstance(features, Bins | SignalFeatures) for features in task.goal.features):
            values = [signal.mean.reshape(len(count), -1) for signal in signals.values()]
            keys = np.hstack([outcomes, *values])
        order = np.lexsort(keys.T[::-1])
        offsets = np.flatnonzero(np.append(True, np.diff(keys[order], axis=0).any(axis=1)))
        signals = jax.tree.map(lambda column: column[order], signals)
        merged = {
            name: signal.merge_groups(count[order], offsets) for name, signal in signals.items()
        }
        return outcomes[order[offsets]], merged, np.add.reduceat(count[order], offsets)
