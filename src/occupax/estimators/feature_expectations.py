"""Pseudo-rewards from an exponential moving average of the feature expectations z."""

from dataclasses import replace

import jax.numpy as jnp

from occupax import estimators
from occupax.core.trajectory import Trajectory
from occupax.estimators.reward_estimator import Linearization, RewardEstimator
from occupax.pytrees import Array, combine, pytree
from occupax.task import Task
from occupax.utilities.objective import FeatureExpectations

# The averaging window, as a fraction of all episodes so far, and its minimum length.
_WINDOW_FRACTION = 0.05
_MIN_WINDOW_EPISODES = 5


@pytree
class FeatureExpectationEMA:
    """The exponentially decayed sum of φ, with its normaliser."""

    feature_expectations: FeatureExpectations
    mass: Array
    """The normaliser of `feature_expectations`: the discounted time observed, in episodes."""
    episode_count: Array

    @property
    def mean(self) -> FeatureExpectations:
        mean: FeatureExpectations = combine(
            (1 / jnp.maximum(self.mass, 1e-6), self.feature_expectations)
        )
        return mean


@pytree
class FeatureExpectationEstimator(RewardEstimator[FeatureExpectationEMA]):
    """Differentiates the utility at the average z. Batches are whole episodes or fragments."""

    def init(self, task: Task, key: Array) -> FeatureExpectationEMA:
        return FeatureExpectationEMA(task.goal.zeros(), jnp.zeros(()), jnp.zeros((), jnp.int32))

    def update(
        self, task: Task, state: FeatureExpectationEMA, trajectory: Trajectory
    ) -> FeatureExpectationEMA:
        steps = trajectory.steps
        criterion = task.criterion
        episode_count = state.episode_count + (trajectory.is_valid & (steps.time == 0)).sum()
        weights = criterion.compute_step_weight(steps.time) * trajectory.is_valid
        # Dividing by the time observed extrapolates each unfinished rollout. Dividing by the
        # episodes begun would make the estimate oscillate in proportion to the reward's offset.
        absorbing_criterion = (
            criterion if criterion.after_end == "restart" else replace(criterion, after_end="stay")
        )
        absorbing_mass = steps.terminated * absorbing_criterion.compute_absorbing_mass(steps.time)
        mass = (weights * (1 + absorbing_mass)).sum() / criterion.mass
        decay = jnp.exp(-mass / jnp.maximum(_MIN_WINDOW_EPISODES, _WINDOW_FRACTION * episode_count))
        batch_z = estimators.compute_weighted_expectations(task, trajectory, weights)
        z = combine((decay, state.feature_expectations), (1, batch_z))
        return FeatureExpectationEMA(z, decay * state.mass + mass, episode_count)

    def linearize(self, task: Task, state: FeatureExpectationEMA) -> Linearization:
        return Linearization(task.goal.features, task.slope(state.mean))

    def estimate_values(self, task: Task, state: FeatureExpectationEMA) -> Array:
        z = task.goal.clip_to_domain(state.mean)
        return jnp.append(task.goal.evaluate(z), task.goal.compute_violations(z))
