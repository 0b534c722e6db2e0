"""TSIVR-PG: truncated stochastic incremental variance-reduced policy gradient."""

import math
from dataclasses import replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from occupax import estimators
from occupax._support.errors import validate_int, validate_positive_float
from occupax.algorithms.policy_gradient.baseline import ReturnBaseline
from occupax.algorithms.policy_gradient.gradient_ascent import (
    GradientAscentBase,
    GradientNormRMS,
    compute_default_step_size,
    get_or_default,
)
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.pytrees import (
    Array,
    PyTree,
    combine,
    pytree,
    static,
    take_rows,
    tree_norm,
    tree_where,
    tree_zeros_like,
)
from occupax.task import Budget, Task
from occupax.utilities.objective import FeatureExpectations

# The default N is at most this. Requests have this capacity, so no budget triggers a recompilation.
_MAX_DEFAULT_LARGE_BATCH = 36
# Lagrange multipliers keep changing the objective, and a long epoch would use stale ones.
_CONSTRAINED_LARGE_BATCH = 8
_CONSTRAINED_EPOCH_LENGTH = 2


@pytree
class TSIVRPGState:
    """Before update j of an epoch: θⱼ, θⱼ₋₁, λⱼ₋₁, rⱼ₋₁, rⱼ₋₂ and gⱼ₋₁."""

    epoch_update_index: Array
    params: PyTree
    previous_params: PyTree
    occupancy: FeatureExpectations
    utility_gradient: FeatureExpectations
    previous_utility_gradient: FeatureExpectations
    direction: PyTree
    gradient_norm_rms: GradientNormRMS
    baseline: ReturnBaseline


def _compute_per_decision_weights(
    task: Task, trajectory: Trajectory, target_params: PyTree, behavior_params: PyTree
) -> Array:
    """Return ωₜ = Π_{h≤t} π_target(aₕ | sₕ) / π_behavior(aₕ | sₕ) for each step t."""
    log_ratios = estimators.compute_log_ratios(task, trajectory, target_params, behavior_params)
    sums_to_go = estimators.compute_sums_to_go(trajectory, log_ratios)
    rollout_sums = take_rows(
        take_rows(sums_to_go, trajectory.episode_starts), trajectory.episode_index
    )
    return jnp.exp(rollout_sums - sums_to_go + log_ratios)


