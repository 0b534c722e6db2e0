"""`compare`: several algorithms and seeds on one problem, under one budget."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np

from occupax._support.errors import Infeasible, InputError, validate_int
from occupax._support.progress import show_job_progress
from occupax.algorithms import ALGORITHM_REGISTRY
from occupax.algorithms.base import Algorithm
from occupax.api.learn import learn, validate_evaluation_steps, validate_problem
from occupax.api.solve import solve
from occupax.evaluation.evaluate import compute_max_steps, evaluate_policy
from occupax.experiments.comparison import Comparison
from occupax.experiments.job_pool import Backend, run_jobs
from occupax.experiments.seeds import resolve_distinct_seeds, select_backend
from occupax.policies.policy import Policy
from occupax.problem import Problem
from occupax.pytrees import Array
from occupax.results.result import Result
from occupax.sampling.factory import open_sampler
from occupax.task import Budget
from occupax.training.setup import prepare_training, resolve_algorithm, resolve_budget
from occupax.training.trainer import ITERATION_COUNT

type AlgorithmLike = str | Algorithm[Any]

_SOLVER_TIMEOUT_SECONDS = 60
# `auto` covers the two algorithms that it selects between.
_DEFAULT_ALGORITHMS = [
    name for name in ALGORITHM_REGISTRY if name not in ("count-plan", "natural-pg")
]


def _run_trial(
    train: Callable[..., Result],
    evaluate: Callable[..., Result],
    budget: Budget,
    unit: str,
    sample_counts: Array,
    job: tuple[Algorithm[Any], int],
) -> tuple[Result, Array]:
    """One run's result, and the value of its latest policy at each of `sample_counts`."""
    algorithm, seed = job
    policies: list[Policy | None] = [None] * len(sample_counts)

    def record_policy(partial_result: Result) -> None:
        start = int(np.searchsorted(sample_counts, getattr(partial_result, unit)))
        policies[start:] = [partial_result.policy] * (len(policies) - start)

    result = train(algorithm, seed=seed, callback=record_policy)
    # Evaluating during training would disturb the state of a user's environment instance.
    evaluate = partial(evaluate, seed=seed, max_steps=compute_max_steps(result, budget))
    values = {policy: evaluate(policy).value for policy in {*policies} - {None, policies[-1]}}
    values |= {None: np.nan, policies[-1]: result.value}
    return result, np.array([values[policy] for policy in policies])


