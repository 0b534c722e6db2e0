"""Local models of the nonlinear terms, for the interior-point method.

Each model is centred on its own point, which the steps move towards the features of x. So it can
stay inside the function's domain while x is still infeasible, and its tangent is an upper bound on
a concave function at any point.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from occupax._support.errors import InputError
from occupax.exact.linalg.arrays import FloatArray, IndexArray, SparseMatrix
from occupax.exact.program.expression import NonlinearTerm
from occupax.utilities.terms import SeparableTerm

_EMPTY = np.zeros(0)
MAX_DENSE_FEATURES = 1_500
"""With more features, no derivative or cutting plane is computed once for each feature."""


@dataclass(frozen=True)
class HessianOperator:
    """The negated Hessian: diag(diagonal) + factorᵀ factor + a matrix-free `remainder`."""

    diagonal: FloatArray | None = None
    factor: FloatArray | None = None
    remainder: Callable[[FloatArray], FloatArray] | None = None

    @classmethod
    def from_matrix(cls, matrix: FloatArray) -> "HessianOperator":
        """Factorise a dense negated Hessian. Negative eigenvalues are replaced by their moduli."""
        scale = np.sqrt(np.abs(np.diag(matrix)))
        scale = np.maximum(scale, 1e-8 * np.sqrt(np.abs(matrix).max(initial=0)) + 1e-150)
        eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scale, scale))
        moduli = np.abs(eigenvalues)
        is_nonzero = moduli > 1e-13 * moduli.max(initial=0)
        return cls(factor=(eigenvectors[:, is_nonzero] * np.sqrt(moduli[is_nonzero])).T * scale)

    def __matmul__(self, vector: FloatArray) -> FloatArray:
        product = 0 * vector if self.diagonal is None else self.diagonal * vector
        product = product if self.remainder is None else product + self.remainder(vector)
        return product if self.factor is None else product + (self.factor @ vector) @ self.factor

    def scale_by(self, multiplier: float) -> "HessianOperator":
        remainder = self.remainder
        return HessianOperator(
            None if self.diagonal is None else multiplier * self.diagonal,
            None if self.factor is None else np.sqrt(multiplier) * self.factor,
            None if remainder is None else lambda vector: multiplier * remainder(vector),
        )


class LocalModel(ABC):
    """A model of one term, over its active features: those that some policy makes nonzero.

    A model may have slack variables, each with a dual weight. The interior-point method keeps both
    positive, and drives their products to the `targets` that it passes in.

    Attributes:
        row: The index of the term's expression: 0 for the objective, and then the constraints.
        matrix: Maps the variables of the balance equations to the active features.
        point: The value of the active features on which the model is centred.
        gradient: The gradient at `point`. Set by `linearize`.
        hessian: That of the term times its expression's multiplier. Set by `linearize`.
        multiplier_sensitivity: The derivative of the model's value by that multiplier.
        slack_count: The number of slack variables.
        slack_slice: Their indices in the method's primal vector, and their weights' in the dual.
        backtrack_count: How often this model's error has halved a step.
    """

    gradient: FloatArray
    hessian: HessianOperator
    multiplier_sensitivity = 0.0
    slack_count = 0
    slack_slice: slice
    backtrack_count = 0

    def __init__(self, term: NonlinearTerm, variables: IndexArray, row: int) -> None:
        self.term = term
        self.row = row
        matrix = (
            term.matrix if len(variables) == term.matrix.shape[1] else term.matrix[:, variables]
        )
        self.active_features = np.flatnonzero(np.diff(matrix.indptr))
        self.matrix: SparseMatrix = matrix[self.active_features]
        self.matrix_transpose: SparseMatrix = self.matrix.T.tocsr()
        self.is_separable = isinstance(term.function, SeparableTerm)
        self.has_diagonal_hessian = self.is_separable
        self.has_positive_features = bool((self.matrix.data > 0).all())
        self.point = _EMPTY

    def _pad_features(self, point: FloatArray) -> FloatArray:
        """Return the term's whole feature vector, with zeros at the inactive features."""
        z = np.zeros(self.term.matrix.shape[0])
        z[self.active_features] = point
        return z

    def _list_initial_points(self, x: FloatArray) -> list[FloatArray]:
        """Return the features of `x`, and then other points likely to be in the term's domain."""
        magnitude = abs(self.matrix) @ x
        points = [self.matrix @ x, magnitude, -magnitude, magnitude / 100, magnitude * 100]
        feature_count = self.term.matrix.shape[0]
        side = round(feature_count**0.5)
        if side**2 == feature_count:
            # The features may be a matrix that has to be positive definite.
            points.append(magnitude.max(initial=0) * np.eye(side).ravel()[self.active_features])
        return points

    @abstractmethod
    def initialize(self, x: FloatArray) -> None:
        """Centre the model for the initial iterate `x`."""

    def initialize_slacks(self, multiplier: float, gap: float) -> tuple[FloatArray, FloatArray]:
        """Return the initial slacks and weights, for a complementarity of about `gap`."""
        return _EMPTY, _EMPTY

    @property
    @abstractmethod
    def value(self) -> float:
        """The model's value at `point`."""

    def compute_overestimate(self) -> float:
        """Return `value` minus the term's true value at `point`."""
        return 0.0

    @abstractmethod
    def estimate_gradient_magnitude(self) -> FloatArray:
        """Return how large the gradient is likely to become, to scale the initial duals."""

    @abstractmethod
    def linearize(self, multiplier: float, slacks: FloatArray, weights: FloatArray) -> None:
        """Set `gradient`, `hessian` and `multiplier_sensitivity`."""

    @abstractmethod
    def compute_rhs(self, targets: FloatArray) -> tuple[float, FloatArray | float]:
        """Return the value at `point`, and the dual right-hand side less its gradient term."""

    def compute_slack_steps(
        self, step: FloatArray, multiplier_step: float, targets: FloatArray
    ) -> FloatArray:
        """Return the Newton step of the slacks, given those of `point` and of the multiplier."""
        return _EMPTY

    @abstractmethod
    def evaluate_trial_step(self, step: FloatArray) -> tuple[float, float]:
        """Return the model's error at `point` + `step`, and the error that its curvature allows."""

    @abstractmethod
    def accept_trial_step(self) -> None: ...

    @abstractmethod
    def compute_tangent(self, x: FloatArray, weights: FloatArray) -> tuple[float, FloatArray]:
        """Return the intercept and the gradient of an affine upper bound on a concave term."""


def make_domain_error() -> InputError:
    return InputError(
        "The utility or a constraint is NaN or infinite at every occupancy that was tried. It may "
        "take the logarithm of, or divide by, a state, action or feature whose occupancy is zero "
        "under every policy: add a small constant to that."
    )
