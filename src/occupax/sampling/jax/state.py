"""The state of a compiled sampler, and the functions that reset and step it."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax.core.env_spaces import EnvSpaces
from occupax.core.request import Request
from occupax.core.trajectory import Step
from occupax.policies.base import PolicySpec
from occupax.pytrees import Array, PyTree, cast_like, pytree, tree_where

_ACTION_OFFSET, _STEP_OFFSET, _RESET_OFFSET, _RESTART_OFFSET = range(4)
SEEDS_PER_STREAM = 2 * _RESTART_OFFSET
"""A stream uses this many consecutive seeds."""


@pytree
class SamplerState:
    """The random stream and the current rollout of one JAX environment."""

    seed: Array
    step_index: Array
    """The number of steps since `init_state`. It is the counter of each step's PRNG keys."""
    env_state: PyTree
    observation: Array
    time: Array
    accumulated_return: Array
    is_running: Array

    def make_key(self, seed_offset: int) -> Array:
        # Philox is a counter-based generator, so consecutive keys need no splitting.
        key_data = self.seed + jnp.stack([jnp.uint32(seed_offset), self.step_index])
        return jax.random.wrap_key_data(key_data, impl="philox4x32")


def encode_observation(env_spaces: EnvSpaces, observation: Any) -> Array:
    is_finite_space = bool(env_spaces.observation_space.value_count)
    code = env_spaces.observation_space.encode(observation)
    if is_finite_space and jnp.issubdtype(jnp.result_type(code), jnp.floating):
        code = jnp.where(code == jnp.floor(code), code, -1)  # A cast would merge 0.5 with 0.
    return jnp.asarray(code, jnp.int32 if is_finite_space else float)


def start_rollout(env: Any, env_spaces: EnvSpaces, state: SamplerState) -> SamplerState:
    """Return `state` with the environment reset, and the time and the return set to zero."""
    new_state = replace(
        state,
        time=jnp.int32(0),
        accumulated_return=jnp.zeros_like(state.accumulated_return),
        is_running=jnp.bool(True),
    )
    return _reset_env(env, env_spaces, new_state)


def _reset_env(env: Any, env_spaces: EnvSpaces, state: SamplerState) -> SamplerState:
    env_state, observation = env.reset(state.make_key(_RESET_OFFSET))
    env_state = cast_like(state.env_state, env_state)
    return replace(
        state, env_state=env_state, observation=encode_observation(env_spaces, observation)
    )


def step_env(
    env: Any,
    policy_spec: PolicySpec,
    request: Request,
    params: PyTree,
    state: SamplerState,
    truncation_length: Array,
) -> tuple[SamplerState, Step]:
    """Sample an action and take one step. Only the static fields of `request` are read."""
    env_spaces = policy_spec.env_spaces
    criterion = policy_spec.criterion
    distribution = policy_spec.distribution

    def get_mask(env_state: PyTree, observation_code: Array) -> Any:
        return env.action_mask(env_state, observation_code) if env_spaces.has_action_mask else None

    mask = get_mask(state.env_state, state.observation)
    outputs = policy_spec.compute_outputs(
        params, state.observation, state.time, state.accumulated_return
    )
    action = distribution.sample(
        outputs, mask, distribution.sample_noise(state.make_key(_ACTION_OFFSET))
    )
    env_state, raw_observation, reward, terminated, info = env.step(
        state.make_key(_STEP_OFFSET), state.env_state, env_spaces.decode_action(action)
    )
    next_observation = encode_observation(env_spaces, raw_observation)
    step = Step(
        observation=state.observation,
        action=action,
        reward=jnp.asarray(reward, float),
        next_observation=next_observation,
        terminated=jnp.asarray(terminated, bool),
        signals={name: jnp.asarray(value, float) for name, value in info.items()},
        time=state.time,
        earned=state.accumulated_return,
        mask=mask,
        next_mask=get_mask(env_state, next_observation),
    )
    if request.records_truncation:
        step = replace(step, truncated=state.time + 1 >= truncation_length)
    if request.records_log_probability:
        step = replace(
            step, log_probability=distribution.compute_log_probability(outputs, mask, action)
        )
    dtype = env_spaces.observation_space.compact_dtype
    # An environment that returns a wider dtype than it declares has its values validated first.
    if dtype is not None and np.can_cast(jnp.result_type(*jax.tree.leaves(raw_observation)), dtype):
        step = step.cast_observations(dtype)
    accumulated_return = state.accumulated_return
    if policy_spec.observes_accumulated_return and not step.reward.shape:
        discounted_reward = criterion.compute_step_weight(state.time) * step.reward
        accumulated_return = accumulated_return + discounted_reward
    is_running = state.time + 1 < truncation_length
    state = SamplerState(
        seed=state.seed,
        env_state=cast_like(state.env_state, env_state),
        step_index=state.step_index + jnp.uint32(1),
        observation=next_observation,
        time=state.time + 1,
        accumulated_return=accumulated_return,
        is_running=is_running,
    )
    if criterion.after_end == "restart":
        # The key must differ from that of a rollout which starts at the same `step_index`.
        new_state = _reset_env(
            env, env_spaces, replace(state, seed=state.seed + jnp.uint32(_RESTART_OFFSET))
        )
        return tree_where(step.terminated, replace(new_state, seed=state.seed), state), step
    return replace(state, is_running=is_running & ~step.terminated), step
