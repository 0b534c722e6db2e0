"""Sample a JAX environment inside compiled code, stopping exactly where the episodes do."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.devices import is_on_cpu
from occupax._support.tracing import explain_tracing_errors
from occupax._support.xla_fusion import fuse_call
from occupax.core.criterion import MAX_ROLLOUT_LENGTH
from occupax.core.env_spaces import EnvSpaces, make_default_action
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.envs.adapters.user_env import TracedEnvironment, has_masks
from occupax.envs.jax.protocol import JaxEnvironment
from occupax.policies.base import PolicySpec
from occupax.pytrees import Array, PyTree, put_row, to_host, tree_where
from occupax.sampling.base import MAX_COUNT, Sampler
from occupax.sampling.jax import vectorized
from occupax.sampling.jax.state import SamplerState, encode_observation, start_rollout, step_env
from occupax.sampling.step_records import cast_observation_codes, validate_steps

_HOST_FRAGMENT_LENGTH = 4_096

_RolloutCarry = tuple[SamplerState, Trajectory, Array]
"""The sampler state, the trajectory so far, and the number of rollouts started."""


def _sample_sequential(
    policy_spec: PolicySpec,
    request: Request,
    env: Any,
    params: PyTree,
    state: SamplerState,
    sampling_bounds: Array,
) -> tuple[SamplerState, Trajectory]:
    max_episodes, max_steps, truncation_length = sampling_bounds
    capacity = request.compute_capacity(policy_spec.criterion)
    advance_env = partial(step_env, env, policy_spec, request, params)

    def take_step(carry: tuple[SamplerState, Trajectory]) -> tuple[SamplerState, Trajectory]:
        state, trajectory = carry
        state, step = advance_env(state, truncation_length)
        buffers = (trajectory.steps, trajectory.episode_index)
        steps, episode_index = put_row(buffers, (step, trajectory.episodes), trajectory.step_count)
        return state, replace(
            trajectory,
            steps=steps,
            episode_index=episode_index,
            step_count=trajectory.step_count + 1,
        )

    def should_take_step(carry: tuple[SamplerState, Trajectory]) -> Array:
        state, trajectory = carry
        return state.is_running & (trajectory.step_count < max_steps)

    def run_rollout(carry: _RolloutCarry) -> _RolloutCarry:
        state, trajectory, started_count = carry
        started_count += ~state.is_running
        state = tree_where(
            state.is_running, state, start_rollout(env, policy_spec.env_spaces, state)
        )
        state, trajectory = jax.lax.while_loop(should_take_step, take_step, (state, trajectory))
        trajectory = replace(
            trajectory,
            episode_ends=put_row(
                trajectory.episode_ends, trajectory.step_count - 1, trajectory.episodes
            ),
            finished_count=trajectory.finished_count + ~state.is_running,
            episodes=trajectory.episodes + 1,
        )
        return state, trajectory, started_count

    def should_run_rollout(carry: _RolloutCarry) -> Array:
        state, trajectory, started_count = carry
        return (trajectory.step_count < max_steps) & (
            state.is_running | (started_count < max_episodes)
        )

    step_template = jax.eval_shape(advance_env, state, truncation_length)[1]
    steps = jax.tree.map(
        lambda leaf: jnp.zeros((capacity[0], *leaf.shape), leaf.dtype), step_template
    )
    empty = Trajectory(steps, *(jnp.zeros(size, jnp.int32) for size in (*capacity, (), (), ())))
    return jax.lax.while_loop(should_run_rollout, run_rollout, (state, empty, jnp.int32(0)))[:2]


def sample_trajectory(
    env: Any,
    state: SamplerState,
    policy_spec: PolicySpec,
    request: Request,
    remaining_episodes: Array,
    remaining_steps: Array,
    is_vectorized: bool,
) -> tuple[SamplerState, Trajectory]:
    """Serve `request` inside compiled code, with the vectorised or the sequential loop."""
    state, trajectory = _sample_uncast(
        env, state, policy_spec, request, remaining_episodes, remaining_steps, is_vectorized
    )
    steps = trajectory.steps.cast_observations(
        policy_spec.env_spaces.observation_space.compact_dtype
    )
    return state, replace(trajectory, steps=steps)


def _sample_uncast(
    env: Any,
    state: SamplerState,
    policy_spec: PolicySpec,
    request: Request,
    remaining_episodes: Array,
    remaining_steps: Array,
    is_vectorized: bool,
) -> tuple[SamplerState, Trajectory]:
    """`sample_trajectory`, without casting observations to the declared dtype."""
    if request.episodes is not None:
        state = replace(state, is_running=jnp.bool(False))
    sampling_bounds = request.compute_sampling_bounds(
        policy_spec.criterion, remaining_episodes, remaining_steps
    )
    if is_vectorized:
        return vectorized.sample_vectorized(env, state, policy_spec, request, sampling_bounds)
    sample_sequential = partial(_sample_sequential, policy_spec, request)
    return fuse_call(sample_sequential, env, request.params, state, sampling_bounds)


_sample_uncast_jit = jax.jit(_sample_uncast, static_argnames=("policy_spec", "is_vectorized"))


@partial(jax.jit, static_argnums=1)
def _take_first_step(env: Any, env_spaces: EnvSpaces) -> tuple[PyTree, Array, dict[str, Array]]:
    key = jax.random.key(0, impl="philox4x32")
    env_state, observation = env.reset(key)
    action = jax.tree.map(jnp.asarray, make_default_action(env_spaces))
    env_state, _, reward, _, info = env.step(key, env_state, action)
    return env_state, encode_observation(env_spaces, observation), {**info, "reward": reward}


class CompiledSampler(Sampler):
    """Samples a JAX environment.

    Args:
        env: The environment.
        masks: Whether to obey action masks.
        is_user_defined: Whether to trace `env` again, since its code may differ from the last run.
    """

    def __init__(self, env: JaxEnvironment, masks: bool, is_user_defined: bool = False) -> None:
        has_action_mask = masks and has_masks(env)
        self.env_spaces = EnvSpaces.from_gymnasium(
            env.observation_space, env.action_space, has_action_mask
        )
        self.env = (
            TracedEnvironment.from_env(env, self.env_spaces, masks) if is_user_defined else env
        )
        with explain_tracing_errors("The JAX environment"):
            *self._shapes, signals = _take_first_step.eval_shape(self.env, self.env_spaces)
        self.signal_shapes = {name: value.shape for name, value in signals.items()}

    def init_state(self, seed: int) -> SamplerState:
        env_state, observation = jax.tree.map(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._shapes
        )
        initial_state = SamplerState(
            seed=np.random.SeedSequence(seed).generate_state(2),
            step_index=np.uint32(0),
            env_state=env_state,
            observation=observation,
            time=np.int32(0),
            accumulated_return=np.zeros(()),
            is_running=np.False_,
        )
        device_state: SamplerState = jax.device_put(initial_state)
        return device_state

    def collect_rollouts(
        self,
        sampler_state: SamplerState,
        policy_spec: PolicySpec,
        request: Request,
        remaining_episodes: int = MAX_COUNT,
        remaining_steps: int = MAX_COUNT,
    ) -> tuple[SamplerState, Trajectory]:
        # Every request is served as fragments of one size, so that none triggers a recompilation.
        sampling_bounds = request.compute_sampling_bounds(
            policy_spec.criterion, remaining_episodes, remaining_steps
        )
        max_episodes, max_steps, truncation_length = map(int, sampling_bounds)
        fragment_request = Request(
            jax.device_put(request.params),
            steps=_HOST_FRAGMENT_LENGTH,
            max_length=MAX_ROLLOUT_LENGTH,
            truncation_length=np.int32(truncation_length),
            records_truncation=request.records_truncation,
            records_log_probability=request.records_log_probability,
        )
        if request.episodes is not None:
            sampler_state = replace(sampler_state, is_running=jax.device_put(np.False_))
        fragments = []
        finished_count = 0
        is_running = bool(sampler_state.is_running)
        is_vectorized = not is_on_cpu()
        while max_steps > 0 and (max_episodes > 0 or is_running):
            sampler_state, fragment = _sample_uncast_jit(
                self.env,
                sampler_state,
                policy_spec,
                fragment_request,
                max_episodes,
                max_steps,
                is_vectorized,
            )
            fragment = to_host(fragment)
            fragments.append(fragment.steps[: fragment.step_count])
            # A rollout that continues from the last fragment has been counted already.
            max_episodes -= int(fragment.episodes) - is_running
            max_steps -= int(fragment.step_count)
            finished_count += int(fragment.finished_count)
            is_running = bool(sampler_state.is_running)
        steps = jax.tree.map(lambda *columns: np.concatenate(columns), *fragments)
        validate_steps(steps, self.env_spaces)
        if (dtype := self.env_spaces.observation_space.compact_dtype) is not None:
            steps = replace(
                steps,
                observation=cast_observation_codes(steps.observation, dtype),
                next_observation=cast_observation_codes(steps.next_observation, dtype),
            )
        is_last = np.append(steps.time[1:] == 0, True)
        return sampler_state, Trajectory.from_steps(steps, is_last, finished_count)
