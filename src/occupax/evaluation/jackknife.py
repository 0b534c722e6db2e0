"""Grouped jackknife estimates, with 95% confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from occupax._support.statistics import compute_t_quantile
from occupax.exact.autodiff.derivatives import evaluate_objective_and_constraints
from occupax.pytrees import Array
from occupax.utilities.features import Bins, SignalFeatures
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations, Objective
from occupax.utilities.risk_terms import CVaRTerm
from occupax.utilities.terms import LinearTerm, RatioTerm, Term

# The groups exceed this skewness when their variance comes from fewer than about five episodes.
_SKEWNESS_THRESHOLD = 1.2
_MIN_TAIL_EPISODES = 5
# An event expected this many times in a sample is absent from it with probability 1/40.
_MAX_MISSED_EVENTS = 3.7
# Samplers record signals in float32.
_SIGNAL_PRECISION = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Estimates:
    """Each array has one entry for the utility, then one for each constraint."""

    values: Array
    low: Array
    high: Array
    half_widths: Array
    """The half-width from sampling error, without allowances for truncation or missed events."""
    is_interval_withheld: Array
    """Whether the sample has too little data to bound the value."""
    depends_on_rare_events: bool
    has_imputed_bins: bool
    """Whether empty bins were given a pseudo-count, to keep a value finite."""

    def excludes_values(self, other_values: Array) -> Array:
        return self.is_interval_withheld | (other_values < self.low) | (other_values > self.high)


def compute_jackknife_estimates(
    objective: ConstrainedObjective,
    means: list[FeatureExpectations],
    episodes: float,
    step_weight: float,
    truncated_fraction: float = 0.0,
    degrees_of_freedom: Array = np.inf,
) -> Estimates:
    """Estimate each value and its interval, and remove the first-order bias of f(mean).

    Args:
        objective: The utility and the constraints.
        means: z from all the episodes, and then with each group left out.
        episodes: The number of episodes.
        step_weight: The mean contribution of one sampled step to z.
        truncated_fraction: The fraction of the discounted mass that no sample covers.
        degrees_of_freedom: For all values or for each, where a few groups dominate the variance.
    """
    raw_replicates = _evaluate_replicates(objective, means)
    replicates = raw_replicates
    if is_imputed := not np.isfinite(raw_replicates).all():
        imputed_means = _impute_empty_bins(objective, means, step_weight / 2)
        replicates = _evaluate_replicates(objective, imputed_means)
    is_finite = np.isfinite(replicates).all(axis=0)
    full_values = np.where(is_finite, replicates[0], 0)
    leave_out_values = np.where(is_finite, replicates[1:], 0)
    group_count = len(leave_out_values)
    deviations = leave_out_values.mean(axis=0) - leave_out_values
    bias = (group_count - 1) * (leave_out_values.mean(axis=0) - full_values)
    standard_error = np.sqrt(group_count - 1) * deviations.std(axis=0)
    is_constant = standard_error <= 1e-6 * np.abs(full_values)
    standardized = deviations / np.where(is_constant, np.inf, deviations.std(axis=0))
    skewness = (standardized**3).mean(axis=0)

    quantiles = np.vectorize(compute_t_quantile)(np.minimum(degrees_of_freedom, group_count - 1))
    # The bias correction is first order, so its size also serves as an estimate of its error.
    half_widths = quantiles * np.hypot(standard_error, bias / 2)
    truncation_error = np.abs(full_values) * truncated_fraction / max(1 - truncated_fraction, 1e-9)
    margin = half_widths + truncation_error
    # The Cornish-Fisher term widens the interval on the side of the long tail.
    quantile = compute_t_quantile(group_count - 1)
    skew_shift = standard_error * skewness * (2 * quantile**2 + 1) / (6 * np.sqrt(group_count))
    # If few episodes differ from the rest, unsampled ones may have 0 or twice the mean value.
    missed_margin = np.abs(full_values) * min(1, _MAX_MISSED_EVENTS / episodes)
    may_be_lower = is_constant | (skewness < -_SKEWNESS_THRESHOLD)
    may_be_higher = is_constant | (skewness > _SKEWNESS_THRESHOLD)
    values = np.where(is_finite, full_values - bias, replicates[0])
    low = values - margin + np.minimum(skew_shift, 0) - missed_margin * may_be_lower
    high = values + margin + np.maximum(skew_shift, 0) + missed_margin * may_be_higher
    if is_imputed:
        # An empty bin may be unreachable, or only rarely reached.
        optimistic_z = _impute_empty_bins(objective, means, _MAX_MISSED_EVENTS / episodes)[0]
        optimistic = evaluate_objective_and_constraints(objective, optimistic_z)
        is_unbounded = ~np.isfinite(raw_replicates).all(axis=0)
        endpoints = np.vstack([raw_replicates, optimistic - margin, optimistic + margin])
        low = np.where(is_unbounded, np.minimum(low, endpoints.min(axis=0)), low)
        high = np.where(is_unbounded, np.maximum(high, endpoints.max(axis=0)), high)

    is_withheld = _find_undersampled_values(objective, means, episodes) | ~replicates.any(axis=0)
    is_unknown = is_withheld | ~is_finite | np.isnan(low) | np.isnan(high)
    return Estimates(
        values=values,
        low=np.where(is_unknown, -np.inf, low),
        high=np.where(is_unknown, np.inf, high),
        half_widths=half_widths,
        is_interval_withheld=is_withheld,
        depends_on_rare_events=bool((is_withheld | (np.abs(skewness) > _SKEWNESS_THRESHOLD)).any()),
        has_imputed_bins=is_imputed and bool(is_finite.all()),
    )


def _evaluate_replicates(
    objective: ConstrainedObjective, means: Sequence[FeatureExpectations]
) -> Array:
    return np.array([evaluate_objective_and_constraints(objective, z) for z in means])


def _list_functions(objective: ConstrainedObjective) -> list[Objective]:
    """Return the utility, then each constraint function."""
    functions = [constraint.constraint_function for constraint in objective.constraints]
    return [objective.utility, *functions]


def _find_undersampled_values(
    objective: ConstrainedObjective, means: list[FeatureExpectations], episodes: float
) -> Array:
    """Return whether each value has a weighted term with insufficient data."""
    columns = zip(objective.terms, zip(*means, strict=True), strict=True)
    term_flags = tuple(_has_insufficient_data(term, column, episodes) for term, column in columns)
    pairs = zip(objective.split_expectations(term_flags), _list_functions(objective), strict=True)
    return np.array([np.dot(flags, np.abs(function.weights)) > 0 for flags, function in pairs])


def compute_tail_degrees_of_freedom(
    objective: ConstrainedObjective,
    means: list[FeatureExpectations],
    fixed_tail_means: list[FeatureExpectations],
    long_count: int,
) -> Array:
    """Return Satterthwaite's degrees of freedom for each value, if few rollouts sample the tail.

    Args:
        objective: The utility and the constraints.
        means: As for `compute_jackknife_estimates`.
        fixed_tail_means: The same, but with no group left out of the tail.
        long_count: The number of rollouts that sample the tail.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = np.var(_evaluate_replicates(objective, means[1:]), axis=0)
        head_variance = np.var(_evaluate_replicates(objective, fixed_tail_means[1:]), axis=0)
        head_fraction = np.nan_to_num(np.minimum(head_variance / variance, 1), nan=1)
    head_degrees = len(means) - 2
    tail_degrees = max(min(long_count - 1, head_degrees), 1)
    return 1 / (head_fraction**2 / head_degrees + (1 - head_fraction) ** 2 / tail_degrees)


