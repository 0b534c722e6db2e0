"""Sample many copies of a JAX environment with `jax.vmap`, to use a GPU's parallelism."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from occupax.core.request import Request
from occupax.core.trajectory import Step, Trajectory
from occupax.policies.base import PolicySpec
from occupax.pytrees import Array, put_row, tree_where
from occupax.sampling.jax.state import SEEDS_PER_STREAM, SamplerState, start_rollout, step_env

# A fragment is split into this many steps for each environment, if that gives enough environments.
_STEPS_PER_ENV = 64
_MIN_NUM_ENVS = 64
# The status of an environment at one time step. `_pack_trajectory` relies on this order.
_UNUSED, _RUNNING, _FINISHED = range(3)


def choose_num_envs(request: Request) -> int:
    """Return the requested `num_envs`, or else one for each episode or part of a long fragment."""
    if num_envs := request.get_num_envs():
        return num_envs
    fragment_count = (request.steps or 0) // _STEPS_PER_ENV
    return request.episodes or (fragment_count if fragment_count >= _MIN_NUM_ENVS else 1)


def broadcast_state(state: SamplerState, num_envs: int) -> SamplerState:
    """Copy `state` along a new leading axis, with an independent random stream for each copy."""
    copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (num_envs, *leaf.shape)), state)
    offsets = SEEDS_PER_STREAM * jnp.arange(num_envs, dtype=jnp.uint32)
    batched_state: SamplerState = replace(copies, seed=copies.seed.at[:, 0].add(offsets))
    return batched_state


def sample_vectorized(
    env: Any, state: SamplerState, policy_spec: PolicySpec, request: Request, sampling_bounds: Array
) -> tuple[SamplerState, Trajectory]:
    """Serve `request`. `state` is already batched if its rollouts continue across requests."""
    step_capacity, episode_capacity = request.compute_capacity(policy_spec.criterion)
    is_batched = state.time.ndim > 0
    num_envs = choose_num_envs(request) if request.episodes else 1
    initial_state = state if is_batched else broadcast_state(state, num_envs)
    # No copy takes more than this many steps, since episodes are started as copies become free.
    max_steps_per_env = -(-episode_capacity // len(initial_state.time)) * (
        step_capacity // episode_capacity
    )
    batched_state, steps, statuses = _step_envs(
        env, initial_state, policy_spec, request, sampling_bounds, max_steps_per_env
    )
    if not is_batched:
        first_state = jax.tree.map(lambda leaf: leaf[0], batched_state)
        batched_state = replace(first_state, step_index=batched_state.step_index.max())
    return batched_state, _pack_trajectory(steps, statuses, step_capacity, episode_capacity)


def _step_envs(
    env: Any,
    state: SamplerState,
    policy_spec: PolicySpec,
    request: Request,
    sampling_bounds: Array,
    max_steps_per_env: int,
) -> tuple[SamplerState, Step, Array]:
    """Return the final state, and the steps and their statuses by (time step, environment)."""
    max_episodes, max_steps, truncation_length = sampling_bounds
    step_batch = jax.vmap(
        partial(
            step_env, env, policy_spec, request, request.params, truncation_length=truncation_length
        )
    )
    start_batch = jax.vmap(partial(start_rollout, env, policy_spec.env_spaces))

    def keep_first(flags: Array, count: Array) -> Array:
        return flags & (jnp.cumsum(flags) <= count)

    def take_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, buffers, step_index, remaining_episodes, remaining_steps = carry
        unassigned_steps = remaining_steps - state.is_running.sum(dtype=jnp.int32)
        is_starting = keep_first(
            ~state.is_running, jnp.minimum(remaining_episodes, unassigned_steps)
        )
        state = jax.vmap(tree_where)(is_starting, start_batch(state), state)
        is_active = keep_first(state.is_running, remaining_steps)
        next_state, step = step_batch(state)
        statuses = jnp.where(
            is_active, jnp.where(next_state.is_running, _RUNNING, _FINISHED), _UNUSED
        )
        return (
            jax.vmap(tree_where)(is_active, next_state, state),
            put_row(buffers, (step, statuses.astype(jnp.int8)), step_index),
            step_index + 1,
            remaining_episodes - is_starting.sum(dtype=jnp.int32),
            remaining_steps - is_active.sum(dtype=jnp.int32),
        )

    def should_continue(carry: tuple[Any, ...]) -> Array:
        state, _, step_index, remaining_episodes, remaining_steps = carry
        return (
            (step_index < max_steps_per_env)
            & (remaining_steps > 0)
            & ((remaining_episodes > 0) | state.is_running.any())
        )

    step_template = jax.eval_shape(step_batch, state)[1], jnp.zeros(len(state.time), jnp.int8)
    buffers = jax.tree.map(
        lambda leaf: jnp.zeros((max_steps_per_env, *leaf.shape), leaf.dtype), step_template
    )
    carry = (state, buffers, 0, max_episodes, max_steps)
    state, (steps, statuses), *_ = jax.lax.while_loop(should_continue, take_step, carry)
    return state, steps, statuses


def _pack_trajectory(
    steps: Step, statuses: Array, step_capacity: int, episode_capacity: int
) -> Trajectory:
    """Order the steps by rollout, with the finished rollouts first."""
    max_steps_per_env, num_envs = statuses.shape
    is_used = statuses != _UNUSED
    is_finished = statuses == _FINISHED
    is_last = is_used & (
        is_finished | ~jnp.append(is_used[1:], jnp.zeros((1, num_envs), bool), axis=0)
    )
    rollout_status = jax.lax.cummax(statuses, reverse=True)
    order = jnp.argsort(-rollout_status.T.ravel(), stable=True)[:step_capacity]
    indices = order % max_steps_per_env, order // max_steps_per_env
    is_last = is_last[indices]
    return Trajectory(
        steps[indices],
        jnp.cumsum(is_last, dtype=jnp.int32) - is_last,
        jnp.flatnonzero(is_last, size=episode_capacity).astype(jnp.int32),
        *(flags.sum(dtype=jnp.int32) for flags in (is_used, is_last, is_finished)),
    )