def compare(
    problem: Problem,
    algorithms: AlgorithmLike | Iterable[AlgorithmLike] | Mapping[str, AlgorithmLike] | None = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seeds: int | Iterable[int] = 5,
    policy: Any = None,
    points: int | None = None,
    scoring_episodes: int | None = None,
    evaluation_steps: int | None = None,
    optimum: float | bool = True,
    workers: int | None = None,
    backend: Backend | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Run `learn` for each algorithm and seed, and evaluate the policies along each run.

    Args:
        problem: The problem to learn.
        algorithms: Names or algorithm instances, or a mapping from labels to those. By default,
            every algorithm that supports the problem.
        episodes: The episode budget of each run, and the axis of the curves.
        steps: The step budget of each run. With neither, 10,000 episodes or 2,000,000 steps.
        seeds: The seeds, or a count n for the seeds 0 to n - 1.
        policy: The policy architecture or initial policy, as for `learn`.
        points: The number of evenly spaced policies to evaluate in each run. By default 20, or
            10 if evaluation is by Monte Carlo.
        scoring_episodes: The number of evaluation episodes for each point but the last. By
            default, each point costs at most about one run's budget.
        evaluation_steps: The step budget of each run's final evaluation, as for `learn`.
        optimum: Whether to solve the known model for the optimum, or the optimal value itself.
        workers: The number of concurrent runs. By default, one for each core or JAX device.
        backend: "threads", "processes" or "ray". By default, threads if whole runs are compiled
            and processes otherwise.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        The ranking, the learning curves and the result of every run.

    Raises:
        InputError: If an argument is invalid, or a listed algorithm does not support the
            problem. Both are checked before the first run.

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1")
        >>> comparison = ox.compare(problem, "auto", episodes=20, seeds=1, points=2)
        >>> comparison.samples.tolist()
        [0, 10, 20]
    """
    problem = validate_problem(problem)
    seeds = resolve_distinct_seeds(seeds)
    evaluation_steps = validate_evaluation_steps(evaluation_steps)
    if not isinstance(optimum, numbers.Real) or not np.isfinite(float(optimum)):
        raise InputError(f"optimum must be True, False or a finite number; got {optimum!r}.")
    if episodes is None and steps is None:
        episodes, steps = map(int, astuple(Algorithm.default_budget))
    learners = _label_algorithms(_DEFAULT_ALGORITHMS if algorithms is None else algorithms)
    budget = resolve_budget(next(iter(learners.values())), episodes, steps)
    notes = []
    for label, algorithm in list(learners.items()):
        try:
            # Detect an unsupported problem before any algorithm spends its budget.
            with closing(open_sampler(problem)) as sampler:
                prepare_training(problem, sampler, algorithm, budget, 0, policy)
        except InputError as error:
            del learners[label]
            if algorithms is not None or not learners:
                raise
            notes.append(f"Skipped: {error}")

    evaluate = partial(evaluate_policy, problem, episodes=scoring_episodes)
    max_steps = budget.steps
    if math.isinf(max_steps):
        max_steps = budget.episodes * problem.criterion.compute_rollout_length()
    initial = evaluate(policy if isinstance(policy, Policy) else "uniform", max_steps=max_steps)
    if points is None:
        points = 10 if initial.interval else 20
    fractions = np.linspace(0, 1, min(validate_int("points", points), ITERATION_COUNT) + 1)
    unit = "steps" if episodes is None else "episodes"
    sample_counts = np.unique(np.ceil(np.round(fractions * getattr(budget, unit), 6)).astype(int))
    optimal_value, solver_notes = _solve_optimum(problem) if optimum is True else (optimum, [])

    train = partial(
        learn,
        problem,
        episodes=episodes,
        steps=steps,
        policy=policy,
        evaluation_steps=evaluation_steps,
        progress=False,
    )
    run_trial = partial(_run_trial, train, evaluate, budget, unit, sample_counts)
    jobs = [(algorithm, seed) for seed in seeds for algorithm in learners.values()]
    workers, backend = select_backend([problem], list(learners.values()), workers, backend)
    with show_job_progress("compare", len(jobs), progress) as advance:
        outcomes = run_jobs(run_trial, jobs, workers=workers, backend=backend, advance=advance)
    assert initial.value is not None
    results = {}
    curves = {}
    for index, label in enumerate(learners):
        trials = outcomes[index :: len(learners)]
        results[label] = [result for result, _ in trials]
        values = np.array([curve for _, curve in trials])
        curves[label] = np.where(np.isnan(values), initial.value, values)
    return Comparison(
        problem=str(problem),
        unit=unit,
        samples=sample_counts,
        seeds=tuple(seeds),
        curves=curves,
        results=results,
        start=initial.value,
        optimum=None if optimal_value is None or optimal_value is False else float(optimal_value),
        notes=tuple(notes + solver_notes),
    )


def _label_algorithms(algorithms: Any) -> dict[str, Algorithm[Any]]:
    if isinstance(algorithms, Mapping):
        by_label = {str(label): resolve_algorithm(value) for label, value in algorithms.items()}
    else:
        if isinstance(algorithms, str) or not isinstance(algorithms, Iterable):
            algorithms = [algorithms]
        learners = list(map(resolve_algorithm, algorithms))
        by_label = {}
        label_counts = Counter[str]()
        for learner in learners:
            variants = [other for other in learners if other.name == learner.name]
            label = _format_label(learner, variants)
            label_counts[label] += 1
            suffix = "" if label_counts[label] == 1 else f" #{label_counts[label]}"
            by_label[label + suffix] = learner
    if not by_label:
        raise InputError("algorithms must contain at least one algorithm.")
    return by_label


def _format_label(algorithm: Algorithm[Any], variants: list[Algorithm[Any]]) -> str:
    """The algorithm's name, with the settings in which it differs from any of `variants`."""
    differences = [
        f"{name}={value}"
        for name, value in algorithm.settings.items()
        if any(other.settings.get(name) != value for other in variants)
    ]
    return f"{algorithm.name}({', '.join(differences)})" if differences else algorithm.name


def _solve_optimum(problem: Problem) -> tuple[float | None, list[str]]:
    """The optimal value, if the model is known and the solver certifies it, and any notes."""
    try:
        solution = solve(problem, time_limit=_SOLVER_TIMEOUT_SECONDS)
    except Infeasible as error:
        return None, [str(error)]
    except InputError:
        return None, []
    if solution.status == "interrupted":
        raise KeyboardInterrupt
    if solution.status == "optimal":
        return solution.value, []
    return None, [f"No optimum is certified. The best value from solve is {solution.value:.6g}."]
