"""Read the `P` table of a Gymnasium environment, and check it against the environment's `step`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from occupax._support.errors import InputError, NoModelError, validate_bool
from occupax.core.env_spaces import EnvSpaces
from occupax.envs.gymnasium.factory import make_env, step_env
from occupax.envs.gymnasium.masks import (
    CURRENT_MASK_METHOD,
    MaskReader,
    MaskSources,
    find_mask_sources,
    make_mask_reader,
    tabulate_masks,
)
from occupax.envs.gymnasium.wrappers import find_override, is_transparent, list_layers
from occupax.envs.mask_formats import MASK_KEY
from occupax.envs.signals import convert_signal
from occupax.pytrees import Array

if TYPE_CHECKING:
    from occupax.envs.tabular.model import TabularMDP

_TOY_TEXT = "gymnasium.envs.toy_text"
_CHECK_STEP_COUNT = 5_000
_START_SAMPLE_COUNT = 200
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# The absolute tolerance of rewards, as a fraction of the largest: it allows for cancellation error.
_ROUNDING_FRACTION = 1e-12
_OutcomeCounts = Counter[tuple[int, int, int, bool, tuple[float, ...]]]
"""Counts by state, action, next state, termination and reward."""


def read_environment(
    model_class: type[TabularMDP], source: Any, *, start: Any, masks: bool
) -> tuple[TabularMDP, int]:
    """Return the model of `source`, and the number of steps spent checking it."""
    env = make_env(source)
    try:
        return _read_model(model_class, env, start, validate_bool("masks", masks))
    finally:
        if env is not source:
            env.close()


def _read_model(
    model_class: type[TabularMDP], env: gymnasium.Env[Any, Any], start: Any, masks: bool
) -> tuple[TabularMDP, int]:
    base_env: Any = env.unwrapped
    name = env.spec.id if env.spec else type(base_env).__name__
    observation_space = env.observation_space
    action_space = env.action_space
    if not hasattr(base_env, "P"):
        raise NoModelError(f"{name} has no transition table P, so its model is unknown. Use learn.")
    _reject_overrides(env, name)
    if not isinstance(observation_space, spaces.Discrete) or not isinstance(
        action_space, spaces.Discrete
    ):
        raise NoModelError(f"{name} has a table P, but its spaces are not Discrete. Use learn.")
    if getattr(base_env, "fickle_passenger", False):
        # The event is too rare for the random walk to detect reliably.
        raise _make_mismatch_error(
            name, "a fickle passenger changes destination in step, but not in P"
        )
    states = _list_values(observation_space)
    actions = _list_values(action_space)
    needs_walk = not is_unmodified_toy_text(env)
    env_spaces = EnvSpaces.from_gymnasium(observation_space, action_space)
    reset_info = env.reset(seed=0)[1] if masks and needs_walk else {}
    sources = find_mask_sources(list_layers(env), reset_info) if masks else MaskSources()
    action_mask = tabulate_masks(sources, env_spaces)
    try:
        rows = [
            (s, a, outcome[1] - states[0], outcome[0], convert_signal(outcome[2]), outcome[3])
            for s, state in enumerate(states)
            for a, action in enumerate(actions)
            if action_mask is None or action_mask[s, a]
            for outcome in _get_outcomes(base_env.P, state, action)
        ]
        state, action, next_state, probability, reward, terminated = zip(*rows, strict=True)
    except (TypeError, IndexError, ValueError) as error:
        raise NoModelError(
            f"{name}.P is not a table of (probability, next state, reward, terminated) outcomes."
        ) from error
    env_start = _find_start(env, name) if start is None else None
    grid: Any = getattr(getattr(base_env, "desc", None), "shape", getattr(base_env, "shape", ()))
    try:
        model = model_class(
            states,
            actions,
            state=state,
            action=action,
            next_state=next_state,
            probability=probability,
            terminated=terminated,
            signals={"reward": reward},
            start=env_start if start is None else start,
            name=name,
            grid=grid if len(grid) == 2 and grid[0] * grid[1] == len(states) else None,
        )
    except InputError as error:
        raise NoModelError(f"{name}.P cannot be used. {error}") from error
    _reject_unlisted_masks(model, sources, base_env.P)
    outcome_counts: _OutcomeCounts = Counter()
    try:
        if needs_walk:
            read_mask = make_mask_reader(sources, env_spaces) if masks else None
            _run_random_walk(env, model, read_mask, env_start is not None, outcome_counts)
            _validate_outcome_counts(model, outcome_counts)
    except NoModelError as error:
        error.step_count = outcome_counts.total()
        raise
    return model, outcome_counts.total()


def _list_values(space: spaces.Discrete[Any]) -> range:
    return range(int(space.start), int(space.start + space.n))


def _get_outcomes(table: Any, state: int, action: int) -> Any:
    try:
        return table[state][action]
    except KeyError:
        return ()


def _make_mismatch_error(name: str, detail: str) -> NoModelError:
    return NoModelError(
        f"The table P of {name} does not describe what the environment does: {detail}. "
        "Use learn, which needs no model, or build a TabularMDP that includes the change."
    )


def is_unmodified_toy_text(env: Any) -> bool:
    """Whether `env` runs only Gymnasium's own `step`, `reset` and masks, which follow P."""
    if isinstance(env, EnvSpec):
        return str(env.entry_point).startswith(_TOY_TEXT) and not env.additional_wrappers
    layers = list_layers(env)
    *wrappers, base_env = layers
    mask_methods = [
        getattr(layer, name, None) for layer in layers for name in (MASK_KEY, CURRENT_MASK_METHOD)
    ]
    methods = [getattr(base_env, "step", None), getattr(base_env, "reset", None)]
    methods += filter(callable, mask_methods)
    return all(map(is_transparent, wrappers)) and all(
        str(getattr(method, "__module__", "")).startswith(_TOY_TEXT) for method in methods
    )


