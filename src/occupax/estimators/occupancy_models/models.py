"""Occupancy models, which predict λ at any point and are updated one batch at a time."""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from occupax._support.errors import InputError
from occupax.estimators.occupancy_models.domain import Domain
from occupax.estimators.occupancy_models.feature_maps import FeatureMap
from occupax.pytrees import Array, PyTree, pytree
from occupax.utilities.bins import MAX_BINS

# The weight of a uniform prior, which keeps the maximum-likelihood logits finite.
_UNIFORM_PRIOR_WEIGHT = 1e-3
_CG_ITERATIONS = 10
# The trust region of a Newton step: the maximum increase of a logit.
_MAX_LOGIT_STEP = 2.0


class OccupancyModel(ABC):
    """A pytree of a model's constants. The learned parameters are passed as `weights`."""

    @property
    @abstractmethod
    def domain(self) -> Domain:
        """The points at which the model predicts."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of the vector of batch statistics."""

    @property
    @abstractmethod
    def support_size(self) -> Array:
        """The number of cells over which the predictions are distributed."""

    @abstractmethod
    def init(self) -> PyTree:
        """Return the initial weights."""

    @abstractmethod
    def add_statistics(
        self, weights: PyTree, statistics: Array, points: Array, masses: Array
    ) -> Array:
        """Return `statistics` plus the contribution of `masses` at `points`."""

    @abstractmethod
    def update(self, weights: PyTree, statistics: Array, mass: Array, rate: Array) -> PyTree:
        """Return the weights after averaging in a batch of total `mass` with step size `rate`."""

    @abstractmethod
    def predict_occupancy(self, weights: PyTree, points: Array) -> Array:
        """Return λ̂ at each point."""

    def compute_total_mass(self, weights: PyTree) -> Array:
        """Return the sum of λ̂ over the cells where it is positive."""
        return weights["mass"]


def update_moving_average(old: Array, new: Array, rate: Array) -> Array:
    """Return (1 − rate) · old + rate · new."""
    return old + rate * (new - old)


@pytree
class _FeatureMapModel(OccupancyModel):
    features: FeatureMap

    @property
    def domain(self) -> Domain:
        return self.features.domain

    @property
    def size(self) -> int:
        return self.features.size

    @property
    def support_size(self) -> Array:
        return self.features.support_size


@pytree
class LinearModel(_FeatureMapModel):
    """λ̂ = ⟨φ, ω⟩, fitted by least squares with uniform weights on the cells.

    The gradient of half the squared error is Gω − Σ γᵗ φ(xₜ). A step along it, preconditioned by
    G⁻¹, moves ω towards the batch's own least-squares solution.
    """

    def init(self) -> PyTree:
        return {"omega": jnp.zeros(self.size), "mass": jnp.zeros(())}

    def add_statistics(
        self, weights: PyTree, statistics: Array, points: Array, masses: Array
    ) -> Array:
        return self.features.add_solution(statistics, points, masses)

    def update(self, weights: PyTree, statistics: Array, mass: Array, rate: Array) -> PyTree:
        batch = {"omega": statistics, "mass": mass}
        return {name: update_moving_average(weights[name], batch[name], rate) for name in batch}

    def predict_occupancy(self, weights: PyTree, points: Array) -> Array:
        return self.features.compute_inner_products(weights["omega"], points)

    def compute_total_mass(self, weights: PyTree) -> Array:
        return self.features.compute_total_mass(weights["omega"], weights["mass"])


@pytree
class SoftmaxModel(_FeatureMapModel):
    """λ̂ ∝ exp⟨φ, ω⟩, fitted by one Newton-CG step on the log-likelihood for each batch."""

    @classmethod
    def from_feature_map(cls, features: FeatureMap) -> "SoftmaxModel":
        if features.domain.is_hashed or features.domain.state_bins.size > MAX_BINS:
            raise InputError(
                "A softmax model sums over every cell, and this domain has more than "
                f"{MAX_BINS:,}. Use model='mixture' or 'one-hot', or select fewer coordinates "
                "with dimensions=."
            )
        return cls(features)

    def init(self) -> PyTree:
        zeros = jnp.zeros(self.size)
        cell_count = self.domain.size
        probabilities = jnp.full(cell_count, 1 / cell_count)
        return {"omega": zeros, "moments": zeros, "mass": jnp.zeros(()), "shares": probabilities}

    def add_statistics(
        self, weights: PyTree, statistics: Array, points: Array, masses: Array
    ) -> Array:
        return statistics + self.features.compute_moments(points, masses)

    def update(self, weights: PyTree, statistics: Array, mass: Array, rate: Array) -> PyTree:
        moments = update_moving_average(weights["moments"], statistics, rate)
        probabilities = weights["shares"]
        mass = update_moving_average(weights["mass"], mass, rate)
        points = self.domain.enumerate_points()
        logits, compute_logits = jax.linearize(
            lambda omega: self.features.compute_inner_products(omega, points), weights["omega"]
        )
        transpose = jax.linear_transpose(compute_logits, weights["omega"])

        def compute_hvp(direction: Array) -> Array:
            logit_change = compute_logits(direction)
            centered_change = logit_change - probabilities @ logit_change
            return transpose(probabilities * centered_change)[0] + 1e-7 * direction

        empirical_moments = (1 - _UNIFORM_PRIOR_WEIGHT) * moments / mass
        residuals = _UNIFORM_PRIOR_WEIGHT / len(probabilities) - probabilities
        gradient = empirical_moments + transpose(residuals)[0]
        newton_step, _ = cg(compute_hvp, gradient, maxiter=_CG_ITERATIONS)
        logit_change = compute_logits(newton_step)
        # Bound only increases: a probability that decreases too far costs little likelihood.
        max_increase = (logit_change - probabilities @ logit_change).max()
        step_size = _MAX_LOGIT_STEP / jnp.maximum(max_increase, _MAX_LOGIT_STEP)
        omega = weights["omega"] + step_size * newton_step
        probabilities = jax.nn.softmax(logits + step_size * logit_change)
        return {"omega": omega, "moments": moments, "mass": mass, "shares": probabilities}

    def predict_occupancy(self, weights: PyTree, points: Array) -> Array:
        return weights["mass"] * weights["shares"][self.domain.compute_indices(points)]
