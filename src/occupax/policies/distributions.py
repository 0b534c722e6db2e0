"""Action distributions, parameterised by a policy's outputs.

Randomness is passed in as `noise`, so that NumPy and compiled code share one implementation of
sampling.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from occupax.core.env_spaces import EnvSpaces
from occupax.core.spaces import Space
from occupax.pytrees import Array, get_namespace

# Bounds on a Gaussian's log standard deviation, in units where the action bounds are ±1.
LOG_STD_BOUNDS = (-5.0, 1.0)
_MAX_UNROLLED_ACTIONS = 16


class Distribution(ABC):
    """A distribution over action codes (see `EnvSpaces`), parameterised by a policy's outputs.

    An architecture chooses one in `PolicyArchitecture.make_distribution`. `sample_noise`, `sample`
    and `compute_median` handle one action, with NumPy or JAX. The other methods accept any leading
    axes, and are differentiated by JAX.
    """

    @property
    @abstractmethod
    def param_count(self) -> int:
        """The number of outputs that parameterise it."""

    @abstractmethod
    def sample_noise(self, source: Array | np.random.Generator) -> Array:
        """Draw the random numbers for one action, from a JAX key or a NumPy generator."""

    @abstractmethod
    def sample(self, outputs: Array, mask: Array | None, noise: Array, /) -> Array:
        """Return the code of the action that `noise` selects."""

    @abstractmethod
    def compute_median(self, outputs: Array, mask: Array | None, /) -> Array:
        """Return the code of the action with the median of each coordinate."""

    @abstractmethod
    def compute_log_probability(
        self, outputs: Array, mask: Array | None, action: Array, /
    ) -> Array:
        """Return the log-probability, or the log-density, of an action code."""

    @abstractmethod
    def kl_divergence(self, outputs: Array, other: Array, mask: Array | None, /) -> Array:
        """Return KL(outputs ‖ other)."""

    @abstractmethod
    def compute_exploration_penalty(self, outputs: Array, mask: Array | None, /) -> Array:
        """Return a penalty that grows as the distribution becomes deterministic."""

    def compute_bound_penalty(self, outputs: Array, action_space: Space) -> Array:
        """Return a penalty on outputs whose samples are all clipped to a bound of the space."""
        return 0.0


@dataclass(frozen=True)
class Categorical(Distribution):
    """A softmax over the allowed actions."""

    action_count: int

    @property
    def param_count(self) -> int:
        return self.action_count

    def _shift_logits(self, logits: Array, mask: Array | None) -> Array:
        """Apply the mask, and subtract the maximum for numerical stability."""
        xp = get_namespace(logits, mask)
        if mask is not None:
            # The floor keeps the softmax defined if the mask allows only zero-probability actions.
            logits = xp.where(
                mask | ~mask.any(-1, keepdims=True), xp.maximum(logits, -1e30), -np.inf
            )
        max_logit = logits.max(axis=-1, keepdims=True)
        return logits - (max_logit if xp is np else jax.lax.stop_gradient(max_logit))

    def compute_probabilities(self, logits: Array, mask: Array | None) -> Array:
        weights = get_namespace(logits, mask).exp(self._shift_logits(logits, mask))
        return weights / weights.sum(axis=-1, keepdims=True)

    def compute_log_probability(self, logits: Array, mask: Array | None, action: Array) -> Array:
        shifted = self._shift_logits(logits, mask)
        is_chosen = jnp.arange(self.action_count) == action[..., None]
        action_logit = jnp.where(is_chosen, shifted, 0).sum(axis=-1)
        return action_logit - jnp.log(jnp.exp(shifted).sum(axis=-1))

    def compute_cumulative_weights(self, logits: Array, mask: Array | None) -> Array:
        """Return the unnormalised cumulative distribution, for inverse transform sampling."""
        weights = get_namespace(logits, mask).exp(self._shift_logits(logits, mask))
        if get_namespace(weights) is jnp and self.action_count <= _MAX_UNROLLED_ACTIONS:
            # XLA's cumulative sum would prevent fusing the rollout into one kernel.
            return (weights[..., None, :] * np.tri(self.action_count, dtype=bool)).sum(axis=-1)
        return weights.cumsum(axis=-1)

    def sample_noise(self, source: Array | np.random.Generator) -> Array:
        if isinstance(source, np.random.Generator):
            return source.random()
        return jax.random.uniform(source)

    def sample(self, logits: Array, mask: Array | None, noise: Array) -> Array:
        cumulative = self.compute_cumulative_weights(logits, mask)
        return (cumulative[:-1] <= noise * cumulative[-1]).sum(dtype=np.int32)

    def compute_median(self, logits: Array, mask: Array | None) -> Array:
        return self.sample(logits, mask, 0.5)

    def kl_divergence(self, logits: Array, other: Array, mask: Array | None) -> Array:
        log_p = jax.nn.log_softmax(self._shift_logits(logits, mask))
        log_q = jax.nn.log_softmax(self._shift_logits(other, mask))
        in_support = jnp.isfinite(log_p)
        p = jnp.exp(log_p)
        return (p * (jnp.where(in_support, log_p, 0) - jnp.where(in_support, log_q, 0))).sum(-1)

    def compute_exploration_penalty(self, logits: Array, mask: Array | None) -> Array:
        """Return KL(uniform ‖ π), whose gradient, unlike entropy's, persists as π(a) → 0."""
        return self.kl_divergence(jnp.zeros_like(logits), logits, mask)


