"""Features φ(step). A utility depends on a policy only through their expectations z."""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp

from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree, static


class Features(ABC):
    """A linear map from step weights to a vector z."""

    @property
    def includes_absorbing_mass(self) -> bool:
        """Whether the absorbing mass after termination contributes to z."""
        return True

    @property
    def reads_action(self) -> bool:
        """Whether φ depends on the action, so that the absorbing mass is split over actions."""
        return True

    @property
    def reads_history(self) -> bool:
        """Whether φ is user-defined and reads the time or the accumulated return."""
        return False

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of z."""

    @abstractmethod
    def add_steps(self, z: Array, steps: Step, weights: Array) -> Array:
        """Return z + Σ weight · φ(step)."""

    def compute_rewards(self, gradient: Array, steps: Step) -> Array:
        """Return ⟨gradient, φ(step)⟩ for each step: the transpose of `add_steps`."""
        _, transpose = jax.vjp(
            lambda weights: self.add_steps(jnp.zeros_like(gradient), steps, weights),
            jnp.zeros(len(steps.terminated), gradient.dtype),
        )
        return transpose(gradient)[0]


class Bins(Features):
    """One-hot features, represented by the bin index of each step."""

    @abstractmethod
    def compute_indices(self, steps: Step) -> Array:
        """Return the bin index of each step, or -1 for a step that has no bin."""

    def register_steps(self, steps: Step) -> "Bins":
        """Return bins that keep the states of NumPy `steps` distinct, or raise `InputError`."""
        return self

    def add_steps(self, z: Array, steps: Step, weights: Array) -> Array:
        indices = self.compute_indices(steps)
        return z.at[indices].add(weights, mode="drop", wrap_negative_indices=False)


class DenseFeatures(Features):
    """Features that are a short dense vector for each step."""

    @abstractmethod
    def compute_values(self, steps: Step) -> Array:
        """Return φ as a (steps, size) array."""

    def add_steps(self, z: Array, steps: Step, weights: Array) -> Array:
        return z + (weights[:, None] * self.compute_values(steps)).sum(axis=0).astype(z.dtype)


class SparseFeatures(Features):
    """Features that are a long vector with k non-zero entries for each step."""

    @abstractmethod
    def compute_entries(self, steps: Step) -> tuple[Array, Array]:
        """Return the indices and values, both of shape (steps, k). Duplicates are summed."""

    def add_steps(self, z: Array, steps: Step, weights: Array) -> Array:
        indices, values = self.compute_entries(steps)
        return z.at[indices].add((weights[:, None] * values).astype(z.dtype))


@pytree
class ObservationBins(Bins):
    """`count` bins that depend only on the observation."""

    count: int = static()
    reads_action = False

    @property
    def size(self) -> int:
        return self.count


@pytree
class StateBins(ObservationBins):
    """One bin for each enumerated state."""

    def compute_indices(self, steps: Step) -> Array:
        return steps.observation


@pytree
class StateActionBins(Bins):
    """The product of `state_bins` and the actions: z is a flattened (states, actions) table."""

    state_bins: Bins
    action_count: int = static()

    @property
    def size(self) -> int:
        return self.state_bins.size * self.action_count

    def register_steps(self, steps: Step) -> "StateActionBins":
        return StateActionBins(self.state_bins.register_steps(steps), self.action_count)

    def compute_indices(self, steps: Step) -> Array:
        state_indices = self.state_bins.compute_indices(steps)
        return (state_indices * self.action_count + steps.action + 1) * (state_indices >= 0) - 1


@pytree
class SignalFeatures(DenseFeatures):
    """φ = (signal, 1), so z is the signal's discounted total and the discounted step count."""

    name: str = static()

    includes_absorbing_mass = False
    size = 2

    def compute_values(self, steps: Step) -> Array:
        return steps.signal(self.name)[:, None] * jnp.array([1.0, 0.0]) + jnp.array([0.0, 1.0])
