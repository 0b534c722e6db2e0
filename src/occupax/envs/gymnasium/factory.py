"""Create Gymnasium environments, and normalise the results of `step`."""

import importlib
import warnings
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from occupax._support.errors import InputError, reraise_as_input_error, reraise_user_code_errors
from occupax.envs.gymnasium.subprocesses import use_spawn_start_method


def find_spec(name: str) -> EnvSpec:
    """Return the spec registered as `name`, or the latest version if `name` has none.

    As in `gymnasium.make`, `"module:Env-v1"` first imports the module that registers the id.
    """
    module, _, name = name.rpartition(":")
    if module:
        with reraise_user_code_errors(f"Importing {module!r} for the environment {name!r}"):
            importlib.import_module(module)
    versions = [spec for spec in gymnasium.registry.values() if spec.id.startswith(f"{name}-v")]
    if versions and name not in gymnasium.registry:
        return max(versions, key=lambda spec: spec.version or 0)
    translate_errors = reraise_as_input_error(
        lambda error: f"Unknown environment {name!r}. {error}", gymnasium.error.Error
    )
    with translate_errors, warnings.catch_warnings(action="ignore"):
        return gymnasium.spec(name)


def make_env(source: Any) -> Any:
    """Return an environment from an id, a spec, a factory or an instance.

    The time limit of an id or a spec is removed, since it is not part of the objective. It is kept
    if there are `additional_wrappers`, which may read it, as `TimeAwareObservation` does.
    """
    if isinstance(source, gymnasium.Env | gymnasium.vector.VectorEnv):
        return source
    if isinstance(source, str | EnvSpec):
        spec = find_spec(source) if isinstance(source, str) else source
        with reraise_as_input_error(lambda e: f"{spec.id} cannot be made: {type(e).__name__}: {e}"):
            time_limit = None if spec.additional_wrappers else -1
            return gymnasium.make(spec, max_episode_steps=time_limit, disable_env_checker=True)
    with use_spawn_start_method(), reraise_user_code_errors("Making the environment"):
        env = source() if callable(source) else source
    if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        raise InputError(f"Expected a Gymnasium environment, but got {env!r}.")
    return env


def step_env(env: Any, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    """Call `env.step`. The extra cost that Safety-Gymnasium returns is moved to `info`."""
    result = env.step(action)
    if len(result) == 5:
        return result  # type: ignore[no-any-return]
    if len(result) == 6:
        observation, reward, cost, terminated, truncated, info = result
        return observation, reward, terminated, truncated, {**info, "cost": cost}
    raise InputError(
        f"The environment's step returned {len(result)} values. Gymnasium's has five: observation, "
        "reward, terminated, truncated and info. Shimmy's wrappers convert older environments."
    )
