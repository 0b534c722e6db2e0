"""Schedule, save and restore the checkpoints of a training run."""

import math
import shlex
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from occupax._support.errors import InputError
from occupax.algorithms.base import Algorithm
from occupax.api.identity import (
    BoundProblem,
    ProblemMismatchError,
    check_learner,
    check_problem,
    compute_identity,
)
from occupax.problem import Problem
from occupax.results.result import Result
from occupax.results.run_directory import RunDirectory
from occupax.results.saved_run import SavedRun
from occupax.serialization.migrations.registry import ObjectiveChangedError
from occupax.task import Budget, Task
from occupax.training.trainer import Trainer, TrainState

# The default interval is at least this long, and keeps saving below this fraction of the run time.
_MIN_INTERVAL_SECONDS = 2.0
_MAX_TIME_FRACTION = 0.01


@dataclass(frozen=True)
class TrainConfig:
    """The validated arguments of `learn`."""

    algorithm: Algorithm[Any]
    budget: Budget
    seed: int
    policy: Any
    evaluate: bool
    checkpoint_every: int | None
    x64: bool
    extended_budget: Budget | None = None
    """The budget given to `resume`. `budget` is kept: the probe and the defaults depend on it."""
    evaluation_steps: int | None = None
    """The steps of the final evaluation by samples. None caps it at the training budget."""


def count_samples(state: TrainState) -> tuple[int, int]:
    """Return the episode and step counts, including those of a paused iteration."""
    episode_count = state.episode_count
    step_count = state.step_count
    if (statistics := state.iteration_statistics) is not None:
        episode_count += int(statistics.episode_count)
        step_count += int(statistics.step_count)
    return episode_count, step_count


class Checkpointer:
    """Decides when a checkpoint is due, and writes it to the run directory."""

    def __init__(
        self,
        run_directory: RunDirectory,
        problem: Problem,
        config: TrainConfig,
        trainer: Trainer,
        state: TrainState,
    ) -> None:
        self._run_directory = run_directory
        self._config = config
        self._trainer = trainer
        self._constant_entries = {
            "config": config,
            "identity": compute_identity(bind_run(problem, trainer, state), trainer),
            "objective": trainer.task.goal,
        }
        self._saved_episode_count = count_samples(state)[0]
        self._next_time = 0.0

    @property
    def resume_hint(self) -> str:
        path = str(self._run_directory.path)
        command = f"ox.resume({path!r}, problem)"
        if self._run_directory.run_config:
            command = f"occupax resume {shlex.quote(path)}"
        return f"Stopped and saved at episode {self._saved_episode_count:,}. To resume: {command}"

    def count_remaining_episodes(self, state: TrainState) -> float:
        """Return the episodes until the next multiple of `checkpoint_every`."""
        if (interval := self._config.checkpoint_every) is None:
            return math.inf
        return (self._saved_episode_count // interval + 1) * interval - count_samples(state)[0]

    def is_due(self, state: TrainState) -> bool:
        """The first checkpoint is due immediately, so that an unwritable directory fails early."""
        if self._config.checkpoint_every is None or not self._next_time:
            return time.monotonic() >= self._next_time
        return self.count_remaining_episodes(state) <= 0

    def save(self, state: TrainState, result: Result, is_finished: bool = False) -> None:
        start_time = time.monotonic()
        self._run_directory.save(
            result,
            finished=is_finished,
            checkpoint=self._constant_entries | {"train_state": state},
            stopped_early=is_finished and self._trainer.get_stop_reason(state) is None,
            algorithm=self._config.algorithm.name,
            seed=self._config.seed,
            budget={"episodes": self._trainer.budget.episodes, "steps": self._trainer.budget.steps},
        )
        end_time = time.monotonic()
        self._saved_episode_count = count_samples(state)[0]
        interval = max(_MIN_INTERVAL_SECONDS, (end_time - start_time) / _MAX_TIME_FRACTION)
        self._next_time = end_time + interval


def bind_run(problem: Problem, trainer: Trainer, initial_state: TrainState) -> BoundProblem:
    return BoundProblem(
        problem, trainer.sampler, trainer.task.goal, was_probed=initial_state.step_count > 0
    )


def restore_checkpoint(
    saved: SavedRun,
    problem: Problem,
    config: TrainConfig,
    trainer: Trainer,
    initial_state: TrainState,
) -> tuple[Trainer, TrainState]:
    """Return the trainer and the state in `saved`, given the output of `prepare_training`."""
    bound_problem = bind_run(problem, trainer, initial_state)
    check_problem(saved, bound_problem)
    check_learner(saved, compute_identity(bound_problem, trainer))
    try:
        task, state = _read_train_state(saved, trainer, initial_state)
    except ObjectiveChangedError:
        task = trainer.task
        state = _restart_from_policy(saved.read_result(config.policy), trainer, config.seed)
    probe_counts = (initial_state.episode_count, initial_state.step_count)
    algorithm = config.algorithm.configure(task, config.budget.subtract_samples(*probe_counts))
    if config.extended_budget:
        algorithm = algorithm.configure(
            task, config.extended_budget.subtract_samples(*probe_counts)
        )
    budget = config.extended_budget or trainer.budget
    return replace(trainer, algorithm=algorithm, task=task, budget=budget), state


def _read_train_state(
    saved: SavedRun, trainer: Trainer, initial_state: TrainState
) -> tuple[Task, TrainState]:
    # Scales that a probe estimated may differ now, and the state was computed with the stored ones.
    template = trainer.task.goal
    objective, missing_names = saved.deserialize(saved.read_objective(template), template)
    if missing_names or objective is None:
        raise ProblemMismatchError.from_difference(saved, "utility")
    state, missing_names = saved.deserialize(
        saved.read_checkpoint_entry("train_state"), initial_state
    )
    if missing_names:
        raise InputError(
            f"The checkpoint in {saved.path} needs {missing_names[0]}, which is unavailable."
        )
    return replace(trainer.task, goal=objective), state


def _restart_from_policy(result: Result, trainer: Trainer, seed: int) -> TrainState:
    """Return a new state with the policy, the sample counts and the history of `result`."""
    policy = result.policy
    member = policy.members[0 if policy.weights is None else int(policy.weights.argmax())]
    state = trainer.init(member.get_trainable_params(), seed, result.episodes, result.steps)[1]
    truncated_mass = np.zeros_like(result.history.get("steps", ()))
    history = result.history | {"unseen": truncated_mass} if result.history else {}
    return replace(state, history=history)
