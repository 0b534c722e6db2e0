"""The policy player for non-tabular architectures: REINFORCE, warm-started in each round."""

from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from occupax import estimators
from occupax.algorithms.policy_gradient import reinforce
from occupax.algorithms.saddle_point.player import (
    ConstraintVariance,
    RoundResult,
    compute_squared_violation_difference,
)
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.pytrees import Array, PyTree, combine, put_row, pytree, static, to_host
from occupax.task import Budget, Task
from occupax.utilities.objective import FeatureExpectations

if TYPE_CHECKING:
    from occupax.algorithms.saddle_point.game import SaddlePointGame

_MAX_DEFAULT_ROUNDS = 40
_MIN_ROUND_EPISODES = 50
# After this fraction of a round the policy is frozen, and the rest estimates its occupancy.
_TRAINING_FRACTION = 0.7


@pytree
class GradientPlayerState:
    learner: reinforce.ReinforceState
    dual: PyTree
    members: tuple[PyTree, FeatureExpectations]
    """The stacked parameters and, under constraints, feature expectations."""
    member_count: Array
    """The number of rows of `members` that are not padding."""
    round_index: Array
    member: FeatureExpectations
    member_rollout_count: Array
    """The number of rollouts that `member` averages."""
    mixture: FeatureExpectations
    constraint_variance: ConstraintVariance
    sample_counts: Array
    """The numbers of episodes and of steps so far."""


@pytree
class GradientPlayer:
    learner: reinforce.Reinforce
    budget: Array
    rounds: int
    capacity: int = static()

    @classmethod
    def from_budget(
        cls, task: Task, budget: Budget, rounds: int | None, step_size: float | None
    ) -> "GradientPlayer":
        max_rounds = budget.estimate_episode_count(task.criterion) // _MIN_ROUND_EPISODES
        rounds = rounds or int(np.clip(max_rounds, 1, _MAX_DEFAULT_ROUNDS))
        # The reward is non-stationary, so the step size is that of a quarter of the budget.
        quarter_budget = Budget(budget.episodes / 4, budget.steps / 4)
        learner = reinforce.Reinforce(step_size, baseline=True).configure(task, quarter_budget)
        max_sample_counts = np.array([budget.episodes, budget.steps], float)
        return cls(learner, max_sample_counts, rounds, max(rounds, _MAX_DEFAULT_ROUNDS) + 1)

    def init(
        self, game: "SaddlePointGame", task: Task, params: PyTree, key: Array
    ) -> GradientPlayerState:
        zero_count = jnp.zeros((), jnp.int32)
        zero_expectations = task.goal.zeros()
        initial_member = params, zero_expectations if task.goal.constraints else ()
        members = jax.tree.map(
            lambda leaf: jnp.repeat(leaf[None], self.capacity, axis=0), initial_member
        )
        return GradientPlayerState(
            learner=self.learner.init(task, params, key),
            dual=game.init_dual(task),
            members=members,
            member_count=zero_count + 1,
            round_index=zero_count,
            member=zero_expectations,
            member_rollout_count=zero_count,
            mixture=zero_expectations,
            constraint_variance=ConstraintVariance.init(task),
            sample_counts=jnp.zeros(2),
        )

    def request(self, task: Task, state: GradientPlayerState) -> Request:
        return self.learner.request(task, state.learner)

    def step(
        self,
        game: "SaddlePointGame",
        task: Task,
        state: GradientPlayerState,
        trajectory: Trajectory,
    ) -> GradientPlayerState:
        def train_policy(state: GradientPlayerState) -> GradientPlayerState:
            learner = self.learner.update_policy(task, state.learner, trajectory, state.dual.reward)
            return replace(state, learner=learner)

        def evaluate_policy(state: GradientPlayerState) -> GradientPlayerState:
            batch_occupancy = estimators.occupancy(task, trajectory)
            rollout_count = trajectory.episodes
            weight = rollout_count / (state.member_rollout_count + rollout_count)
            variance = state.constraint_variance
            if task.goal.constraints:
                # A half batch's variance about the batch mean equals that mean's own variance.
                half_weights = jnp.arange(len(trajectory.episode_ends)) % 2 * 2
                half_occupancy = estimators.occupancy(task, trajectory, half_weights)
                difference = compute_squared_violation_difference(
                    task, half_occupancy, batch_occupancy
                )
                variance = variance.update(difference * rollout_count, rollout_count)
            member = combine((1 - weight, state.member), (weight, batch_occupancy))
            member_row = state.learner.params, member if task.goal.constraints else ()
            return replace(
                state,
                members=put_row(state.members, member_row, state.round_index),
                member_count=state.round_index + 1,
                member=member,
                member_rollout_count=state.member_rollout_count + rollout_count,
                constraint_variance=variance,
            )

        def finish_round(state: GradientPlayerState) -> GradientPlayerState:
            weight = game.get_mixture_weight(state.round_index)
            mixture = combine((1 - weight, state.mixture), (weight, state.member))
            standard_error = state.constraint_variance.compute_standard_error(
                self._compute_used_fraction(state)
            )
            centers_signals = state.learner.baseline.centers_signals
            result = RoundResult(
                state.round_index, state.member, mixture, standard_error, centers_signals
            )
            dual = game.update_dual(task, state.dual, result)
            return replace(
                state,
                dual=dual,
                round_index=state.round_index + 1,
                member_rollout_count=state.member_rollout_count * 0,
                mixture=mixture,
            )

        state = jax.lax.cond(
            self._compute_round_progress(state) < _TRAINING_FRACTION,
            train_policy,
            evaluate_policy,
            state,
        )
        batch_counts = jnp.stack([trajectory.episodes, trajectory.budget_step_count])
        state = replace(state, sample_counts=state.sample_counts + batch_counts)
        is_round_over = (
            (self._compute_round_progress(state) >= 1)
            & (state.member_rollout_count > 0)
            & (state.round_index < self.rounds)
        )
        next_state: GradientPlayerState = jax.lax.cond(
            is_round_over, finish_round, lambda state: state, state
        )
        return next_state

    def _compute_used_fraction(self, state: GradientPlayerState) -> Array:
        return (state.sample_counts / self.budget).max()

    def _compute_round_progress(self, state: GradientPlayerState) -> Array:
        """Return the completed fraction of the round. Round 0 only evaluates the initial policy."""
        elapsed_rounds = self._compute_used_fraction(state) * (self.rounds + 1 - _TRAINING_FRACTION)
        return _TRAINING_FRACTION + elapsed_rounds - state.round_index

    def answer(
        self, game: "SaddlePointGame", task: Task, state: GradientPlayerState
    ) -> tuple[PyTree, Array | None]:
        weights = np.zeros(self.capacity)
        for index in range(int(state.member_count)):
            weights[index] = weight = float(game.get_mixture_weight(index))
            weights[:index] *= 1 - weight
        params, expectations = to_host(state.members)
        standard_error = to_host(state.constraint_variance).compute_standard_error(1.0)
        weights = game.reweight_mixture(task, weights, expectations, standard_error)
        indices = np.flatnonzero(weights)
        return jax.tree.map(lambda leaf: leaf[indices], params), weights[indices] / weights.sum()
