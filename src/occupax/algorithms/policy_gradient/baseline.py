"""A time-dependent baseline: the running mean of the return-to-go at each time step."""

from dataclasses import replace

import jax.numpy as jnp

from occupax.algorithms.offsets import SignalOffsets
from occupax.core.trajectory import Step, Trajectory
from occupax.estimators import CHUNK_SIZE
from occupax.pytrees import Array, pytree, take_rows
from occupax.task import Task

# Returns drift with the policy and the pseudo-reward, so the weight of old rollouts is capped.
_MAX_ROLLOUT_WEIGHT = 20


@pytree
class ReturnBaseline:
    """The means are of earlier rollouts only, so subtracting them biases no gradient."""

    means: Array
    counts: Array
    offsets: SignalOffsets | None = None
    """The means are of returns less these offsets."""

    @classmethod
    def init(cls, task: Task, max_length: int | None) -> "ReturnBaseline":
        """Return an empty baseline, which stays zero if `max_length` is None or 0."""
        zeros = jnp.zeros(max_length or 0)
        return cls(zeros, zeros, SignalOffsets.init(task) if max_length else None)

    @property
    def centers_signals(self) -> Array:
        return self.offsets is not None and self.offsets.is_enabled

    def center_signals(self, task: Task, trajectory: Trajectory) -> tuple["ReturnBaseline", Task]:
        """Return this baseline with its offsets measured, and the task for computing returns."""
        if self.offsets is None:
            return self, task
        offsets = self.offsets.update(task, trajectory)
        return replace(self, offsets=offsets), offsets.center_task(task)

    def get_values(self, trajectory: Trajectory) -> Array:
        """Return the baseline at each step of `trajectory`."""
        if not self.means.size:
            return 0.0
        if len(trajectory.episode_ends) == 1:
            return self.means
        return take_rows(self.means, trajectory.steps.time)

    def update(self, trajectory: Trajectory, returns: Array) -> "ReturnBaseline":
        if not self.means.size:
            return self

        def add_returns(sums: Array, steps: Step, chunk_returns: Array) -> Array:
            return sums.at[steps.time].add(chunk_returns, mode="promise_in_bounds")

        if len(trajectory.episode_ends) == 1:
            sums = returns * trajectory.is_valid
            batch_counts = trajectory.is_valid
        else:
            sums = trajectory.fold_steps(
                add_returns, jnp.zeros_like(self.means), returns, CHUNK_SIZE
            )
            is_valid = jnp.arange(len(trajectory.episode_ends)) < trajectory.episodes
            end_times = take_rows(trajectory.steps.time, trajectory.episode_ends)
            lengths = jnp.where(is_valid, end_times + 1, 0)
            batch_counts = (jnp.arange(len(self.means)) < lengths[:, None]).sum(axis=0)
        counts = jnp.minimum(self.counts, _MAX_ROLLOUT_WEIGHT) + batch_counts
        means = self.means + (sums - batch_counts * self.means) / jnp.maximum(counts, 1)
        return replace(self, means=means, counts=counts)
