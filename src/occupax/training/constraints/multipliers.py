"""A proportional-integral (PI) controller that sets the Lagrange multipliers between iterations.

Plain dual ascent needs a step size in the units of the problem, and oscillates around the optimum.
This controller acts on the log multiplier, and its error e is the constraint violation divided by
its recent magnitude, so its gains are dimensionless:

    integral_term ← integral_term + integral_gain · e
    multiplier = unit · exp(integral_term + proportional_gain · e)

`unit` is the range of the utility over the run, divided by that of the violation. The proportional
term damps the oscillation, as the penalty of an augmented Lagrangian does.
"""

import numpy as np

from occupax.algorithms.scales import compute_utility_scale
from occupax.pytrees import Array, pytree
from occupax.task import Task
from occupax.training.constraints.history import (
    MARGIN_STANDARD_ERRORS,
    ConstraintHistory,
    estimate_feature_expectations,
)
from occupax.training.iteration_statistics import IterationStatistics

_INTEGRAL_GAIN = 0.08
_PROPORTIONAL_GAIN = 0.6
# The integral gain doubles once the violation has kept its sign for this many iterations.
_GAIN_DOUBLING_ITERATIONS = 20
_VIOLATION_DECAY = 0.92
# The error saturates at this many standard errors. Noisy multipliers degrade learners' baselines.
_SATURATION_STANDARD_ERRORS = 8.0
# The trend of the violation is extrapolated by this many iterations.
_LOOKAHEAD_ITERATIONS = 3
# A network that is constrained before it has learned the task converges to a poor policy, so its
# multipliers are zero for this fraction of the budget.
_WARMUP_FRACTION = 0.1
# An infeasible constraint would otherwise grow its integral term until the multiplier overflows.
_MAX_INTEGRAL_TERM = np.log(1e4)


@pytree
class MultiplierController:
    """The controller's state, with one entry for each constraint."""

    lagrange_multipliers: Array
    shadow_prices: Array
    """The moving average of each multiplier, per unit of its bound. Zero if that is inactive."""
    integral_term: Array
    constraint_history: ConstraintHistory

    @classmethod
    def init(cls, task: Task) -> "MultiplierController":
        zeros = np.zeros(len(task.lagrange_multipliers))
        return cls(zeros, zeros, zeros, ConstraintHistory.init(task))

    def update(
        self,
        task: Task,
        statistics: IterationStatistics,
        used_fraction: float,
        centers_signals: bool,
    ) -> "MultiplierController":
        """Return the state after an iteration.

        Args:
            task: The task of the run.
            statistics: The statistics of the iteration.
            used_fraction: The fraction of the budget used so far.
            centers_signals: The result of `Algorithm.centers_signals`.
        """
        history = self.constraint_history.update(task, statistics)
        standard_deviations = history.standard_deviations[1:]
        iteration_count = len(history.estimates)
        # Tighten the bounds by the margin that the returned policy will need.
        usable_rollout_count = history.rollout_counts.sum() / (used_fraction or 1) / 2
        violations = history.estimates[
            :, 1:
        ] + MARGIN_STANDARD_ERRORS * standard_deviations / np.sqrt(usable_rollout_count)
        weights = _VIOLATION_DECAY ** np.arange(iteration_count)[::-1]
        magnitude = np.sqrt(np.average(violations**2, 0, weights))
        standard_errors = standard_deviations / np.sqrt(history.rollout_counts[-1])
        magnitude = np.hypot(magnitude, _SATURATION_STANDARD_ERRORS * standard_errors)
        magnitude = np.where(magnitude > 0, magnitude, np.inf)
        predicted_violations = violations[-1] + _LOOKAHEAD_ITERATIONS * _compute_trend(violations)
        error = np.clip(predicted_violations / magnitude, -1, 1)
        # One iteration cannot measure a rare cost, so its error is pooled over recent iterations.
        rarity = history.rarity
        error += rarity * (_compute_pooled_error(violations, weights, standard_errors) - error)

        is_violated = violations > 0
        same_sign_count = np.cumprod(is_violated[::-1] == (error > 0), axis=0).sum(axis=0)
        was_ever_violated = is_violated.any(axis=0)
        gain = _INTEGRAL_GAIN * (1 + same_sign_count / _GAIN_DOUBLING_ITERATIONS)
        integral_term = self.integral_term + gain * error * was_ever_violated
        integral_term = np.clip(integral_term, -_MAX_INTEGRAL_TERM, _MAX_INTEGRAL_TERM)
        ranges = np.ptp(history.estimates, axis=0)
        utility_scale = compute_utility_scale(
            task.goal, ranges[0], history.estimates[0, 0], centers_signals
        )
        # The range of a rare cost is mostly noise, and would make the multiplier far too small.
        cost_scale = np.where(rarity > 0, np.maximum(history.mean_costs, history.bounds), 1)
        unit = utility_scale / (
            np.maximum(ranges[1:], magnitude) ** (1 - rarity) * cost_scale**rarity
        )
        # One iteration gives no range, and an excessive multiplier saturates the policy
        # permanently.
        is_tabular = task.policy_spec.architecture.is_tabular
        is_warmup = iteration_count == 1 or (
            0 < used_fraction < _WARMUP_FRACTION and not is_tabular
        )
        log_multipliers = integral_term + _PROPORTIONAL_GAIN * error
        multipliers = unit * np.exp(log_multipliers) * was_ever_violated * (not is_warmup)

        expectations = task.goal.split_expectations(estimate_feature_expectations(task, statistics))
        pairs = zip(task.goal.constraints, expectations[1:], strict=True)
        latest_prices = multipliers * [
            constraint.compute_bound_sensitivity(z) for constraint, z in pairs
        ]
        shadow_prices = self.shadow_prices + (latest_prices - self.shadow_prices) * min(
            1, 5 / iteration_count
        )
        is_active = (violations[iteration_count // 2 :] > -2 * standard_errors).any(axis=0)
        return MultiplierController(multipliers, shadow_prices * is_active, integral_term, history)


def _compute_pooled_error(violations: Array, weights: Array, standard_errors: Array) -> Array:
    """Return the weighted mean of `violations` relative to its standard error, in [-1, 1]."""
    weights = weights / weights.sum()
    mean = weights @ violations
    magnitude = np.hypot(mean, MARGIN_STANDARD_ERRORS * standard_errors * np.linalg.norm(weights))
    return mean / np.where(magnitude > 0, magnitude, np.inf)


def _compute_trend(values: Array) -> Array:
    """Return the least-squares change per iteration of the last few rows of `values`."""
    values = values[-8:]
    offsets = np.arange(len(values)) - (len(values) - 1) / 2
    return offsets @ values / max(offsets @ offsets, 5)
