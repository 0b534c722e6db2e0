"""One interface to lists of environments and to vector environments in any autoreset mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from occupax._support.errors import InputError
from occupax.core.env_spaces import EnvSpaces, make_default_action
from occupax.envs.gymnasium.factory import step_env
from occupax.envs.gymnasium.masks import (
    CURRENT_MASK_METHOD,
    MaskReader,
    MaskSources,
    find_mask_sources,
    has_mask_key,
)
from occupax.envs.gymnasium.wrappers import list_layers
from occupax.envs.mask_formats import MASK_KEY, find_allowed_action

ResetResult = tuple[Any, dict[str, Any]]
"""An observation and its info."""
StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]


class VectorEnvAdapter(ABC):
    """Sub-environments that the sampler resets and steps by index."""

    spaces: tuple[gymnasium.Space[Any], gymnasium.Space[Any]]
    """One environment's observation and action spaces."""
    mask_readers: Sequence[MaskReader | None]
    """One for each sub-environment; None if its masks are not applied."""
    idle_step_count = 0
    """The number of steps that idle sub-environments took because all must step together."""
    min_step_count = 1
    """The minimum number of environment steps that one call of `step` takes."""

    @abstractmethod
    def find_mask_sources(self, reset_info: dict[str, Any]) -> list[MaskSources]:
        """Return the sources of each sub-environment's action masks."""

    @abstractmethod
    def set_seed(self, seed: int) -> None:
        """Discard all running episodes, and seed an independent stream for each sub-environment."""

    @abstractmethod
    def begin_episodes(
        self, env_indices: list[int], others_running: bool
    ) -> dict[int, ResetResult]:
        """Start episodes in those of `env_indices` that are ready; all, unless `others_running`."""

    @abstractmethod
    def step(self, actions: dict[int, Any]) -> list[StepResult]:
        """Step the sub-environments that are keys of `actions`; return results in that order."""


