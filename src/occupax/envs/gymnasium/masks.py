"""Find where a Gymnasium environment gives its action masks, and read them at each step."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from occupax._support.errors import InputError, reraise_user_code_errors
from occupax.core.env_spaces import EnvSpaces
from occupax.envs.gymnasium.wrappers import (
    maps_actions,
    preserves_info_mask,
    preserves_observations,
)
from occupax.envs.mask_formats import MASK_KEY, allows_any_action, normalize_mask
from occupax.pytrees import Array

CURRENT_MASK_METHOD = "action_masks"
"""The method without arguments that sb3-contrib's MaskablePPO calls."""

MaskReader = Callable[[Any, Mapping[str, Any], bool], Array | None]
"""From an observation, its info and whether the episode is over, to the mask.

The mask is None if the environment has none. At an episode's end it is all False if unknown.
"""


@dataclass(frozen=True)
class MaskSources:
    """The masks that apply to the outermost wrapper's actions. An action must pass all of them."""

    in_info: bool = False
    in_observation: bool = False
    get_current_mask: Callable[[], Any] | None = None
    get_state_mask: Callable[[Any], Any] | None = None
    wrapper_defines_state_mask: bool = False
    ignores_info: bool = False
    """Whether a mask in `info` describes the actions inside an `ActionWrapper`."""

    @property
    def is_masked(self) -> bool:
        methods = self.get_current_mask or self.get_state_mask
        return bool(self.in_info or self.in_observation or methods)


def has_mask_key(space: Any) -> bool:
    """Whether observations of `space` hold an action mask."""
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def _find_method(layers: Sequence[Any], name: str) -> int | None:
    """The index of the outermost layer that defines `name`, and does not merely forward it."""
    for index, layer in enumerate(layers):
        is_defined = inspect.getattr_static(layer, name, None) is not None
        if is_defined and callable(getattr(layer, name)):
            return index
    return None


def _get_observation_space(layer: Any) -> Any:
    is_vector = isinstance(layer, VectorEnv)
    return layer.single_observation_space if is_vector else layer.observation_space


def find_mask_sources(
    layers: Sequence[Any],
    reset_info: Mapping[str, Any],
    get_method: Callable[[Any, str], Callable[..., Any]] = getattr,
) -> MaskSources:
    """Where the masks are. Raises if the environment has some and its wrappers hide them all.

    Args:
        layers: The wrappers, outermost first, and then the environment.
        reset_info: The info of one reset.
        get_method: Gives a layer's method by name; a subprocess's is called remotely.

    Returns:
        The usable sources.

    Example:
        `find_mask_sources(list_layers(taxi), taxi.reset()[1]).in_info` is True.
    """
    wrappers = layers[:-1]
    hidden: list[tuple[str, Any]] = []

    def is_usable(source: str, outer: Sequence[Any], needs_observation: bool = False) -> bool:
        for wrapper in outer:
            if maps_actions(wrapper) or (needs_observation and not preserves_observations(wrapper)):
                hidden.append((source, wrapper))
                return False
        return True

    # A wrapper with its own `step` may have rewritten the mask for the actions that it exposes.
    info_path = list(takewhile(preserves_info_mask, wrappers))
    in_info = MASK_KEY in reset_info and is_usable(f"info[{MASK_KEY!r}]", info_path)

    source = f"observation[{MASK_KEY!r}]"
    in_observation = False
    if has_mask_key(_get_observation_space(layers[0])):
        in_observation = is_usable(source, list(takewhile(preserves_observations, wrappers)))
    else:
        pairs = zip(wrappers, map(_get_observation_space, layers[1:]), strict=True)
        hidden += [(source, wrapper) for wrapper, space in pairs if has_mask_key(space)][:1]

    get_current_mask = None
    index = _find_method(layers, CURRENT_MASK_METHOD)
    if index is not None and is_usable(f"{CURRENT_MASK_METHOD}()", layers[:index]):
        get_current_mask = get_method(layers[index], CURRENT_MASK_METHOD)

    get_state_mask = None
    index = _find_method(layers, MASK_KEY)
    if index is not None and is_usable(f"{MASK_KEY}(state)", layers[:index], True):
        get_state_mask = get_method(layers[index], MASK_KEY)

    sources = MaskSources(
        in_info=in_info,
        in_observation=in_observation,
        get_current_mask=get_current_mask,
        get_state_mask=get_state_mask,
        wrapper_defines_state_mask=index is not None and index < len(wrappers),
        ignores_info=any(map(maps_actions, info_path)),
    )
    if hidden and not sources.is_masked:
        source, wrapper = hidden[0]
        raise InputError(
            f"The environment's {source} is inside the wrapper {type(wrapper).__name__}, which may "
            "change the observations or actions that it refers to. Give the outermost wrapper an "
            f"{CURRENT_MASK_METHOD}() or {MASK_KEY}(state) method for its own actions, or use "
            "masks=False."
        )
    return sources


def make_mask_reader(sources: MaskSources, env_spaces: EnvSpaces) -> MaskReader:
    """A reader that raises where an action would otherwise be chosen without its mask."""
    is_masked = sources.is_masked
    reads_info = not sources.ignores_info

    def reject_late_mask(observation: Any, info: Mapping[str, Any], is_final: bool) -> None:
        if reads_info and MASK_KEY in info:
            raise InputError(
                f"The environment gives info[{MASK_KEY!r}], but its first reset did not, so the "
                "allowed actions at the start of an episode are unknown. Return the mask from "
                "reset too (all ones if every action is allowed), or use masks=False."
            )

    def read_mask(observation: Any, info: Mapping[str, Any], is_final: bool) -> Array:
        has_info_mask = reads_info and MASK_KEY in info
        masks = [normalize_mask(info[MASK_KEY], env_spaces)] if has_info_mask else []
        if sources.in_observation:
            masks.append(normalize_mask(observation[MASK_KEY], env_spaces))
        # After the last step, the environment may have no valid state or be reset already.
        if sources.get_current_mask and not is_final:
            current = sources.get_current_mask()
            masks.append(normalize_mask(current, env_spaces, prefer_concatenated=True))
        if sources.get_state_mask and (sources.wrapper_defines_state_mask or not has_info_mask):
            masks.append(normalize_mask(sources.get_state_mask(observation), env_spaces))
        if not masks:
            if is_final:
                return np.zeros(env_spaces.mask_size or 0, bool)
            raise InputError(
                f"info[{MASK_KEY!r}] is missing for the observation {observation!r}. Return it "
                "from every reset and step (all ones if every action is allowed), or use "
                "masks=False."
            )
        mask = masks[0] if len(masks) == 1 else np.logical_and.reduce(masks)
        if not is_final and not allows_any_action(mask, env_spaces):
            raise InputError(
                f"The action mask allows no action for the observation {observation!r}, but the "
                "episode has not ended. Terminate it there, or allow an action."
            )
        return np.asarray(mask)

    return read_mask if is_masked else reject_late_mask


def tabulate_masks(sources: MaskSources, env_spaces: EnvSpaces) -> Array | None:
    """The (states, actions) mask, where the environment can tell it without being stepped."""
    first = env_spaces.observation_space.discrete_start
    shape = env_spaces.table_shape
    if not sources.get_state_mask or sources.get_current_mask or first is None or shape is None:
        return None
    with reraise_user_code_errors(f"The environment's {MASK_KEY}(state)"):
        masks = [sources.get_state_mask(first + state) for state in range(shape[0])]
    table = np.array([normalize_mask(mask, env_spaces) for mask in masks])
    return table | ~table.any(axis=1, keepdims=True)
