"""Removes the units and the offset of an expression, so that tolerances depend on neither."""

import math
from dataclasses import replace

import numpy as np

from occupax.exact.autodiff.derivatives import (
    compute_separable_derivatives,
    compute_value_and_gradient,
)
from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.mdp.polytope import OccupancyPolytope
from occupax.exact.mdp.stopping_criteria import ROUNDOFF, Scale, StoppingCriteria
from occupax.exact.program.expression import Expression, NonlinearTerm
from occupax.utilities.terms import MaxAffineTerm, MonotoneTransformTerm, SeparableTerm

_UNIT_FRACTION = 0.1
"""`Scale.unit` as a fraction of the spread of one step's coefficients."""
_MAX_SAMPLE_SIZE = 10_000
_ROUNDING_MARGIN = 16
_MIN_OFFSET_RATIO = 30
"""An offset this many times the range justifies testing whether all episodes have one length."""


def normalize_expression(
    polytope: OccupancyPolytope, expression: Expression
) -> tuple[Expression, float]:
    """Centre `expression`, measure its `Scale`, and divide it by about its unit.

    Returns:
        The normalised expression, and the divisor. That is a power of 2, so no digit is lost.
    """
    centered = remove_offset(polytope, expression)
    scales = [_measure_term(polytope, term) for term in centered.nonlinear_terms]
    scales.append(_measure_coefficients(polytope, centered.linear, polytope.criterion.mass))
    if centered.numerator is not None:
        scales.append(_measure_coefficients(polytope, centered.numerator, 1.0))
    scale = sum(scales, start=Scale(0.0, 0.0))
    offset = abs(centered.constant - expression.constant)
    # A constant expression has no spread.
    unit = scale.unit or _UNIT_FRACTION * (offset or abs(centered.constant)) or 1.0
    rounding_error = scale.rounding_error + _estimate_rounding_error(polytope, offset)
    scale = replace(scale, unit=unit, rounding_error=rounding_error)
    divisor = 2.0 ** round(math.log2(unit))
    return replace(centered, scale=scale).divide(divisor), divisor


def remove_offset(polytope: OccupancyPolytope, expression: Expression) -> Expression:
    """Move a coefficient that is common to all steps, and changes no policy, to the constant."""
    step_weights = polytope.step_weights
    if expression.numerator is not None:
        offset = _find_offset(expression.numerator[step_weights > 0])
        numerator = expression.numerator - offset * step_weights
        expression = replace(expression, numerator=numerator).add_constant(offset)
    coefficients = expression.linear[step_weights > 0]
    offset = _find_offset(coefficients)
    if not offset:
        return expression
    step_count: float | None = polytope.criterion.mass
    if not polytope.has_fixed_step_count:
        is_large = 0 < _MIN_OFFSET_RATIO * _estimate_spread(coefficients) < abs(offset)
        step_count = _find_fixed_step_count(polytope) if is_large else None
    if step_count is None:
        return expression
    linear = expression.linear - offset * step_weights
    return replace(expression, linear=linear).add_constant(offset * step_count)


def _find_offset(values: FloatArray) -> float:
    """Return the value nearest to zero: subtracting it at most doubles any magnitude."""
    return float(values[np.abs(values).argmin()])


def _find_fixed_step_count(polytope: OccupancyPolytope) -> float | None:
    """Return the discounted number of steps, if it is the same for every policy."""
    step_count = float(polytope.step_weights @ polytope.uniform_occupancy)
    rounding_error = _estimate_rounding_error(polytope, step_count)
    criteria = StoppingCriteria().with_absolute_tolerance(rounding_error)
    for sign in (1, -1):
        plan = polytope.maximize_reward(sign * polytope.step_weights, criteria)
        if not plan.dual_bound - sign * step_count <= rounding_error:
            return None
    return step_count


def _estimate_rounding_error(polytope: OccupancyPolytope, magnitude: float) -> float:
    return _ROUNDING_MARGIN * ROUNDOFF * polytope.criterion.mass * abs(magnitude)


