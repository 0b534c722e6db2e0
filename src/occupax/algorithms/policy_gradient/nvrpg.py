"""N-VR-PG: normalised variance-reduced policy gradient."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp

from occupax import estimators
from occupax._support.errors import make_unknown_name_error, validate_int, validate_positive_float
from occupax.algorithms.base import Algorithm
from occupax.algorithms.policy_gradient.baseline import ReturnBaseline
from occupax.algorithms.policy_gradient.gradient_ascent import get_or_default
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.pytrees import (
    Array,
    PyTree,
    combine,
    pytree,
    static,
    take_rows,
    tree_normalize,
    tree_where,
    tree_zeros_like,
)
from occupax.task import Budget, Task
from occupax.utilities.objective import FeatureExpectations

# For each schedule: the exponent of 2 / (t + 1) in ηₜ, and of 1 / T in α.
_EXPONENTS = {"general": (2 / 3, 2 / 3), "concave": (1.0, 0.9)}
# A single rollout has capacity up to this truncated mass, so no budget triggers a recompilation.
_MIN_TRUNCATED_MASS = 1e-6
_EARLY_UPDATES = 50
# Lagrange multipliers keep changing the objective. Stale momentum saturates the policy in the
# infeasible region, so under constraints ηₜ stays above this times √batch_size.
_MIN_ETA = 0.1


@pytree
class NVRPGState:
    """Before update t: θₜ, θₜ₋₁, λₜ₋₁, rₜ₋₁, rₜ₋₂ and dₜ₋₁."""

    update_count: Array
    params: PyTree
    previous_params: PyTree
    occupancy: FeatureExpectations
    utility_gradient: FeatureExpectations
    previous_utility_gradient: FeatureExpectations
    direction: PyTree
    baseline: ReturnBaseline
    saturated_update_count: Array
    """The number of early updates in which the sampled actions had probabilities near 1."""


@pytree
class NVRPG(Algorithm[NVRPGState]):
    """N-VR-PG: normalised variance-reduced policy gradient.

    Algorithm 1 of Barakat, Fatkhullin and He, "Reinforcement Learning with General Utilities:
    Simpler Variance Reduction and Large State-Action Space", ICML 2023. With τₜ sampled under θₜ,
    and the importance weight w = w(τₜ | θₜ₋₁, θₜ):

        uₜ = λ(τₜ) (1 − w)
        λₜ = ηₜ λ(τₜ) + (1 − ηₜ)(λₜ₋₁ + uₜ)
        rₜ = ∇F(λₜ)
        vₜ = g(τₜ, θₜ, rₜ₋₁) − w g(τₜ, θₜ₋₁, rₜ₋₂)
        dₜ = ηₜ g(τₜ, θₜ, rₜ₋₁) + (1 − ηₜ)(dₜ₋₁ + vₜ)
        θₜ₊₁ = θₜ + α dₜ / ‖dₜ‖

    λ(τ) is a rollout's occupancy estimate, and g(τ, θ, r) its policy gradient for the reward r.
    `NVRPG()` is the algorithm as printed. The name "nvrpg" selects `baseline=True` and
    `batch_size=None`.

    Attributes:
        step_size: α, the norm of every update. None is α₀ / T^(2/3), or α₀ / T^0.9 on the concave
            schedule, for T updates and an α₀ that depends on the policy architecture.
        rollout_length: H, the truncation length. None is the horizon, or log(T + 1) / (1 − γ),
            capped in batches at the length that truncates 0.1% of the discounted mass.
        batch_size: The number of rollouts per update. None is 8 for a table, 1 for a network, and
            16 for a risk measure of the return.
        baseline: Whether to subtract each signal's offset and the mean return at each time step.
        schedule: The momentum schedule: "general", ηₜ = (2 / (t + 1))^(2/3), or "concave",
            ηₜ = 2 / (t + 1).

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.NVRPG(step_size=0.05, batch_size=8)
        >>> algorithm.name, algorithm.settings["step_size"]
        ('nvrpg', 0.05)
    """

    name: ClassVar[str] = "nvrpg"
    named_settings: ClassVar[dict[str, Any]] = {"baseline": True, "batch_size": None}

    step_size: float | None = None
    rollout_length: int | None = None
    batch_size: int | None = static(default=1)
    baseline: bool = static(default=False)
    schedule: Literal["general", "concave"] = static(default="general")
    _max_rollout_length: int | None = static(default=None)

    def init(self, task: Task, params: PyTree, key: Array) -> NVRPGState:
        zero_expectations = task.goal.zeros()
        zero_count = jnp.zeros((), jnp.int32)
        return NVRPGState(
            update_count=zero_count,
            params=params,
            previous_params=params,
            occupancy=zero_expectations,
            utility_gradient=zero_expectations,
            previous_utility_gradient=zero_expectations,
            direction=tree_zeros_like(params),
            baseline=ReturnBaseline.init(task, self._max_rollout_length if self.baseline else 0),
            saturated_update_count=zero_count,
        )

    def request(self, task: Task, state: NVRPGState) -> Request:
        return Request(
            state.params,
            self.batch_size,
            max_length=self._max_rollout_length,
            truncation_length=self.rollout_length,
        )

    def step(self, task: Task, state: NVRPGState, trajectory: Trajectory) -> NVRPGState:
        eta = self._compute_eta(task, state.update_count)
        w = estimators.importance_weights(task, trajectory, state.previous_params, state.params)
        # uₜ = λ(τₜ) (1 − w)
        batch_occupancy = estimators.occupancy(task, trajectory)
        u = estimators.occupancy(task, trajectory, 1 - w)
        # λₜ = ηₜ λ(τₜ) + (1 − ηₜ)(λₜ₋₁ + uₜ)
        occupancy = combine((eta, batch_occupancy), (1 - eta, state.occupancy), (1 - eta, u))
        # rₜ = ∇F(λₜ), with r₋₁ = r₀
        r = task.slope(occupancy)
        previous_r = tree_where(state.update_count == 0, r, state.utility_gradient)
        # vₜ = g(τₜ, θₜ, rₜ₋₁) − w g(τₜ, θₜ₋₁, rₜ₋₂)
        baseline, centered_task = state.baseline.center_signals(task, trajectory)
        returns = estimators.returns(centered_task, trajectory, previous_r)
        old_returns = estimators.returns(centered_task, trajectory, state.previous_utility_gradient)
        b = baseline.get_values(trajectory)
        g = estimators.score(task, trajectory, state.params, returns - b)
        weighted_returns = take_rows(w, trajectory.episode_index) * (old_returns - b)
        weighted_g = estimators.score(task, trajectory, state.previous_params, weighted_returns)
        v = combine((1, g), (-1, weighted_g))
        # dₜ = ηₜ g(τₜ, θₜ, rₜ₋₁) + (1 − ηₜ)(dₜ₋₁ + vₜ)
        direction = combine((eta, g), (1 - eta, state.direction), (1 - eta, v))
        # θₜ₊₁ = θₜ + α dₜ / ‖dₜ‖
        params = combine((1, state.params), (self.step_size, tree_normalize(direction)))

        is_saturated = _is_saturated_early(task, state, trajectory)
        return NVRPGState(
            update_count=state.update_count + 1,
            params=params,
            previous_params=state.params,
            occupancy=occupancy,
            utility_gradient=r,
            previous_utility_gradient=previous_r,
            direction=direction,
            baseline=baseline.update(trajectory, returns),
            saturated_update_count=state.saturated_update_count + is_saturated,
        )

    def _compute_eta(self, task: Task, t: Array) -> Array:
        min_eta = _MIN_ETA * math.sqrt(self.batch_size or 1) if task.goal.constraints else 0.0
        return jnp.clip((2 / (t + 1.0)) ** _EXPONENTS[self.schedule][0], min_eta, 1)

    def centers_signals(self, state: NVRPGState) -> bool:
        return bool(state.baseline.centers_signals)

    def get_notes(self, state: NVRPGState) -> tuple[str, ...]:
        # Policy selection detects a later collapse from the drop in value, but not an early one.
        note = (
            f"The policy collapsed to a deterministic one within {_EARLY_UPDATES} updates, and its "
            "gradient vanished. Unless that policy is optimal, use a smaller step_size."
        )
        return (note,) if state.saturated_update_count > _EARLY_UPDATES / 2 else ()

    def configure(self, task: Task, budget: Budget) -> Self:
        self.refuse_average(task)
        if self.schedule not in _EXPONENTS:
            raise make_unknown_name_error("schedule", self.schedule, _EXPONENTS)
        criterion = task.criterion
        is_tabular = task.policy_spec.architecture.is_tabular
        # A risk measure of the return depends on rare rollouts, so it needs larger batches.
        default_batch_size = 16 if task.goal.observes_accumulated_return else 8 if is_tabular else 1
        batch_size = validate_int("batch_size", get_or_default(self.batch_size, default_batch_size))
        update_count = math.ceil(budget.estimate_episode_count(criterion) / batch_size)
        max_length = (
            criterion.compute_rollout_length(_MIN_TRUNCATED_MASS)
            if batch_size == 1
            else criterion.compute_rollout_length()
        )
        if self.rollout_length is not None:
            length = validate_int("rollout_length", self.rollout_length)
            length = min(length, criterion.horizon or length)
            max_length = max(max_length, length)
        else:
            paper_length = criterion.horizon or math.log(update_count + 1) / (
                1 - criterion.discount
            )
            length = min(math.ceil(paper_length), max_length)
        # A table's logit affects one state, whereas a network's weight affects every state.
        base_step_size = (3.0 if is_tabular else 0.2) * batch_size**0.25
        base_step_size *= 3 if self.schedule == "concave" else 1
        step_size = base_step_size / (update_count + 1) ** _EXPONENTS[self.schedule][1]
        return replace(
            self,
            step_size=validate_positive_float(
                "step_size", get_or_default(self.step_size, step_size)
            ),
            rollout_length=length,
            batch_size=batch_size,
            _max_rollout_length=max_length,
        )


def _is_saturated_early(task: Task, state: NVRPGState, trajectory: Trajectory) -> Array:
    """Detect early saturation. A large step saturates a whole network, but few rows of a table."""
    if task.policy_spec.architecture.is_tabular or (task.env_spaces.action_count or 1) == 1:
        return 0

    def is_saturated() -> Array:
        compute_chunk = partial(estimators.compute_log_probabilities, task, state.params)
        log_probabilities = trajectory.map_steps(compute_chunk, estimators.CHUNK_SIZE)
        return log_probabilities.sum() > -0.01 * trajectory.step_count

    return jax.lax.cond(state.update_count < _EARLY_UPDATES, is_saturated, lambda: False)
