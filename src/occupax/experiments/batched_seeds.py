"""Train many seeds of one compiled run as a single vmapped program, for a GPU."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.devices import prefer_cpu, use_accelerator
from occupax.algorithms.base import Algorithm
from occupax.api.final_result import build_result, evaluate_result
from occupax.problem import Problem
from occupax.pytrees import Array, PyTree, is_key_array, to_host
from occupax.results.result import Result
from occupax.sampling.factory import open_sampler
from occupax.task import Budget
from occupax.training.inner_loop import run_compiled_updates
from occupax.training.setup import make_initializer
from occupax.training.trainer import Trainer, TrainState

_run_batched_updates = jax.jit(
    jax.vmap(partial(run_compiled_updates, is_vectorized=True), (None, None, 0, 0, 0, 0))
)


def learn_batches(
    problem: Problem,
    algorithm: Algorithm[Any],
    budget: Budget,
    policy: Any,
    seeds: Sequence[int],
    batch_size: int,
    evaluate: bool,
    advance: Callable[[], None],
    evaluation_steps: int | None = None,
) -> list[Result] | None:
    """Run each iteration for `batch_size` seeds on the device, then finish it on the host.

    Returns None if the inner loop is not compiled.
    """
    results = []
    with prefer_cpu(), closing(open_sampler(problem)) as sampler:
        initialize = make_initializer(problem, sampler, algorithm, budget, policy)
        trainer = initialize(0)[0]
        if not trainer.is_compiled:
            return None
        for start in range(0, len(seeds), batch_size):
            batch = seeds[start : start + batch_size]
            states = [initialize(seed)[1] for seed in batch]
            device_states = None
            while any(is_active := [_should_continue(trainer, state) for state in states]):
                states, device_states = _run_iteration(trainer, states, is_active, device_states)
            for state, seed in zip(states, batch, strict=True):
                result = build_result(problem, trainer, state)
                if evaluate:
                    result = evaluate_result(
                        problem, result, trainer, state, seed, evaluation_steps
                    )
                results.append(result)
                advance()
    return results


def _should_continue(trainer: Trainer, state: TrainState) -> bool:
    return bool(state.iteration_statistics) or not trainer.get_stop_reason(state)


def _run_iteration(
    trainer: Trainer, states: list[TrainState], is_active: list[bool], device_states: PyTree
) -> tuple[list[TrainState], PyTree]:
    """`device_states`, which the previous call returned, are the stacked algorithm states."""
    host_states = states
    if device_states is not None:
        host_states = [replace(state, algorithm_state=None) for state in states]
    task, carry, iteration_target, remaining_budget = jax.tree.map(
        _stack_leaves, *map(trainer.prepare_iteration, host_states)
    )
    if device_states is not None:
        carry = device_states, *carry[1:]
    remaining_budget[~np.array(is_active)] = 0
    with use_accelerator():
        carry = _run_batched_updates(
            trainer.algorithm, trainer.sampler.env, task, carry, iteration_target, remaining_budget
        )
    host_carry = to_host(carry)
    states = [
        trainer.merge_carry(state, _copy_row(host_carry, index)) if is_active[index] else state
        for index, state in enumerate(states)
    ]
    return states, carry[0]


def _stack_leaves(*leaves: Array) -> Array:
    return jnp.stack(leaves) if is_key_array(leaves[0]) else np.stack(leaves)


def _copy_row(tree: PyTree, index: int) -> PyTree:
    # A view would keep the whole batch alive while the best-policy tracker holds it.
    return jax.tree.map(lambda leaf: leaf[index].copy(), tree)
