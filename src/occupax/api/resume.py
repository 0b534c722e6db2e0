"""`resume`: continue a run from its last checkpoint."""

import os
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import jax

from occupax import algorithms
from occupax._support.devices import prefer_cpu
from occupax._support.errors import InputError, validate_int
from occupax.algorithms.base import Algorithm
from occupax.api.callbacks import Callbacks
from occupax.api.checkpoints import TrainConfig
from occupax.api.identity import BoundProblem, check_problem, check_problem_summary
from occupax.api.learn import (
    resolve_initial_policy,
    run_training,
    validate_evaluation_steps,
    validate_problem,
)
from occupax.config.problem_builder import build_problem
from occupax.config.run_arguments import build_learn_arguments
from occupax.config.run_config import RunConfig
from occupax.config.trust import require_trust
from occupax.problem import Problem
from occupax.results.result import Result
from occupax.results.run_directory import RunDirectory, lock_directory
from occupax.results.saved_run import SavedRun, read_run
from occupax.sampling.factory import open_sampler
from occupax.sampling.probe import Probe
from occupax.task import Budget
from occupax.training.setup import resolve_algorithm, resolve_budget


def resume(
    folder: str | os.PathLike[str],
    problem: Problem | None = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    evaluation_steps: int | None = None,
    checkpoint_every: int | None = None,
    algorithm: Algorithm[Any] | None = None,
    policy: Any = None,
    trust: bool = False,
    progress: bool | None = None,
    callback: Callbacks = None,
) -> Result:
    """Finish a saved run, or extend it with a larger budget.

    Args:
        folder: The run directory, which was `out` in `learn`.
        problem: The run's problem. It is required unless the command started the run, since a run
            directory stores no code.
        episodes: The new episode budget, counted from the beginning of the run.
        steps: The new step budget, counted from the beginning of the run.
        evaluation_steps: As in `learn`. With it, a finished run is evaluated again.
        checkpoint_every: As in `learn`. By default, the run's saved setting.
        algorithm: The object that `learn` was given. Required only if it contains your own code.
        policy: The architecture that `learn` was given. Required only if it contains your own code.
        trust: Whether to import the modules that a run from another machine names.
        progress: Whether to show a progress bar. By default, only on a terminal.
        callback: As in `learn`.

    Returns:
        The result, as `learn` returns it. A finished run is returned as it was saved.

    Raises:
        InputError: If the directory has no checkpoint or is in use, `problem` differs from the
            run's problem, or the new budget is already spent.

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1")
        >>> ox.learn(problem, episodes=20, out="lake").episodes
        20
        >>> ox.resume("lake", problem, episodes=30).episodes
        30
    """
    with lock_directory(read_run(folder).path) as path:
        saved = read_run(path)
        run_config = saved.run_config
        result = saved.read_result(policy)
        is_unchanged = episodes is None and steps is None and evaluation_steps is None
        if saved.is_finished and not saved.has_stopped_early and is_unchanged:
            if problem is not None:
                _check_finished_run(saved, result, validate_problem(problem))
            return result
        if problem is not None:
            # Before the algorithm is configured, which may fail on another problem.
            check_problem_summary(saved, result, validate_problem(problem))
        else:
            run_config = get_trusted_config(saved, trust)
            problem = build_problem(run_config)
            learn_arguments = build_learn_arguments(run_config)
            policy = policy or learn_arguments.get("policy")
            algorithm = algorithm or resolve_algorithm(
                learn_arguments.get("algorithm", algorithms.DEFAULT_ALGORITHM)
            )
        config = _read_train_config(saved, algorithm, resolve_initial_policy(policy))
        if episodes is not None or steps is not None:
            config = _extend_budget(
                config, resolve_budget(config.algorithm, episodes, steps), result
            )
        if evaluation_steps is not None:
            evaluation_steps = validate_evaluation_steps(evaluation_steps, config.evaluate)
            config = replace(config, evaluation_steps=evaluation_steps)
        if checkpoint_every is not None:
            checkpoint_every = validate_int("checkpoint_every", checkpoint_every)
            config = replace(config, checkpoint_every=checkpoint_every)
        with jax.enable_x64(config.x64):
            run_directory = RunDirectory(path, run_config)
            return run_training(problem, config, run_directory, saved, progress, callback)


def _check_finished_run(saved: SavedRun, result: Result, problem: Problem) -> None:
    check_problem_summary(saved, result, problem)
    if not saved.has_checkpoint:
        return
    config: TrainConfig = saved.deserialize(saved.read_checkpoint_entry("config"), None)[0]
    with jax.enable_x64(config.x64), prefer_cpu(), closing(open_sampler(problem)) as sampler:
        probe = Probe(problem, sampler, config.budget)
        objective = probe.bind_objective()
        check_problem(saved, BoundProblem(problem, sampler, objective, probe.step_count > 0))


def get_trusted_config(saved: SavedRun, trust: bool) -> RunConfig:
    if (run_config := saved.run_config) is None:
        raise InputError(
            f"{saved.path} was made in Python, so it does not store its problem. Pass problem= "
            "in Python, or --problem FILE.toml to the command."
        )
    require_trust(run_config, trust)
    return run_config


def _read_train_config(saved: SavedRun, algorithm: Any, policy: Any) -> TrainConfig:
    name = str(saved.metadata.get("algorithm"))
    if algorithm is None and name in algorithms.ALGORITHM_REGISTRY:
        algorithm = algorithms.create_algorithm(name)
    template = TrainConfig(algorithm, Budget(), 0, policy, True, None, False)
    config, missing_names = saved.deserialize(saved.read_checkpoint_entry("config"), template)
    if missing_names:
        raise InputError(
            f"This run used your own code ({missing_names[0]}), which a saved run does not "
            "store. Pass the arguments of learn: "
            "ox.resume(folder, problem, algorithm=..., policy=...)."
        )
    return cast(TrainConfig, config)


def _extend_budget(config: TrainConfig, budget: Budget, result: Result) -> TrainConfig:
    if budget == (config.extended_budget or config.budget):
        return config
    if budget.compute_used_fraction(result.episodes, result.steps) >= 1:
        raise InputError(
            f"The run has used {result.episodes:,} episodes and {result.steps:,} steps already. "
            "A budget counts from the beginning, so give a larger one."
        )
    return replace(config, extended_budget=budget)
