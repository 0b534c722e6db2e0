"""Mean-variance and CVaR as functions of z, each a maximum of affine functions."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree
from occupax.utilities.outcomes import HistogramFeatures, MomentFeatures, extract_outcomes
from occupax.utilities.terms import MaxAffineTerm, Term


@pytree
class MeanVarianceTerm(MaxAffineTerm):
    """max over t of E[x − weight · (x − t)²], which is reached at t = E x."""

    features: MomentFeatures
    weight: float
    min_outcome: float = 0.0
    max_outcome: float = 0.0

    def _compute_moments(self, z: Array) -> Array:
        return z[:2] / z[2] if self.is_per_step else (z + self.features.initial_expectations)[:2]

    def evaluate(self, z: Array) -> Array:
        first, second = self._compute_moments(z)
        return self.features.offset + first - self.weight * (second - first**2)

    def clip_to_domain(self, z: Array) -> Array:
        # The first step is always taken, and its weight is at least this.
        return jnp.append(z[:2], jnp.maximum(z[2], 1e-3))

    def specialize_to_model(self, steps: Step) -> Term:
        outcomes = extract_outcomes(steps, self.features.criterion)
        return replace(
            _detect_fixed_step_count(self, steps),
            min_outcome=outcomes.min(),
            max_outcome=outcomes.max(),
        )

    @property
    def threshold_range(self) -> tuple[float, float]:
        return float(self.min_outcome), float(self.max_outcome)

    @property
    def quadratic_coefficient(self) -> float:
        return float(self.weight)

    def compute_affine_piece(self, threshold: float) -> tuple[Array, float]:
        offset = float(self.features.offset)
        weight = float(self.weight)
        shift = threshold - offset
        coefficients = np.array([1 + 2 * weight * shift, -weight, 0])
        constant = offset - weight * shift**2
        if self.is_per_step:
            return coefficients / self.mass, constant
        return coefficients, constant - coefficients[0] * offset - weight * offset**2


@pytree
class CVaRTerm(MaxAffineTerm):
    """max over t of t − E(t − x)⁺ / tail, which is reached at the `tail` quantile of x."""

    features: HistogramFeatures
    tail: float

    def _normalize_histogram(self, z: Array) -> tuple[Array, Array]:
        """Return the probability of each bin, and its probability-weighted offset."""
        weights, offsets = (z + self.features.initial_expectations).reshape(2, -1)
        return weights / weights.sum(), offsets / weights.sum()

    def _find_quantile(self, z: Array) -> tuple[Array, Array]:
        """Return the `tail` quantile, and the fraction of each bin that lies below it."""
        probabilities, offsets = jax.lax.stop_gradient(self._normalize_histogram(z))
        cumulative = jnp.cumsum(probabilities)
        # Rounding leaves residual mass in empty bins, and may leave the total just under 1.
        tolerance = 10 * np.finfo(probabilities.dtype).eps
        level = jnp.minimum(self.tail, cumulative[-1] - tolerance)
        index = jnp.argmax((cumulative >= level) & (probabilities > 0))
        fraction = jnp.clip(1 - (cumulative[index] - self.tail) / probabilities[index], 0, 1)
        bins = jnp.arange(len(probabilities))
        quantile = jnp.asarray(self.features.knots)[index] + offsets[index] / probabilities[index]
        return quantile, jnp.where(bins == index, fraction, bins < index)

    def evaluate(self, z: Array) -> Array:
        (probabilities, offsets) = self._normalize_histogram(z)
        (quantile, tail_fractions) = self._find_quantile(z)
        shortfall = probabilities * (quantile - self.features.knots) - offsets
        return quantile - (tail_fractions * shortfall).sum() / self.tail

    def clip_to_domain(self, z: Array) -> Array:
        initial = self.features.initial_expectations
        weights, offsets = (z + initial).reshape(2, -1)
        weights = jnp.maximum(weights, 0)
        weights = jnp.where(weights.any(), weights, 1.0)
        half_gaps = jnp.diff(self.features.knots, prepend=-jnp.inf, append=jnp.inf) / 2
        offsets = jnp.clip(offsets, -weights * half_gaps[:-1], weights * half_gaps[1:])
        return jnp.append(weights, jnp.where(weights > 0, offsets, 0)) - initial

    def specialize_to_model(self, steps: Step) -> Term:
        histogram = HistogramFeatures.from_model_steps(steps, self.features.criterion)
        return replace(_detect_fixed_step_count(self, steps), features=histogram)

    @property
    def thresholds(self) -> Array:
        return np.asarray(self.features.knots, float)

    @property
    def threshold_range(self) -> tuple[float, float]:
        return float(self.thresholds[0]), float(self.thresholds[-1])

    def compute_affine_piece(self, threshold: float) -> tuple[Array, float]:
        knots = self.thresholds
        mass_coefficients = -np.maximum(threshold - knots, 0) / self.tail
        coefficients = np.append(mass_coefficients, np.zeros(len(knots)))
        if self.is_per_step:
            return coefficients / self.mass, threshold
        return coefficients, threshold + mass_coefficients[
            np.searchsorted((knots[1:] + knots[:-1]) / 2, 0.0)
        ]


def _detect_fixed_step_count[E: MaxAffineTerm](term: E, steps: Step) -> E:
    """Mark the step count as independent of the policy if no transition in `steps` terminates."""
    return replace(
        term, has_fixed_step_count=term.has_fixed_step_count or not steps.terminated.any()
    )