@pytree
class TSIVRPG(GradientAscentBase[TSIVRPGState]):
    """TSIVR-PG: truncated stochastic incremental variance-reduced policy gradient.

    Algorithm 1 of Zhang, Ni, Yu, Szepesvári and Wang, "On the Convergence and Sample Efficiency
    of Variance-Reduced Policy Gradient Method", NeurIPS 2021. An epoch starts with means over N
    rollouts,

        λ₀ = λ(τ),  r₋₁ = r₀ = ∇F(λ₀),  g₀ = g(τ, θ₀, r₀)

    and continues for j = 1, …, m − 1 with means over B rollouts sampled under θⱼ. The subscript ω
    applies the per-decision importance weights of θⱼ₋₁ relative to θⱼ:

        λⱼ = λⱼ₋₁ + λ(τ) − λ_ω(τ),  rⱼ = ∇F(λⱼ)
        gⱼ = gⱼ₋₁ + g(τ, θⱼ, rⱼ₋₁) − g_ω(τ, θⱼ₋₁, rⱼ₋₂)
        θⱼ₊₁ = θⱼ + min(η, δ / ‖gⱼ‖) gⱼ,  also for j = 0

    λ(τ) is a rollout's occupancy estimate, and g(τ, θ, r) its policy gradient for the reward r.
    The name "tsivr-pg" selects `baseline=True`.

    Attributes:
        step_size: The norm of a typical update. None scales it with 1 / √(number of updates).
        learning_rate: A fixed multiple of the gradient, as in the papers, instead of `step_size`.
        rollout_length: H, the truncation length. None is the horizon, or the length that
            truncates 0.1% of the discounted mass.
        baseline: Whether to subtract each signal's offset and the mean return at each time step.
        large_batch: N. None grows with the budget, up to 36, or up to 8 under constraints.
        batch_size: B. None is √N, as in the paper.
        epoch_length: m. None is √N, as in the paper, or 2 under constraints.
        radius: δ, the maximum norm of an update. None is the norm of a typical update.

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.TSIVRPG(large_batch=100, batch_size=10)
        >>> algorithm.name, algorithm.settings["large_batch"]
        ('tsivr-pg', 100)
    """

    name: ClassVar[str] = "tsivr-pg"

    large_batch: int | None = None
    batch_size: int | None = None
    epoch_length: int | None = None
    radius: float | None = None
    _max_batch_size: int | None = static(default=None)

    def init(self, task: Task, params: PyTree, key: Array) -> TSIVRPGState:
        zero_expectations = task.goal.zeros()
        return TSIVRPGState(
            epoch_update_index=jnp.zeros((), jnp.int32),
            params=params,
            previous_params=params,
            occupancy=zero_expectations,
            utility_gradient=zero_expectations,
            previous_utility_gradient=zero_expectations,
            direction=tree_zeros_like(params),
            gradient_norm_rms=GradientNormRMS.init(),
            baseline=self.init_baseline(task),
        )

    def request(self, task: Task, state: TSIVRPGState) -> Request:
        batch_size = tree_where(state.epoch_update_index == 0, self.large_batch, self.batch_size)
        return Request(
            state.params,
            self._max_batch_size,
            max_length=self.rollout_length,
            active_count=batch_size,
        )

    def step(self, task: Task, state: TSIVRPGState, trajectory: Trajectory) -> TSIVRPGState:
        baseline, centered_task = state.baseline.center_signals(task, trajectory)
        b = baseline.get_values(trajectory)

        def compute_corrections() -> PyTree:
            """Return λⱼ₋₁ − λ_ω(τ) and gⱼ₋₁ − g_ω(τ, θⱼ₋₁, rⱼ₋₂)."""
            omega = _compute_per_decision_weights(
                task, trajectory, state.previous_params, state.params
            )
            weights = omega * task.criterion.compute_step_weight(trajectory.steps.time)
            weighted_occupancy = estimators.compute_weighted_expectations(
                task, trajectory, weights / trajectory.episodes
            )
            rewards = estimators.compute_pseudo_rewards(
                centered_task, trajectory, state.previous_utility_gradient
            )
            returns = estimators.compute_sums_to_go(trajectory, weights * rewards)
            g = estimators.score(task, trajectory, state.previous_params, returns - omega * b)
            return combine((1, (state.occupancy, state.direction)), (-1, (weighted_occupancy, g)))

        is_epoch_start = state.epoch_update_index == 0
        zeros = tree_zeros_like((state.occupancy, state.direction))
        occupancy_correction, direction_correction = jax.lax.cond(
            is_epoch_start, lambda: zeros, compute_corrections
        )

        occupancy = combine((1, occupancy_correction), (1, estimators.occupancy(task, trajectory)))
        r = task.slope(occupancy)
        previous_r = tree_where(is_epoch_start, r, state.utility_gradient)  # r₋₁ = r₀
        returns = estimators.returns(centered_task, trajectory, previous_r)
        g = estimators.score(task, trajectory, state.params, returns - b)
        direction = combine((1, direction_correction), (1, g))

        norm_rms = state.gradient_norm_rms.update(direction)
        learning_rate = jnp.minimum(
            self.compute_learning_rate(norm_rms), self.radius / tree_norm(direction)
        )
        params = combine((1, state.params), (learning_rate, direction))

        return TSIVRPGState(
            epoch_update_index=(state.epoch_update_index + 1) % self.epoch_length,
            params=params,
            previous_params=state.params,
            occupancy=occupancy,
            utility_gradient=r,
            previous_utility_gradient=previous_r,
            direction=direction,
            gradient_norm_rms=norm_rms,
            baseline=baseline.update(trajectory, returns),
        )

    def configure(self, task: Task, budget: Budget) -> Self:
        episode_count = budget.estimate_episode_count(task.criterion)
        has_constraints = bool(task.goal.constraints)
        max_large_batch = _CONSTRAINED_LARGE_BATCH if has_constraints else _MAX_DEFAULT_LARGE_BATCH
        large_batch = min(math.ceil(episode_count**0.5 / 2), max_large_batch)
        large_batch = validate_int("large_batch", get_or_default(self.large_batch, large_batch))
        root = round(math.sqrt(large_batch))
        batch_size = validate_int("batch_size", get_or_default(self.batch_size, root))
        epoch_length = get_or_default(
            self.epoch_length, _CONSTRAINED_EPOCH_LENGTH if has_constraints else root
        )
        epoch_length = validate_int("epoch_length", epoch_length)
        epoch_count = episode_count / (large_batch + (epoch_length - 1) * batch_size)
        self = self.configure_step_size(task, epoch_count * epoch_length)
        radius = self.step_size or compute_default_step_size(task, epoch_count * epoch_length)
        return replace(
            self,
            large_batch=large_batch,
            batch_size=batch_size,
            epoch_length=epoch_length,
            radius=validate_positive_float("radius", get_or_default(self.radius, radius)),
            _max_batch_size=max(large_batch, batch_size, _MAX_DEFAULT_LARGE_BATCH),
        )
