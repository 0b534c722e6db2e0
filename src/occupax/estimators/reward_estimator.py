"""The interface between learners and utilities: samples in, pseudo-rewards r = ∇F(λ̂) out."""

from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp

from occupax import estimators
from occupax.core.trajectory import Step, Trajectory
from occupax.pytrees import Array
from occupax.task import Task
from occupax.utilities.features import Features
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations, Objective
from occupax.utilities.terms import LinearTerm


def replace_features(task: Task, *term_features: Features) -> Task:
    """Return `task` with other features, so that the estimators accumulate those instead."""
    terms = tuple(LinearTerm(features, 0.0) for features in term_features)
    return replace(task, goal=ConstrainedObjective(Objective(terms, (1.0,) * len(terms))))


class Linearization(NamedTuple):
    """The pseudo-reward Σᵢ ⟨gradientᵢ, featuresᵢ(transition)⟩, with i over `task.goal.terms`.

    A term's own features need not appear. An estimator that predicts the reward directly gives
    that prediction as a single feature, and the term's weight as its gradient.
    """

    features: tuple[Features, ...]
    gradient: FeatureExpectations


class RewardEstimator[State](ABC):
    """Estimates the pseudo-rewards of the objective and of each constraint from samples.

    An estimator holds only settings, and its state is a tree of arrays. Rewards are computed from
    the current state for any transitions, so a replay buffer can be relabelled at each update.

    Example:
        >>> import occupax as ox
        >>> from occupax.estimators.reward_estimator import RewardEstimator
        >>> isinstance(ox.NaturalPG().reward_estimator, RewardEstimator)
        True
    """

    @abstractmethod
    def init(self, task: Task, key: Array) -> State:
        """Create the state before any sample.

        Args:
            task: The objective, criterion and policy specification.
            key: A PRNG key, which a randomised estimator keeps in its state.

        Returns:
            The initial state.

        Example:
            >>> import jax
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Task
            >>> problem = ox.Problem("FrozenLake-v1", 2 * ox.Reward(), discount=0.5)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, jax.numpy.zeros(0), spec)
            >>> estimator = ox.NaturalPG().reward_estimator
            >>> state = estimator.init(task, jax.random.key(0))
            >>> int(state.episode_count)
            0
        """

    @abstractmethod
    def update(self, task: Task, state: State, trajectory: Trajectory) -> State:
        """Incorporate a new batch into the state.

        Args:
            task: The objective, criterion and policy specification.
            state: The current state of the estimator.
            trajectory: A batch sampled by the current policy.

        Returns:
            The updated state.

        Example:
            >>> import jax
            >>> import occupax as ox
            >>> from occupax.core.trajectory import Trajectory
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Task
            >>> problem = ox.Problem("FrozenLake-v1", 2 * ox.Reward(), discount=0.5)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, jax.numpy.zeros(0), spec)
            >>> estimator = ox.NaturalPG().reward_estimator
            >>> state = estimator.init(task, jax.random.key(0))
            >>> steps = task.make_zero_steps(1)
            >>> batch = Trajectory.from_steps(steps, is_last=steps.time == 0, finished_count=1)
            >>> int(estimator.update(task, state, batch).episode_count)
            1
        """

    @abstractmethod
    def linearize(self, task: Task, state: State) -> Linearization:
        """Compute the gradient of the Lagrangian F − Σ μᵢ gᵢ at the current estimate.

        Args:
            task: The objective, with the multipliers μ as `task.lagrange_multipliers`.
            state: The current state of the estimator.

        Returns:
            `(features, gradient)`, with one entry of each for every term of the objective. The
            pseudo-reward of a transition is Σᵢ ⟨gradientᵢ, featuresᵢ(transition)⟩.

        Example:
            >>> import jax
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Task
            >>> problem = ox.Problem("FrozenLake-v1", 2 * ox.Reward(), discount=0.5)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, jax.numpy.zeros(0), spec)
            >>> estimator = ox.NaturalPG().reward_estimator
            >>> state = estimator.init(task, jax.random.key(0))
            >>> estimator.linearize(task, state).gradient[0].tolist()
            [2.0, 0.0]
        """

    @abstractmethod
    def estimate_values(self, task: Task, state: State) -> Array:
        """Estimate the value of the objective and the violation of each constraint.

        Args:
            task: The objective, criterion and policy specification.
            state: The current state of the estimator.

        Returns:
            An array of F followed by each violation gᵢ, which is at most 0 if the constraint holds.

        Example:
            >>> import jax
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Task
            >>> problem = ox.Problem("FrozenLake-v1", 2 * ox.Reward(), discount=0.5)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, jax.numpy.zeros(0), spec)
            >>> estimator = ox.NaturalPG().reward_estimator
            >>> state = estimator.init(task, jax.random.key(0))
            >>> estimator.estimate_values(task, state).tolist()
            [0.0]
        """

    def get_metrics(self, state: State) -> dict[str, Array]:
        """Return diagnostics that become columns of the history."""
        return {}

    def get_failure_reason(self, state: State) -> str | None:
        """Return why training cannot continue from `state`, if so. Called on the host."""
        return None

    def compute_rewards(self, task: Task, state: State, transitions: Step) -> Array:
        """Label transitions with the pseudo-rewards of the objective and of each constraint.

        A terminating transition also receives the reward of its absorbing mass.

        Args:
            task: The objective, criterion and policy specification.
            state: The current state of the estimator.
            transitions: A batch of steps, in any order and from any policy.

        Returns:
            A (transitions, 1 + constraints) array: the reward from ∇F, then that from each ∇gᵢ.

        Example:
            >>> import jax
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Task
            >>> problem = ox.Problem("FrozenLake-v1", 2 * ox.Reward(), discount=0.5)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, jax.numpy.zeros(0), spec)
            >>> estimator = ox.NaturalPG().reward_estimator
            >>> state = estimator.init(task, jax.random.key(0))
            >>> estimator.compute_rewards(task, state, task.make_zero_steps(3)).shape
            (3, 1)
        """
        objective = task.goal
        # At μ = −1 the Lagrangian is F + Σ gᵢ, and no two of those share a term.
        unweighted_task = replace(task, lagrange_multipliers=-jnp.ones(len(objective.constraints)))
        features, gradient = self.linearize(unweighted_task, state)
        remaining_features = iter(features)
        columns = []
        for column_gradient in objective.split_expectations(gradient):
            column_task = replace_features(task, *islice(remaining_features, len(column_gradient)))
            columns.append(
                estimators.compute_transition_rewards(column_task, column_gradient, transitions)
            )
        return jnp.stack(columns, axis=1)

    def compute_lagrangian_rewards(self, task: Task, state: State, transitions: Step) -> Array:
        """Return the columns of `compute_rewards` combined as ∇F − Σ μᵢ ∇gᵢ."""
        features, gradient = self.linearize(task, state)
        return estimators.compute_transition_rewards(
            replace_features(task, *features), gradient, transitions
        )

    def compute_returns(self, task: Task, state: State, trajectory: Trajectory) -> Array:
        """Return Σ_{h≥t} γʰ r(stepₕ) for each step t, with r the Lagrangian's pseudo-reward."""
        features, gradient = self.linearize(task, state)
        return estimators.returns(replace_features(task, *features), trajectory, gradient)
