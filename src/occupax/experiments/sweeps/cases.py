"""The combinations of values that a sweep runs."""

import inspect
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from occupax import algorithms
from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.api.learn import validate_problem
from occupax.config.problem_builder import build_env, build_problem
from occupax.config.run_arguments import build_learn_arguments
from occupax.config.run_config import RunConfig
from occupax.experiments.seeds import MAX_RUNS
from occupax.problem import Problem
from occupax.training.setup import resolve_algorithm

_LEARN_KEYWORDS = ("algorithm", "episodes", "steps", "policy")
_ENV_KEYS = ("env", "env_args", "start", "masks", "encoding")
_OBJECTIVE_KEYS = ("utility", "constraints", "parameters")
_CRITERION_KEYS = ("discount", "horizon", "average", "after_end")


@dataclass(frozen=True)
class Case:
    """One combination of the varied values. It runs once for each seed."""

    values: dict[str, Any]
    problem: Problem
    arguments: dict[str, Any]
    """The keyword arguments of `learn`, with the algorithm as an instance."""
    run_config: RunConfig | None = None


def expand_grid(vary: Mapping[str, Any], seed_count: int) -> list[dict[str, Any]]:
    """The Cartesian product of the lists in `vary`."""
    axes = dict(_flatten_axes(vary, ""))
    if seed_count * math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"vary and seeds give too many runs: the maximum is {MAX_RUNS:,}.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _flatten_axes(vary: Mapping[str, Any], prefix: str) -> Iterable[tuple[str, list[Any]]]:
    for name, values in vary.items():
        if isinstance(values, Mapping):  # TOML parses settings.step_size as a nested table.
            yield from _flatten_axes(values, f"{prefix}{name}.")
            continue
        is_iterable = isinstance(values, Iterable) and not isinstance(values, str)
        capped_values = itertools.islice(values if is_iterable else (), MAX_RUNS + 1)
        axis = [value.item() if isinstance(value, np.generic) else value for value in capped_values]
        if not axis:
            raise InputError(
                f"In a sweep, {prefix}{name} must be a list of values; got {values!r}."
            )
        yield f"{prefix}{name}", axis


def build_config_cases(base_config: RunConfig, grid: list[dict[str, Any]]) -> list[Case]:
    """Cases that differ only in `learn`'s arguments share one problem, which is built once."""
    envs: dict[str, Any] = {}
    problems: dict[str, Problem] = {}
    cases = []
    base_directory = base_config.get_directory("sweep")
    for values in grid:
        overrides = {_qualify_key(base_config, name): value for name, value in values.items()}
        run_config = replace(base_config.with_overrides(overrides, base_directory), sweep={})
        fields = run_config.to_json()
        env_key = json.dumps([fields[key] for key in _ENV_KEYS])
        problem_key = json.dumps(
            [fields[key] for key in _ENV_KEYS + _OBJECTIVE_KEYS + _CRITERION_KEYS]
        )
        if env_key not in envs:
            envs[env_key] = build_env(run_config)
        if problem_key not in problems:
            problems[problem_key] = build_problem(run_config, envs[env_key])
        arguments = build_learn_arguments(run_config)
        del arguments["seed"]
        algorithm = arguments.get("algorithm", algorithms.DEFAULT_ALGORITHM)
        arguments["algorithm"] = resolve_algorithm(algorithm)
        cases.append(Case(values, problems[problem_key], arguments, run_config))
    return cases


def _qualify_key(run_config: RunConfig, name: str) -> str:
    """An unqualified name is a top-level key, else a parameter, else an algorithm setting."""
    if "." in name or name.lower().replace("-", "_") in (*run_config.to_json(), "constraint"):
        return name
    return f"parameters.{name}" if name in run_config.parameters else f"settings.{name}"


def build_python_cases(
    factory: Problem | Callable[..., Problem],
    base_arguments: dict[str, Any],
    grid: list[dict[str, Any]],
) -> list[Case]:
    """A name is a parameter of `factory`, else a keyword of `learn`, else an algorithm setting."""
    parameters = inspect.signature(factory).parameters if callable(factory) else {}
    problems: dict[tuple[int, ...], Problem] = {}
    cases = []
    for values in grid:
        factory_arguments = {name: value for name, value in values.items() if name in parameters}
        key = tuple(map(id, factory_arguments.values()))
        if key not in problems:
            problem = factory(**factory_arguments) if callable(factory) else factory
            problems[key] = validate_problem(problem)
        remaining = {name: value for name, value in values.items() if name not in parameters}
        overrides = {name: remaining.pop(name) for name in _LEARN_KEYWORDS if name in remaining}
        arguments = base_arguments | overrides
        settings = {name.removeprefix("settings."): value for name, value in remaining.items()}
        algorithm = arguments.get("algorithm", algorithms.DEFAULT_ALGORITHM)
        arguments["algorithm"] = _apply_settings(algorithm, settings)
        cases.append(Case(values, problems[key], arguments))
    return cases


def _apply_settings(algorithm: Any, settings: dict[str, Any]) -> Any:
    if isinstance(algorithm, str):
        return algorithms.create_algorithm(algorithm, **settings)
    with reraise_conversion_errors(f"{algorithm.name} does not accept the settings {settings}"):
        return replace(resolve_algorithm(algorithm), **settings)  # type: ignore[type-var]
