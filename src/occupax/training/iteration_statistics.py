"""The statistics that accumulate over the samples of one training iteration."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from occupax import estimators
from occupax.core.request import Request
from occupax.core.trajectory import Step, Trajectory
from occupax.policies.table import Table
from occupax.pytrees import Array, combine, get_namespace, pytree
from occupax.task import Task
from occupax.utilities.objective import FeatureExpectations

# A constrained run stores a few dozen visit tables.
_MAX_VISIT_TABLE_SIZE = 1_000_000


@pytree
class IterationStatistics:
    """Accumulators for one iteration."""

    feature_sums: FeatureExpectations
    """Σ λ(τ) over the rollouts that finished."""
    pending_feature_sums: FeatureExpectations
    """The same sum over the rollouts that the next fragment continues."""
    counters: Array
    """The counts of updates, started episodes, finished rollouts and steps, in one array."""
    truncated_mass: Array
    """The discounted mass after the ends of truncated rollouts."""
    visits: Array
    """Discounted state-action counts, which collapse a mixture of tables into one table."""

    @classmethod
    def init(cls, task: Task, pending_sums: FeatureExpectations) -> "IterationStatistics":
        zeros = tuple(np.zeros(sums.shape) for sums in pending_sums)
        return cls(zeros, pending_sums, np.zeros(4, np.int32), np.zeros(()), _init_visits(task))

    @property
    def episode_count(self) -> Array:
        return self.counters[1]

    @property
    def finished_count(self) -> Array:
        return self.counters[2]

    @property
    def step_count(self) -> Array:
        return self.counters[3]

    @property
    def feature_expectations(self) -> FeatureExpectations:
        """The sample mean of λ(τ) over the finished rollouts."""
        return tuple(sums / max(1, int(self.finished_count)) for sums in self.feature_sums)

    def update(self, task: Task, request: Request, trajectory: Trajectory) -> "IterationStatistics":
        """Return the statistics with `trajectory` added, in compiled code or on the host."""
        xp = get_namespace(trajectory.step_count)
        criterion = task.criterion
        feature_sums = self.feature_sums
        pending_sums = self.pending_feature_sums
        finished_count = trajectory.finished_count
        rollout_indices = xp.arange(len(trajectory.episode_ends))
        start_times = trajectory.steps.time[trajectory.episode_starts]
        is_valid = rollout_indices < trajectory.episodes
        if xp is jnp and request.episodes is not None:
            # Only the end of the budget leaves a rollout unfinished; that batch is left out.
            finished_count *= finished_count == trajectory.episodes
            batch_mean = estimators.occupancy(task, trajectory)
            feature_sums = combine((1, feature_sums), (finished_count, batch_mean))
        else:
            weights = criterion.compute_step_weight(trajectory.steps.time)
            is_finished = trajectory.episode_index < finished_count
            finished_sums = _sum_features(task, trajectory, weights * is_finished)
            unfinished_sums = _sum_features(task, trajectory, weights * ~is_finished)
            # The pending sums are split among rollouts by their mass in earlier fragments.
            total_mass = criterion.compute_mass_from(0 * start_times)
            earlier_mass = is_valid * (total_mass - criterion.compute_mass_from(start_times))
            finished_mass = (earlier_mass * (rollout_indices < finished_count)).sum()
            fraction = finished_mass / xp.maximum(earlier_mass.sum(), 1e-30)
            feature_sums = combine((1, feature_sums), (1, finished_sums), (fraction, pending_sums))
            pending_sums = combine((1, unfinished_sums), (1 - fraction, pending_sums))
        started_count = (is_valid & (start_times == 0)).sum()
        increments = [1, started_count, finished_count, trajectory.budget_step_count]
        return IterationStatistics(
            feature_sums,
            pending_sums,
            self.counters + xp.array(increments, np.int32),
            self.truncated_mass + trajectory.compute_truncated_mass(criterion),
            _add_visits(self.visits, task, trajectory),
        )


def _sum_features(task: Task, trajectory: Trajectory, weights: Array) -> FeatureExpectations:
    if isinstance(weights, jax.Array):
        return estimators.compute_weighted_expectations(task, trajectory, weights)
    indices = np.flatnonzero(weights)
    return estimators.compute_expectations_on_host(
        task, trajectory.steps[indices], weights[indices]
    )


def _init_visits(task: Task) -> Array:
    """Return zeros shaped like the policy's table, or an empty array if visits are not needed."""
    shape = Table.compute_shape(task.policy_spec)
    is_needed = task.goal.constraints and task.policy_spec.architecture.is_tabular
    return np.zeros(
        shape if is_needed and shape and math.prod(shape) <= _MAX_VISIT_TABLE_SIZE else 0
    )


def _add_visits(visits: Array, task: Task, trajectory: Trajectory) -> Array:
    """Return `visits` with the trajectory's steps added, in compiled code or on the host."""
    if not visits.size:
        return visits

    def get_indices(steps: Step) -> tuple[Array, ...]:
        return (steps.time, steps.observation, steps.action)[-visits.ndim :]

    weights = task.criterion.compute_step_weight(trajectory.steps.time) * 1.0
    if get_namespace(trajectory.step_count) is np:
        visits = np.array(visits)
        np.add.at(visits, get_indices(trajectory.steps), weights)
        return visits
    return trajectory.fold_steps(
        lambda total, steps, chunk_weights: total.at[get_indices(steps)].add(chunk_weights),
        visits,
        weights,
        estimators.CHUNK_SIZE,
    )
