"""Natural policy gradient for a general utility, with a replay buffer of recent transitions."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from occupax._support.errors import InputError, validate_int, validate_positive_float
from occupax.algorithms.actor_critic.critic import FourierCritic
from occupax.algorithms.actor_critic.fisher import compute_natural_step
from occupax.algorithms.actor_critic.plateau import PlateauDetector
from occupax.algorithms.base import DEFAULT_MAX_STEPS_STATUS, Algorithm
from occupax.algorithms.buffers import TransitionBuffer
from occupax.algorithms.offsets import SignalOffsets, find_absorbing_steps
from occupax.algorithms.scales import NEGLIGIBLE_SCALE
from occupax.core.request import Request
from occupax.core.trajectory import Step, Trajectory
from occupax.estimators.feature_expectations import FeatureExpectationEstimator
from occupax.estimators.reward_estimator import RewardEstimator
from occupax.policies.base import PolicyArchitecture
from occupax.policies.network import Network
from occupax.pytrees import Array, PyTree, combine, pytree, static, tree_norm
from occupax.task import Budget, Task

_FISHER_SAMPLE_COUNT = 512
_MAX_IMPORTANCE_WEIGHT = 2.0
# The weight of the penalty on means outside the action bounds, relative to unit advantages.
_ACTION_BOUND_PENALTY = 0.3
_ADVANTAGE_SCALE_DECAY = 0.995
# The parameter average spans about this fraction of the updates so far, up to a maximum.
_AVERAGING_FRACTION = 0.1
_MAX_AVERAGED_UPDATES = 20
# Without a budget: the update count at which the KL step size has halved, and the maximum count.
_ANNEALING_UPDATES = 200
_MAX_UPDATES = 4_000


@pytree
class NaturalPGState:
    params: PyTree
    average_params: PyTree
    """The moving average of `params`, which has less variance."""
    critic: FourierCritic
    transition_buffer: TransitionBuffer
    feature_expectations: PyTree
    """The state of the reward estimator."""
    advantage_scale: Array
    """The decaying maximum of the advantages' root mean square."""
    update_count: Array
    episode_count: Array
    plateau: PlateauDetector
    offsets: SignalOffsets | None = None
    has_reward_varied: Array = True
    """Whether the utility's pseudo-reward has yet distinguished any two behaviours."""


