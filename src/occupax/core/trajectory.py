"""Sampled transitions, in the format that all samplers produce and all algorithms read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.devices import is_on_cpu
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.pytrees import Array, PyTree, get_namespace, pytree, static, take_rows

_ACCELERATOR_CHUNK_SIZE = 65_536


@pytree
class Step:
    """One transition, or a batch of transitions along a leading axis.

    Observations and actions are encoded: an integer for a finite space, and otherwise a flat
    vector. A utility's `features` function instead receives the environment's own values.

    Attributes:
        observation: The observation before the action.
        action: The action.
        reward: The reward.
        next_observation: The observation after the action.
        terminated: Whether the episode terminated.
        signals: The numeric entries of the environment's `info`, by name.
        time: The time index, from 0.
        earned: The discounted return accumulated before this step if it is tracked, else zero.
        mask: The action mask at `observation`, or None.
        next_mask: The action mask at `next_observation`, or None.
        after_end: Whether this is a synthetic transition for time in an absorbing state. Static.
        truncated: Whether the environment's time limit, the horizon or the request's length was
            reached. As in Gymnasium, it is independent of `terminated`. The end of a fragment or of
            the budget is not a truncation. None unless the request has `records_truncation`.
        log_probability: log π(action | observation) of the behaviour policy. None unless the
            request has `records_log_probability`.

    Example:
        >>> import occupax as ox
        >>> def is_moving_left(step: ox.Step):
        ...     return step.action == 0
        >>> utility = ox.Utility(lambda total: total, features=is_moving_left)
        >>> problem = ox.Problem("FrozenLake-v1", utility, horizon=1)
        >>> round(ox.evaluate(problem, "uniform").value, 2)
        0.25
    """

    observation: Array
    action: Array
    reward: Array
    next_observation: Array
    terminated: Array
    signals: dict[str, Array]
    time: Array
    earned: Array
    mask: Array | None = None
    next_mask: Array | None = None
    after_end: bool = static(default=False)
    truncated: Array | None = None
    log_probability: Array | None = None

    def __getitem__(self, index: Any) -> "Step":
        step: Step = jax.tree.map(lambda column: column[index], self)
        return step

    def take_rows(self, rows: Array) -> "Step":
        """Return `self[rows]` without bounds checks. The indices must be in range."""
        step: Step = jax.tree.map(lambda column: take_rows(column, rows), self)
        return step

    def signal(self, name: str) -> Array:
        """Look up the reward or another signal by name.

        Args:
            name: "reward", or a key of `signals`.

        Returns:
            The value of the signal.

        Raises:
            KeyError: If there is no such signal.

        Example:
            >>> import occupax as ox
            >>> step = ox.Step(0, 1, 2.0, 4, False, {"cost": 0.5}, time=0, earned=0.0)
            >>> step.signal("reward"), step.signal("cost")
            (2.0, 0.5)
        """
        return self.reward if name == "reward" else self.signals[name]

    def cast_observations(self, dtype: Any) -> "Step":
        """Cast the observation codes to `dtype`. None keeps the current dtype."""
        if dtype is None:
            return self
        return dataclasses.replace(
            self,
            observation=self.observation.astype(dtype),
            next_observation=self.next_observation.astype(dtype),
        )

    def decode_values(self, env_spaces: EnvSpaces) -> "Step":
        """Convert one transition's observations and action to the environment's own values."""
        return dataclasses.replace(
            self,
            observation=env_spaces.observation_space.decode(self.observation),
            action=env_spaces.decode_action(self.action),
            next_observation=env_spaces.observation_space.decode(self.next_observation),
        )

    def build_absorbing_transitions(
        self, env_spaces: EnvSpaces, per_action: bool
    ) -> tuple["Step", Array]:
        """Build the absorbing-state transitions that would follow these steps on termination.

        Returns k consecutive transitions for each step, and their (steps, k) weights. With
        `per_action` there is one for each action, and the allowed actions have equal weight. A
        vector action is NaN, which features treat as a zero contribution.
        """
        xp = get_namespace(self.action)
        step_count = len(self.terminated)
        repeat_count = env_spaces.action_count if per_action and env_spaces.action_count else 1
        weights = xp.ones((step_count, repeat_count))
        if repeat_count > 1 and self.next_mask is not None:
            weights = weights * (self.next_mask | ~self.next_mask.any(axis=1, keepdims=True))
        repeated = (
            self[np.repeat(np.arange(step_count), repeat_count)] if repeat_count > 1 else self
        )
        if env_spaces.action_count:
            action = xp.tile(xp.arange(repeat_count, dtype=repeated.action.dtype), step_count)
        else:
            action = xp.full_like(repeated.action, np.nan)
        absorbing_steps = dataclasses.replace(
            repeated,
            observation=repeated.next_observation,
            action=action,
            reward=xp.zeros_like(repeated.reward),
            signals={name: xp.zeros_like(column) for name, column in repeated.signals.items()},
            mask=repeated.next_mask,
            after_end=True,
            truncated=None,
            log_probability=None,
        )
        return absorbing_steps, weights / weights.sum(axis=1, keepdims=True)


@pytree
class Trajectory:
    """The rollouts of one `Request`, concatenated in arrays of fixed size.

    Only the first `step_count` steps and the first `episodes` entries of `episode_ends` are valid;
    the rest is padding. `fold_steps` and `map_steps` process chunks and skip the padding.

    Attributes:
        steps: The transitions, with a leading axis of length `capacity`.
        episode_index: For each step, the index of its rollout.
        episode_ends: For each rollout, the index of its last step.
        step_count: The number of valid steps.
        episodes: The number of valid rollouts.
        finished_count: The number of finished rollouts. The last may continue in the next request.
        env_step_count: The number of environment steps taken, including those of idle
            sub-environments of a vector environment. None means `step_count`.

    Example:
        >>> import numpy as np
        >>> import occupax as ox
        >>> from occupax.core.trajectory import Trajectory
        >>> steps = ox.Problem("FrozenLake-v1").model.build_steps()[:3]
        >>> trajectory = Trajectory.from_steps(steps, np.array([False, True, True]), 2)
        >>> int(trajectory.episodes), trajectory.episode_starts.tolist()
        (2, [0, 2])
    """

    steps: Step
    episode_index: Array
    episode_ends: Array
    step_count: Array
    episodes: Array
    finished_count: Array
    env_step_count: Array | None = None

    @classmethod
    def from_steps(
        cls, steps: Step, is_last: Array, finished_count: int, env_step_count: Array = None
    ) -> "Trajectory":
        """Build a trajectory from NumPy steps and a mask of each rollout's last step."""
        ends = is_last.nonzero()[0].astype(np.int32)
        counts = np.int32(len(is_last)), np.int32(len(ends)), np.int32(finished_count)
        return cls(steps, is_last.cumsum(dtype=np.int32) - is_last, ends, *counts, env_step_count)

    @property
    def budget_step_count(self) -> Array:
        """The number of steps that count against the budget."""
        return self.step_count if self.env_step_count is None else self.env_step_count

    @property
    def capacity(self) -> int:
        """The number of rows, including padding."""
        return len(self.episode_index)

    @property
    def is_valid(self) -> Array:
        """For each row, whether it is a sampled step and not padding."""
        return get_namespace(self.step_count).arange(self.capacity) < self.step_count

    @property
    def is_last(self) -> Array:
        """For each step, whether it is the last of its rollout."""
        xp = get_namespace(self.step_count)
        is_boundary = xp.roll(self.episode_index, -1) != self.episode_index
        return is_boundary | (xp.arange(self.capacity) == self.step_count - 1)

    @property
    def episode_starts(self) -> Array:
        """For each rollout, the index of its first step."""
        xp = get_namespace(self.episode_ends)
        later_starts = xp.minimum(self.episode_ends[:-1] + 1, self.step_count - 1)
        return xp.concatenate([xp.zeros(1, np.int32), later_starts])

    def compute_truncated_mass(self, criterion: Criterion) -> Array:
        """Return the total discounted mass after the ends of the truncated rollouts."""
        xp = get_namespace(self.episode_ends)
        next_time = self.steps.time[self.episode_ends] + 1
        is_terminated = self.steps.terminated[self.episode_ends] & (
            criterion.after_end != "restart"
        )
        is_truncated = (xp.arange(len(self.episode_ends)) < self.finished_count) & ~is_terminated
        return (is_truncated * criterion.compute_mass_from(next_time)).sum()

    def _fold_chunks(self, add_chunk: Callable[..., PyTree], start: PyTree, size: int) -> PyTree:
        """Fold `add_chunk(total, first_row, rows, is_valid)` over the chunks with valid steps."""

        def process_chunk(chunk_index: Array, total: PyTree) -> PyTree:
            rows = chunk_index * size + jnp.arange(size, dtype=jnp.int32)
            # Padding repeats the last valid step, so that features never receive invalid values.
            return add_chunk(
                total,
                chunk_index * size,
                jnp.minimum(rows, self.step_count - 1),
                rows < self.step_count,
            )

        return jax.lax.fori_loop(0, (self.step_count + size - 1) // size, process_chunk, start)

    def _choose_chunk_size(self, size: int) -> int:
        return min(size if is_on_cpu() else max(size, _ACCELERATOR_CHUNK_SIZE), self.capacity)

    def fold_steps(
        self,
        add: Callable[[PyTree, Step, Array], PyTree],
        start: PyTree,
        weights: Array,
        chunk_size: int,
    ) -> PyTree:
        """Fold `add(total, steps, weights)` over chunks of steps. Padding has weight zero."""

        def add_chunk(total: PyTree, first_row: Array, rows: Array, is_valid: Array) -> PyTree:
            return add(
                total, self.steps.take_rows(rows), jnp.where(is_valid, take_rows(weights, rows), 0)
            )

        return self._fold_chunks(add_chunk, start, self._choose_chunk_size(chunk_size))

    def map_steps(self, function: Callable[[Step], Array], chunk_size: int) -> Array:
        """Apply `function`, which returns one number for each step. Padding gives zero."""

        def add_chunk(values: Array, first_row: Array, rows: Array, is_valid: Array) -> Array:
            chunk_values = jnp.where(is_valid, function(self.steps.take_rows(rows)), 0).astype(
                values.dtype
            )
            return jax.lax.dynamic_update_slice_in_dim(values, chunk_values, first_row, 0)

        chunk_size = self._choose_chunk_size(chunk_size)
        zeros = jnp.zeros(-(-self.capacity // chunk_size) * chunk_size)
        return self._fold_chunks(add_chunk, zeros, chunk_size)[: self.capacity]

    def fill_accumulated_returns(self, criterion: Criterion) -> "Trajectory":
        """Compute `steps.earned` for complete NumPy rollouts, even if the policy ignores it."""
        discounted_rewards = criterion.compute_step_weight(
            self.steps.time
        ) * self.steps.reward.astype(float)
        preceding_sums = np.cumsum(discounted_rewards) - discounted_rewards
        accumulated_returns = (
            preceding_sums - preceding_sums[self.episode_starts][self.episode_index]
        )
        return dataclasses.replace(
            self, steps=dataclasses.replace(self.steps, earned=accumulated_returns)
        )

    def pad_to_capacity(self, step_capacity: int, episode_capacity: int) -> "Trajectory":
        """Pad a NumPy trajectory with zeros, so that compiled code always sees one shape."""

        def pad_column(column: Array, size: int = step_capacity) -> Array:
            padded = np.zeros((size, *column.shape[1:]), column.dtype)
            padded[: len(column)] = column
            return padded

        columns, episode_index = jax.tree.map(pad_column, (self.steps, self.episode_index))
        episode_ends = pad_column(self.episode_ends, episode_capacity)
        return dataclasses.replace(
            self, steps=columns, episode_index=episode_index, episode_ends=episode_ends
        )
