"""A least-squares critic on random features, refitted to the transition buffer at every update.

It keeps no weights between updates, so it tracks a changing pseudo-reward without lag. The fit is
LSTD(λ) with the truncated importance weights of V-trace, since older transitions are off-policy.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.recurrences import discounted_cumsum
from occupax.algorithms.buffers import TransitionBuffer
from occupax.core.trajectory import Step
from occupax.policies.base import PolicySpec
from occupax.policies.network import compute_raw_inputs, find_numeric_inputs
from occupax.pytrees import Array, pytree
from occupax.task import Task

_RIDGE = 5e-5
_MIN_BANDWIDTH = 0.5
_MIN_FIT_TRACE = 0.9
# A long-run average is approximated by this discount.
_AVERAGE_DISCOUNT = 0.99
# With more inputs than this, only their squares are features, not all their products.
_MAX_CROSSED_INPUTS = 13


@pytree
class FourierCritic:
    """Random Fourier features of the standardised inputs, the inputs, their products, and 1."""

    frequencies: Array
    phases: Array

    @classmethod
    def init(cls, policy_spec: PolicySpec, feature_count: int, key: Array) -> "FourierCritic":
        input_count = len(find_numeric_inputs(policy_spec))
        active_input_count = (
            policy_spec.env_spaces.observation_space.dimensions
            + policy_spec.observes_time
            + policy_spec.observes_accumulated_return
        )
        normal_samples = jax.random.normal(key, (input_count + 1, feature_count))
        # The value function's length scale is unknown, so the bandwidths span a range.
        bandwidths = np.geomspace(_MIN_BANDWIDTH, 4 * _MIN_BANDWIDTH, feature_count) / math.sqrt(
            active_input_count
        )
        return cls(normal_samples[1:] * bandwidths, normal_samples[0] * 10)

    def compute_features(
        self, policy_spec: PolicySpec, steps: Step, is_valid: Array
    ) -> tuple[Array, Array]:
        """Return the features of each step's observation and of its next observation."""
        next_return = steps.earned
        if policy_spec.observes_accumulated_return:
            next_return = (
                next_return + policy_spec.criterion.compute_step_weight(steps.time) * steps.reward
            )
        raw_inputs = compute_raw_inputs(
            policy_spec, steps.observation, steps.time, steps.earned
        ).astype(float)
        next_raw_inputs = compute_raw_inputs(
            policy_spec, steps.next_observation, steps.time + 1, next_return
        )
        next_raw_inputs = next_raw_inputs.astype(float)
        is_numeric = find_numeric_inputs(policy_spec)
        weights = is_valid / is_valid.sum()
        mean = weights @ raw_inputs
        std = jnp.sqrt(weights @ (raw_inputs - mean) ** 2)
        scale = jnp.where(is_numeric & (std > 0), std, 1)
        inputs = jnp.clip((jnp.stack([raw_inputs, next_raw_inputs]) - mean) / scale, -6, 6)
        blocks = [jnp.sin(inputs @ self.frequencies + self.phases), jnp.ones_like(inputs[..., :1])]
        if inputs.shape[-1] <= len(self.phases):
            left = right = np.flatnonzero(is_numeric)
            if len(left) <= _MAX_CROSSED_INPUTS:
                left, right = (left[indices] for indices in np.triu_indices(len(left)))
            blocks += [inputs, inputs[..., left] * inputs[..., right] / 2]
        features = jnp.concatenate(blocks, axis=-1)
        return features[0], features[1]

    def compute_advantages(
        self,
        task: Task,
        buffer: TransitionBuffer,
        rewards: Array,
        importance_weights: Array,
        trace: float,
    ) -> Array:
        """Return each transition's generalised advantage estimate (GAE) for `rewards`."""
        steps = buffer.transitions
        criterion = task.criterion
        discount = _AVERAGE_DISCOUNT if criterion.average else criterion.discount
        features, next_features = self.compute_features(task.policy_spec, steps, buffer.is_valid)
        terminated = steps.terminated
        clipped_weights = jnp.minimum(importance_weights, 1)
        if criterion.after_end == "restart":
            # The successor of a termination is the next row's observation, if there is a next row.
            next_features = jnp.where(
                terminated[:, None], jnp.roll(features, -1, axis=0), next_features
            )
            clipped_weights = clipped_weights * ~(terminated & buffer.is_last)
            terminated = jnp.zeros_like(terminated)
        bootstrap_discount = discount * ~(
            terminated | (steps.time + 1 == (criterion.horizon or -1))
        )
        feature_differences = features - bootstrap_discount[:, None] * next_features
        # The ridge shrinks uncertain values towards the mean value, or towards zero if that is
        # higher. This optimism is the only exploration signal while every step has the same cost.
        mean_value = (clipped_weights @ rewards) / jnp.maximum(
            clipped_weights @ (1 - bootstrap_discount), 1e-6
        )
        rewards -= jnp.maximum(mean_value, 0) * (1 - bootstrap_discount)

        trace_discount = discount * ~buffer.is_last
        trace_decay = jnp.roll(
            trace_discount * jnp.maximum(_MIN_FIT_TRACE, trace) * clipped_weights, 1
        )
        eligibility = (
            discounted_cumsum(features, trace_decay, reverse=False) * clipped_weights[:, None]
        )
        ridge = _RIDGE * clipped_weights.sum() * jnp.eye(features.shape[1])
        lstd_matrix = eligibility.T @ feature_differences + ridge
        coefficients = jnp.linalg.solve(lstd_matrix, eligibility.T @ rewards)
        td_errors = rewards - feature_differences @ coefficients
        gae_decay = trace_discount * trace * jnp.roll(clipped_weights, -1)
        return discounted_cumsum(td_errors, gae_decay, reverse=True)
