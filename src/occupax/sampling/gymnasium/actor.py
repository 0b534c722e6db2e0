"""Sample actions in Python, without a JAX dispatch for each step."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, cast

import jax
import numpy as np

from occupax.core.trajectory import Step
from occupax.policies.base import PolicySpec
from occupax.policies.distributions import Categorical
from occupax.policies.host_outputs import make_host_output_function
from occupax.policies.network import Network
from occupax.pytrees import Array, PyTree, to_host

PolicyInputs = tuple[Array, int, float, Array | None]
"""The encoded observation, the time step, the accumulated return and the action mask."""

# Up to this many actions, pure Python arithmetic is faster than NumPy calls.
_MAX_PURE_PYTHON_ACTIONS = 32
# Up to this size, precomputing every row of a table is faster than caching the visited rows.
_MAX_PRECOMPUTED_TABLE_SIZE = 2_048


_compute_log_probabilities = jax.jit(PolicySpec.compute_log_probabilities, static_argnums=0)


def compute_log_probabilities(policy_spec: PolicySpec, params: PyTree, steps: Step) -> Array:
    """Log-probabilities of NumPy `steps`, padded to a power of two so that few sizes compile."""
    step_count = len(steps.time)
    indices = np.minimum(np.arange(1 << (step_count - 1).bit_length()), step_count - 1)
    return np.asarray(_compute_log_probabilities(policy_spec, params, steps[indices]))[:step_count]


class RandomStream:
    """A NumPy generator, with buffered uniform samples for fast scalar access."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.next_uniform: Callable[[], float] = self._generate_uniforms().__next__

    def _generate_uniforms(self) -> Iterator[float]:
        while True:
            yield from self.rng.random(4_096).tolist()


class Actor:
    """A policy with fixed parameters, which acts in up to `num_envs` environments."""

    def __init__(
        self, policy_spec: PolicySpec, params: PyTree, random_stream: RandomStream, num_envs: int
    ) -> None:
        self._policy_spec = policy_spec
        self._random_stream = random_stream
        self._num_envs = num_envs
        self._distribution = cast(Any, policy_spec.distribution)
        self._supports_numpy = policy_spec.architecture.supports_numpy
        self._compute_outputs = make_host_output_function(policy_spec)
        # Move the parameters once to where the architecture computes, and not at each step.
        self._params = to_host(params) if self._supports_numpy else jax.device_put(params)
        self._is_categorical = isinstance(policy_spec.distribution, Categorical)
        is_tabular = policy_spec.architecture.is_tabular
        is_time_dependent = params.ndim == 3 if is_tabular else policy_spec.observes_time
        state_count = policy_spec.env_spaces.observation_space.value_count
        self._caches_weights = self._is_categorical and state_count and not is_time_dependent
        self._weight_cache: dict[Any, list[float]] = {}
        depends_only_on_state = not (is_time_dependent or policy_spec.env_spaces.has_action_mask)
        if is_tabular and depends_only_on_state and params.size <= _MAX_PRECOMPUTED_TABLE_SIZE:
            table = self._distribution.compute_cumulative_weights(self._params, None)
            self._weight_cache.update(enumerate(table.tolist()))

    def sample_action(
        self, observation: Array, time: int, accumulated_return: float, mask: Array | None
    ) -> Array:
        """Return an encoded action."""
        if not self._caches_weights:
            outputs = self._compute_outputs(self._params, observation, time, accumulated_return)
            return self._sample_from_outputs(outputs, mask)
        key = observation if mask is None else (observation, mask.tobytes())
        if (cumulative_weights := self._weight_cache.get(key)) is None:
            logits = self._compute_outputs(self._params, observation, time, accumulated_return)
            cumulative_weights = self._compute_cumulative_weights(logits, mask)
            self._weight_cache[key] = cumulative_weights
        return bisect_right(
            cumulative_weights, self._random_stream.next_uniform() * cumulative_weights[-1]
        )

    def sample_actions(self, inputs: list[PolicyInputs]) -> list[Array]:
        """Return an encoded action for each environment, from one batched call of a network."""
        if self._supports_numpy and not isinstance(self._policy_spec.architecture, Network):
            return [self.sample_action(*env_inputs) for env_inputs in inputs]
        # Padding gives compiled code one shape, however many environments are running.
        padded = (
            inputs if self._supports_numpy else inputs + inputs[:1] * (self._num_envs - len(inputs))
        )
        *columns, masks = zip(*padded, strict=True)
        compute_outputs = (
            self._compute_outputs
            if self._supports_numpy
            else make_host_output_function(self._policy_spec, is_batched=True)
        )
        outputs = compute_outputs(self._params, *map(np.array, columns))
        return list(map(self._sample_from_outputs, outputs[: len(inputs)], masks))

    def _sample_from_outputs(self, outputs: Array, mask: Array | None) -> Array:
        if not self._is_categorical:
            return self._distribution.sample(
                outputs, mask, self._distribution.sample_noise(self._random_stream.rng)
            )
        cumulative_weights = self._compute_cumulative_weights(outputs, mask)
        return bisect_right(
            cumulative_weights, self._random_stream.next_uniform() * cumulative_weights[-1]
        )

    def _compute_cumulative_weights(self, logits: Array, mask: Array | None) -> Any:
        if mask is not None or len(logits) > _MAX_PURE_PYTHON_ACTIONS:
            return self._distribution.compute_cumulative_weights(logits, mask).tolist()
        logit_list = logits.tolist()
        max_logit = max(logit_list)
        return list(accumulate([math.exp(logit - max_logit) for logit in logit_list]))
