"""Build a `Problem` from a `RunConfig`. This imports every `module:name` in the configuration."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any, cast

import gymnasium

from occupax._support.errors import InputError, make_unknown_name_error, reraise_user_code_errors
from occupax.config.expressions import ExpressionEvaluator
from occupax.config.references import import_module, resolve_reference
from occupax.config.run_config import RunConfig
from occupax.core.criterion import AfterEnd
from occupax.envs.gymnasium.factory import find_spec
from occupax.envs.jax.protocol import is_jax_environment
from occupax.envs.tabular.model import TabularMDP
from occupax.problem import Problem
from occupax.readers.paths import TABLE_OPTIONS, TABLE_SUFFIXES


def build_problem(run_config: RunConfig, env: Any = None) -> Problem:
    """Build the problem. Pass `env` from `build_env` to share one model between problems."""
    utility = _make_evaluator(run_config, "utility").build_utility(run_config.utility)
    evaluator = _make_evaluator(run_config, "constraints")
    constraints = [
        constraint
        for text in run_config.constraints
        for constraint in evaluator.build_constraints(text)
    ]
    return Problem(
        build_env(run_config) if env is None else env,
        utility,
        discount=run_config.discount,
        horizon=run_config.horizon,
        average=run_config.average,
        constraints=constraints,
        after_end=cast(AfterEnd | None, run_config.after_end),
        masks=run_config.masks,
    )


def _make_evaluator(run_config: RunConfig, key: str) -> ExpressionEvaluator:
    directory = run_config.get_directory(key)
    return ExpressionEvaluator(directory, run_config.parameters, run_config.encoding)


def build_env(run_config: RunConfig) -> Any:
    """Build the environment argument of `Problem` from `run_config.env`."""
    name = run_config.env.strip()
    if not name:
        raise InputError("env is required: a Gymnasium id, the path of a table, or module:name.")
    directory = Path(run_config.get_directory("env")).absolute()
    path = directory / Path(name).expanduser()
    if path.suffix.lower() in TABLE_SUFFIXES or path.is_file():
        return _read_table_env(path, run_config)
    module_name, _, member = name.rpartition(":")
    if not module_name:
        env = _build_env_spec(name, run_config.env_args)
    elif re.fullmatch(r"[\w.]+", member):
        env = _build_custom_env(name, resolve_reference(name, directory), run_config.env_args)
    else:
        # Gymnasium's `module:id` form, for a module that registers environments on import.
        import_module(module_name, directory)
        env = _build_env_spec(member, run_config.env_args)
    if run_config.start is None:
        return env
    if isinstance(env, TabularMDP) or is_jax_environment(env):
        raise InputError(f"{name} defines its own initial state distribution. Omit start.")
    return TabularMDP.from_gymnasium(env, start=run_config.start, masks=run_config.masks)


def _read_table_env(path: Path, run_config: RunConfig) -> TabularMDP:
    from occupax.readers.models import read_model  # Deferred, because it imports polars.

    if unknown_keys := run_config.env_args.keys() - set(TABLE_OPTIONS):
        raise make_unknown_name_error("argument for a table", min(unknown_keys), TABLE_OPTIONS)
    options = {key: str(value) for key, value in run_config.env_args.items() if value is not None}
    encoding = options.get("encoding", run_config.encoding)
    return read_model(path, run_config.start, sheet=options.get("sheet"), encoding=encoding)


def _build_env_spec(env_id: str, env_args: dict[str, Any]) -> Any:
    if "max_episode_steps" in env_args:
        raise InputError(
            "max_episode_steps only truncates episodes and does not change the objective. Set "
            "horizon instead."
        )
    spec = find_spec(env_id)
    return dataclasses.replace(spec, kwargs=spec.kwargs | env_args)


def _build_custom_env(reference: str, target: Any, env_args: dict[str, Any]) -> Any:
    """Build an environment from `target`, the imported value of `reference`."""
    if not callable(target):
        if env_args:
            raise InputError(f"{reference} is not callable, so it takes no env_args.")
        return target
    factory = functools.update_wrapper(functools.partial(target, **env_args), target, updated=())
    with reraise_user_code_errors(reference):
        env = factory()
    if not isinstance(env, gymnasium.Env):
        return env
    env.close()
    return factory  # Samplers create one instance per sub-environment.