@pytree
class NaturalPG(Algorithm[NaturalPGState]):
    """Natural policy gradient with a fixed KL step size and a least-squares critic.

    After each fragment of transitions:

        z ← the moving average of the feature expectations
        r ← ⟨∇f(z), φ⟩, for every transition in the replay buffer
        A ← the generalised advantage estimates (GAE) of r, from an LSTD(λ) critic
        x ← Fisher⁻¹ Σ w A ∇ log π, by conjugate gradients, with w the importance weight
        θ ← θ + x, scaled to the target KL divergence

    The update is normalised as in N-VR-PG, but in the Fisher metric (Kakade, 2001), so it is
    invariant to the scales of the utility and of the observations.

    Attributes:
        kl: The KL divergence of the first updates. It anneals to a tenth over the budget.
        fragment: The number of environment steps between updates. None is 256, or 512 for
            observations of more than 6 dimensions.
        memory: The capacity of the replay buffer, in fragments.
        critic_features: The number of random Fourier features. None is 96, or 192 for
            observations of more than 6 dimensions.
        trace: The GAE parameter λ, from 0 to 1. Near 1, the advantages depend less on the critic.
        entropy: The entropy regularisation coefficient, relative to the advantages' scale.

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.NaturalPG(kl=0.01, fragment=128)
        >>> algorithm.name, algorithm.settings["kl"]
        ('natural-pg', 0.01)
    """

    name: ClassVar[str] = "natural-pg"
    bootstraps_on_truncation: ClassVar[bool] = True
    default_budget: ClassVar[Budget] = Budget()

    kl: float = 0.03
    fragment: int | None = static(default=None)
    memory: int = static(default=8)
    critic_features: int | None = static(default=None)
    trace: float = 0.92
    entropy: float = 0.02
    _episode_budget: float = math.inf
    _step_budget: float = math.inf

    @property
    def reward_estimator(self) -> RewardEstimator[Any]:
        """The source of the pseudo-rewards."""
        return FeatureExpectationEstimator()

    def default_policy(self, task: Task, budget: Budget) -> PolicyArchitecture:
        return Network((32,) if _is_low_dimensional(task) else (32, 32))

    def configure(self, task: Task, budget: Budget) -> Self:
        if not 0 <= self.trace <= 1:
            raise InputError(f"trace must be from 0 to 1; got {self.trace!r}.")
        fragment = 256 if _is_low_dimensional(task) else 512
        feature_count = 96 if _is_low_dimensional(task) else 192
        return replace(
            self,
            kl=validate_positive_float("kl", self.kl),
            fragment=validate_int("fragment", self.fragment or fragment),
            memory=validate_int("memory", self.memory),
            critic_features=validate_int("critic_features", self.critic_features or feature_count),
            trace=float(self.trace),
            entropy=float(self.entropy),
            _episode_budget=float(max(budget.episodes, 1)),
            _step_budget=float(max(budget.steps, 1)),
        )

    def init(self, task: Task, params: PyTree, key: Array) -> NaturalPGState:
        assert self.fragment is not None
        assert self.critic_features is not None
        critic_key = jax.random.wrap_key_data(key, impl="philox4x32")
        zero_count = jnp.zeros((), jnp.int32)
        return NaturalPGState(
            params=params,
            average_params=params,
            critic=FourierCritic.init(task.policy_spec, self.critic_features, critic_key),
            transition_buffer=TransitionBuffer.init(task, self.memory * self.fragment),
            feature_expectations=self.reward_estimator.init(task, key),
            advantage_scale=jnp.zeros(()),
            update_count=zero_count,
            episode_count=zero_count,
            plateau=PlateauDetector.init(),
            offsets=SignalOffsets.init(task),
            has_reward_varied=jnp.zeros((), bool),
        )

    def request(self, task: Task, state: NaturalPGState) -> Request:
        return Request(
            state.params,
            steps=self.fragment,
            max_length=task.criterion.compute_rollout_length(0.01),
        )

    def step(self, task: Task, state: NaturalPGState, trajectory: Trajectory) -> NaturalPGState:
        is_episode_start = trajectory.is_valid & (trajectory.steps.time == 0)
        episode_count = state.episode_count + is_episode_start.sum()
        estimator = self.reward_estimator
        expectations = estimator.update(task, state.feature_expectations, trajectory)
        buffer = state.transition_buffer.update(task, trajectory, state.params)
        state = replace(state, feature_expectations=expectations, transition_buffer=buffer)
        state, rewards = _compute_rewards(estimator, task, state, trajectory)

        flat_params, unravel = ravel_pytree(state.params)
        annealing = self._compute_annealing_factor(state.update_count, episode_count)
        (log_probabilities, _), compute_vjp = jax.vjp(
            lambda params: _compute_log_probability_and_penalty(
                task, unravel(params), buffer.transitions, self.entropy * annealing
            ),
            flat_params,
        )
        ratios = jnp.exp(log_probabilities - buffer.log_probabilities)
        weights = jnp.where(buffer.is_valid, ratios, 0)
        advantages = state.critic.compute_advantages(task, buffer, rewards, weights, self.trace)
        weights = jnp.minimum(weights, _MAX_IMPORTANCE_WEIGHT) * _compute_time_weights(task, buffer)
        weights /= weights.sum()
        advantages = jnp.where(buffer.is_valid, advantages - weights @ advantages, 0)
        advantage_rms = tree_norm(jnp.sqrt(weights) * advantages)
        advantage_rms = jnp.maximum(advantage_rms, np.finfo(advantages.dtype).tiny)
        advantage_scale = jnp.maximum(advantage_rms, _ADVANTAGE_SCALE_DECAY * state.advantage_scale)
        (gradient,) = compute_vjp((weights * advantages / advantage_rms, -weights))

        # With small advantages, or a short last fragment, a full-size update mostly adds noise.
        kl = self.kl * annealing * jnp.sqrt(advantage_rms / advantage_scale)
        kl = kl * trajectory.step_count / trajectory.capacity
        fisher_steps = buffer.subsample_transitions(_FISHER_SAMPLE_COUNT)
        flat_params += compute_natural_step(
            task.policy_spec, unravel, flat_params, fisher_steps, gradient, kl
        )
        params = unravel(flat_params)

        rate = 1 / jnp.clip(1 + _AVERAGING_FRACTION * state.update_count, 1, _MAX_AVERAGED_UPDATES)
        value = estimator.estimate_values(task, expectations)[0]
        return replace(
            state,
            params=params,
            average_params=combine((1 - rate, state.average_params), (rate, params)),
            episode_count=episode_count,
            advantage_scale=advantage_scale,
            update_count=state.update_count + 1,
            plateau=state.plateau.update(state.update_count, value, state.has_reward_varied),
        )

    def _compute_annealing_factor(self, update_count: Array, episode_count: Array) -> Array:
        used_fraction = jnp.maximum(
            episode_count / self._episode_budget, update_count * self.fragment / self._step_budget
        )
        return (1 - 0.9 * jnp.minimum(used_fraction, 1)) / (1 + update_count / _ANNEALING_UPDATES)

    def answer(self, task: Task, state: NaturalPGState) -> tuple[PyTree, None]:
        # Under constraints the result is a mixture of the sampled policies, not of their averages.
        return state.params if task.goal.constraints else state.average_params, None

    def centers_signals(self, state: NaturalPGState) -> bool:
        return state.offsets is not None and bool(state.offsets.is_enabled)

    def get_notes(self, state: NaturalPGState) -> tuple[str, ...]:
        note = (
            "The utility's reward was the same at every sampled step, so the samples did not show "
            "which policy is better. Increase the budget, or add an exploration term such as "
            "Entropy()."
        )
        return (note,) if state.update_count and not state.has_reward_varied else ()

    def get_stop_reason(self, state: NaturalPGState) -> str | None:
        update_count = int(state.update_count)
        last_improvement_update = int(state.plateau.last_improvement_update)
        if not Budget(self._episode_budget, self._step_budget).is_unbounded:
            return None
        if update_count >= _MAX_UPDATES:
            return DEFAULT_MAX_STEPS_STATUS.format(count=_MAX_UPDATES, unit="updates")
        if update_count >= 2 * last_improvement_update + _ANNEALING_UPDATES:
            return "the value has not improved over the last half of the run"
        return None


