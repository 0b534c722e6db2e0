"""The replay buffer of algorithms that learn from fragments."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from occupax.core.trajectory import Step, Trajectory
from occupax.pytrees import Array, PyTree, pytree, tree_where
from occupax.task import Task


@pytree
class TransitionBuffer:
    """A FIFO buffer of fragments, oldest first. Padding rows repeat a valid transition."""

    transitions: Step
    log_probabilities: Array
    """Of each action, under its behaviour policy."""
    is_valid: Array
    is_last: Array
    """Whether the next row is not the successor of this one."""

    @classmethod
    def init(cls, task: Task, capacity: int) -> "TransitionBuffer":
        steps = jax.tree.map(jnp.asarray, task.make_zero_steps(capacity))
        return cls(steps, jnp.zeros(capacity), jnp.zeros(capacity, bool), jnp.ones(capacity, bool))

    def update(self, task: Task, trajectory: Trajectory, params: PyTree) -> "TransitionBuffer":
        """Append `trajectory`, which was sampled under `params`, and drop the oldest rows."""
        row_count = trajectory.capacity
        is_valid = trajectory.is_valid
        steps = trajectory.steps[jnp.minimum(jnp.arange(row_count), trajectory.step_count - 1)]
        if "reward" not in dict(task.signals):
            # No term reads the reward, so the buffer was allocated without its shape.
            steps = replace(steps, reward=jnp.zeros(row_count))
        fragment = TransitionBuffer(
            steps,
            task.policy_spec.compute_log_probabilities(params, steps),
            is_valid,
            trajectory.is_last | ~is_valid,
        )

        def append_rows(old_rows: Array, new_rows: Array) -> Array:
            return jnp.concatenate([old_rows[row_count:], new_rows.astype(old_rows.dtype)])

        # The initial zeros could lie outside the domain of the features.
        padding = steps[jnp.zeros(len(self.is_valid), int)]
        previous = replace(
            self, transitions=tree_where(self.is_valid.any(), self.transitions, padding)
        )
        buffer: TransitionBuffer = jax.tree.map(append_rows, previous, fragment)
        return buffer

    def subsample_transitions(self, count: int) -> Step:
        """Return at most `count` evenly spaced valid transitions."""
        capacity = len(self.is_valid)
        first_index = jnp.argmax(self.is_valid)
        count = min(count, capacity)
        return self.transitions[first_index + jnp.arange(count) * (capacity - first_index) // count]
