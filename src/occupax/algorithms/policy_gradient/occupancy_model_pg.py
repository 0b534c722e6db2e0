"""The base class of policy gradient on the pseudo-reward of a fitted occupancy model."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from occupax import estimators
from occupax._support.errors import InputError, validate_int, validate_positive_float
from occupax.algorithms.policy_gradient.baseline import ReturnBaseline
from occupax.algorithms.policy_gradient.gradient_ascent import (
    GradientAscentBase,
    GradientNormRMS,
    get_or_default,
)
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.estimators.model_rewards import OccupancyModelEstimator, get_separable_term
from occupax.estimators.occupancy_models.models import OccupancyModel
from occupax.estimators.reward_estimator import RewardEstimator
from occupax.policies.base import PolicyArchitecture
from occupax.policies.network import Network
from occupax.pytrees import Array, PyTree, pytree, static, tree_where
from occupax.task import Budget, Task
from occupax.utilities.features import Bins

DEFAULT_FIT_RATE = 0.1
# A table of logits shares nothing between states, so above this count it learns too slowly.
_MAX_TABLE_STATES = 4_096


@pytree
class OccupancyModelPGState:
    """Before round t: θₜ and λ̂ₜ₋₁."""

    update_count: Array
    params: PyTree
    estimate: PyTree
    """The state of the reward estimator."""
    gradient_norm_rms: GradientNormRMS
    baseline: ReturnBaseline


@pytree
class OccupancyModelPG(GradientAscentBase[OccupancyModelPGState]):
    """Policy gradient on the pseudo-reward of a fitted occupancy model.

    The other settings are those of `GradientAscentBase`.

    Attributes:
        batch_size: N, the number of rollouts per gradient.
        fit_rate: β, the weight of each round's rollouts in the model.
    """

    named_settings: ClassVar[dict[str, Any]] = {}

    baseline: bool = static(default=True)
    batch_size: int = static(default=4)
    fit_rate: float | None = None
    _occupancy_models: tuple[OccupancyModel | None, ...] = ()

    @abstractmethod
    def build_occupancy_model(self, task: Task, bins: Bins) -> OccupancyModel:
        """Return the occupancy model for the `bins` of one term."""

    @property
    def reward_estimator(self) -> RewardEstimator[Any]:
        """The source of the pseudo-rewards."""
        return OccupancyModelEstimator(self._occupancy_models, self.fit_rate)

    def init(self, task: Task, params: PyTree, key: Array) -> OccupancyModelPGState:
        estimate = self.reward_estimator.init(task, key)
        update_count = jnp.zeros((), jnp.int32)
        return OccupancyModelPGState(
            update_count, params, estimate, GradientNormRMS.init(), self.init_baseline(task)
        )

    def request(self, task: Task, state: OccupancyModelPGState) -> Request:
        return Request(state.params, self.batch_size, max_length=self.rollout_length)

    def step(
        self, task: Task, state: OccupancyModelPGState, trajectory: Trajectory
    ) -> OccupancyModelPGState:
        # The gradient uses the previous model, so refitting on the same rollouts adds no bias.
        estimate = self.reward_estimator.update(task, state.estimate, trajectory)
        return self.update_policy(task, state, trajectory, estimate)

    def update_policy(
        self,
        task: Task,
        state: OccupancyModelPGState,
        trajectory: Trajectory,
        estimate: PyTree,
        step_weights: Array = 1.0,
    ) -> OccupancyModelPGState:
        """Apply θₜ₊₁ = θₜ + α · mean g(τ, θₜ, rₜ₋₁), with each step scaled by `step_weights`."""
        previous_estimate = tree_where(
            state.update_count == 0, estimate, state.estimate
        )  # r₋₁ = r₀
        baseline, centered_task = state.baseline.center_signals(task, trajectory)
        returns = self.reward_estimator.compute_returns(
            centered_task, previous_estimate, trajectory
        )
        b = baseline.get_values(trajectory)
        g = estimators.score(task, trajectory, state.params, (returns - b) * step_weights)
        params, norm_rms = self.apply_gradient(state.params, state.gradient_norm_rms, g)
        baseline = baseline.update(trajectory, returns)
        return OccupancyModelPGState(state.update_count + 1, params, estimate, norm_rms, baseline)

    def report(self, state: OccupancyModelPGState) -> dict[str, Array]:
        return self.reward_estimator.get_metrics(state.estimate)

    def get_stop_reason(self, state: OccupancyModelPGState) -> str | None:
        return self.reward_estimator.get_failure_reason(state.estimate)

    def default_policy(self, task: Task, budget: Budget) -> PolicyArchitecture:
        space = task.env_spaces.observation_space
        is_large = space.dimensions > 1 and (space.value_count or 0) > _MAX_TABLE_STATES
        return Network() if is_large else super().default_policy(task, budget)

    def configure_occupancy_models(
        self, task: Task, budget: Budget, model_setting: object, fit_rollout_count: int = 0
    ) -> Self:
        """Return the validated settings. Each round also samples `fit_rollout_count` rollouts."""
        batch_size = validate_int("batch_size", self.batch_size)
        episode_count = budget.estimate_episode_count(task.criterion)
        self = self.configure_step_size(task, episode_count / (batch_size + fit_rollout_count))
        fit_rate = validate_positive_float(
            "fit_rate", get_or_default(self.fit_rate, DEFAULT_FIT_RATE)
        )
        if fit_rate > 1 and not fit_rollout_count:
            raise InputError(f"fit_rate is a fraction, so it must be at most 1; got {fit_rate:g}.")
        terms = map(get_separable_term, task.goal.terms)
        models = tuple(term and self.build_occupancy_model(task, term.features) for term in terms)
        if model_setting is not None and not any(models):
            raise InputError(
                f"{self.name} fits an occupancy model only for Entropy, LogCoverage and Imitation. "
                f"This problem has none of them, so {model_setting} would do nothing: omit it."
            )
        return replace(
            self, batch_size=batch_size, fit_rate=fit_rate, _occupancy_models=jax.device_put(models)
        )
