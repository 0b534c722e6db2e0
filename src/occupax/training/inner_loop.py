"""The inner loop (request, sample, step): fully compiled, partly compiled, or on the host."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax.algorithms.base import Algorithm
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.pytrees import Array, PyTree, cast_like, to_host
from occupax.sampling.base import Sampler
from occupax.sampling.jax.sampler import sample_trajectory
from occupax.task import Task
from occupax.training.execution import ExecutionMode
from occupax.training.iteration_statistics import IterationStatistics

LoopCarry = tuple[PyTree, PyTree, IterationStatistics]
"""The algorithm state, the sampler state, and the statistics of the iteration."""

MIN_ROLLOUTS_PER_ITERATION = 4
"""An iteration continues until this many rollouts finish, so that it has a value estimate."""

# Compiled code returns to Python this often, so that Ctrl-C is handled.
_MAX_STEPS_PER_CALL = 250_000


def should_continue(counters: Array, iteration_target: Array, remaining_budget: Array) -> Array:
    """Whether to run another update. The target and the budget are (episodes, steps) pairs."""
    _, episodes, finished_count, steps = counters
    is_below_target = (episodes < iteration_target[0]) & (steps < iteration_target[1])
    has_budget = (episodes < remaining_budget[0]) & (steps < remaining_budget[1])
    return has_budget & (is_below_target | (finished_count < MIN_ROLLOUTS_PER_ITERATION))


def _apply_update(
    algorithm: Algorithm[Any],
    task: Task,
    state: PyTree,
    statistics: IterationStatistics,
    trajectory: Trajectory,
) -> tuple[PyTree, IterationStatistics]:
    statistics = statistics.update(task, algorithm.request(task, state), trajectory)
    new_state = algorithm.step(task, state, trajectory)
    if not algorithm.on_host:
        new_state = cast_like(state, new_state)
    return new_state, statistics


@partial(jax.jit, static_argnames="is_vectorized")
def run_compiled_updates(
    algorithm: Algorithm[Any],
    env: Any,
    task: Task,
    carry: LoopCarry,
    iteration_target: Array,
    remaining_budget: Array,
    is_vectorized: bool,
) -> LoopCarry:
    def update(carry: LoopCarry) -> LoopCarry:
        state, sampler_state, statistics = carry
        remaining_episodes = remaining_budget[0] - statistics.episode_count
        remaining_steps = remaining_budget[1] - statistics.step_count
        request = algorithm.request(task, state)
        sampler_state, trajectory = sample_trajectory(
            env,
            sampler_state,
            task.policy_spec,
            request,
            remaining_episodes,
            remaining_steps,
            is_vectorized,
        )
        state, statistics = _apply_update(algorithm, task, state, statistics, trajectory)
        return state, sampler_state, statistics

    def should_update(carry: LoopCarry) -> Array:
        _, _, statistics = carry
        return should_continue(statistics.counters, iteration_target, remaining_budget) & (
            statistics.step_count < max_step_count
        )

    max_step_count = carry[2].step_count + _MAX_STEPS_PER_CALL
    return jax.lax.while_loop(should_update, update, carry)


@partial(jax.jit, static_argnames="is_vectorized", donate_argnames="state")
def _run_updates_donated(
    algorithm: Algorithm[Any],
    env: Any,
    task: Task,
    state: PyTree,
    sampler_state: PyTree,
    statistics: IterationStatistics,
    iteration_target: Array,
    remaining_budget: Array,
    is_vectorized: bool,
) -> LoopCarry:
    carry: LoopCarry = run_compiled_updates(
        algorithm,
        env,
        task,
        (state, sampler_state, statistics),
        iteration_target,
        remaining_budget,
        is_vectorized,
    )
    return carry


def _update_and_request(
    algorithm: Algorithm[Any],
    task: Task,
    state: PyTree,
    statistics: IterationStatistics,
    trajectory: Trajectory,
) -> tuple[PyTree, IterationStatistics, Request]:
    state, statistics = _apply_update(algorithm, task, state, statistics, trajectory)
    return state, statistics, algorithm.request(task, state)


_update_and_request_jit = jax.jit(_update_and_request)
_update_and_request_donated = jax.jit(_update_and_request, donate_argnames="state")
_copy_state = jax.jit(lambda state: jax.tree.map(jnp.copy, state))
_request_jit = jax.jit(lambda algorithm, task, state: algorithm.request(task, state))


class InnerLoop:
    """Runs an iteration's updates, in the fastest form that the algorithm and sampler allow."""

    def __init__(self, algorithm: Algorithm[Any], sampler: Sampler, mode: ExecutionMode) -> None:
        self.algorithm = algorithm
        self.sampler = sampler
        self.mode = mode

    def run(
        self, task: Task, carry: LoopCarry, iteration_target: Array, remaining_budget: Array
    ) -> LoopCarry:
        if self.mode.donates_state:
            # The caller's state must outlive this call: an interrupted run returns it, and a
            # callback, a checkpoint or the best-policy tracker may hold its arrays.
            carry = _copy_state(carry[0]), *carry[1:]
        if self.sampler.is_compiled and not self.algorithm.on_host:
            return self._run_compiled(
                self.sampler.env, task, carry, iteration_target, remaining_budget
            )
        return self._run_on_host(task, carry, iteration_target, remaining_budget)

    def _run_compiled(
        self,
        env: Any,
        task: Task,
        carry: LoopCarry,
        iteration_target: Array,
        remaining_budget: Array,
    ) -> LoopCarry:
        algorithm = self.algorithm
        is_vectorized = self.mode.is_vectorized
        while should_continue(carry[2].counters, iteration_target, remaining_budget):
            if self.mode.donates_state:
                carry = _run_updates_donated(
                    algorithm, env, task, *carry, iteration_target, remaining_budget, is_vectorized
                )
            else:
                carry = run_compiled_updates(
                    algorithm, env, task, carry, iteration_target, remaining_budget, is_vectorized
                )
            state, sampler_state, statistics = carry
            carry = state, sampler_state, to_host(statistics)
        return carry

    def _run_on_host(
        self, task: Task, carry: LoopCarry, iteration_target: Array, remaining_budget: Array
    ) -> LoopCarry:
        """Collect each batch from Python, and apply its update in one call."""
        algorithm = self.algorithm
        state, sampler_state, statistics = carry
        if algorithm.on_host:
            update = _update_and_request
            request = algorithm.request(task, state)
        else:
            update = (
                _update_and_request_donated if self.mode.donates_state else _update_and_request_jit
            )
            algorithm, task, state, statistics = jax.device_put(
                (algorithm, task, state, statistics)
            )
            request = _request_jit(algorithm, task, state)
        while should_continue(
            counters := np.asarray(statistics.counters).tolist(), iteration_target, remaining_budget
        ):
            _, episode_count, _, step_count = counters
            request = to_host(request)
            sampler_state, trajectory = self.sampler.collect_rollouts(
                sampler_state,
                request.policy_spec or task.policy_spec,
                request,
                remaining_episodes=int(remaining_budget[0]) - episode_count,
                remaining_steps=int(remaining_budget[1]) - step_count,
            )
            if not algorithm.on_host:
                trajectory = trajectory.pad_to_capacity(*request.compute_capacity(task.criterion))
            state, statistics, request = update(algorithm, task, state, statistics, trajectory)
        return state, sampler_state, to_host(statistics)
