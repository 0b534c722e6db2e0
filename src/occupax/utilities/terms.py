"""Terms f(z): the summands of a utility that is bound to an environment."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable

import jax.numpy as jnp

from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree, static
from occupax.utilities.features import Bins, Features


class Curvature(enum.Flag):
    """The proven curvature of a function of the occupancy measure, as a set of flags.

    An algorithm declares the curvature that it requires as `needs = Curvature.CONCAVE`.

    Attributes:
        UNKNOWN: Not known to be concave or convex.
        CONCAVE: Concave, so every local maximum is global.
        CONVEX: Convex.
        LINEAR: Both concave and convex.

    Example:
        >>> from occupax.utilities.terms import Curvature
        >>> Curvature.CONCAVE in Curvature.LINEAR
        True
        >>> Curvature.CONCAVE.scale_by(-1).name
        'CONVEX'
    """

    UNKNOWN = 0
    CONCAVE = 1
    CONVEX = 2
    LINEAR = 3

    def scale_by(self, weight: float) -> "Curvature":
        """Return the curvature of the function multiplied by `weight`."""
        if weight == 0:
            return Curvature.LINEAR
        if weight > 0 or self in (Curvature.UNKNOWN, Curvature.LINEAR):
            return self
        return self ^ Curvature.LINEAR

    @staticmethod
    def from_summands(curvatures: Iterable["Curvature"]) -> "Curvature":
        """Return the curvature of a sum of functions with the given `curvatures`."""
        total = Curvature.LINEAR
        for curvature in curvatures:
            total &= curvature
        return total


@pytree
class Term(ABC):
    """A function f(z) of the expected discounted sum z of `features`."""

    features: Features

    @property
    def curvature(self) -> Curvature:
        return Curvature.UNKNOWN

    @property
    def observes_accumulated_return(self) -> bool:
        """Whether the optimal policy must observe the time and the accumulated return."""
        return self.features.reads_history

    @property
    def reads_accumulated_return(self) -> bool:
        """Whether f depends on the accumulated return, and not only on the time."""
        return self.observes_accumulated_return

    @abstractmethod
    def evaluate(self, z: Array) -> Array:
        """Return f(z), for any `z` that a policy can attain."""

    def clip_to_domain(self, z: Array) -> Array:
        """Return a point near the noisy estimate `z` at which the gradient is finite."""
        return z

    def specialize_to_model(self, steps: Step) -> "Term":
        """Return this term for exact solution of a model whose transitions are `steps`."""
        return self


def clip_min_occupancy(z: Array, mass: Array) -> Array:
    """Clip `z` from below at 0.001 times the uniform occupancy."""
    return jnp.maximum(z, 1e-3 * mass / z.size)


@pytree
class SeparableTerm(Term):
    """A sum over bins of a function of each bin's occupancy. `mass` is the total occupancy."""

    features: Bins
    mass: float

    @abstractmethod
    def evaluate_pointwise(self, z: Array, bins: Array) -> Array:
        """Return the summands elementwise, for the occupancies `z` at the indices `bins`."""

    def evaluate(self, z: Array) -> Array:
        return self.evaluate_pointwise(z, jnp.arange(self.features.size)).sum()

    def clip_to_domain(self, z: Array) -> Array:
        return clip_min_occupancy(z, self.mass)


class MonotoneTransformTerm(Term):
    """An increasing function of a concave separable term, so both have the same maximiser."""

    @property
    @abstractmethod
    def inner_term(self) -> SeparableTerm:
        """The separable term that is transformed."""

    @abstractmethod
    def apply_transform(self, inner_value: Array) -> Array:
        """Return the value of this term, given the value of `inner_term`."""

    def clip_to_domain(self, z: Array) -> Array:
        return self.inner_term.clip_to_domain(z)


@pytree
class MaxAffineTerm(Term):
    """The maximum, over a scalar threshold t, of a function that is affine in z.

    The optimal value is multimodal in t, so the global optimum requires a search over t.
    """

    mass: float
    is_per_step: bool = static()
    """Whether f divides by the step count, which `compute_affine_piece` assumes is `mass`."""
    has_fixed_step_count: bool = static()
    """Whether the discounted step count is known to equal `mass` for every policy."""

    @property
    def curvature(self) -> Curvature:
        return (
            Curvature.CONVEX
            if self.has_fixed_step_count or not self.is_per_step
            else Curvature.UNKNOWN
        )

    @property
    def observes_accumulated_return(self) -> bool:
        return not self.is_per_step

    @property
    @abstractmethod
    def threshold_range(self) -> tuple[float, float]:
        """On a known model, the minimum and maximum t that can be optimal."""

    @property
    def thresholds(self) -> Array | None:
        """On a known model, the sorted candidate values of t, if there are finitely many."""
        return None

    @property
    def quadratic_coefficient(self) -> float:
        """If `thresholds` is None, the q such that every piece is affine in t minus q · t²."""
        return 0.0

    @abstractmethod
    def compute_affine_piece(self, threshold: float) -> tuple[Array, float]:
        """Return (c, k) with ⟨c, z⟩ + k ≤ f(z), and equality if `threshold` is optimal for z."""


@pytree
class LinearTerm(Term):
    """⟨coefficients, z⟩."""

    coefficients: Array

    curvature = Curvature.LINEAR

    def evaluate(self, z: Array) -> Array:
        return (self.coefficients * z).sum()


@pytree
class RatioTerm(Term):
    """A signal's discounted total divided by the discounted step count."""

    def evaluate(self, z: Array) -> Array:
        return z[0] / z[1]

    def clip_to_domain(self, z: Array) -> Array:
        # Every episode takes its first step.
        return jnp.stack([z[0], jnp.maximum(z[1], 1.0)])