def _reject_overrides(env: Any, name: str) -> None:
    """Reject unknown wrappers and overrides, whose effects a random walk may not reach."""
    *wrappers, base_env = list_layers(env)
    changes = [
        f"the wrapper {type(wrapper).__name__}"
        for wrapper in wrappers
        if not is_transparent(wrapper)
    ]
    if change := next(iter(changes), None) or find_override(base_env):
        raise NoModelError(
            f"The table P of {name} cannot be trusted: {change} may change what step or reset "
            "returns. Use learn, which needs no model, or build a TabularMDP that includes the "
            "change." + (" If it changes nothing, pass env.unwrapped." if changes else "")
        )


def _reject_unlisted_masks(model: TabularMDP, sources: MaskSources, table: Any) -> None:
    """Reject masks that are available only during an episode, unless P omits masked actions."""
    if not sources.is_masked or (sources.get_state_mask and not sources.get_current_mask):
        return
    for state in model.states:
        if len({not len(_get_outcomes(table, state, action)) for action in model.actions}) > 1:
            return
    raise NoModelError(
        f"{model.name} has action masks, but its table P lists every action, so the masks of "
        f"unvisited states are unknown. Define {MASK_KEY}(state) in place of "
        f"{CURRENT_MASK_METHOD}(), omit forbidden actions from P, or use learn or masks=False."
    )


def _find_start(env: Any, name: str) -> Array:
    if hasattr(env.unwrapped, "initial_state_distrib"):
        return np.asarray(env.unwrapped.initial_state_distrib, float)
    starts = {int(env.reset(seed=seed)[0]) for seed in range(_START_SAMPLE_COUNT)}
    if len(starts) > 1:
        raise NoModelError(
            f"{name} starts at random and has no initial_state_distrib. "
            "Give the distribution: TabularMDP.from_gymnasium(env, start=...)."
        )
    return starts.pop()


def _run_random_walk(
    env: Any,
    model: TabularMDP,
    read_mask: MaskReader | None,
    checks_start: bool,
    outcome_counts: _OutcomeCounts,
) -> None:
    """Take uniformly random allowed actions, and add the outcomes to `outcome_counts`."""
    rng = np.random.default_rng(0)
    first_label = model.states[0]
    observation, info = env.reset(seed=0)
    is_episode_start = True
    for _ in range(_CHECK_STEP_COUNT):
        if observation not in env.observation_space:
            raise _make_mismatch_error(model.name, f"it returned the observation {observation!r}")
        state = int(observation) - first_label
        if is_episode_start and checks_start and model.start[state] == 0:
            raise _make_mismatch_error(model.name, f"it started in state {observation}")
        mask = read_mask(observation, info, False) if read_mask else None
        if mask is not None and (mask != model.action_mask[state]).any():
            raise _make_mismatch_error(
                model.name, f"its action mask in state {observation} is not in P"
            )
        action = int(rng.choice(np.flatnonzero(model.action_mask[state])))
        observation, reward, terminated, truncated, info = step_env(env, model.actions[action])
        rewards = tuple(np.ravel(reward).tolist())
        outcome_counts[
            state, action, int(observation) - first_label, bool(terminated), rewards
        ] += 1
        if is_episode_start := terminated or truncated:
            observation, info = env.reset()


def _validate_outcome_counts(model: TabularMDP, outcome_counts: _OutcomeCounts) -> None:
    """Raise if an outcome is not in `model`, or its count is over 6 standard deviations off."""
    pairs = model.pair
    reward_tolerance = _ROUNDING_FRACTION * np.abs(model.signals["reward"]).max()
    pair_counts: Counter[tuple[int, ...]] = Counter()
    for outcome, count in outcome_counts.items():
        pair_counts[outcome[:2]] += count
    for (state, action, next_state, terminated, reward), count in outcome_counts.items():
        pair = state * model.shape[1] + action
        rows = slice(*np.searchsorted(pairs, [pair, pair + 1]))
        is_match = (model.next_state[rows] == next_state) & (model.terminated[rows] == terminated)
        rewards = model.signals["reward"][rows].reshape(len(is_match), -1)
        # `step` may round P's reward to single precision.
        is_match &= len(reward) == rewards.shape[1] and np.isclose(
            rewards, reward, rtol=_FLOAT32_EPSILON, atol=reward_tolerance
        ).all(axis=1)
        probability = model.probability[rows][is_match].sum()
        expected = probability * pair_counts[state, action]
        if (
            probability == 0
            or abs(count - expected) > 6 * np.sqrt(expected * abs(1 - probability)) + 6
        ):
            raise _make_mismatch_error(
                model.name,
                f"action {model.actions[action]} in state {model.states[state]} led to state "
                f"{next_state + model.states[0]} with reward {', '.join(f'{x:g}' for x in reward)} "
                f"in {count} of {pair_counts[state, action]} tries, where P gives that a "
                f"probability of {probability:.3g}",
            )