@dataclass(frozen=True)
class Factored(Distribution):
    """Independent coordinates: categorical for each discrete one, Gaussian for each continuous one.

    The outputs are the Gaussian means, the log standard deviations, then each component's logits.
    Gaussian samples are stored unclipped, so that their log-density is exact;
    `EnvSpaces.decode_action` clips them. A mask requires all coordinates to be discrete, and has
    one flag for each logit.
    """

    sizes: tuple[int, ...]
    """The number of values of each coordinate; 0 for a continuous one."""

    @cached_property
    def gaussian_indices(self) -> Array:
        return np.flatnonzero(np.array(self.sizes) == 0)

    @cached_property
    def categorical_components(self) -> list[tuple[int, slice, Categorical]]:
        """The coordinate index, output slice and distribution of each discrete coordinate."""
        stops = 2 * len(self.gaussian_indices) + np.cumsum(self.sizes)
        return [
            (index, slice(int(stop) - size, int(stop)), Categorical(size))
            for index, (size, stop) in enumerate(zip(self.sizes, stops, strict=True))
            if size
        ]

    @property
    def param_count(self) -> int:
        return 2 * len(self.gaussian_indices) + sum(self.sizes)

    def get_gaussian_params(self, outputs: Array) -> tuple[Array, Array]:
        """Return the means and clipped log standard deviations of the continuous coordinates."""
        xp = get_namespace(outputs)
        count = len(self.gaussian_indices)
        low, high = LOG_STD_BOUNDS
        log_std = xp.minimum(xp.maximum(outputs[..., count : 2 * count], low), high)
        return outputs[..., :count], log_std

    def compute_log_probability(self, outputs: Array, mask: Array | None, action: Array) -> Array:
        mean, log_std = self.get_gaussian_params(outputs)
        z_score = (action[..., self.gaussian_indices] - mean) * jnp.exp(-log_std)
        total = -(z_score**2 / 2 + log_std + math.log(2 * math.pi) / 2).sum(axis=-1)
        for index, span, component in self.categorical_components:
            component_mask = _slice_mask(mask, span)
            total += component.compute_log_probability(
                outputs[..., span], component_mask, action[..., index]
            )
        return total

    def sample_noise(self, source: Array | np.random.Generator) -> Array:
        gaussian_count = len(self.gaussian_indices)
        categorical_count = len(self.categorical_components)
        if isinstance(source, np.random.Generator):
            return source.standard_normal(gaussian_count), source.random(categorical_count)
        normal_key, uniform_key = jax.random.split(source)
        return jax.random.normal(normal_key, (gaussian_count,)), jax.random.uniform(
            uniform_key, (categorical_count,)
        )

    def sample(self, outputs: Array, mask: Array | None, noise: Array) -> Array:
        xp = get_namespace(outputs, noise[0])
        mean, log_std = self.get_gaussian_params(outputs)
        continuous = mean + xp.exp(log_std) * noise[0]
        if not self.categorical_components:
            return continuous
        indices, spans, components = zip(*self.categorical_components, strict=True)
        parts = zip(spans, components, noise[1], strict=True)
        discrete = xp.stack(
            [
                component.sample(outputs[span], _slice_mask(mask, span), u)
                for span, component, u in parts
            ]
        )
        order = np.argsort([*self.gaussian_indices, *indices])
        return xp.concatenate([continuous, discrete.astype(continuous.dtype)])[order]

    def compute_median(self, outputs: Array, mask: Array | None) -> Array:
        noise = np.zeros(len(self.gaussian_indices)), np.full(len(self.categorical_components), 0.5)
        return self.sample(outputs, mask, noise)

    def kl_divergence(self, outputs: Array, other: Array, mask: Array | None) -> Array:
        mean, log_std = self.get_gaussian_params(outputs)
        other_mean, other_log_std = self.get_gaussian_params(other)
        second_moment = (jnp.exp(2 * log_std) + (mean - other_mean) ** 2) * jnp.exp(
            -2 * other_log_std
        )
        total = (other_log_std - log_std + (second_moment - 1) / 2).sum(axis=-1)
        for _, span, component in self.categorical_components:
            total += component.kl_divergence(
                outputs[..., span], other[..., span], _slice_mask(mask, span)
            )
        return total

    def compute_exploration_penalty(self, outputs: Array, mask: Array | None) -> Array:
        """Return the categorical penalties minus the Gaussian entropies, up to a constant."""
        total = -self.get_gaussian_params(outputs)[1].sum(axis=-1)
        for _, span, component in self.categorical_components:
            total += component.compute_exploration_penalty(
                outputs[..., span], _slice_mask(mask, span)
            )
        return total

    def compute_bound_penalty(self, outputs: Array, action_space: Space) -> Array:
        """Return the squared distance of the Gaussian means from the action bounds' interval."""
        low, high, *_ = action_space.coordinates
        is_bounded = np.isfinite(high - low)[self.gaussian_indices]
        return jnp.maximum(jnp.abs(self.get_gaussian_params(outputs)[0]) - 1, 0) ** 2 @ is_bounded


def _slice_mask(mask: Array | None, span: slice) -> Array | None:
    return None if mask is None else mask[..., span]


def make_distribution(env_spaces: EnvSpaces) -> Categorical | Factored:
    if env_spaces.action_count:
        return Categorical(env_spaces.action_count)
    sizes = np.where(env_spaces.is_discrete_coordinate, env_spaces.action_space.sizes, 0)
    return Factored(tuple(int(size) for size in sizes))
