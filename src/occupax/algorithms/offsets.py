"""Subtract a constant from each signal, so that a shifted reward gives the same policy gradient.

A running baseline cannot do this alone. It is zero at the first update, importance weights
multiply the constant before the baseline is subtracted, and float32 returns lose the signal's
variation to rounding. So the constant is removed from each step, before any sum.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from occupax.core.criterion import Criterion
from occupax.core.trajectory import Step, Trajectory
from occupax.pytrees import Array, PyTree, pytree, static, tree_where
from occupax.task import Task
from occupax.utilities.features import DenseFeatures, Features, SignalFeatures


@pytree
class SignalOffsets:
    """The mean of each signal in the first batch. A termination in that batch disables them."""

    means: dict[str, Array]
    is_enabled: Array
    truncation_length: Array
    """The maximum rollout length in the first batch. Zero before that batch."""

    @classmethod
    def init(cls, task: Task) -> "SignalOffsets":
        names = {
            features.name for features in task.goal.features if isinstance(features, SignalFeatures)
        }
        means = {name: jnp.zeros(()) for name in names}
        return cls(means, jnp.zeros((), bool), jnp.zeros((), jnp.int32))

    def update(self, task: Task, trajectory: Trajectory) -> "SignalOffsets":
        """Measure the offsets if `trajectory` is the first batch. Later batches change nothing."""
        if not self.means:
            return self

        def measure_offsets() -> "SignalOffsets":
            steps = trajectory.steps
            means = {
                name: _compute_mean(steps.signal(name), trajectory.is_valid).astype(mean.dtype)
                for name, mean in self.means.items()
            }
            length = jnp.where(trajectory.is_valid, steps.time + 1, 0).max().astype(jnp.int32)
            return SignalOffsets(means, jnp.ones((), bool), length)

        offsets: SignalOffsets = jax.lax.cond(
            self.truncation_length == 0,
            lambda: measure_offsets().disable_on_termination(task, trajectory),
            lambda: self,
        )
        return offsets

    def disable_on_termination(self, task: Task, trajectory: Trajectory) -> "SignalOffsets":
        """Where episodes terminate, a shift changes the optimum: zero is the reward afterwards."""
        has_terminated = (
            find_absorbing_steps(task.criterion, trajectory.steps) & trajectory.is_valid
        )
        return replace(self, is_enabled=self.is_enabled & ~has_terminated.any())

    def center_task(self, task: Task) -> Task:
        """Return `task` with centred signals. Its returns differ by a function of time alone."""

        def center_features(node: PyTree) -> PyTree:
            if not isinstance(node, SignalFeatures):
                return node
            return _CenteredSignal(self, node.name, task.criterion)

        objective = jax.tree.map(
            center_features, task.goal, is_leaf=lambda node: isinstance(node, Features)
        )
        return replace(task, goal=objective)


def find_absorbing_steps(criterion: Criterion, steps: Step) -> Array:
    """Return, for each step, whether it terminates the episode with no restart to follow."""
    return steps.terminated & (criterion.after_end != "restart")


def _compute_mean(values: Array, is_valid: Array) -> Array:
    """Average relative to the first value, so that the mean of a constant is exact."""
    return values[0] + jnp.where(is_valid, values - values[0], 0).sum() / is_valid.sum()


@pytree
class _CenteredSignal(DenseFeatures):
    """`SignalFeatures`, (signal, 1), minus (offset, 1) at every time before truncation."""

    offsets: SignalOffsets
    name: str = static()
    criterion: Criterion = static()

    includes_absorbing_mass = False
    size = 2

    def compute_values(self, steps: Step) -> Array:
        offsets = self.offsets
        mean = tree_where(offsets.is_enabled, offsets.means[self.name], 0.0)
        # A terminating step also accounts for the steps that it prevents. Otherwise the total
        # subtracted would depend on the actions, and would bias the gradient.
        horizon: Array = jnp.maximum(offsets.truncation_length, steps.time + 1)
        remaining_mass = replace(self.criterion, horizon=horizon).compute_remaining_mass(
            steps.time + 1
        )
        prevented_mass = (
            find_absorbing_steps(self.criterion, steps) * self.criterion.discount * remaining_mass
        )
        signal = (steps.signal(self.name) - mean) - mean * prevented_mass
        return jnp.stack([signal, jnp.where(offsets.is_enabled, -prevented_mass, 1)], axis=1)
