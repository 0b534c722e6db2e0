"""The cutting-plane model of a nonsmooth term: the minimum of some of its tangent planes.

A separable term has its own planes for each feature. Each plane has a slack and a weight, which
the interior-point method treats as a complementary pair, but which never enter the KKT system.
"""

import numpy as np

from occupax.exact.autodiff.derivatives import (
    compute_separable_derivatives,
    compute_value_and_gradient,
    evaluate_term,
)
from occupax.exact.linalg.arrays import FloatArray, IndexArray
from occupax.exact.program.expression import NonlinearTerm
from occupax.exact.solvers.interior_point.local_model import (
    MAX_DENSE_FEATURES,
    HessianOperator,
    LocalModel,
    make_domain_error,
)

_MAX_SEPARABLE_PLANES = 16
_MAX_NEW_PLANES = 60


class CuttingPlaneModel(LocalModel):
    """Arrays have the axes (groups, planes, features in a group).

    Each feature of a separable term is a group. Any other term has a single group.
    """

    def __init__(self, term: NonlinearTerm, variables: IndexArray, row: int) -> None:
        super().__init__(term, variables, row)
        feature_count = len(self.active_features)
        self._shape = (feature_count, 1) if self.is_separable else (1, feature_count)
        self._intercepts = np.zeros((self._shape[0], 0))
        self._gradients = np.zeros((self._shape[0], 0, self._shape[1]))
        self._inactive_value = 0.0
        """The sum of a separable term over its inactive features."""
        self._rng = np.random.default_rng(0)

    def initialize(self, x: FloatArray) -> None:
        self.point = self.matrix @ x
        if self.slack_count:
            return
        center = next(filter(self._add_plane, self._list_initial_points(x)), None)
        if center is None:
            raise make_domain_error()
        self._center = center
        magnitude = abs(self.matrix) @ x
        if self.is_separable:
            max_magnitude = x.sum() * abs(self.matrix).max(axis=1).toarray()
            self._add_plane(1e-6 * magnitude if self.has_positive_features else -max_magnitude)
            self._add_plane(max_magnitude)
            return
        # A large step in one feature exposes each plane of a minimum or a maximum.
        feature_count = len(magnitude)
        for feature in range(feature_count if feature_count <= MAX_DENSE_FEATURES else 0):
            for step in (-2 * magnitude.max(), 2 * magnitude.max()):
                self._add_plane(center + step * (np.arange(feature_count) == feature))
        for _ in range(min(2 * feature_count + 2, _MAX_NEW_PLANES)):
            skewed_x = x * self._rng.exponential(size=len(x)) ** 4
            point = self.matrix @ (skewed_x * (x.sum() / skewed_x.sum()))
            if not self._add_plane(point):
                self._add_plane((point + 3 * center) / 4)
            self._add_plane(center + 0.5 * magnitude * self._rng.uniform(-1, 1, feature_count))

    def _add_plane(self, point: FloatArray) -> bool:
        """Add the tangent at `point` if it is new. Return whether the term is finite there."""
        weight = self.term.weight
        z = self._pad_features(point)
        if self.is_separable:
            value, summands, gradient, _ = compute_separable_derivatives(self.term.function, z)
            group_values = summands[self.active_features]
        else:
            value, gradient = compute_value_and_gradient(self.term.function, z)
            group_values = np.array([value])
        gradients = weight * gradient[self.active_features].reshape(self._shape)
        if not (np.isfinite(value) and np.isfinite(gradients).all()):
            return False
        self._inactive_value = weight * float(value - group_values.sum())
        is_duplicate = (self._gradients == gradients[:, None]).all(axis=2).any(axis=1).all()
        if not is_duplicate or not self.slack_count:
            intercepts = weight * group_values - (gradients * point.reshape(self._shape)).sum(
                axis=1
            )
            self._intercepts = np.column_stack([self._intercepts, intercepts])
            self._gradients = np.concatenate([self._gradients, gradients[:, None]], axis=1)
            self.slack_count = self._intercepts.size
        return True

    def refine_planes(self, incumbent_point: FloatArray | None) -> None:
        """Add planes around the model's optimum, and between that and the incumbent's features."""
        point = self.point
        group_count, group_size = self._shape
        capacity = _MAX_SEPARABLE_PLANES if self.is_separable else 12 * group_size + 40
        if self._intercepts.shape[1] > capacity:
            retained = np.argsort(-self._weights, axis=1)[:, : 2 * capacity // 3]
            self._intercepts = np.take_along_axis(self._intercepts, retained, 1)
            self._gradients = np.take_along_axis(self._gradients, retained[:, :, None], 1)
        self.slack_count = self._intercepts.size
        center = self._center if incumbent_point is None else incumbent_point
        for fraction in (1.0, 0.5, 0.9, 0.1):
            if self._add_plane(center + fraction * (point - center)) and fraction == 0.5:
                break
        radius = np.abs(point - self._center)
        if self.is_separable:
            for fraction in (-0.25, 0.25):
                neighbor = point + fraction * radius
                if self.has_positive_features:
                    neighbor = np.maximum(neighbor, point / 4)
                self._add_plane(neighbor)
        else:
            radius = np.maximum(radius, 0.3 * radius.mean())
            for _ in range(min(2 * group_size, _MAX_NEW_PLANES)):
                scale = 10 ** self._rng.uniform(-1.5, 0.3)
                perturbation = scale * radius * self._rng.normal(size=group_size)
                self._add_plane((point + center) / 2 + perturbation)
        if np.isfinite(point).all() and group_count:
            self._center = point

    def _evaluate_planes(self) -> FloatArray:
        linear = np.einsum("gpw,gw->gp", self._gradients, self.point.reshape(self._shape))
        return np.asarray(self._intercepts + linear)

    @property
    def value(self) -> float:
        return self._inactive_value + float(self._evaluate_planes().min(axis=1).sum())

    def compute_overestimate(self) -> float:
        z = self._pad_features(self.point)
        true_value = self.term.weight * evaluate_term(self.term.function, z)
        return self.value - true_value if np.isfinite(true_value) else abs(self.value)

    def initialize_slacks(self, multiplier: float, gap: float) -> tuple[FloatArray, FloatArray]:
        values = self._evaluate_planes()
        slacks = values - values.min(axis=1, keepdims=True) + gap / (multiplier * self._shape[0])
        weights = multiplier / (slacks * (1 / slacks).sum(axis=1, keepdims=True))
        return slacks.ravel(), weights.ravel()

    def estimate_gradient_magnitude(self) -> FloatArray:
        quantile = 0.5 if self.is_separable else 0.9
        return np.asarray(np.quantile(np.abs(self._gradients), quantile, axis=1)).ravel()

    def linearize(self, multiplier: float, slacks: FloatArray, weights: FloatArray) -> None:
        self._multiplier = multiplier
        self._slacks = slacks.reshape(self._intercepts.shape)
        self._weights = weights.reshape(self._intercepts.shape)
        curvature = self._weights / self._slacks
        self._group_curvature = curvature.sum(axis=1)
        mean = np.einsum("gp,gpw->gw", curvature, self._gradients) / self._group_curvature[:, None]
        self._centered_gradients = self._gradients - mean[:, None]
        self.gradient = mean.ravel()
        self.multiplier_sensitivity = float((1 / self._group_curvature).sum())
        factor = self._centered_gradients * np.sqrt(curvature)[:, :, None]
        if self.is_separable:
            self.hessian = HessianOperator((factor**2).sum(axis=(1, 2)))
        else:
            self.hessian = HessianOperator(factor=np.asarray(np.linalg.qr(factor[0], mode="r")))

    def _compute_hypograph_steps(self, targets: FloatArray, multiplier_step: float) -> FloatArray:
        """Return the step in each group's hypograph variable, at a fixed `point`."""
        target_weights = (targets.reshape(self._slacks.shape) / self._slacks).sum(axis=1)
        residual = self._multiplier + multiplier_step - target_weights
        return np.asarray(residual / self._group_curvature)

    def compute_rhs(self, targets: FloatArray) -> tuple[float, FloatArray]:
        # The plane with the smallest slack gives the hypograph variable with the least rounding.
        tightest = self._slacks.argmin(axis=1)[:, None]
        hypograph = np.take_along_axis(self._evaluate_planes() - self._slacks, tightest, 1)
        hypograph_steps = self._compute_hypograph_steps(targets, 0.0)
        value = self._inactive_value + hypograph.sum() + hypograph_steps.sum()
        target_weights = targets.reshape(self._slacks.shape) / self._slacks
        rhs = np.einsum("gp,gpw->gw", target_weights, self._centered_gradients)
        return float(value), rhs.ravel()

    def compute_slack_steps(
        self, step: FloatArray, multiplier_step: float, targets: FloatArray
    ) -> FloatArray:
        plane_steps = np.einsum("gpw,gw->gp", self._centered_gradients, step.reshape(self._shape))
        hypograph_steps = self._compute_hypograph_steps(targets, multiplier_step)
        return np.asarray(plane_steps - hypograph_steps[:, None]).ravel()

    def evaluate_trial_step(self, step: FloatArray) -> tuple[float, float]:
        self._trial_point = self.point + step
        return 0.0, 0.0

    def accept_trial_step(self) -> None:
        self.point = self._trial_point

    def compute_tangent(self, x: FloatArray, weights: FloatArray) -> tuple[float, FloatArray]:
        weights = weights.reshape(self._intercepts.shape)
        weights = weights / weights.sum(axis=1, keepdims=True)
        gradient = np.einsum("gp,gpw->gw", weights, self._gradients).ravel()
        return self._inactive_value + float((weights * self._intercepts).sum()), gradient
