"""The primal-dual game for a concave utility under convex constraints."""

from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from occupax._support.errors import InputError, make_unknown_name_error
from occupax.algorithms.saddle_point.game import SaddlePointGame
from occupax.algorithms.saddle_point.player import RoundResult, compute_bound_sensitivities
from occupax.algorithms.scales import compute_rounding_error, compute_utility_scale
from occupax.pytrees import Array, combine, pytree, static
from occupax.task import Budget, Task
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations

_COST_PLAYERS = ("mirror-descent", "leader")
# The reward extrapolates the multipliers by this many steps, which damps the players' oscillation.
_OPTIMISM = 2
# If no weights are feasible, this caps the exponential tilt towards the least violating members.
_MAX_TILT = 50


@jax.jit
def _linearize_violations(
    objective: ConstrainedObjective, weights: Array, members: FeatureExpectations
) -> Array:
    """Return each member's violations, linearised at the mixture, as (constraints, members)."""

    def compute_violations(mixture_weights: Array) -> Array:
        mixture = tuple(mixture_weights @ expectations for expectations in members)
        return objective.compute_violations(objective.clip_to_domain(mixture))

    jacobian = jax.jacfwd(compute_violations)(weights)
    return jnp.nan_to_num(jacobian + (compute_violations(weights) - jacobian @ weights)[:, None])


@pytree
class PrimalDualState:
    reward: FeatureExpectations
    point: FeatureExpectations
    lagrange_multipliers: Array
    mean_lagrange_multipliers: Array
    objective_rms: Array
    violation_rms: Array
    """Root mean squares over the rounds. Their ratio is the unit of a Lagrange multiplier."""


