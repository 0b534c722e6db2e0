"""Validate a user's arguments, and build the trainer and its initial state."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from occupax import algorithms
from occupax._support.errors import InputError, validate_int
from occupax.algorithms.base import Algorithm
from occupax.policies.base import PolicySpec
from occupax.policies.conversion import Uniform, to_architecture, to_policy, trace_policy_spec
from occupax.policies.policy import Policy
from occupax.problem import Problem
from occupax.sampling.base import Sampler
from occupax.sampling.probe import Probe
from occupax.task import Budget, Task
from occupax.training.compatibility import validate_curvature
from occupax.training.trainer import Trainer, TrainState
from occupax.utilities.custom import validate_defined_at_zero


def resolve_algorithm(algorithm: str | Algorithm[Any]) -> Algorithm[Any]:
    if isinstance(algorithm, Algorithm):
        return algorithm
    if isinstance(algorithm, type):
        raise InputError(f"Pass {algorithm.__name__}() with its brackets, not the class itself.")
    return algorithms.create_algorithm(str(algorithm))


def resolve_budget(algorithm: Algorithm[Any], episodes: int | None, steps: int | None) -> Budget:
    if episodes is None and steps is None:
        return algorithm.default_budget
    return Budget(
        math.inf if episodes is None else validate_int("episodes", episodes),
        math.inf if steps is None else validate_int("steps", steps),
    )


def prepare_training(
    problem: Problem,
    sampler: Sampler,
    algorithm: Algorithm[Any],
    budget: Budget,
    seed: int,
    policy: Any,
) -> tuple[Trainer, TrainState]:
    return make_initializer(problem, sampler, algorithm, budget, policy)(seed)


def make_initializer(
    problem: Problem, sampler: Sampler, algorithm: Algorithm[Any], budget: Budget, policy: Any
) -> Callable[[int], tuple[Trainer, TrainState]]:
    """Return a function from a seed to the trainer and the initial state of that run.

    `policy` is None, an architecture's name, a `PolicyArchitecture`, or a `Policy` to start from.
    """
    min_budget = 4 * sampler.min_step_count
    if sampler.min_step_count > 1 and budget.steps < min_budget:
        raise InputError(
            f"The vector environment takes {sampler.min_step_count} steps at a time. Give a budget "
            f"of at least {min_budget} steps; got steps={budget.steps}."
        )
    probe = Probe(problem, sampler, budget)
    objective = probe.bind_objective()
    validate_curvature(algorithm, problem, objective)
    for term in objective.terms:
        validate_defined_at_zero(term)
    spec = PolicySpec(
        Uniform(), sampler.env_spaces, problem.criterion, objective.observes_accumulated_return
    )
    signal_shapes = tuple(sorted((sampler.signal_shapes or {}).items()))
    task = Task(objective, np.zeros(len(objective.constraints)), spec, signal_shapes)
    if isinstance(policy, Policy):
        if policy.weights is not None:
            raise InputError("policy= cannot be a mixture for training. Pass one of its .members.")
        policy = to_policy(policy, sampler, spec.criterion)
        spec = policy.spec
    else:
        architecture = (
            algorithm.default_policy(task, budget) if policy is None else to_architecture(policy)
        )
        spec = trace_policy_spec(replace(spec, architecture=architecture))
        sample = probe.get_scale_sample() if architecture.needs_sample(spec) else None

    task = replace(task, policy_spec=spec)
    probe_counts = (probe.episode_count, probe.step_count)
    algorithm = algorithm.configure(task, budget.subtract_samples(*probe_counts))
    trainer = Trainer(algorithm, task, sampler, budget)
    if isinstance(policy, Policy):
        return lambda seed: trainer.init(policy.get_trainable_params(), seed, *probe_counts)
    return lambda seed: trainer.init(
        spec.architecture.init(spec, seed, sample), seed, *probe_counts
    )
