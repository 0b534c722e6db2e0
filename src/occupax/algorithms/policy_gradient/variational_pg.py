"""Variational policy gradient: the gradient as the solution of a saddle-point problem."""

from dataclasses import replace
from typing import ClassVar, Self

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
from occupax.pytrees import Array, PyTree, combine, pytree, tree_zeros_like
from occupax.task import Budget, Task
from occupax.utilities.objective import FeatureExpectations
from occupax.utilities.terms import Curvature


@pytree
class VariationalPGState:
    """After `rollout_count` rollouts: θ, the dual reward as μ = ∇F*(r), and x."""

    rollout_count: Array
    params: PyTree
    dual: FeatureExpectations
    direction: PyTree
    gradient_norm_rms: GradientNormRMS
    baseline: ReturnBaseline


@pytree
class VariationalPG(GradientAscentBase[VariationalPGState]):
    """Variational policy gradient: the gradient as the solution of a saddle-point problem.

    After Zhang, Koppel, Bedi, Szepesvári and Wang, "Variational Policy Gradient Method for
    Reinforcement Learning with General Utilities", NeurIPS 2020. For concave F with conjugate F*,
    the gradient is the limit as δ → 0 of the x in

        maxₓ min_r  ⟨r, λ(θ)⟩ − F*(r) + δ (⟨∇_θ ⟨r, λ(θ)⟩, x⟩ − ‖x‖² / 2)

    Each rollout τₖ of a batch gives one stochastic step to each player. The dual reward takes a
    mirror step in the geometry of F*, on μ = ∇F*(r), so F* itself is never evaluated:

        x ← x + (g(τₖ, θ, r) − x) / k
        μ ← μ + β (λ(τₖ) − μ),  r = ∇F(μ)
        θ ← θ + η x,  after the batch

    λ(τ) is a rollout's occupancy estimate, and g(τ, θ, r) its policy gradient for the reward r.
    The name "variational-pg" selects `baseline=True`.

    Attributes:
        step_size: The norm of a typical update. None scales it with 1 / √(number of updates).
        learning_rate: A fixed multiple of the gradient, as in the papers, instead of `step_size`.
        rollout_length: H, the truncation length. None is the horizon, or the length that
            truncates 0.1% of the discounted mass.
        baseline: Whether to subtract each signal's offset and the mean return at each time step.
        batch_size: The number of rollouts per saddle-point solve.
        dual_step_size: β, at most 1. The dual reward persists across batches, so it averages
            about 1/β rollouts. None is 1 / √(number of episodes in the budget).

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.VariationalPG(batch_size=20)
        >>> algorithm.name, algorithm.settings["batch_size"]
        ('variational-pg', 20)
    """

    name: ClassVar[str] = "variational-pg"
    needs: ClassVar[Curvature] = Curvature.CONCAVE

    batch_size: int = 10
    dual_step_size: float | None = None

    def init(self, task: Task, params: PyTree, key: Array) -> VariationalPGState:
        return VariationalPGState(
            rollout_count=jnp.zeros((), jnp.int32),
            params=params,
            dual=task.goal.zeros(),
            direction=tree_zeros_like(params),
            gradient_norm_rms=GradientNormRMS.init(),
            baseline=self.init_baseline(task),
        )

    def request(self, task: Task, state: VariationalPGState) -> Request:
        return Request(state.params, 1, max_length=self.rollout_length)

    def step(
        self, task: Task, state: VariationalPGState, trajectory: Trajectory
    ) -> VariationalPGState:
        k = state.rollout_count % self.batch_size + 1
        beta = jnp.maximum(jnp.asarray(self.dual_step_size), 1 / (state.rollout_count + 1))
        rollout_occupancy = estimators.occupancy(task, trajectory)
        dual = combine((1 - beta, state.dual), (beta, rollout_occupancy))

        # The reward comes from earlier rollouts only, once there are any, or it would bias x.
        reward = task.slope(combine((1, state.dual), (state.rollout_count == 0, rollout_occupancy)))
        baseline, centered_task = state.baseline.center_signals(task, trajectory)
        returns = estimators.returns(centered_task, trajectory, reward)
        b = baseline.get_values(trajectory)
        g = estimators.score(task, trajectory, state.params, returns - b)
        x = combine((1 - 1 / k, state.direction), (1 / k, g))

        is_batch_end = k == self.batch_size
        current = (state.params, state.gradient_norm_rms)
        params, norm_rms = jax.lax.cond(
            is_batch_end, lambda: self.apply_gradient(*current, x), lambda: current
        )
        baseline = baseline.update(trajectory, returns)
        return VariationalPGState(state.rollout_count + 1, params, dual, x, norm_rms, baseline)

    def configure(self, task: Task, budget: Budget) -> Self:
        batch_size = validate_int("batch_size", self.batch_size)
        episode_count = budget.estimate_episode_count(task.criterion)
        beta = get_or_default(self.dual_step_size, episode_count**-0.5)
        if validate_positive_float("dual_step_size", beta) > 1:
            raise InputError(f"dual_step_size must be at most 1; got {beta!r}.")
        configured = self.configure_step_size(task, episode_count / batch_size)
        return replace(configured, batch_size=batch_size, dual_step_size=float(beta))