def compute_tolerances(
    objective: ConstrainedObjective, z: FeatureExpectations, absolute_totals: Array
) -> Array:
    """Return the rounding error of the utility's value, then of each constraint's.

    It is proportional to the magnitudes of the summands, which may cancel, as at a bound of 0.

    Args:
        objective: The utility and the constraints.
        z: The feature expectations.
        absolute_totals: For each term of a signal, the expected total of its absolute value.
    """
    magnitudes = np.nan_to_num(np.abs(evaluate_objective_and_constraints(objective, z)), posinf=0)
    term_groups = objective.split_expectations(tuple(zip(absolute_totals, z, strict=True)))
    for index, (function, term_group) in enumerate(
        zip(_list_functions(objective), term_groups, strict=True)
    ):
        magnitudes[index] += abs(function.constant)
        summands = zip(function.terms, function.weights, term_group, strict=True)
        for term, weight, (absolute_total, expectations) in summands:
            is_total_or_mean = isinstance(term, LinearTerm | RatioTerm)
            if is_total_or_mean and isinstance(term.features, SignalFeatures):
                absolute_value = term.evaluate(np.array([absolute_total, expectations[1]]))
                magnitudes[index] += abs(weight * absolute_value)
    return _SIGNAL_PRECISION * magnitudes


def _has_insufficient_data(term: Term, column: FeatureExpectations, episodes: float) -> bool:
    """Whether a signal was always 0, so that its scale is unknown, or a CVaR tail is too small."""
    if isinstance(term, CVaRTerm) and not term.is_per_step:
        return bool(term.tail * episodes < _MIN_TAIL_EPISODES)
    return isinstance(term.features, SignalFeatures) and not any(z[0] for z in column)


def _impute_empty_bins(
    objective: ConstrainedObjective, means: list[FeatureExpectations], fill_value: float
) -> list[FeatureExpectations]:
    """Put `fill_value` in the empty bins of each term that they make infinite, such as KL."""
    columns = []
    for term, column in zip(objective.terms, zip(*means, strict=True), strict=True):
        term_objective = ConstrainedObjective(Objective((term,), (1.0,)))
        is_finite = np.isfinite(_evaluate_replicates(term_objective, [(z,) for z in column])).all()
        needs_imputation = isinstance(term.features, Bins) and not is_finite
        columns.append([np.where(z > 0, z, fill_value) if needs_imputation else z for z in column])
    return list(zip(*columns, strict=True))
