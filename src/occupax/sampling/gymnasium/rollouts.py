"""Collect rollouts from one or more Python environments, with batched policy calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from occupax.envs.gymnasium.factory import step_env
from occupax.envs.gymnasium.masks import MaskReader
from occupax.envs.gymnasium.vector import EnvListAdapter, StepResult, VectorEnvAdapter
from occupax.envs.signals import convert_signal, extract_signals
from occupax.policies.base import PolicySpec
from occupax.pytrees import Array, PyTree
from occupax.sampling.gymnasium.actor import Actor, PolicyInputs, RandomStream
from occupax.sampling.step_records import StepRecord, make_observation_encoder

_NO_SIGNALS: dict[str, Any] = {}
_SCALAR_TYPES = (float, int, np.generic)


@dataclass(slots=True)
class _Rollout:
    read_mask: MaskReader | None
    inputs: PolicyInputs = (None, 0, 0.0, None)
    """The policy's inputs at the next step."""
    needs_reset: bool = True
    """Whether its environment must begin an episode before the next step."""
    records: list[StepRecord] = field(default_factory=list)


def _make_step_recorder(
    policy_spec: PolicySpec, truncation_length: int, signal_names: list[str] | None
) -> Callable[[_Rollout, Array, StepResult], bool]:
    """Return a function that appends a step to a rollout, and returns whether it is finished."""
    encode_observation = make_observation_encoder(policy_spec.env_spaces.observation_space)
    criterion = policy_spec.criterion
    restarts = criterion.after_end == "restart"
    accumulates_return = policy_spec.observes_accumulated_return

    def record_step(rollout: _Rollout, action: Array, step_result: StepResult) -> bool:
        code, time, accumulated_return, mask = rollout.inputs
        observation, reward, terminated, truncated, info = step_result
        next_code = encode_observation(observation)
        terminated = bool(terminated)
        read_mask = rollout.read_mask
        next_mask = read_mask and read_mask(observation, info, terminated or truncated)
        if not isinstance(reward, _SCALAR_TYPES):
            reward = convert_signal(reward)
        signals = _NO_SIGNALS if signal_names == [] else extract_signals(info, signal_names)
        rollout.records.append(
            (
                code,
                action,
                reward,
                next_code,
                terminated,
                signals,
                time,
                accumulated_return,
                mask,
                next_mask,
                truncated,
            )
        )
        if accumulates_return and not np.ndim(reward):
            accumulated_return += float(criterion.compute_step_weight(time) * reward)
        rollout.inputs = (next_code, time + 1, accumulated_return, next_mask)
        rollout.needs_reset = terminated
        return time + 1 >= truncation_length or (not restarts if terminated else truncated)

    return record_step


