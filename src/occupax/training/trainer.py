"""The training loop, shared by every algorithm and sampler.

A run has about `ITERATION_COUNT` iterations. Each repeats request, sample and step, as one compiled
loop where the sampler and the algorithm allow. Between iterations the host records the history,
updates the Lagrange multipliers and tracks the best policy.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from occupax._support.devices import use_accelerator
from occupax._support.errors import InputError
from occupax.algorithms.base import Algorithm
from occupax.core.request import Request
from occupax.pytrees import Array, PyTree, pytree, to_host
from occupax.sampling.base import MAX_COUNT, Sampler
from occupax.sampling.jax.vectorized import broadcast_state
from occupax.task import Budget, Task
from occupax.training.constraints.multipliers import MultiplierController
from occupax.training.execution import ExecutionMode, choose_execution_mode
from occupax.training.inner_loop import InnerLoop, LoopCarry, should_continue
from occupax.training.iteration_statistics import IterationStatistics
from occupax.training.policy_selection import BestPolicyTracker
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations

ITERATION_COUNT = 100


@pytree
class TrainState:
    """The state of a run, as a pytree of arrays. It is all that resuming requires."""

    algorithm_state: PyTree
    sampler_state: PyTree
    pending_feature_sums: FeatureExpectations
    multiplier_controller: MultiplierController
    best_policy_tracker: BestPolicyTracker
    history: dict[str, Array]
    episode_count: int
    step_count: int
    iteration_statistics: IterationStatistics | None = None
    """The statistics of a paused iteration. None between iterations."""


@jax.jit
def _init_algorithm(
    algorithm: Algorithm[Any], task: Task, params: PyTree, key: Array
) -> tuple[PyTree, Request]:
    state = algorithm.init(task, params, key)
    return state, algorithm.request(task, state)


@jax.jit
def _evaluate_objective(
    objective: ConstrainedObjective, z: FeatureExpectations
) -> tuple[Array, Array]:
    """Return the utility and the constraint values at an estimate `z`."""
    clipped = objective.clip_to_domain(z)
    return objective.evaluate(clipped), objective.evaluate_constraints(clipped)


@dataclass(frozen=True)
class Trainer:
    """The parts of a run that do not change, and the functions that advance its `TrainState`."""

    algorithm: Algorithm[Any]
    task: Task
    sampler: Sampler
    budget: Budget
    execution_mode: ExecutionMode = field(default_factory=ExecutionMode)
    """Chosen by `init`."""

    @property
    def is_compiled(self) -> bool:
        """Whether sampling and updating make one compiled loop."""
        return self.sampler.is_compiled and not self.algorithm.on_host

    def init(
        self, params: PyTree, seed: int, episodes: int, steps: int
    ) -> tuple["Trainer", TrainState]:
        """Return this trainer with its execution mode, and the initial state.

        `episodes` and `steps` count the samples already used, such as by the probe.
        """
        algorithm = self.algorithm
        task = self.task
        sampler_seed, algorithm_seed = np.random.SeedSequence([seed, 1]).generate_state(2)
        key = np.array([algorithm_seed, 0], np.uint32)
        sampler_state = self.sampler.init_state(int(sampler_seed))
        if algorithm.on_host:
            algorithm_state = algorithm.init(task, params, key)
            mode = choose_execution_mode(task.policy_spec, params, None, None)
        else:
            # A round trip drops JAX's weak types, which would make the second call compile again.
            algorithm_state, request = to_host(_init_algorithm(algorithm, task, params, key))
            compiled_request = request if self.is_compiled else None
            mode = choose_execution_mode(
                task.policy_spec, params, compiled_request, algorithm_state
            )
            if mode.num_envs > 1 and request.steps:
                sampler_state = to_host(broadcast_state(sampler_state, mode.num_envs))
        initial_state = TrainState(
            algorithm_state=algorithm_state,
            sampler_state=sampler_state,
            pending_feature_sums=tuple(np.zeros(features.size) for features in task.goal.features),
            multiplier_controller=MultiplierController.init(task),
            best_policy_tracker=BestPolicyTracker.init(task, to_host(params)),
            history={},
            episode_count=episodes,
            step_count=steps,
        )
        return replace(self, execution_mode=mode), initial_state

    def build_task(self, state: TrainState) -> Task:
        """Return the task with the current Lagrange multipliers."""
        multipliers = state.multiplier_controller.lagrange_multipliers
        return replace(self.task, lagrange_multipliers=multipliers)

    def get_stop_reason(self, state: TrainState) -> str | None:
        """Return why the run should stop, or None to continue."""
        if self.budget.compute_used_fraction(state.episode_count, state.step_count) >= 1:
            return "the budget is spent"
        return self.algorithm.get_stop_reason(state.algorithm_state)

    def run_iteration(
        self, state: TrainState, episodes: float = math.inf, steps: float = math.inf
    ) -> TrainState:
        """Run to the end of the iteration, or pause after about `episodes` or `steps` more.

        Pausing does not change the result.
        """
        with use_accelerator(self.execution_mode.uses_accelerator):
            carry = self._inner_loop.run(*self.prepare_iteration(state, episodes, steps))
        return self.merge_carry(state, carry)

    def prepare_iteration(
        self, state: TrainState, episodes: float = math.inf, steps: float = math.inf
    ) -> tuple[Task, LoopCarry, Array, Array]:
        """Return the arguments of `InnerLoop.run`."""
        task = self.build_task(state)
        statistics = state.iteration_statistics or IterationStatistics.init(
            task, state.pending_feature_sums
        )
        iteration_target, remaining_budget = self._compute_bounds(state)
        pause_counts = [
            int(statistics.episode_count) + episodes,
            int(statistics.step_count) + steps,
        ]
        carry = (state.algorithm_state, state.sampler_state, statistics)
        return (
            task,
            carry,
            np.minimum(iteration_target, pause_counts).astype(np.int32),
            remaining_budget,
        )

    def merge_carry(self, state: TrainState, carry: LoopCarry) -> TrainState:
        """Return `state` updated from `carry`, and finish the iteration if it has ended."""
        algorithm_state, sampler_state, statistics = carry
        state = replace(
            state,
            algorithm_state=algorithm_state,
            sampler_state=sampler_state,
            iteration_statistics=None,
        )
        if should_continue(statistics.counters, *self._compute_bounds(state)):
            return replace(state, iteration_statistics=statistics)
        return self._finish_iteration(state, statistics)

    @cached_property
    def _inner_loop(self) -> InnerLoop:
        return InnerLoop(self.algorithm, self.sampler, self.execution_mode)

    def _compute_bounds(self, state: TrainState) -> tuple[Array, Array]:
        """Return the iteration's target and the remaining budget, each as (episodes, steps)."""
        used_counts = np.array([state.episode_count, state.step_count])
        budget_counts = np.array([self.budget.episodes, self.budget.steps])
        if self.budget.is_unbounded:
            iteration_target = np.array([math.inf, state.step_count / 20])
        else:
            used_fraction = self.budget.compute_used_fraction(*used_counts)
            iteration_number = math.floor(used_fraction * ITERATION_COUNT + 0.5) + 1
            iteration_target = (
                np.ceil(budget_counts * iteration_number / ITERATION_COUNT) - used_counts
            )
        iteration_target, remaining_budget = np.clip(
            [iteration_target, budget_counts - used_counts], 1, MAX_COUNT
        ).astype(np.int32)
        return iteration_target, remaining_budget

    def _finish_iteration(self, state: TrainState, statistics: IterationStatistics) -> TrainState:
        task = self.build_task(state)
        episodes = state.episode_count + int(statistics.episode_count)
        steps = state.step_count + int(statistics.step_count)
        state = replace(
            state,
            episode_count=episodes,
            step_count=steps,
            pending_feature_sums=statistics.pending_feature_sums,
        )
        if not all(np.isfinite(sums).all() for sums in statistics.feature_sums):
            raise InputError(
                "The features of some step were NaN or infinite. Check the environment's rewards "
                "and observations, and the utility's features function."
            )
        if not statistics.finished_count:
            return state
        value, constraint_values = to_host(
            _evaluate_objective(task.goal, statistics.feature_expectations)
        )
        row = {"episodes": episodes, "steps": steps, "value": value}
        row |= {
            f"use_{index}": constraint_value
            for index, constraint_value in enumerate(constraint_values)
        }
        row |= {
            "unseen": statistics.truncated_mass / statistics.finished_count / task.criterion.mass
        }
        row |= to_host(self.algorithm.report(state.algorithm_state))
        history = {name: np.append(state.history.get(name, []), [row[name]]) for name in row}
        return replace(
            state,
            history=history,
            best_policy_tracker=self._update_tracker(task, state, statistics, float(value)),
            multiplier_controller=self._update_controller(task, state, statistics),
        )

    def _update_tracker(
        self, task: Task, state: TrainState, statistics: IterationStatistics, value: float
    ) -> BestPolicyTracker:
        """Record the current policy, if it is a single policy that `value` describes."""
        tracker = state.best_policy_tracker
        if not self.algorithm.samples_its_answer(state.algorithm_state):
            return tracker
        params, weights = to_host(self.algorithm.answer(task, state.algorithm_state))
        if weights is not None:
            return tracker
        return tracker.update(task, params, statistics, value, state.episode_count)

    def _update_controller(
        self, task: Task, state: TrainState, statistics: IterationStatistics
    ) -> MultiplierController:
        """Update the Lagrange multipliers, unless the algorithm maintains its own."""
        controller = state.multiplier_controller
        algorithm_state = state.algorithm_state
        if (
            not task.goal.constraints
            or self.algorithm.get_lagrange_multipliers(algorithm_state) is not None
        ):
            return controller
        used_fraction = self.budget.compute_used_fraction(state.episode_count, state.step_count)
        return controller.update(
            task, statistics, used_fraction, self.algorithm.centers_signals(algorithm_state)
        )
