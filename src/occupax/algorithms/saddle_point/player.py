"""The statistics that the policy player passes to the dual player."""

import jax.numpy as jnp

from occupax.pytrees import Array, pytree
from occupax.task import Task
from occupax.utilities.objective import FeatureExpectations


def compute_squared_violation_difference(
    task: Task, first: FeatureExpectations, second: FeatureExpectations
) -> Array:
    """Return each violation's squared difference between two estimates of the same features."""
    objective = task.goal
    first_violations = objective.compute_violations(objective.clip_to_domain(first))
    second_violations = objective.compute_violations(objective.clip_to_domain(second))
    return (first_violations - second_violations) ** 2


def compute_bound_sensitivities(task: Task, mixture: FeatureExpectations) -> list[Array]:
    """Return the change in each constraint's violation per unit of its bound, at `mixture`."""
    by_constraint = task.goal.split_expectations(mixture)[1:]
    return [
        constraint.compute_bound_sensitivity(expectations)
        for constraint, expectations in zip(task.goal.constraints, by_constraint, strict=True)
    ]


@pytree
class ConstraintVariance:
    """The sampling variance of each constraint's violation."""

    variance: Array
    """For one rollout. Later batches weigh more, as they are nearer the final policy."""
    batch_count: Array
    rollout_count: Array

    @classmethod
    def init(cls, task: Task) -> "ConstraintVariance":
        return cls(jnp.zeros(len(task.goal.constraints)), jnp.zeros(()), jnp.zeros(()))

    def update(self, variance: Array, rollout_count: Array) -> "ConstraintVariance":
        mean = self.variance + (variance - self.variance) * 2 / (self.batch_count + 2)
        return ConstraintVariance(mean, self.batch_count + 1, self.rollout_count + rollout_count)

    def compute_standard_error(self, used_fraction: Array) -> Array:
        """Extrapolate the standard error to the end of the budget, given its `used_fraction`."""
        rollout_count = self.rollout_count + (self.rollout_count == 0)
        return (self.variance * used_fraction / rollout_count) ** 0.5


@pytree
class RoundResult:
    """The feature expectations of a round's policy, and of the mixture that includes it."""

    round_index: Array
    member: FeatureExpectations
    mixture: FeatureExpectations
    standard_error: Array
    """The standard error that each constraint's violation will have at the end of the budget."""
    centers_signals: Array = False
    """Whether the policy player subtracts each signal's offset from the reward."""
