"""Policy gradient with a linear model of the occupancy measure."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError, make_unknown_name_error, validate_int
from occupax.algorithms.policy_gradient.gradient_ascent import get_or_default
from occupax.algorithms.policy_gradient.occupancy_model_pg import (
    DEFAULT_FIT_RATE,
    OccupancyModelPG,
    OccupancyModelPGState,
)
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.estimators.model_rewards import OccupancyEstimate, OccupancyModelEstimator
from occupax.estimators.occupancy_models.domain import Domain
from occupax.estimators.occupancy_models.features import (
    FeatureMapSpec,
    OneHot,
    Tiles,
    as_feature_map_spec,
    is_tabular_domain,
)
from occupax.estimators.occupancy_models.models import LinearModel, OccupancyModel
from occupax.estimators.reward_estimator import RewardEstimator
from occupax.pytrees import Array, PyTree, pytree, static
from occupax.task import Budget, Task
from occupax.utilities.features import Bins

_DRAWS = ("all", "uniform", "start")
_DEFAULT_FIT_STEPS = 100


@pytree
class SGDRegressionEstimator(OccupancyModelEstimator):
    """Fits linear models by the printed regression: one SGD step for each of the first rollouts.

    Attributes:
        step_size: β. The inherited `fit_rate` applies only to terms that have no model.
        fit_steps: K.
        draws: The distribution of the states, as in `LinearPG`.
    """

    step_size: Array
    fit_steps: int = static()
    draws: str = static()

    def update(
        self, task: Task, state: OccupancyEstimate, trajectory: Trajectory
    ) -> OccupancyEstimate:
        estimate = self._add_batch(task, state, trajectory, refit=False)
        key = jax.random.fold_in(state.key, state.update_count)
        weights = tuple(
            model and self._fit_weights(task, model, model_weights, trajectory, key)
            for model, model_weights in zip(self.models, estimate.weights, strict=True)
        )
        return replace(estimate, weights=weights)

    def _fit_weights(
        self, task: Task, model: Any, weights: PyTree, trajectory: Trajectory, key: Array
    ) -> PyTree:
        pairs = self.sample_pairs(model.domain, trajectory, key)
        targets = _compute_regression_targets(task, model.domain, trajectory, pairs)

        def apply_sgd_step(k: Array, omega: Array) -> Array:
            error = model.features.compute_inner_products(omega, pairs[k][None]) - targets[k]
            return omega - model.features.compute_moments(
                pairs[k][None], 2 * error * self.step_size
            )

        step_count = jnp.minimum(len(pairs), trajectory.finished_count)
        omega = jax.lax.fori_loop(0, step_count, apply_sgd_step, weights["omega"])
        return {"omega": omega, "mass": jnp.asarray(task.criterion.mass)}

    def sample_pairs(self, domain: Domain, trajectory: Trajectory, key: Array) -> Array:
        """Sample K points, each independent of the rollout that gives its target."""
        count = self.fit_steps
        low = jnp.append(domain.low, 0)
        high = jnp.append(domain.high, domain.action_count)
        pairs = jax.random.randint(key, (count, len(low)), low.astype(int), high.astype(int))
        if self.draws == "start":
            first_steps = trajectory.steps[trajectory.episode_starts[1 : count + 1]]
            starts = domain.compute_points(first_steps)
            action_dimensions = (
                domain.state_bins.reads_action * _count_continuous_action_dimensions(domain)
            )
            state_dimensions = len(domain.cell_counts) - action_dimensions
            pairs = jnp.where(jnp.arange(len(low)) < state_dimensions, starts, pairs)
        return pairs.astype(jnp.int32)

    def get_failure_reason(self, state: OccupancyEstimate) -> str | None:
        if all(np.isfinite(weights["omega"]).all() for weights in state.weights if weights):
            return None
        return "the regression diverged; lower fit_rate"


@pytree
class LinearPG(OccupancyModelPG):
    """Policy gradient with a linear model ⟨φ, ω⟩ of the occupancy measure.

    Algorithm 2 of Barakat, Fatkhullin and He, "Reinforcement Learning with General Utilities:
    Simpler Variance Reduction and Large State-Action Space", ICML 2023. Round t samples K + N
    rollouts under θₜ:

        K times, for a sampled pair (s, a):   ω ← ω − 2β (⟨φ(s, a), ω⟩ − λ(τₖ)(s, a)) φ(s, a)
        rₜ = ∇F(⟨φ, ω⟩)
        θₜ₊₁ = θₜ + α · (1/N) Σᵢ g(τᵢ, θₜ, rₜ₋₁)

    λ(τ) is a rollout's occupancy estimate, and g(τ, θ, r) its policy gradient for the reward r.
    By default no pair is sampled: the regression step is averaged over all pairs in closed form,
    and the same N rollouts are used for the gradient and then for the regression.

    Attributes:
        step_size: The norm of a typical update. None scales it with 1 / √(number of updates).
        learning_rate: A fixed multiple of the gradient, as in the papers, instead of `step_size`.
        rollout_length: H, the truncation length. None is the horizon, or the length that
            truncates 0.1% of the discounted mass.
        baseline: Whether to subtract each signal's offset and the mean return at each time step.
        batch_size: N, the number of rollouts per gradient.
        fit_rate: β. With `draws="all"`, the weight of each round's rollouts in the model, and None
            is 0.1. Otherwise the SGD step size, and None is 0.1 / max ‖φ‖².
        features: φ: "one-hot", "tiles", "radial", "fourier", an object such as `Radial(36)`, or a
            JAX function of an observation. None is one-hot for a small table, otherwise tiles.
        draws: The states that the regression fits: "all" at once, or one per SGD step, sampled
            "uniform" over the space or, as printed, from the "start" distribution.
        fit_steps: K, the number of SGD steps per round, unless `draws="all"`. None is 100.

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.LinearPG(features="tiles")
        >>> algorithm.name, algorithm.settings["features"]
        ('linear-pg', 'tiles')
    """

    name: ClassVar[str] = "linear-pg"

    features: Any = static(default=None)
    draws: Literal["all", "uniform", "start"] = static(default="all")
    fit_steps: int | None = static(default=None)

    @property
    def reward_estimator(self) -> RewardEstimator[Any]:
        if self.fit_steps is None:
            return super().reward_estimator
        return SGDRegressionEstimator(
            self._occupancy_models, DEFAULT_FIT_RATE, self.fit_rate, self.fit_steps, self.draws
        )

    def request(self, task: Task, state: OccupancyModelPGState) -> Request:
        rollout_count = (self.fit_steps or 0) + self.batch_size
        return Request(state.params, rollout_count, max_length=self.rollout_length)

    def step(
        self, task: Task, state: OccupancyModelPGState, trajectory: Trajectory
    ) -> OccupancyModelPGState:
        if self.fit_steps is None:
            return super().step(task, state, trajectory)
        estimate = self.reward_estimator.update(task, state.estimate, trajectory)
        # The gradient is a mean over the rollouts after the first K.
        gradient_rollout_count = jnp.maximum(trajectory.episodes - self.fit_steps, 1)
        step_weights = (
            (trajectory.episode_index >= self.fit_steps)
            * trajectory.episodes
            / gradient_rollout_count
        )
        return self.update_policy(task, state, trajectory, estimate, step_weights)

    def _select_feature_spec(self, domain: Domain) -> FeatureMapSpec:
        if self.features is None:
            return OneHot() if is_tabular_domain(domain) else Tiles()
        return as_feature_map_spec(self.features)

    def build_occupancy_model(self, task: Task, bins: Bins) -> OccupancyModel:
        spec = self._select_feature_spec(Domain.from_bins(bins, task.env_spaces))
        domain = Domain.from_bins(bins, task.env_spaces, spec.grid)
        return LinearModel(spec.bind(domain.split_by_action() if self.fit_steps else domain))

    def configure(self, task: Task, budget: Budget) -> Self:
        if self.draws not in _DRAWS:
            raise make_unknown_name_error("draws value", self.draws, _DRAWS)
        if self.draws != "all":
            fit_steps = get_or_default(self.fit_steps, _DEFAULT_FIT_STEPS)
            self = replace(self, fit_steps=validate_int("fit_steps", fit_steps))
        elif self.fit_steps is not None:
            raise InputError(
                f"fit_steps={self.fit_steps!r} requires draws='uniform' or 'start'; got 'all'."
            )
        needs_default_sgd_rate = self.fit_steps and self.fit_rate is None
        self = self.configure_occupancy_models(task, budget, self.features, self.fit_steps or 0)
        if needs_default_sgd_rate:
            # An SGD step overshoots once β‖φ‖² exceeds 1/2.
            feature_maps = [
                model.features for model in self._occupancy_models if isinstance(model, LinearModel)
            ]
            max_squared_norm = max(
                (feature_map.estimate_max_squared_norm() for feature_map in feature_maps),
                default=1.0,
            )
            self = replace(self, fit_rate=DEFAULT_FIT_RATE / max_squared_norm)
        specs = {
            self._select_feature_spec(model.domain) for model in self._occupancy_models if model
        }
        return replace(self, features=specs.pop()) if len(specs) == 1 else self


def _count_continuous_action_dimensions(domain: Domain) -> int:
    return 0 if domain.env_spaces.action_count else domain.env_spaces.action_space.dimensions


def _compute_regression_targets(
    task: Task, domain: Domain, trajectory: Trajectory, points: Array
) -> Array:
    """Return the Monte Carlo target λ(τₖ) at `points[k]`, for each of the first rollouts."""
    criterion = task.criterion
    steps = trajectory.steps
    point_count = len(points)
    point_index = jnp.where(trajectory.is_valid, trajectory.episode_index, point_count)
    step_points = domain.compute_points(steps)
    is_at_point = (step_points == points[jnp.minimum(point_index, point_count - 1)]).all(axis=1)
    step_mass = is_at_point * criterion.compute_step_weight(steps.time)
    occupancy = jax.ops.segment_sum(step_mass, point_index, point_count)
    if domain.state_bins.reads_action:
        return occupancy  # The absorbing state has no continuous action.
    last_steps = steps[trajectory.episode_ends[:point_count]]
    absorbing_steps, weights = last_steps.build_absorbing_transitions(
        task.env_spaces, domain.reads_action
    )
    absorbing_points = domain.compute_points(absorbing_steps).reshape(*weights.shape, -1)
    is_absorbed_at_point = (absorbing_points == points[:, None]).all(axis=-1)
    absorbing_mass = (
        last_steps.terminated
        * criterion.compute_step_weight(last_steps.time)
        * criterion.compute_absorbing_mass(last_steps.time)
    )
    return occupancy + absorbing_mass * (is_absorbed_at_point * weights).sum(axis=1)
