"""A primal-dual interior-point method: Mehrotra's predictor-corrector with Gondzio's correctors."""

import numpy as np

from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.solvers.interior_point.iterate import NewtonDirection, PrimalDualIterate

_INFEASIBILITY_RATIO = 0.2
"""The target ratio of the relative balance residual to the relative complementarity."""
_FRACTION_TO_BOUNDARY = 0.97
_MAX_BACKTRACKS = 12


class InteriorPointMethod(PrimalDualIterate):
    """An infeasible method that follows a weighted central path.

    Attributes:
        relative_residual: The residual of the balance equations, as a fraction of the initial one.
    """

    def initialize(self, x: FloatArray, dual_scale: float, min_damping: float) -> None:
        """Start at any positive `x`, with reduced costs `dual_scale` times the gradient there.

        `min_damping` is the minimum weight of the proximal term, relative to that gradient.
        """
        gradients = np.abs(self._linear)
        offset = self._constraint_slice.stop
        for model in self.models:
            model.initialize(x)
            model.slack_slice = slice(offset, offset + model.slack_count)
            offset += model.slack_count
            magnitude = model.estimate_gradient_magnitude()
            gradients[model.row] += np.abs(model.matrix_transpose @ magnitude)
        row_scales = 1.5 * gradients.mean(axis=1) + 1e-2 * gradients.max(axis=1)
        row_scales = np.where(row_scales > 0, row_scales, 1 / x.sum())
        self._damping = 4e-4 * row_scales[0]
        self._min_damping = min_damping * row_scales[0]
        gap = dual_scale * row_scales[0] * x.sum()
        row_weights = row_scales[0] / row_scales
        multipliers = row_weights[1:]
        blocks = [
            (x, gap * self._compute_barrier_weights(x) / x),
            (gap / (10 * len(row_weights) * multipliers), multipliers),
            *(model.initialize_slacks(row_weights[model.row], gap / 10) for model in self.models),
        ]
        self._primal, self._dual = map(np.concatenate, zip(*blocks, strict=True))
        self._balance_duals = np.zeros(len(self.equations.rhs))
        self._path_weights = self._primal * self._dual / self.complementarity
        self._initial_complementarity = self.complementarity
        self._initial_multipliers = multipliers
        self._model_error = 0.0
        self.relative_residual = 1.0

    def _compute_barrier_weights(self, x: FloatArray) -> FloatArray:
        """Weight by visits: a uniform barrier would draw the central path to remote states."""
        state_index = self.equations.pair_state_index
        visits = np.bincount(state_index, x)[state_index]
        weights = np.sqrt(visits + 1e-5 * visits.mean())
        return np.asarray(weights / weights.sum())

    @property
    def is_diverging(self) -> bool:
        return bool((self.lagrange_multipliers > 1e11 * self._initial_multipliers).any())

    def take_centering_step(self, residual_reduction: float) -> float:
        """Keep the complementarity and reduce the balance residual. Return the step length."""
        _, tolerance = self._prepare_iteration()
        targets = self._path_weights * self.complementarity
        tolerance *= 1e-4**residual_reduction
        direction = self._compute_direction(targets, residual_reduction, tolerance)
        return self._run_line_search(direction, residual_reduction)

    def step(self) -> float:
        """Take one predictor-corrector step, and return its length."""
        predictor_tolerance, tolerance = self._prepare_iteration()
        primal = self._primal
        dual = self._dual
        gap = self.complementarity
        x_weights = self._path_weights[self._x_slice]
        x_weights[:] = x_weights.sum() * self._compute_barrier_weights(self._reduced_x)

        direction = self._compute_direction(np.zeros(len(primal)), 1.0, predictor_tolerance)
        length = min(direction.max_step_length, 1.0)
        affine_gap = float((primal + length * direction.primal) @ (dual + length * direction.dual))
        centering = max((affine_gap / gap) ** 3, 1e-3)
        # Complementarity far below the models' error would stall the next steps at the boundary.
        center = self._path_weights * min(gap, max(gap * centering, self._model_error / 10))
        # Remote states have exponentially few visits, so the feasible interior is nearly empty and
        # its central path is long. A residual widens it, so that falls only as fast as the gap.
        target_residual = _INFEASIBILITY_RATIO * center.sum() / self._initial_complementarity
        residual_reduction = 1 - target_residual / max(self.relative_residual, target_residual)
        targets = center - length * direction.primal * direction.dual
        direction = self._compute_direction(targets, residual_reduction, tolerance)

        # Gondzio's correctors are cheap only with a factorisation to reuse.
        for _ in range(0 if self.kkt_system.is_iterative else 2):
            if direction.max_step_length > 0.85:
                break
            length = min(1.0, 1.3 * direction.max_step_length + 0.2)
            products = (primal + length * direction.primal) * (dual + length * direction.dual)
            correction = np.clip(products, center / 10, 10 * center) - products
            targets = targets + np.maximum(correction, -10 * center)
            corrected = self._compute_direction(targets, residual_reduction, tolerance)
            if corrected.max_step_length < 1.02 * direction.max_step_length:
                break
            direction = corrected
        return self._run_line_search(direction, residual_reduction)

    def _prepare_iteration(self) -> tuple[float, float]:
        """Update the KKT system. Return its tolerances for the predictor and for other solves."""
        tolerance = max(min(self.complementarity / self._initial_complementarity, 1.0), 1e-13)
        if self.kkt_system.is_iterative:
            # A proximal term bounds the condition number, and makes the steps slightly shorter.
            self._damping *= 0.9
            self._update_kkt_system(self._damping)
            return 10 * tolerance, tolerance
        self._update_kkt_system(self._min_damping)
        # A factorisation needs iterative refinement only near convergence.
        return np.inf, np.inf if tolerance > 1e-4 else tolerance / 1e3

    def _run_line_search(self, direction: NewtonDirection, residual_reduction: float) -> float:
        """Backtrack until every model is accurate. Return the step length, or 0 on failure."""
        length = min(1.0, _FRACTION_TO_BOUNDARY * direction.max_step_length)
        for _ in range(_MAX_BACKTRACKS if np.isfinite(direction.dual).all() else 0):
            primal = self._primal + length * direction.primal
            dual = self._dual + length * direction.dual
            row_weights = np.append(1.0, dual[self._constraint_slice])
            total_error = 0.0
            is_acceptable = True
            for model, step in zip(self.models, direction.model_steps, strict=True):
                errors = model.evaluate_trial_step(length * step)
                error, expected_error = row_weights[model.row] * np.array(errors)
                total_error += error
                if error > (primal @ dual + expected_error) / 2:
                    model.backtrack_count += 1
                    is_acceptable = False
            if is_acceptable:
                self._primal = primal
                self._dual = dual
                self._balance_duals = self._balance_duals + length * direction.balance_duals
                self._model_error = total_error
                self.relative_residual *= 1 - length * residual_reduction
                for model in self.models:
                    model.accept_trial_step()
                return length
            length /= 2
        return 0.0