@pytree
class PrimalDual(SaddlePointGame):
    """The primal-dual game for a concave utility under convex constraints.

    After Zahavy, O'Donoghue, Desjardins and Singh, "Reward is Enough for Convex MDPs", NeurIPS
    2021. Fenchel duality makes max F(λ) subject to h(λ) ≤ 0 a game between a policy and a reward.
    With the dual reward written as the gradient at a point μ, and Lagrange multipliers p:

        πₖ   = the best response to the reward ∇F(μₖ) − pₖ · ∇h(μₖ)
        μₖ₊₁ = μₖ + βₖ (λ(πₖ) − μₖ)
        pₖ₊₁ = max(0, pₖ + αₖ (h(μₖ) + ⟨∇h(μₖ), λ(πₖ) − μₖ⟩))

    The result is the mixture of the πₖ.

    For a table, the best response is planned on the empirical model, and the mixture is returned
    as one table. Any other architecture is trained by REINFORCE and returned as a mixture.

    Attributes:
        rounds: The number of policies in the mixture. None is 200 for a table, otherwise up to 40.
        policy_step_size: The `step_size` of REINFORCE, for a policy that is not a table.
        cost_player: The dual update. "mirror-descent" has βₖ = 1 / √(k + 1), in the geometry of
            the conjugate F*. "leader" (follow the leader) has βₖ equal to the mixture weight, which
            is the Frank-Wolfe method.
        margin: The confidence margin inside each constraint's bound, in standard errors.

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.PrimalDual(cost_player="leader")
        >>> algorithm.name, algorithm.settings["cost_player"]
        ('primal-dual', 'leader')
    """

    name: ClassVar[str] = "primal-dual"

    cost_player: Literal["mirror-descent", "leader"] = static(default="mirror-descent")
    margin: float = 2.5

    def init_dual(self, task: Task) -> PrimalDualState:
        zero_expectations = task.goal.zeros()
        constraint_zeros = jnp.zeros(len(task.goal.constraints))
        return PrimalDualState(
            reward=zero_expectations,
            point=zero_expectations,
            lagrange_multipliers=constraint_zeros,
            mean_lagrange_multipliers=constraint_zeros,
            objective_rms=jnp.zeros(()),
            violation_rms=constraint_zeros,
        )

    def update_dual(
        self, task: Task, dual: PrimalDualState, result: RoundResult
    ) -> PrimalDualState:
        objective = task.goal
        k = result.round_index
        weight = self.get_mixture_weight(k)
        beta = 1 / jnp.sqrt(k + 1)
        point = combine((1 - beta, dual.point), (beta, result.member))
        point = result.mixture if self.cost_player == "leader" else point

        old_point = objective.clip_to_domain(combine((k > 0, dual.point), (k == 0, point)))
        direction = combine((1, result.member), (-1, old_point))
        (value, violation), (value_change, violation_change) = jax.jvp(
            lambda z: (objective.evaluate(z), objective.compute_violations(z)),
            (old_point,),
            (direction,),
        )
        margin = self.margin * result.standard_error
        violation = jnp.nan_to_num(violation + violation_change + margin)
        mixture_violation = objective.compute_violations(objective.clip_to_domain(result.mixture))
        mixture_violation = jnp.nan_to_num(mixture_violation + margin)

        def update_rms(rms: Array, sample: Array) -> Array:
            return jnp.hypot(rms * jnp.sqrt(k / (k + 1)), jnp.nan_to_num(sample) * beta)

        objective_rms = update_rms(dual.objective_rms, value_change)
        violation_rms = update_rms(dual.violation_rms, violation)
        violation_scale = jnp.where(violation_rms > 0, violation_rms, jnp.inf)
        is_centered = result.centers_signals
        scale = compute_utility_scale(objective, objective_rms, value, is_centered)
        unit = scale * (k > 0) / violation_scale
        # Multipliers from before the utility varied are in a provisional unit, so convert them.
        old_scale = compute_utility_scale(objective, dual.objective_rms, value, is_centered)
        was_constant = dual.objective_rms <= compute_rounding_error(value)
        conversion = jnp.where(was_constant, scale / old_scale, 1)
        old_multipliers = conversion * dual.lagrange_multipliers
        # The mixture's violation adds what the sum over rounds misses: curvature and model updates.
        error = jnp.clip((violation + mixture_violation / beta) / violation_scale, -2, 2)
        increment = beta * unit / 2 * error
        multipliers = jnp.maximum(0, old_multipliers + increment)
        optimistic_multipliers = jnp.maximum(0, multipliers + _OPTIMISM * increment)
        reward = objective.compute_gradient(point, optimistic_multipliers)

        sensitivities = jnp.array(compute_bound_sensitivities(task, result.mixture))
        mean_multipliers = (1 - weight) * conversion * dual.mean_lagrange_multipliers
        mean_multipliers = mean_multipliers + weight * old_multipliers * sensitivities
        return PrimalDualState(
            reward, point, multipliers, mean_multipliers, objective_rms, violation_rms
        )

    def reweight_mixture(
        self, task: Task, weights: Array, members: FeatureExpectations, standard_error: Array
    ) -> Array:
        """Project `weights`, in KL divergence, onto those that satisfy the estimated constraints.

        Trained policies track the multipliers too slowly for these to converge in a few rounds.
        """
        if not task.goal.constraints:
            return weights
        violations = np.asarray(_linearize_violations(task.goal, weights, members), float).T
        violations = violations + self.margin * standard_error
        violations *= weights[:, None] > 0
        max_violations = np.abs(violations).max(axis=0)
        violations /= np.where(max_violations > 0, max_violations, 1)

        def compute_log_partition(tilt: Array) -> Array:
            return special.logsumexp(-violations @ tilt, b=weights)

        constraint_count = len(standard_error)
        bounds = [(0, _MAX_TILT)] * constraint_count
        tilt = optimize.minimize(compute_log_partition, np.zeros(constraint_count), bounds=bounds).x
        return weights * np.exp(-violations @ tilt - compute_log_partition(tilt))

    def get_lagrange_multipliers(self, state: Any) -> Array:
        return state.dual.mean_lagrange_multipliers

    def configure(self, task: Task, budget: Budget) -> Self:
        if self.cost_player not in _COST_PLAYERS:
            raise make_unknown_name_error("cost_player", self.cost_player, _COST_PLAYERS)
        if not isinstance(self.margin, int | float) or not 0 <= self.margin < 100:
            raise InputError(
                f"margin must be a number of standard errors in [0, 100); got {self.margin!r}."
            )
        return super().configure(task, budget)
