"""What each Gymnasium wrapper is known to leave unchanged, judged by the code that it runs."""

import inspect
from typing import Any

import gymnasium
from gymnasium import vector, wrappers
from gymnasium.wrappers import vector as vector_wrappers

_STEPPING_METHODS = ("step", "reset")
# Their `step` and `reset` change no observation, action, reward or termination.
_TRANSPARENT = (
    gymnasium.Wrapper,
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
    vector.VectorWrapper,
    vector.SyncVectorEnv,
    vector.AsyncVectorEnv,
    vector_wrappers.RecordEpisodeStatistics,
    vector_wrappers.DictInfoToList,
)
_REWARD = (gymnasium.RewardWrapper, wrappers.NormalizeReward, vector.VectorRewardWrapper)
_OBSERVATION = (gymnasium.ObservationWrapper, vector.VectorObservationWrapper)
_ACTION = (gymnasium.ActionWrapper, vector.VectorActionWrapper, wrappers.StickyAction)


def list_layers(env: Any) -> list[Any]:
    """The wrappers of `env`, outermost first, and then the environment inside them."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def _runs_only(layer: Any, classes: tuple[type, ...]) -> bool:
    """Whether `layer` has the `step` and `reset` of `classes`, with no override or patch."""
    return all(
        inspect.getattr_static(layer, name) in [getattr(cls, name) for cls in classes]
        for name in _STEPPING_METHODS
    )


def is_transparent(wrapper: Any) -> bool:
    """Whether `wrapper` is known to keep observations, actions, rewards and terminations."""
    return _runs_only(wrapper, _TRANSPARENT)


def preserves_observations(wrapper: Any) -> bool:
    """Whether `wrapper` is known to return the inner environment's observations."""
    return _runs_only(wrapper, _TRANSPARENT + _REWARD + _ACTION)


def preserves_info_mask(wrapper: Any) -> bool:
    """Whether `wrapper` is known to leave `info["action_mask"]` as it receives it."""
    return _runs_only(wrapper, _TRANSPARENT + _REWARD + _ACTION + _OBSERVATION)


def maps_actions(wrapper: Any) -> bool:
    """Whether `wrapper` declares that its actions are not those of the inner environment."""
    # StickyAction repeats an action, but each index keeps its meaning.
    return isinstance(wrapper, _ACTION) and not isinstance(wrapper, wrappers.StickyAction)


def find_override(env: Any) -> str | None:
    """The `step` or `reset` of an unwrapped `env` that replaces another, as `Class.method`."""
    for name in _STEPPING_METHODS:
        if name in vars(env):
            return f"the {name} assigned to this {type(env).__name__}"
        owners = [
            cls
            for cls in type(env).__mro__
            if cls is not gymnasium.Env
            and name in vars(cls)
            and not getattr(vars(cls)[name], "__isabstractmethod__", False)
        ]
        if len(owners) > 1:
            return f"{owners[0].__name__}.{name}"
    return None