def _estimate_spread(values: FloatArray) -> float:
    """Estimate the range of `values` without outliers, such as a penalty of 1e9; 0 if constant.

    It is the lowest decile of the differences between adjacent distinct values, times their count.
    """
    offset = _find_offset(values)
    others = values[values != offset]
    sample = np.unique(np.append(others[:: len(others) // _MAX_SAMPLE_SIZE + 1], offset))
    differences = np.diff(sample)
    # Expectations under probabilities that were stored in float32 differ in the seventh digit.
    noise = 1e-6 * np.abs(sample[1:] - offset) + _ROUNDING_MARGIN * ROUNDOFF * np.abs(sample[1:])
    differences = np.sort(differences[differences > noise])
    return float(differences[len(differences) // 10] * len(differences)) if len(differences) else 0


def _measure_coefficients(
    polytope: OccupancyPolytope, coefficients: FloatArray, step_count: float
) -> Scale:
    values = coefficients[polytope.step_weights > 0]
    # Steps after termination count as 0, as does the offset that was removed.
    spread = _estimate_spread(np.append(values, 0.0))
    return Scale(_UNIT_FRACTION * spread, step_count * spread, step_count * float(values.max()))


def _measure_term(polytope: OccupancyPolytope, term: NonlinearTerm) -> Scale:
    function = term.function
    weight = abs(term.weight)
    if isinstance(function, MonotoneTransformTerm):
        # Rényi entropy is in nats.
        return Scale(_UNIT_FRACTION * weight, weight)
    if isinstance(function, MaxAffineTerm):
        rewards = polytope.model.signals["reward"]
        spread = weight * (_estimate_spread(rewards) or abs(float(rewards[0])))
        magnitude = float(np.abs(function.threshold_range).max())
        # The variance of the return is a difference of uncentred second moments.
        magnitude += 0.0 if function.is_per_step else function.quadratic_coefficient * magnitude**2
        baseline = term.weight * function.threshold_range[1]
        rounding_error = _estimate_rounding_error(polytope, weight * magnitude)
        return Scale(_UNIT_FRACTION * spread, spread, baseline, rounding_error)
    value, gradient = _evaluate_at_generic_point(polytope, term)
    spread = _estimate_spread(gradient) or float(np.abs(gradient).max()) or abs(value)
    total_spread = polytope.criterion.mass * spread
    if isinstance(function, SeparableTerm):
        # Built-in functions of the occupancy distribution are dimensionless and have no offset.
        total_spread = min(total_spread, weight) or weight
        return Scale(_UNIT_FRACTION * total_spread, total_spread)
    # At a kink, the attainable precision is relative to the features' totals, not to one step's.
    step_count = float(polytope.step_weights @ polytope.uniform_occupancy)
    unit = _UNIT_FRACTION * spread * max(1.0, _UNIT_FRACTION * step_count)
    return Scale(unit, total_spread, value, _estimate_rounding_error(polytope, value))


def _evaluate_at_generic_point(
    polytope: OccupancyPolytope, term: NonlinearTerm
) -> tuple[float, FloatArray]:
    """Return the value, and the gradient by state-action pair, or zeros where they are not finite.

    The point is perturbed, because a symmetric function is stationary under the uniform policy.
    """
    step_weights = polytope.step_weights
    x = polytope.uniform_occupancy * np.random.default_rng(0).uniform(0.5, 1.5, polytope.size)
    # A logarithm's gradient would be extreme at states that are visited exponentially rarely.
    x += 0.5 * (x > 0) * x.mean()
    x *= (step_weights @ polytope.uniform_occupancy) / (step_weights @ x)
    if isinstance(term.function, SeparableTerm):
        # The interior-point method traces this function anyway.
        value, _, gradient, _ = compute_separable_derivatives(term.function, term.matrix @ x)
    else:
        value, gradient = compute_value_and_gradient(term.function, term.matrix @ x)
    pair_gradient = term.weight * (np.where(np.isfinite(gradient), gradient, 0.0) @ term.matrix)
    weighted_value = term.weight * float(value) if np.isfinite(value) else 0.0
    return weighted_value, pair_gradient[step_weights > 0]
