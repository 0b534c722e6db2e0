"""`learn`: train a policy from samples."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from occupax import algorithms
from occupax._support.devices import prefer_cpu
from occupax._support.errors import InputError, validate_int
from occupax._support.interrupts import StopRequest, defer_stop_signals
from occupax._support.progress import ProgressCallback, show_progress_bar
from occupax.algorithms.base import Algorithm
from occupax.api.callbacks import CallbackList, Callbacks
from occupax.api.checkpoints import Checkpointer, TrainConfig, count_samples, restore_checkpoint
from occupax.api.final_result import build_result, evaluate_result
from occupax.policies.conversion import to_architecture
from occupax.policies.policy import Policy
from occupax.problem import Problem
from occupax.results.result import Result
from occupax.results.run_directory import RunDestination, RunDirectory, create_run_directory
from occupax.results.saved_run import SavedRun
from occupax.sampling.factory import open_sampler
from occupax.training.setup import prepare_training, resolve_algorithm, resolve_budget
from occupax.training.trainer import Trainer, TrainState

STOPPED_BY_CALLBACK = "the callback asked to stop"
_CHECKPOINT_STATUS = "unfinished: this is a checkpoint, which resume continues"
# A run pauses for checkpoints and signals after this many steps: under a second if steps are fast.
_COMPILED_PAUSE_STEPS = 1_000_000
_PYTHON_PAUSE_STEPS = 4_000


def learn(
    problem: Problem,
    algorithm: str | Algorithm[Any] = algorithms.DEFAULT_ALGORITHM,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    policy: Any = None,
    evaluate: bool = True,
    evaluation_steps: int | None = None,
    out: RunDestination = None,
    overwrite: bool = False,
    checkpoint_every: int | None = None,
    progress: bool | None = None,
    callback: Callbacks = None,
) -> Result:
    """Train a policy that maximises the problem's utility, from samples.

    Args:
        problem: The environment, the utility and the constraints.
        algorithm: An algorithm's name, or an instance such as `NVRPG(step_size=0.01)`.
        episodes: The maximum number of episodes to sample, including those that probe for scales.
        steps: The maximum number of steps to sample. With `episodes`, training stops when either is
            reached. With neither, the algorithm's default budget applies.
        seed: The seed of the initial parameters and of the samples.
        policy: "table", "linear", "network", an architecture such as `Network((32,))`, or a
            `Policy` to start from. By default the algorithm chooses from the spaces.
        evaluate: Whether to evaluate the returned policy. Those steps are outside the budget.
        evaluation_steps: The approximate number of steps for that evaluation, if there is no known
            model. By default, at most about the training budget.
        out: The output directory for the result and the checkpoints, which `resume` reads.
        overwrite: Whether to replace an existing run in `out`.
        checkpoint_every: The number of episodes between checkpoints. By default, checkpoints are a
            few seconds apart.
        progress: Whether to show a progress bar. By default, only on a terminal.
        callback: A function, or a list of them, called after each of about 100 iterations with the
            unevaluated intermediate `Result`. Returning True stops the run.

    Returns:
        A `Result` with the policy, its value, the constraint reports and the training history.

    Raises:
        InputError: If an argument is invalid, the algorithm does not support the problem, or the
            environment returns an invalid value.
        KeyboardInterrupt: On Ctrl-C. Its attribute `result` is the intermediate `Result`.

    Example:
        >>> import occupax as ox
        >>> result = ox.learn(ox.Problem("FrozenLake-v1"), episodes=20)
        >>> result.episodes
        20
        >>> result.policy.table().shape
        (16, 4)
    """
    problem = validate_problem(problem)
    algorithm = resolve_algorithm(algorithm)
    if checkpoint_every is not None:
        checkpoint_every = validate_int("checkpoint_every", checkpoint_every)
        if out is None:
            raise InputError(
                f"checkpoint_every={checkpoint_every} requires an output directory: pass out= or "
                "--out."
            )
    config = TrainConfig(
        algorithm=algorithm,
        budget=resolve_budget(algorithm, episodes, steps),
        seed=validate_int("seed", seed, minimum=0),
        policy=resolve_initial_policy(policy),
        evaluate=bool(evaluate),
        checkpoint_every=checkpoint_every,
        x64=bool(jax.enable_x64.value),
        evaluation_steps=validate_evaluation_steps(evaluation_steps, evaluate),
    )
    with create_run_directory(out, overwrite) as run_directory:
        return run_training(problem, config, run_directory, None, progress, callback)


def validate_problem(problem: Problem) -> Problem:
    if not isinstance(problem, Problem):
        raise InputError(f"learn takes a Problem: write learn(ox.Problem({problem!r}, utility)).")
    return problem


def validate_evaluation_steps(evaluation_steps: int | None, evaluate: bool = True) -> int | None:
    """Return `evaluation_steps` as an int or None, or raise `InputError`."""
    if evaluation_steps is None:
        return None
    if not evaluate:
        raise InputError("evaluation_steps has no effect with evaluate=False. Omit one of them.")
    return validate_int("evaluation_steps", evaluation_steps, minimum=2)


def resolve_initial_policy(policy: Any) -> Any:
    """Return None, a `Policy` to start from, or an architecture."""
    return policy if policy is None or isinstance(policy, Policy) else to_architecture(policy)


def run_training(
    problem: Problem,
    config: TrainConfig,
    run_directory: RunDirectory | None,
    saved: SavedRun | None,
    progress: bool | None,
    callback: Callbacks,
) -> Result:
    """Train and evaluate, from the beginning or from the `saved` checkpoint."""
    callbacks = CallbackList(callback)
    with prefer_cpu(), show_progress_bar(config.algorithm.name, progress) as report_progress:
        with closing(open_sampler(problem)) as sampler:
            trainer, state = prepare_training(
                problem, sampler, config.algorithm, config.budget, config.seed, config.policy
            )
            if saved:
                trainer, state = restore_checkpoint(saved, problem, config, trainer, state)
            saved_mask = saved.read_result().policy.action_mask if saved else None
            make_result = partial(build_result, problem, trainer, saved_mask=saved_mask)
            checkpointer = (
                Checkpointer(run_directory, problem, config, trainer, state)
                if run_directory
                else None
            )
            with defer_stop_signals(defer=run_directory is not None) as stop_request:
                state, status = _run_iterations(
                    trainer,
                    state,
                    make_result,
                    checkpointer,
                    stop_request,
                    report_progress,
                    callbacks,
                )
                result = replace(make_result(state), status=status)
                callbacks.invoke_final_callbacks(result)
                # Evaluation in a Python environment is slow, and may fail.
                if checkpointer and (stop_request.signal or not sampler.is_compiled):
                    checkpointer.save(state, result)
        if config.evaluate:
            report_progress(1.0, "evaluating")
            result = evaluate_result(
                problem, result, trainer, state, config.seed, config.evaluation_steps
            )
    if checkpointer:
        with defer_stop_signals():
            checkpointer.save(state, result, is_finished=True)
    return result


def _run_iterations(
    trainer: Trainer,
    state: TrainState,
    make_result: Callable[[TrainState], Result],
    checkpointer: Checkpointer | None,
    stop_request: StopRequest,
    report_progress: ProgressCallback,
    callbacks: CallbackList,
) -> tuple[TrainState, str]:
    """Return the final state and the stop reason."""
    pause_steps = _COMPILED_PAUSE_STEPS if trainer.is_compiled else _PYTHON_PAUSE_STEPS
    try:
        while not (
            status := None if state.iteration_statistics else trainer.get_stop_reason(state)
        ):
            if checkpointer and (stop_request.signal or checkpointer.is_due(state)):
                checkpointer.save(state, replace(make_result(state), status=_CHECKPOINT_STATUS))
            stop_request.raise_if_requested(checkpointer.resume_hint if checkpointer else None)
            episodes = checkpointer.count_remaining_episodes(state) if checkpointer else math.inf
            state = trainer.run_iteration(state, episodes, pause_steps)
            latest_value = state.history.get("value", [np.nan])[-1]
            used_fraction = trainer.budget.compute_used_fraction(*count_samples(state))
            report_progress(used_fraction, f"value about {latest_value:.4g}")
            is_paused = state.iteration_statistics is not None
            if not is_paused and callbacks.invoke_callbacks(partial(make_result, state)):
                return state, STOPPED_BY_CALLBACK
    except KeyboardInterrupt as interruption:
        # It still propagates, so that Ctrl-C ends the user's own loop too.
        vars(interruption)["result"] = replace(make_result(state), status="interrupted")
        raise
    return state, status