def _compute_rewards(
    estimator: RewardEstimator[Any], task: Task, state: NaturalPGState, trajectory: Trajectory
) -> tuple[NaturalPGState, Array]:
    """Return `state` with `offsets` and `has_reward_varied` updated, and the buffer's rewards."""
    steps = state.transition_buffer.transitions
    if state.offsets is None:
        return state, estimator.compute_lagrangian_rewards(task, state.feature_expectations, steps)
    offsets = state.offsets.update(task, trajectory).disable_on_termination(task, trajectory)
    centered_task = offsets.center_task(task)
    rewards = estimator.compute_lagrangian_rewards(centered_task, state.feature_expectations, steps)

    utility_rewards = rewards
    if task.goal.constraints:
        unconstrained_task = replace(
            centered_task, lagrange_multipliers=jnp.zeros_like(task.lagrange_multipliers)
        )
        utility_rewards = estimator.compute_lagrangian_rewards(
            unconstrained_task, state.feature_expectations, steps
        )
    # Termination is followed by a reward of zero, which differs from any other constant.
    has_terminated = find_absorbing_steps(task.criterion, steps).any()
    reference = jnp.where(has_terminated, 0, utility_rewards[0])
    has_varied = state.has_reward_varied | (utility_rewards != reference).any()

    # Until then every step is penalised, so the critic's prior makes unvisited states attractive.
    # Steps are normalised, and the penalty's size only has to be below that of any later reward.
    cost_range = jnp.ptp(rewards)
    penalized = rewards - rewards.max() - jnp.where(cost_range > 0, cost_range, NEGLIGIBLE_SCALE)
    rewards = jnp.where(offsets.is_enabled & ~has_varied, penalized, rewards)
    return replace(state, offsets=offsets, has_reward_varied=has_varied), rewards


def _is_low_dimensional(task: Task) -> bool:
    return task.env_spaces.observation_space.dimensions <= 6


def _compute_log_probability_and_penalty(
    task: Task, params: PyTree, steps: Step, entropy_coefficient: Array
) -> tuple[Array, Array]:
    """Return each step's log-probability, and a penalty on policies that sampling cannot correct.

    In those, an action is no longer sampled, or a Gaussian's mean lies outside the action bounds,
    so that every sample is clipped to the same action.
    """
    distribution = task.policy_spec.distribution
    outputs = task.policy_spec.compute_batch_outputs(params, steps)
    penalty = entropy_coefficient * distribution.compute_exploration_penalty(outputs, steps.mask)
    penalty += _ACTION_BOUND_PENALTY * distribution.compute_bound_penalty(
        outputs, task.env_spaces.action_space
    )
    return distribution.compute_log_probability(outputs, steps.mask, steps.action), penalty


def _compute_time_weights(task: Task, buffer: TransitionBuffer) -> Array:
    """Return each transition's weight in the gradient.

    The exact gradient has γᵗ. An expressive policy has the same optimum under any positive
    weights, and uniform ones waste no samples. That fails for a table under hidden state.
    """
    if task.policy_spec.architecture.is_tabular and not task.criterion.average:
        return task.criterion.compute_step_weight(buffer.transitions.time)
    return 1.0