class EnvListAdapter(VectorEnvAdapter):
    """Independent environments, each stepped only when it is given an action."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs = envs
        self.spaces = envs[0].observation_space, envs[0].action_space
        self.mask_readers = [None] * len(envs)
        self._seeds: dict[int, int] = {}

    def find_mask_sources(self, reset_info: dict[str, Any]) -> list[MaskSources]:
        return [find_mask_sources(list_layers(env), reset_info) for env in self.envs]

    def set_seed(self, seed: int) -> None:
        seeds = np.random.SeedSequence(seed).generate_state(len(self.envs)) >> 1
        self._seeds = dict(enumerate(seeds.tolist()))

    def begin_episodes(
        self, env_indices: list[int], others_running: bool
    ) -> dict[int, ResetResult]:
        return {
            env_index: self.envs[env_index].reset(seed=self._seeds.pop(env_index, None))
            for env_index in env_indices
        }

    def step(self, actions: dict[int, Any]) -> list[StepResult]:
        return [step_env(self.envs[env_index], action) for env_index, action in actions.items()]


def _list_inner_layers(base_env: Any, reset_info: dict[str, Any]) -> list[list[Any]]:
    """Return `list_layers` of each sub-environment, if that may affect action masks."""
    if isinstance(base_env, SyncVectorEnv):
        return [list_layers(env) for env in base_env.envs]
    may_have_masks = isinstance(base_env, AsyncVectorEnv) and (
        MASK_KEY in reset_info
        or has_mask_key(base_env.single_observation_space)
        or any(base_env.call("has_wrapper_attr", MASK_KEY))
        or any(base_env.call("has_wrapper_attr", CURRENT_MASK_METHOD))
    )
    if not may_have_masks:
        return [[] for _ in range(base_env.num_envs)]
    # A worker cannot be asked for its wrappers, so they are read from a local copy.
    layers = {}
    for make_env in base_env.env_fns:
        if id(make_env) not in layers:
            with closing(make_env()) as env:
                layers[id(make_env)] = list_layers(env)
    return [layers[id(make_env)] for make_env in base_env.env_fns]


def _extract_env_info(infos: Any, env_index: int) -> dict[str, Any]:
    if isinstance(infos, list):
        return dict(infos[env_index])
    return {
        name: _extract_env_info(column, env_index)
        if isinstance(column, dict)
        else column[env_index]
        for name, column in infos.items()
        if not (str(name).startswith("_") and name[1:] in infos)
        and (isinstance(column, dict) or np.ndim(column))
        and (f"_{name}" not in infos or infos[f"_{name}"][env_index])
    }


@contextmanager
def _use_float_infos(base_env: Any) -> Iterator[None]:
    """Convert integer infos to float: Gymnasium gives a column the dtype of its first entry."""

    def add_info(infos: Any, info: dict[Any, Any], env_index: int) -> Any:
        integer_keys = [
            key for key, value in info.items() if isinstance(value, int | np.integer | np.bool_)
        ]
        float_info = {key: float(info[key]) for key in integer_keys if key != "final_obs"}
        return type(base_env)._add_info(base_env, infos, info | float_info, env_index)

    base_env._add_info = add_info
    try:
        yield
    finally:
        del base_env._add_info


class GymnasiumVectorAdapter(VectorEnvAdapter):
    """A Gymnasium vector environment, whose sub-environments all step together."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.min_step_count = env.num_envs
        base_env = env.unwrapped
        # The metadata is shared by all environments of a class, so it may hold another's mode.
        metadata_mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(base_env, "autoreset_mode", metadata_mode))
        if self._mode is AutoresetMode.NEXT_STEP and not getattr(base_env, "shared_memory", True):
            raise InputError(
                "With shared_memory=False, AsyncVectorEnv keeps a pending autoreset through reset, "
                "and records a step that never happened. Use shared_memory=True, or "
                "autoreset_mode='SameStep'."
            )
        # Other classes may ignore `reset_mask` and reset every sub-environment, or reject it.
        is_builtin = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        self._supports_reset_mask = is_builtin or self._mode is AutoresetMode.DISABLED
        self.spaces = env.single_observation_space, env.single_action_space
        self.mask_readers = [None] * env.num_envs
        self._current_masks: Sequence[Any] | None = None
        self._latest_results: list[ResetResult] = []
        self._is_reset = np.zeros(env.num_envs, bool)
        self._needs_reset = np.zeros(env.num_envs, bool)
        self._seed: int | None = None
        self._env_spaces = EnvSpaces.from_gymnasium(*self.spaces)
        self._default_action = make_default_action(self._env_spaces)

    def find_mask_sources(self, reset_info: dict[str, Any]) -> list[MaskSources]:
        outer_layers = list_layers(self.env)
        return [
            find_mask_sources(outer_layers + layers, reset_info, partial(self._get_method, index))
            for index, layers in enumerate(_list_inner_layers(self.env.unwrapped, reset_info))
        ]

    def _get_method(self, env_index: int, layer: Any, name: str) -> Callable[..., Any]:
        """Return a mask method of one sub-environment, which may run in a subprocess."""
        base_env = self.env.unwrapped
        if isinstance(layer, VectorEnv) and name == CURRENT_MASK_METHOD:
            get_batch = getattr(layer, name)
        elif isinstance(base_env, AsyncVectorEnv) and not isinstance(layer, VectorEnv):
            get_batch = partial(base_env.call, name)
        else:
            method: Callable[..., Any] = getattr(layer, name)
            return method

        def get_current_mask() -> Any:
            if self._current_masks is None:
                self._current_masks = get_batch()
            return self._current_masks[env_index]

        if name == CURRENT_MASK_METHOD:
            return get_current_mask
        return lambda state: get_batch(state)[env_index]

    def set_seed(self, seed: int) -> None:
        self._seed = seed

    def _split_batch(self, observations: Any, infos: Any) -> list[ResetResult]:
        self._current_masks = None
        env_observations = iterate(self.env.observation_space, observations)
        return [
            (observation, _extract_env_info(infos, env_index))
            for env_index, observation in enumerate(env_observations)
        ]

    def _reset_all(self) -> None:
        self._latest_results = self._split_batch(*self.env.reset(seed=self._seed))
        self._seed = None
        self._is_reset[:] = True
        self._needs_reset[:] = False

    def _reset_masked(self, reset_mask: Any) -> None:
        if reset_mask.any():
            results = self._split_batch(*self.env.reset(options={"reset_mask": reset_mask.copy()}))
            for env_index in np.flatnonzero(reset_mask):
                self._latest_results[env_index] = results[env_index]
            self._is_reset = self._is_reset | reset_mask
            self._needs_reset = self._needs_reset & ~reset_mask

    def begin_episodes(
        self, env_indices: list[int], others_running: bool
    ) -> dict[int, ResetResult]:
        if self._seed is not None or not (others_running or self._is_reset[env_indices].all()):
            self._reset_all()
        elif self._supports_reset_mask:
            is_stale = np.isin(np.arange(self.env.num_envs), env_indices) & ~self._is_reset
            # A sub-environment whose episode has ended resets itself on the next step.
            self._reset_masked(
                is_stale if self._mode is AutoresetMode.DISABLED else is_stale & ~self._needs_reset
            )
        return {
            env_index: self._latest_results[env_index]
            for env_index in env_indices
            if self._is_reset[env_index]
        }

    def _choose_idle_action(self, env_index: int) -> Any:
        """Return an allowed action for a sub-environment whose step will not be recorded."""
        if self._needs_reset[env_index]:
            return self._default_action
        self.idle_step_count += 1
        read_mask = self.mask_readers[env_index]
        mask = read_mask(*self._latest_results[env_index], False) if read_mask else None
        if mask is None:
            return self._default_action
        return self._env_spaces.decode_action(find_allowed_action(mask, self._env_spaces))

    def step(self, actions: dict[int, Any]) -> list[StepResult]:
        if self._mode is AutoresetMode.DISABLED:
            self._reset_masked(self._needs_reset)
        space = self.env.single_action_space
        env_indices = range(self.env.num_envs)
        all_actions = [
            actions[env_index] if env_index in actions else self._choose_idle_action(env_index)
            for env_index in env_indices
        ]
        buffer: Any = create_empty_array(space, len(all_actions))
        batch = concatenate(space, all_actions, buffer)
        with _use_float_infos(self.env.unwrapped):
            observations, rewards, terminated, truncated, infos = step_env(self.env, batch)
        self._latest_results = self._split_batch(observations, infos)
        is_done = np.logical_or(terminated, truncated)
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        if is_same_step:
            self._is_reset = is_done
        else:
            self._is_reset = self._needs_reset
            self._needs_reset = is_done
        results = []
        for env_index in actions:
            observation, info = self._latest_results[env_index]
            if is_same_step and is_done[env_index]:
                observation = info["final_obs"]
                info = info.get("final_info", {})
            results.append(
                (observation, rewards[env_index], terminated[env_index], truncated[env_index], info)
            )
        return results
