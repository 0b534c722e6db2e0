"""The second-order Taylor model of a smooth term."""

from dataclasses import dataclass

import numpy as np

from occupax.exact.autodiff.derivatives import (
    compute_hvp,
    compute_separable_derivatives,
    compute_transform_derivatives,
    compute_value_and_gradient,
)
from occupax.exact.linalg.arrays import FloatArray, IndexArray
from occupax.exact.program.expression import NonlinearTerm
from occupax.exact.solvers.interior_point.local_model import (
    MAX_DENSE_FEATURES,
    HessianOperator,
    LocalModel,
    make_domain_error,
)
from occupax.utilities.terms import MonotoneTransformTerm

_HUTCHINSON_PROBE_COUNT = 32
_MAX_LAG_RATIO = 4
_MAX_DENSE_FEATURES_IF_SPARSE = 150
"""Replaces `MAX_DENSE_FEATURES` where each pair contributes to only a few features."""


@dataclass(frozen=True)
class TaylorExpansion:
    point: FloatArray
    value: float
    gradient: FloatArray
    hessian: HessianOperator

    @property
    def is_finite(self) -> bool:
        arrays = (self.value, self.gradient, self.hessian.diagonal, self.hessian.factor)
        return all(np.isfinite(array).all() for array in arrays if array is not None)


class SmoothModel(LocalModel):
    """The Hessian of a large unstructured term is an estimated diagonal, and a `remainder`."""

    def __init__(self, term: NonlinearTerm, variables: IndexArray, row: int) -> None:
        super().__init__(term, variables, row)
        is_sparse = self.matrix.nnz <= 4 * self.matrix.shape[1]
        max_features = _MAX_DENSE_FEATURES_IF_SPARSE if is_sparse else MAX_DENSE_FEATURES
        self._is_matrix_free = len(self.active_features) > max_features
        is_transformed = isinstance(term.function, MonotoneTransformTerm)
        self.has_diagonal_hessian |= is_transformed or self._is_matrix_free
        self._has_multiplicative_steps = (
            self.has_diagonal_hessian and self.has_positive_features and not term.is_coupled
        )

    @property
    def value(self) -> float:
        return self._expansion.value

    @property
    def has_zero_hessian(self) -> bool:
        arrays = self._expansion.hessian.diagonal, self._expansion.hessian.factor
        return not any(array is not None and array.any() for array in arrays)

    def _expand_at(self, point: FloatArray) -> TaylorExpansion:
        function = self.term.function
        weight = self.term.weight
        active = self.active_features
        z = self._pad_features(point)
        if isinstance(function, MonotoneTransformTerm):
            inner_value, _, gradient, diagonal = compute_separable_derivatives(
                function.inner_term, z
            )
            value, first, second = weight * compute_transform_derivatives(function, inner_value)
            gradient = gradient[active]
            factor = np.sqrt(max(-second, 0.0)) * gradient[None]
            hessian = HessianOperator(abs(first * diagonal[active]), factor)
            return TaylorExpansion(point, value, first * gradient, hessian)
        if self.is_separable:
            value, _, gradient, diagonal = compute_separable_derivatives(function, z)
            hessian = self._build_separable_hessian(-weight * diagonal[active])
        else:
            value, gradient = compute_value_and_gradient(function, z)
            hessian = self._build_general_hessian(z, point)
        return TaylorExpansion(point, weight * float(value), weight * gradient[active], hessian)

    def _build_separable_hessian(self, diagonal: FloatArray) -> HessianOperator:
        if self.term.is_coupled and (diagonal < 0).any():
            return HessianOperator(
                np.maximum(diagonal, 0), remainder=lambda vector: np.minimum(diagonal, 0) * vector
            )
        return HessianOperator(np.abs(diagonal))

    def _build_general_hessian(self, z: FloatArray, point: FloatArray) -> HessianOperator:
        if not self._is_matrix_free:
            matrix = self._compute_hvp(z, np.eye(len(point)))
            if np.isfinite(matrix).all():
                return HessianOperator.from_matrix(-matrix)
            return HessianOperator(factor=matrix)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_HUTCHINSON_PROBE_COUNT, len(point)))
        probes = signs * np.sqrt(np.abs(point) + 1e-12 * np.abs(point).max())
        diagonal = np.abs((self._compute_hvp(z, probes) / probes).mean(axis=0))

        def multiply_remainder(vector: FloatArray) -> FloatArray:
            return np.asarray(-self._compute_hvp(z, vector[None])[0] - diagonal * vector)

        return HessianOperator(diagonal, remainder=multiply_remainder)

    def _compute_hvp(self, z: FloatArray, vectors: FloatArray) -> FloatArray:
        # One direction for each feature, active or not, keeps the compiled shape the same.
        is_padded = not self._is_matrix_free and len(z) <= MAX_DENSE_FEATURES
        directions = np.zeros((len(z) if is_padded else len(vectors), len(z)))
        directions[: len(vectors), self.active_features] = vectors
        products = compute_hvp(self.term.function, z, directions)
        return np.asarray(self.term.weight * products[: len(vectors), self.active_features])

    def initialize(self, x: FloatArray) -> None:
        for point in self._list_initial_points(x):
            expansion = self._expand_at(point)
            if expansion.is_finite:
                self._expansion = expansion
                self.point = point
                return
        raise make_domain_error()

    def estimate_gradient_magnitude(self) -> FloatArray:
        return np.abs(self._expansion.gradient) + np.abs(self._expansion.hessian @ self.point)

    def linearize(self, multiplier: float, slacks: FloatArray, weights: FloatArray) -> None:
        self.gradient = self._expansion.gradient
        self.hessian = self._expansion.hessian.scale_by(multiplier)

    def compute_rhs(self, targets: FloatArray) -> tuple[float, float]:
        return self._expansion.value, 0.0

    def evaluate_trial_step(self, step: FloatArray) -> tuple[float, float]:
        current = self._expansion
        point = self.point + step
        error_mask = np.ones(len(point), bool)
        if self._has_multiplicative_steps:
            # A multiplicative step follows the gradient of entropy exactly, and never reaches zero.
            decreased = self.point * np.exp(np.clip(step / self.point, -5, 0))
            # But the point must not lag far behind a feature that tends to zero.
            error_mask = (point <= 0) | (decreased <= _MAX_LAG_RATIO * point)
            capped = np.maximum(_MAX_LAG_RATIO * point, self.point / 150)
            decreased = np.where(error_mask, decreased, capped)
            point = np.where(step < 0, np.maximum(decreased, 1e-200), point)
        trial = self._expand_at(point)
        if not trial.is_finite:
            return np.inf, 0.0
        self._trial_expansion = trial
        actual_step = point - current.point
        hessian_step = current.hessian @ step
        gradient_change = trial.gradient - current.gradient
        if self.has_diagonal_hessian:
            gradient_error = np.minimum(
                np.abs(gradient_change + hessian_step),
                np.abs(gradient_change + current.hessian @ actual_step),
            )
            error = gradient_error @ np.abs(actual_step * error_mask)
        else:
            error = abs((gradient_change + hessian_step) @ actual_step)
        return float(error), float(hessian_step @ actual_step)

    def accept_trial_step(self) -> None:
        self._expansion = self._trial_expansion
        self.point = self._expansion.point

    def compute_tangent(self, x: FloatArray, weights: FloatArray) -> tuple[float, FloatArray]:
        expansion = self._expand_at(self.matrix @ x) if self.term.is_coupled else self._expansion
        return expansion.value - float(expansion.gradient @ expansion.point), expansion.gradient