class RolloutCollector:
    """Steps the sub-environments of `vector_env`, and groups their steps by rollout.

    An episode that begins is followed to its end, and whole episodes are assigned round-robin, so
    the sample is biased neither towards short episodes nor towards fast sub-environments.
    """

    def __init__(self, vector_env: VectorEnvAdapter) -> None:
        self.vector_env = vector_env
        self._running: dict[int, _Rollout] = {}
        self._round_robin_offset = 0

    def set_seed(self, seed: int) -> None:
        self.vector_env.set_seed(seed)
        self._running = {}
        self._round_robin_offset = 0

    def collect_records(
        self,
        policy_spec: PolicySpec,
        params: PyTree,
        random_stream: RandomStream,
        sampling_bounds: list[int],
        step_budget: int,
        whole_episodes: bool,
        signal_names: list[str] | None,
    ) -> tuple[list[list[StepRecord]], int]:
        """Return the records of each rollout, finished ones first, and the number finished.

        Args:
            policy_spec: The policy to run.
            params: Its parameters.
            random_stream: The source of the action noise.
            sampling_bounds: The result of `Request.compute_sampling_bounds`.
            step_budget: The maximum number of steps, including those of idle sub-environments.
            whole_episodes: Whether to begin new episodes, or to continue the last fragment.
            signal_names: The keys of `info` to record. None records every numeric value.
        """
        remaining_episodes, max_steps, truncation_length = sampling_bounds
        vector_env = self.vector_env
        num_envs = len(vector_env.mask_readers)
        quotas = [remaining_episodes] * num_envs
        if whole_episodes:
            quotas = self._assign_episodes(remaining_episodes, num_envs)
            self._running = {}
        running = self._running
        remaining_steps = max_steps
        step_budget += vector_env.idle_step_count
        actor = Actor(policy_spec, params, random_stream, num_envs)
        record_step = _make_step_recorder(policy_spec, truncation_length, signal_names)
        decode_action = policy_spec.env_spaces.decode_action
        is_code_the_action = policy_spec.env_spaces.action_space.discrete_start == 0
        finished: list[list[StepRecord]] = []
        unfinished: list[list[StepRecord]] = []
        while remaining_steps > 0 and (running or remaining_episodes > 0):
            has_stepped = remaining_steps < max_steps
            spent_steps = max_steps - remaining_steps + vector_env.idle_step_count
            if has_stepped and spent_steps + vector_env.min_step_count > step_budget:
                break
            max_new_rollouts = min(remaining_episodes, remaining_steps - len(running))
            remaining_episodes -= self._begin_episodes(policy_spec, quotas, max_new_rollouts)
            if len(running) == 1 and isinstance(vector_env, EnvListAdapter):
                # The fast path for one environment, with no batching.
                ((env_index, rollout),) = running.items()
                env = vector_env.envs[env_index]
                sample_action = actor.sample_action
                while remaining_steps > 0 and not rollout.needs_reset:
                    code = sample_action(*rollout.inputs)
                    remaining_steps -= 1
                    action = code if is_code_the_action else decode_action(code)
                    if record_step(rollout, code, step_env(env, action)):
                        finished.append(running.pop(env_index).records)
                        break
                continue
            active = {
                env_index: rollout
                for env_index, rollout in running.items()
                if not rollout.needs_reset
            }
            if len(active) > remaining_steps and has_stepped and not whole_episodes:
                break  # Return a shorter fragment, so that no rollout is dropped.
            for env_index in list(active)[remaining_steps:]:
                unfinished.append(running.pop(env_index).records)
                del active[env_index]
            inputs = [rollout.inputs for rollout in active.values()]
            codes = dict(zip(active, actor.sample_actions(inputs), strict=True))
            actions = {env_index: decode_action(code) for env_index, code in codes.items()}
            step_results = vector_env.step(actions)
            remaining_steps -= len(active)
            for (env_index, code), step_result in zip(codes.items(), step_results, strict=True):
                if record_step(active[env_index], code, step_result):
                    finished.append(running.pop(env_index).records)
        for rollout in running.values():
            unfinished.append(rollout.records)
            rollout.records = []
        return finished + [records for records in unfinished if records], len(finished)

    def _assign_episodes(self, episode_count: int, num_envs: int) -> list[int]:
        """Return each sub-environment's quota, continuing the last request's round-robin order."""
        offset = self._round_robin_offset
        self._round_robin_offset += episode_count
        return [
            len(range((env_index - offset) % num_envs, episode_count, num_envs))
            for env_index in range(num_envs)
        ]

    def _begin_episodes(
        self, policy_spec: PolicySpec, quotas: list[int], max_new_rollouts: int
    ) -> int:
        """Reset the rollouts that need it, and begin new ones within `quotas`. Return how many."""
        running = self._running
        previous_count = len(running)
        restarting = [env_index for env_index, rollout in running.items() if rollout.needs_reset]
        idle = [index for index, quota in enumerate(quotas) if quota and index not in running]
        if env_indices := restarting + idle[: max(max_new_rollouts, 0)]:
            encode_observation = make_observation_encoder(policy_spec.env_spaces.observation_space)
            are_others_running = previous_count > len(restarting)
            reset_results = self.vector_env.begin_episodes(env_indices, are_others_running)
            for env_index, (observation, info) in reset_results.items():
                quotas[env_index] -= env_index not in running
                new_rollout = _Rollout(self.vector_env.mask_readers[env_index])
                rollout = running.setdefault(env_index, new_rollout)
                code = encode_observation(observation)
                mask = rollout.read_mask and rollout.read_mask(observation, info, False)
                _, time, accumulated_return, _ = rollout.inputs
                rollout.inputs = (code, time, accumulated_return, mask)
                rollout.needs_reset = False
        return len(running) - previous_count
