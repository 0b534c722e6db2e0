"""`learn_seeds`, and the seed validation and backend selection that experiments share."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, Literal

from gymnasium import Env
from gymnasium.vector import VectorEnv
from joblib.externals.loky.backend.reduction import dumps

from occupax import algorithms
from occupax._support.devices import is_on_cpu
from occupax._support.errors import InputError, validate_int
from occupax._support.progress import show_job_progress
from occupax.algorithms.base import Algorithm
from occupax.api.learn import (
    learn,
    resolve_initial_policy,
    validate_evaluation_steps,
    validate_problem,
)
from occupax.experiments.batched_seeds import learn_batches
from occupax.experiments.job_pool import Backend, run_jobs, try_call
from occupax.problem import Problem
from occupax.results.result import Result
from occupax.sampling.factory import open_sampler
from occupax.training.setup import resolve_algorithm, resolve_budget

MAX_RUNS = 100_000
# From about this many seeds, the work in each GPU kernel should outweigh its launch overhead.
_MIN_BATCHED_SEEDS = 128
_DEFAULT_BATCH_SIZE = 1_024


def learn_seeds(
    problem: Problem,
    algorithm: str | Algorithm[Any] = algorithms.DEFAULT_ALGORITHM,
    *,
    seeds: int | Iterable[int],
    episodes: int | None = None,
    steps: int | None = None,
    policy: Any = None,
    evaluate: bool = True,
    evaluation_steps: int | None = None,
    workers: int | None = None,
    backend: Backend | Literal["batched"] | None = None,
    progress: bool | None = None,
) -> list[Result]:
    """Run `learn` once for each seed, in parallel.

    Args:
        problem: The problem to learn.
        algorithm: An algorithm's name, or an instance with its settings.
        seeds: The seeds, or a count n for the seeds 0 to n - 1.
        episodes: The episode budget of each run.
        steps: The step budget of each run.
        policy: The policy architecture or initial policy, as for `learn`.
        evaluate: Whether to evaluate each returned policy.
        evaluation_steps: The step budget of each run's final evaluation, as for `learn`.
        workers: The number of concurrent runs. By default, one for each core or JAX device, or
            1,024 in a batch.
        backend: "threads", "processes", "ray", or "batched" for one vectorised program. The
            default is processes, unless the whole run is compiled. Then it is a batch for many
            seeds on a GPU, and otherwise threads.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        One result for each seed, in the order of `seeds`.

    Raises:
        InputError: If an argument is invalid, or `backend` does not support the environment or
            the algorithm.

    Example:
        >>> import occupax as ox
        >>> results = ox.learn_seeds(ox.Problem("FrozenLake-v1"), seeds=2, episodes=20, workers=1)
        >>> [result.episodes for result in results]
        [20, 20]
    """
    problem = validate_problem(problem)
    algorithm = resolve_algorithm(algorithm)
    seeds = resolve_seeds(seeds)
    policy = resolve_initial_policy(policy)
    budget = resolve_budget(algorithm, episodes, steps)
    evaluation_steps = validate_evaluation_steps(evaluation_steps, evaluate)
    should_batch = len(seeds) >= _MIN_BATCHED_SEEDS and not is_on_cpu()
    with show_job_progress(algorithm.name, len(seeds), progress) as advance:
        if backend == "batched" or (backend is None and should_batch):
            size = validate_int("workers", _DEFAULT_BATCH_SIZE if workers is None else workers)
            results = learn_batches(
                problem, algorithm, budget, policy, seeds, size, evaluate, advance, evaluation_steps
            )
            if results is not None:
                return results
        if backend == "batched":
            raise InputError(
                f"{algorithm.name} does not run as compiled code on this environment, so its "
                "seeds cannot be batched. Pass backend='processes'."
            )
        workers, backend = select_backend([problem], [algorithm], workers, backend)
        arguments = {
            "episodes": episodes,
            "steps": steps,
            "policy": policy,
            "evaluate": evaluate,
            "evaluation_steps": evaluation_steps,
        }
        learn_seed = partial(_learn_seed, problem, algorithm, arguments)
        return run_jobs(learn_seed, seeds, workers=workers, backend=backend, advance=advance)


def _learn_seed(problem: Problem, algorithm: Any, arguments: dict[str, Any], seed: int) -> Result:
    return learn(problem, algorithm, seed=seed, progress=False, **arguments)


def resolve_seeds(seeds: int | Iterable[int]) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        seeds = range(validate_int("seeds", seeds))
    seed_list = [validate_int("A seed", seed, minimum=0) for seed in islice(seeds, MAX_RUNS + 1)]
    if len(seed_list) > MAX_RUNS:
        raise InputError(f"seeds has too many entries: the maximum is {MAX_RUNS:,}.")
    return seed_list


def resolve_distinct_seeds(seeds: int | Iterable[int]) -> list[int]:
    seed_list = resolve_seeds(seeds)
    if not seed_list or len(set(seed_list)) < len(seed_list):
        raise InputError(f"seeds must be non-empty and have no duplicates; got {seed_list}.")
    return seed_list


def _has_python_env(problem: Problem) -> bool:
    with closing(open_sampler(problem)) as sampler:
        return not sampler.is_compiled


def select_backend(
    problems: Iterable[Problem],
    learners: Sequence[Algorithm[Any]],
    workers: int | None,
    backend: Backend | None,
) -> tuple[int | None, Backend]:
    """Validate the requested `workers` and `backend` for these runs, and fill in defaults."""
    problems = {id(problem.env): problem for problem in problems}.values()
    instances = [problem.env for problem in problems if isinstance(problem.env, Env | VectorEnv)]
    if instances and workers == 1 and backend != "ray":
        return 1, "threads"
    if instances and backend == "threads":
        raise InputError(
            "backend='threads' cannot share one environment instance. Pass a factory function "
            "as the environment."
        )
    if isinstance(error := try_call(dumps, instances), Exception):
        if workers or backend:
            raise InputError(
                f"The environment cannot be sent to a worker, because pickling failed ({error}). "
                "Pass a factory function as the environment."
            ) from error
        return 1, "threads"
    if backend is None:
        has_host_learner = any(learner.on_host for learner in learners)
        holds_gil = has_host_learner or any(map(_has_python_env, problems))
        backend = "processes" if holds_gil else "threads"
    return workers, backend
