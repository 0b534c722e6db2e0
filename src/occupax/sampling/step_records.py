"""Validate the Python values that an environment returned, and stack them into arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax.core.env_spaces import EnvSpaces
from occupax.core.spaces import Space
from occupax.core.trajectory import Step
from occupax.envs.mask_formats import allows_any_action
from occupax.pytrees import Array

StepRecord = tuple[Any, ...]
"""The fields of one `Step` up to `next_mask`, as codes, then the environment's `truncated`."""


@lru_cache(maxsize=64)
def make_observation_encoder(space: Space) -> Callable[[Any], Array]:
    """Return `space.encode`, with an `InputError` for an observation outside a finite space."""
    value_count = space.value_count
    discrete_start = space.discrete_start
    dimensions = space.dimensions
    is_array = value_count is None and isinstance(space.decode(np.zeros(dimensions)), np.ndarray)
    if space.compact_dtype is not None:
        return partial(_encode_compact_observation, space, is_array)

    def encode_observation(observation: Any) -> Array:
        try:
            if value_count is None:
                vector = (
                    np.array(observation, np.float32).ravel()
                    if is_array
                    else space.encode(observation)
                )
                if len(vector) == dimensions:
                    return vector
            else:
                offset = (
                    space.encode(observation)
                    if discrete_start is None
                    else observation - discrete_start
                )
                code = int(offset)
                if 0 <= code < value_count and code == offset:
                    return code
        except (TypeError, ValueError, OverflowError):
            pass
        raise _make_observation_error(observation)

    return encode_observation


def _encode_compact_observation(space: Space, is_array: bool, observation: Any) -> Array:
    try:
        vector = np.array(observation).ravel() if is_array else space.encode(observation)
        if len(vector) == space.dimensions:
            return cast_observation_codes(vector, space.compact_dtype)
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError):
        pass
    raise _make_observation_error(observation)


def cast_observation_codes(codes: Array, dtype: Any) -> Array:
    """Return NumPy `codes` as `dtype`, or raise `InputError` if that would change a value."""
    if codes.dtype == dtype:
        return codes
    with np.errstate(invalid="ignore"):
        converted = codes.astype(dtype)
    if (is_changed := converted != codes).any():
        raise InputError(
            f"The environment returned an observation with the value {codes[is_changed][0]}, which "
            f"is not in its observation_space of dtype {dtype}. Declare the dtype that it returns."
        )
    return converted


def _make_observation_error(observation: Any) -> InputError:
    return InputError(
        f"The environment returned the observation {observation!r}, which is not in its "
        "observation_space."
    )


def validate_steps(steps: Step, env_spaces: EnvSpaces) -> None:
    """Raise `InputError` for invalid steps from compiled code, which cannot raise itself."""
    space = env_spaces.observation_space
    if steps.mask is not None and not allows_any_action(steps.mask, env_spaces).all():
        raise InputError(
            "The action mask allows no action in a state where the episode has not ended. "
            "Terminate it there, or allow an action."
        )
    for name in ("reward", *steps.signals):
        _to_finite_array(name, steps.signal(name), None)
    for codes in (steps.observation, steps.next_observation):
        _to_finite_array("observation", codes, None)
        if not space.value_count:
            continue
        invalid_codes = codes[(codes < 0) | (codes >= space.value_count)]
        if invalid_codes.size:
            start = space.discrete_start
            raise _make_observation_error("…" if start is None else int(invalid_codes[0]) + start)


def stack_records(
    records: Sequence[StepRecord],
    signal_shapes: Mapping[str, tuple[int, ...]] | None,
    truncation_length: int | None = None,
) -> Step:
    """Stack `records` into one `Step`.

    Args:
        records: One record for each step.
        signal_shapes: The signals to keep. None keeps all that the records contain.
        truncation_length: The maximum rollout length. If given, `truncated` is recorded too.
    """
    *columns, env_truncated = zip(*records, strict=True)
    observations, actions, rewards, next_observations, terminated, infos = columns[:6]
    times, returns, masks, next_masks = columns[6:]
    truncated = None
    if truncation_length is not None:
        truncated = np.array(env_truncated, bool) | (np.array(times) + 1 >= truncation_length)
    if signal_shapes is None:
        signal_shapes = {name: value.shape for info in infos for name, value in info.items()}
    return Step(
        observation=_stack_codes("observation", observations),
        action=_stack_codes("action", actions),
        reward=_to_finite_array("reward", rewards),
        next_observation=_stack_codes("observation", next_observations),
        terminated=np.array(terminated, bool),
        signals={
            name: _to_finite_array(
                f"info[{name!r}]", [info.get(name, np.zeros(shape)) for info in infos]
            )
            for name, shape in signal_shapes.items()
            if name != "reward"
        },
        time=np.array(times, np.int32),
        earned=np.array(returns, float),
        mask=None if masks[0] is None else np.array(masks),
        next_mask=None if masks[0] is None else np.array(next_masks),
        truncated=truncated,
    )


def _stack_codes(name: str, column: Sequence[Any]) -> Array:
    if type(column[0]) is int:
        return np.array(column, np.int32)
    is_compact = name == "observation" and column[0].dtype.kind != "f"
    return np.array(column) if is_compact else _to_finite_array(name, column, np.float32)


def _to_finite_array(name: str, column: Sequence[Any], dtype: Any = float) -> Array:
    with reraise_conversion_errors(f"The environment's {name} must be numeric, with one shape"):
        array = np.asarray(column, dtype)
    if not np.isfinite(array).all():
        raise InputError(f"The environment returned NaN or infinity in its {name}.")
    return array


class ActionMaskTracker:
    """Tabulates declared and observed action masks, while each state has only one mask."""

    def __init__(self, env_spaces: EnvSpaces, declared_mask: Array | None) -> None:
        shape = env_spaces.table_shape if env_spaces.has_action_mask else None
        self._action_mask = (
            (shape and np.zeros(shape, bool)) if declared_mask is None else declared_mask.copy()
        )

    def update(self, steps: Step) -> None:
        if self._action_mask is None or steps.mask is None:
            return
        previous = self._action_mask[steps.observation]
        self._action_mask[steps.observation] = steps.mask
        has_changed = (previous.any(axis=1, keepdims=True) & (previous != steps.mask)).any()
        if has_changed or (self._action_mask[steps.observation] != steps.mask).any():
            self._action_mask = None

    def fill_final_masks(self, steps: Step) -> Step:
        """Where an episode ended without a mask, use the state's known mask, or all True."""
        if steps.next_mask is None:
            return steps
        next_mask = steps.next_mask
        if self._action_mask is not None:
            is_given = next_mask.any(axis=1, keepdims=True)
            next_mask = np.where(is_given, next_mask, self._action_mask[steps.next_observation])
        return replace(steps, next_mask=next_mask | ~next_mask.any(axis=1, keepdims=True))

    def get_action_mask(self) -> Array | None:
        """Return the table. An unvisited state has no True, so a policy requires `mask=` there."""
        return None if self._action_mask is None else self._action_mask.copy()
