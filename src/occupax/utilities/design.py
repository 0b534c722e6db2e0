"""Optimal experimental design: maximise the information about a linear model's coefficients."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from occupax._support.errors import InputError, make_unknown_name_error
from occupax.core.alignment import align_by_label, extract_labels
from occupax.core.env_spaces import Labels
from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree, static
from occupax.utilities.base import BaseUtility
from occupax.utilities.context import BindingContext
from occupax.utilities.custom import features_read_return
from occupax.utilities.features import DenseFeatures
from occupax.utilities.lookup import build_dense_features, parse_finite_array
from occupax.utilities.terms import Curvature, Term

CRITERIA = ("D", "A", "E")
MAX_FEATURES = 200


@pytree
class OuterProductFeatures(DenseFeatures):
    """The upper triangle of φφᵀ."""

    factor: DenseFeatures

    @property
    def reads_action(self) -> bool:
        return self.factor.reads_action

    @property
    def reads_history(self) -> bool:
        return self.factor.reads_history

    @property
    def size(self) -> int:
        return math.comb(self.factor.size + 1, 2)

    def compute_values(self, steps: Step) -> Array:
        rows, columns = np.triu_indices(self.factor.size)
        values = self.factor.compute_values(steps)
        return values[:, rows] * values[:, columns]

    def add_steps(self, z: Array, steps: Step, weights: Array) -> Array:
        values = self.factor.compute_values(steps)
        gram = (values.T * weights) @ values
        return z + gram[np.triu_indices(self.factor.size)].astype(z.dtype)

    def unpack_matrix(self, z: Array) -> Array:
        """Return the symmetric matrix whose upper triangle is `z`."""
        indices = np.zeros((self.factor.size,) * 2, int)
        indices[np.triu_indices(self.factor.size)] = np.arange(self.size)
        return z[np.maximum(indices, indices.T)]


@pytree
class DesignTerm(Term):
    """The D-, A- or E-optimality criterion of the information matrix."""

    features: OuterProductFeatures
    mass: float
    prior: Array
    criterion: str = static()

    curvature = Curvature.CONCAVE

    @property
    def reads_accumulated_return(self) -> bool:
        return features_read_return(self.features.factor)

    def compute_information(self, z: Array) -> Array:
        return self.features.unpack_matrix(z) / self.mass + self.prior

    def evaluate(self, z: Array) -> Array:
        information = self.compute_information(z)
        if self.criterion == "E":
            return jnp.linalg.eigvalsh(information)[0]
        cholesky_factor = jnp.linalg.cholesky(information)
        if self.criterion == "D":
            value = 2 * jnp.log(jnp.diag(cholesky_factor)).sum()
        else:
            value = -(
                solve_triangular(cholesky_factor, jnp.eye(len(cholesky_factor)), lower=True) ** 2
            ).sum()
        # Without a prior, an unmeasured direction has infinite variance.
        return jnp.where(jnp.isnan(value), -jnp.inf, value)

    def clip_to_domain(self, z: Array) -> Array:
        # Normalise the diagonal first, so that the eigenvalue floor is independent of units.
        second_moments = self.features.unpack_matrix(z)
        diagonal = jnp.abs(jnp.diag(second_moments))
        fallback = jnp.where(diagonal.any(), 1e-6 * diagonal.mean(), 1e-12)
        scale = jnp.sqrt(jnp.where(diagonal > 0, diagonal, fallback))
        scales = jnp.outer(scale, scale)
        eigenvalues, eigenvectors = jnp.linalg.eigh(second_moments / scales)
        correction = (eigenvectors * jnp.maximum(1e-5 - eigenvalues, 0)) @ eigenvectors.T * scales
        return z + correction[np.triu_indices(len(second_moments))]


@dataclass(frozen=True, eq=False)
class Design(BaseUtility):
    """An optimality criterion of the information matrix M = E[φφᵀ] + prior · I.

    The expectation is over the normalised occupancy measure.

    Attributes:
        features: φ, with d ≤ 200 entries: a (states, d) or (states, actions, d) array, a mapping by
            label (omitted labels are zero), or a JAX function of a step.
        criterion: "D" for log det M, "A" for −trace M⁻¹, or "E" for the minimum eigenvalue of M.
        prior: The prior precision: a non-negative scalar, or a positive semidefinite (d, d) matrix.

    Raises:
        InputError: If `criterion` is unknown.

    Example:
        >>> import occupax as ox
        >>> utility = ox.Design({0: [1, 0], 4: [0, 1]}, criterion="E", prior=0)
        >>> problem = ox.Problem("FrozenLake-v1", utility, horizon=2)
        >>> round(ox.evaluate(problem, "uniform").value, 3)
        0.125
    """

    features: Any
    criterion: str = "D"
    prior: Any = 1e-3

    def __post_init__(self) -> None:
        if str(self.criterion).upper() not in CRITERIA:
            raise make_unknown_name_error("design criterion", self.criterion, CRITERIA)
        object.__setattr__(self, "criterion", self.criterion.upper())

    @property
    def reads_signals(self) -> bool:
        return callable(self.features)

    def bind(self, context: BindingContext) -> Term:
        context.require_fixed_mass(self)
        factor = build_dense_features(self.features, context, self)
        if not 0 < factor.size <= MAX_FEATURES:
            raise InputError(
                f"{self} requires 1 to {MAX_FEATURES} features; got {factor.size:,}. For one-hot "
                "state features use LogCoverage, which is equivalent to D-optimality."
            )
        prior = self._build_prior(factor.size)
        return DesignTerm(
            OuterProductFeatures(factor), context.criterion.mass, prior, self.criterion
        )

    def _build_prior(self, size: int) -> Array:
        prior = self.prior
        frame = extract_labels(self.features)
        if frame is not None and frame.column_keys is not None:
            names = Labels(frame.column_keys, "feature")
            prior = align_by_label(prior, names, "prior", columns=names)
        prior = parse_finite_array(prior, "prior")
        prior = prior * np.eye(size) if prior.ndim == 0 else prior
        magnitude = np.abs(prior).max(initial=0)
        is_symmetric = prior.shape == (size, size) and np.allclose(
            prior, prior.T, 1e-5, 1e-8 * magnitude
        )
        if not is_symmetric or np.linalg.eigvalsh(prior)[0] < -1e-12 * magnitude:
            raise InputError(
                "prior must be a scalar of at least 0, or a symmetric positive semidefinite "
                f"({size}, {size}) matrix."
            )
        return prior

    def __str__(self) -> str:
        return f"design({self.criterion})"
