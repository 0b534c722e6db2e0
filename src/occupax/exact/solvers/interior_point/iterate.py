"""A primal-dual iterate of a concave problem over the polytope, and the Newton direction at it.

The positive variables are stored in two vectors, whose elementwise product must tend to zero: x
and its reduced costs, the constraints' slacks and multipliers, and the models' slacks and weights.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.linalg.kkt_system import KKTSolution, KKTSystem
from occupax.exact.program.expression import OptimizationProblem
from occupax.exact.solvers.interior_point.local_model import LocalModel
from occupax.pytrees import combine

_MAX_CG_ITERATIONS = 100


class NewtonDirection(NamedTuple):
    primal: FloatArray
    dual: FloatArray
    balance_duals: FloatArray
    model_steps: list[FloatArray]
    """The step in each `LocalModel.point`."""
    max_step_length: float
    """The step length at which a positive variable reaches zero."""


class PrimalDualIterate:
    _primal: FloatArray
    _dual: FloatArray
    _balance_duals: FloatArray

    def __init__(self, problem: OptimizationProblem, models: list[LocalModel]) -> None:
        self.problem = problem
        self.models = models
        equations = problem.polytope.equations
        self.equations = equations
        self._linear = np.array([row.linear[equations.variables] for row in problem.expressions])
        self._constants = np.array([row.constant for row in problem.expressions])
        variable_count = len(equations.variables)
        self._x_slice = slice(variable_count)
        self._constraint_slice = slice(variable_count, variable_count + len(problem.constraints))
        matrices = [model.matrix for model in models if model.has_diagonal_hessian]
        features = sparse.vstack([sparse.csr_array((0, variable_count)), *matrices], format="csr")
        self.kkt_system = KKTSystem(equations.matrix, features, equations.pair_state_index)

    @property
    def complementarity(self) -> float:
        """The duality gap that a feasible iterate with these products would have."""
        return float(self._primal @ self._dual)

    @property
    def lagrange_multipliers(self) -> FloatArray:
        return self._dual[self._constraint_slice]

    @property
    def _row_weights(self) -> FloatArray:
        """The weight of each expression in the Lagrangian."""
        return np.append(1.0, self.lagrange_multipliers)

    @property
    def x(self) -> FloatArray:
        return self._pad_variables(self._reduced_x)

    @property
    def _reduced_x(self) -> FloatArray:
        """x at `equations.variables`."""
        return self._primal[self._x_slice]

    def _pad_variables(self, values: FloatArray) -> FloatArray:
        size = self.problem.polytope.size
        return np.asarray(np.bincount(self.equations.variables, values, size), float)

    @property
    def model_value(self) -> float:
        """The objective, with each nonlinear term replaced by its model's value."""
        affine_value = self._constants[0] + self._linear[0] @ self._reduced_x
        return float(affine_value + sum(model.value for model in self.models if model.row == 0))

    def compute_overestimate(self) -> float:
        """Return by how much the models exceed the Lagrangian, at their own points."""
        weights = self._row_weights
        return float(
            sum(weights[model.row] * model.compute_overestimate() for model in self.models)
        )

    def linearize_lagrangian(self) -> tuple[float, FloatArray, FloatArray]:
        """Return k and r with k + r · x at least the Lagrangian, and the balance duals for r."""
        weights = self._row_weights
        constant = float(weights @ self._constants)
        reward = weights @ self._linear
        for model in self.models:
            intercept, gradient = model.compute_tangent(
                self._reduced_x, self._dual[model.slack_slice]
            )
            constant += weights[model.row] * intercept
            reward += weights[model.row] * (model.matrix_transpose @ gradient)
        return constant, self._pad_variables(reward), self._balance_duals

    def _update_kkt_system(self, damping: float) -> None:
        """Linearise the optimality conditions, with a proximal term of weight `damping`."""
        x = self._reduced_x
        weights = self._row_weights
        jacobian = self._linear.copy()
        dual_rhs = -(self.kkt_system.balance_transpose @ self._balance_duals)
        self._row_values = self._constants + self._linear @ x
        self._model_residuals = []
        slacks = self._primal[self._constraint_slice]
        sensitivities = np.append(0.0, slacks / self.lagrange_multipliers)
        diagonals = [np.zeros(0)]
        factors = []
        for model in self.models:
            model.linearize(
                weights[model.row], self._primal[model.slack_slice], self._dual[model.slack_slice]
            )
            residual = model.matrix @ x - model.point
            self._model_residuals.append(residual)
            jacobian[model.row] += model.matrix_transpose @ model.gradient
            self._row_values[model.row] += model.gradient @ residual
            sensitivities[model.row] += model.multiplier_sensitivity
            dual_rhs -= model.matrix_transpose @ (model.hessian @ residual)
            if model.hessian.diagonal is not None:
                diagonals.append(model.hessian.diagonal)
            if model.hessian.factor is not None:
                factors.append((model.matrix_transpose @ model.hessian.factor.T).T)
        self._dual_rhs = dual_rhs + weights @ jacobian
        self._balance_residual = self.equations.rhs - self.equations.matrix @ x
        dense_rows = np.vstack([jacobian[1:], *factors])
        self._factor_zeros = np.zeros(len(dense_rows) - len(slacks))
        theta = x / (self._dual[self._x_slice] + damping)
        regularization = np.concatenate([sensitivities[1:], self._factor_zeros + 1])
        self.kkt_system.update(theta, np.concatenate(diagonals), dense_rows, regularization)

    def _compute_direction(
        self, targets: FloatArray, residual_reduction: float, tolerance: float
    ) -> NewtonDirection:
        """Return the Newton direction, after `_update_kkt_system`.

        Args:
            targets: The target of each product of a primal and a dual variable.
            residual_reduction: The fraction of the balance residual that a full step removes.
            tolerance: That of `KKTSystem.solve`.
        """
        multipliers = self.lagrange_multipliers
        constraint_targets = targets[self._constraint_slice]
        dual_rhs = self._dual_rhs + targets[self._x_slice] / self._reduced_x
        row_values = self._row_values.copy()
        for model in self.models:
            value, model_rhs = model.compute_rhs(targets[model.slack_slice])
            row_values[model.row] += value
            if model.slack_count:
                dual_rhs += model.matrix_transpose @ model_rhs
        balance_rhs = residual_reduction * self._balance_residual
        constraint_rhs = constraint_targets / multipliers - row_values[1:]
        dense_rhs = np.concatenate([constraint_rhs, self._factor_zeros])
        solution = self.kkt_system.solve(dual_rhs, balance_rhs, dense_rhs, tolerance)
        if any(model.hessian.remainder for model in self.models):
            solution = self._correct_for_remainders(solution, tolerance)

        x_step, feature_steps, balance_duals, dense_duals = solution
        weight_steps = np.append(0.0, -dense_duals[: len(multipliers)])
        slacks = self._primal[self._constraint_slice]
        slack_steps = (constraint_targets - slacks * weight_steps[1:]) / multipliers - slacks
        primal_steps = [x_step, slack_steps]
        model_steps = []
        for model, residual in zip(self.models, self._model_residuals, strict=True):
            if model.has_diagonal_hessian:
                step = feature_steps[: len(residual)] + residual
                feature_steps = feature_steps[len(residual) :]
            else:
                step = model.matrix @ x_step + residual
            model_steps.append(step)
            primal_steps.append(
                model.compute_slack_steps(step, weight_steps[model.row], targets[model.slack_slice])
            )
        primal_step = np.concatenate(primal_steps)
        relative_step = primal_step / self._primal
        dual_step = targets / self._primal - self._dual * (1 + relative_step)
        max_decrease = max(-relative_step.min(), -(dual_step / self._dual).min(), 1e-3)
        return NewtonDirection(primal_step, dual_step, balance_duals, model_steps, 1 / max_decrease)

    def _multiply_remainders(self, x_step: FloatArray) -> FloatArray:
        return np.asarray(
            sum(
                model.matrix_transpose @ model.hessian.remainder(model.matrix @ x_step)
                for model in self.models
                if model.hessian.remainder
            )
        )

    def _correct_for_remainders(self, solution: KKTSolution, tolerance: float) -> KKTSolution:
        """Include the matrix-free parts of the Hessians, by projected conjugate gradients.

        The KKT system, which omits those parts, is the preconditioner. Every iterate satisfies the
        balance equations, so a few iterations suffice.
        """
        residual = -self._multiply_remainders(solution.step)
        previous_rho = np.inf
        direction = solution
        kkt_image = np.zeros(len(residual))
        for _ in range(_MAX_CG_ITERATIONS):
            preconditioned = self.kkt_system.solve_homogeneous(residual, tolerance)
            duals = preconditioned.balance_duals
            # The component that the duals absorb would hide the rest of the residual in rounding.
            residual = residual - self.kkt_system.balance_transpose @ duals
            solution = solution._replace(balance_duals=solution.balance_duals + duals)
            rho = float(residual @ preconditioned.step)
            if not rho > 1e-6 * self.complementarity:
                break
            beta = rho / previous_rho
            previous_rho = rho
            projected = preconditioned._replace(balance_duals=0 * duals)
            direction = combine((1.0, projected), (beta, direction))
            kkt_image = residual + beta * kkt_image
            image = kkt_image + self._multiply_remainders(direction.step)
            curvature = float(direction.step @ image)
            if not curvature > 0:
                break
            alpha = rho / curvature
            solution = combine((1.0, solution), (alpha, direction))
            residual = residual - alpha * image
        return solution
