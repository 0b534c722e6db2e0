"""Sample any Gymnasium environment by stepping it in Python."""

from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from occupax._support.errors import InputError
from occupax.core.env_spaces import EnvSpaces
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.envs.gymnasium.factory import make_env
from occupax.envs.gymnasium.masks import MaskSources, make_mask_reader, tabulate_masks
from occupax.envs.gymnasium.vector import EnvListAdapter, GymnasiumVectorAdapter, VectorEnvAdapter
from occupax.policies.base import PolicySpec
from occupax.pytrees import Array
from occupax.sampling.base import MAX_COUNT, Sampler
from occupax.sampling.gymnasium.actor import RandomStream, compute_log_probabilities
from occupax.sampling.gymnasium.rollouts import RolloutCollector
from occupax.sampling.step_records import ActionMaskTracker, stack_records

_NUM_ENV_COPIES = 8
_REQUEST_INCREMENT = np.array([0, 1], np.uint64)


def _adapt_env(env: Any) -> VectorEnvAdapter:
    if type(env) is SyncVectorEnv:
        # It steps its sub-environments sequentially anyway, including the idle ones.
        return EnvListAdapter(env.envs)
    return GymnasiumVectorAdapter(env) if isinstance(env, VectorEnv) else EnvListAdapter([env])


class GymnasiumSampler(Sampler):
    """Samples a Python environment. Its state is the array (seed, request count).

    An environment's internal state cannot be saved, so continuing from a stored sampler state
    begins a new episode with new random numbers.

    Args:
        env: A Gymnasium environment or vector environment.
        masks: Whether to obey action masks.
        source: The id or factory that created `env`. If given, the sampler closes `env`.
    """

    def __init__(self, env: Any, masks: bool, source: Any = None) -> None:
        self._owned_envs = [] if source is None else [env]
        self._source = None if isinstance(env, VectorEnv) else source
        self._num_envs = 1
        vector_env = _adapt_env(env)
        # This rejects an unsupported space before any reset.
        self.env_spaces = EnvSpaces.from_gymnasium(*vector_env.spaces)
        vector_env.set_seed(0)
        self._reset_info = vector_env.begin_episodes([0], False)[0][1] if masks else None
        sources = self._attach_mask_readers(vector_env)
        self.action_mask = tabulate_masks(sources, self.env_spaces)
        self.signal_shapes = None
        self._collector = RolloutCollector(vector_env)
        self.min_step_count = vector_env.min_step_count
        self._mask_tracker = ActionMaskTracker(self.env_spaces, self.action_mask)
        self._last_state: Array = None

    def _attach_mask_readers(self, vector_env: VectorEnvAdapter) -> MaskSources:
        """Set `vector_env.mask_readers` and `env_spaces`; return environment 0's mask sources."""
        if self._reset_info is None:
            return MaskSources()
        sources = vector_env.find_mask_sources(self._reset_info)
        if len({source.is_masked for source in sources}) > 1:
            raise InputError(
                "Only some sub-environments have action masks. Give masks in all of them, or use "
                "masks=False."
            )
        self.env_spaces = EnvSpaces.from_gymnasium(*vector_env.spaces, sources[0].is_masked)
        vector_env.mask_readers = [make_mask_reader(source, self.env_spaces) for source in sources]
        return sources[0]

    def init_state(self, seed: int) -> Array:
        return np.array([seed, 0], np.uint64)

    def collect_rollouts(
        self,
        sampler_state: Array,
        policy_spec: PolicySpec,
        request: Request,
        remaining_episodes: int = MAX_COUNT,
        remaining_steps: int = MAX_COUNT,
    ) -> tuple[Array, Trajectory]:
        supports_numpy = policy_spec.architecture.supports_numpy
        num_envs = request.get_num_envs() or (self._num_envs if supports_numpy else _NUM_ENV_COPIES)
        if self._source is not None and num_envs != self._num_envs:
            self._num_envs = num_envs
            vector_env = self._open_env_copies()
            self._attach_mask_readers(vector_env)
            self._collector = RolloutCollector(vector_env)
            self._last_state = None
        if sampler_state is not self._last_state:
            self._random_stream = RandomStream(np.random.default_rng(np.asarray(sampler_state)))
            self._collector.set_seed(int(self._random_stream.rng.integers(2**31)))
        sampling_bounds = request.compute_sampling_bounds(
            policy_spec.criterion, remaining_episodes, remaining_steps
        )
        signal_names = None
        if self.signal_shapes is not None:
            signal_names = [name for name in self.signal_shapes if name != "reward"]
        initial_idle_count = self.idle_step_count
        rollouts, finished_count = self._collector.collect_records(
            policy_spec,
            request.params,
            self._random_stream,
            sampling_bounds,
            step_budget=remaining_steps,
            whole_episodes=request.episodes is not None,
            signal_names=signal_names,
        )
        records = list(chain.from_iterable(rollouts))
        is_last = np.zeros(len(records), bool)
        is_last[[end - 1 for end in accumulate(map(len, rollouts))]] = True
        truncation_length = sampling_bounds[2] if request.records_truncation else None
        steps = stack_records(records, self.signal_shapes, truncation_length)
        if request.records_log_probability:
            log_probabilities = compute_log_probabilities(policy_spec, request.params, steps)
            steps = replace(steps, log_probability=log_probabilities)
        self._mask_tracker.update(steps)
        steps = self._mask_tracker.fill_final_masks(steps)
        self._last_state = sampler_state + _REQUEST_INCREMENT
        env_step_count = None
        if self.min_step_count > 1:
            step_count = len(records) + self.idle_step_count - initial_idle_count
            # A remainder that is too small for another vector step counts as spent.
            if step_count + self.min_step_count > remaining_steps:
                step_count = max(step_count, remaining_steps)
            env_step_count = np.int32(step_count)
        return self._last_state, Trajectory.from_steps(
            steps, is_last, finished_count, env_step_count
        )

    def _open_env_copies(self) -> EnvListAdapter:
        """Create copies of the environment, so that one JAX dispatch serves a step in each."""
        while len(self._owned_envs) < self._num_envs:
            env = make_env(self._source)
            if env.unwrapped is self._owned_envs[0].unwrapped:
                break  # The factory returns the same instance at every call.
            self._owned_envs.append(env)
        return EnvListAdapter(self._owned_envs[: self._num_envs])

    @property
    def vector_env(self) -> VectorEnvAdapter:
        """The environments that are being stepped."""
        return self._collector.vector_env

    @property
    def idle_step_count(self) -> int:
        return self.vector_env.idle_step_count

    def get_known_action_mask(self) -> Array | None:
        return self._mask_tracker.get_action_mask()

    def close(self) -> None:
        while self._owned_envs:
            self._owned_envs.pop().close()
