"""Optimise mixture weights from noisy estimates, with a safety margin on the constraints."""

import jax
import jax.numpy as jnp
import numpy as np

from occupax.algorithms.scales import compute_rounding_error
from occupax.pytrees import Array, pytree
from occupax.training.constraints.history import (
    MARGIN_STANDARD_ERRORS,
    evaluate_objective_and_constraints,
)
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations

_MIN_WEIGHT = 1e-3
_FALLBACK_FRACTIONS = (0, 0.002, 0.005, 0.01, 0.03, 0.1, 0.3, 1)


@jax.jit
def _compute_values_and_jacobian(
    objective: ConstrainedObjective, means: FeatureExpectations, weights: Array
) -> tuple[Array, Array]:
    # Deviations from the first block keep a signal's offset out of the Jacobian.
    deviations = tuple(mean - mean[0] for mean in means)
    pairs = zip(means, deviations, strict=True)
    z = tuple(mean[0] + weights @ deviation for mean, deviation in pairs)

    def evaluate_unclipped(z: FeatureExpectations) -> Array:
        return jnp.append(objective.evaluate(z), objective.compute_violations(z))

    gradients = jax.jacrev(evaluate_unclipped)(objective.clip_to_domain(z))
    gradients = jax.tree.map(jnp.nan_to_num, gradients)
    return evaluate_objective_and_constraints(objective, z), sum(
        gradient @ deviation.T for gradient, deviation in zip(gradients, deviations, strict=True)
    )


@pytree
class MixtureOptimizer:
    """Estimates the utility and the violations of mixtures of blocks of training iterations."""

    objective: ConstrainedObjective
    means: FeatureExpectations
    """Each block's z."""
    variances: Array
    """The variances of each block's utility and violations, of shape (blocks, 1 + constraints)."""

    def evaluate_mixture(self, weights: Array) -> tuple[Array, Array]:
        """Return the utility and the violations, and their Jacobian with respect to `weights`."""
        with jax.enable_x64(True):
            values, jacobian = _compute_values_and_jacobian(self.objective, self.means, weights)
        return np.nan_to_num(np.asarray(values)), np.asarray(jacobian)

    def compute_confidence_bounds(self, weights: Array) -> tuple[Array, Array]:
        """Return a lower bound on the utility and upper bounds on violations, with the Jacobian."""
        values, jacobian = self.evaluate_mixture(weights)
        standard_errors = np.sqrt(weights**2 @ self.variances) + 1e-300
        margins = np.append(-1, np.full(len(values) - 1, MARGIN_STANDARD_ERRORS))
        margin_jacobian = (margins / standard_errors)[:, None] * (self.variances.T * weights)
        return values + margins * standard_errors, jacobian + margin_jacobian

    def optimize_weights(self) -> Array:
        """Return the weights that maximise the utility's bound, or else minimise the violation."""
        from scipy.optimize import minimize  # Slow to import, and only constraints need it.

        block_count = len(self.variances)
        vertex_values = np.array(
            [self.compute_confidence_bounds(vertex)[0] for vertex in np.eye(block_count)]
        )
        scale = np.maximum(
            np.ptp(vertex_values, axis=0), compute_rounding_error(vertex_values).max(axis=0)
        )
        scale = np.where(scale > 0, scale, 1)

        # The last variable is the maximum violation. Its penalty dominates the scaled utility.
        def compute_loss(x: Array) -> tuple[float, Array]:
            values, jacobian = self.compute_confidence_bounds(x[:-1])
            improvement = (values[0] - vertex_values[0, 0]) / scale[0]
            return 1e3 * x[-1] - improvement, np.append(-jacobian[0] / scale[0], 1e3)

        def compute_slack(x: Array) -> Array:
            return x[-1] - self.compute_confidence_bounds(x[:-1])[0][1:] / scale[1:]

        def compute_slack_jacobian(x: Array) -> Array:
            jacobian = -self.compute_confidence_bounds(x[:-1])[1][1:] / scale[1:, None]
            return np.column_stack([jacobian, np.ones(len(jacobian))])

        def append_violation(weights: Array) -> Array:
            return np.append(weights, max(0, -compute_slack(np.append(weights, 0)).min()))

        uniform = np.full(block_count, 1 / block_count)
        sum_coefficients = np.append(np.ones(block_count), 0)
        solution = minimize(
            compute_loss,
            append_violation(uniform),
            jac=True,
            method="SLSQP",
            bounds=[(0, 1)] * block_count + [(0, None)],
            constraints=[
                {"type": "ineq", "fun": compute_slack, "jac": compute_slack_jacobian},
                {
                    "type": "eq",
                    "fun": lambda x: sum_coefficients @ x - 1,
                    "jac": lambda x: sum_coefficients,
                },
            ],
        ).x[:-1]
        solution = (
            solution / solution.sum()
            if np.isfinite(solution).all() and solution.sum() > 0.5
            else uniform
        )

        def select_best(candidates: list[Array]) -> Array:
            return min(candidates, key=lambda weights: compute_loss(append_violation(weights))[0])

        # SLSQP can fail at a kink, or end slightly infeasible. Interpolating towards the best
        # vertex or the uniform mixture repairs that.
        fallback = select_best([uniform, *np.eye(block_count)])
        weights = select_best(
            [solution + fraction * (fallback - solution) for fraction in _FALLBACK_FRACTIONS]
        )
        weights = np.where(weights < _MIN_WEIGHT, 0, weights)
        return weights / weights.sum()
