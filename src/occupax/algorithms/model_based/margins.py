"""Confidence margins for constraints that are evaluated on an empirical model."""

import numpy as np

from occupax.algorithms.model_based.empirical_model import EmpiricalModel
from occupax.exact.autodiff.derivatives import evaluate_objective_and_constraints
from occupax.exact.mdp.features import compute_feature_expectations
from occupax.exact.mdp.occupancy import Occupancy, compute_occupancy
from occupax.pytrees import Array
from occupax.task import Task
from occupax.utilities.features import SignalFeatures

MARGIN_STANDARD_ERRORS = 2.5
# A standard error from n draws is itself off by about 1 / √(2n): 20% and 7%.
_RESAMPLE_COUNT = 12
_FINAL_RESAMPLE_COUNT = 100
# The Jeffreys prior's count for an event that a pair has never shown.
_PRIOR_EVENT_COUNT = 0.5


def evaluate_table(task: Task, model: EmpiricalModel, table: Array) -> Array:
    """Return the objective of a table over the states of `model`, then each constraint's value."""
    occupancy = compute_occupancy(model, task.criterion, table)
    expectations = compute_feature_expectations(model, task.goal, occupancy)
    return evaluate_objective_and_constraints(task.goal, expectations)


def compute_margins(
    task: Task, model: EmpiricalModel, table: Array, seed: list[int], *, is_final: bool
) -> Array:
    """Return how far each constraint's true value may lie from its value on `model`.

    A rare event that was sampled too seldom also lowers the standard error σ. So the margin is
    the score bound b + √(b² + z²σ²), with z = `MARGIN_STANDARD_ERRORS` and b = z²κ₃ / 2σ², where
    κ₃ is the estimate's third cumulant towards a violation. For a count, that is Wilson's bound.
    A prior is added for noise that only other pairs have shown.

    Args:
        task: The constraints and the criterion.
        model: The empirical model.
        table: A policy over the states of `model`.
        seed: Seeds the resampled models.
        is_final: Whether the run may return this policy, which justifies more of them.
    """
    signal_error, third_cumulant, prior = _compute_signal_errors(task, model, table)
    variance = signal_error**2
    if (model.probability < 1).any() or model.start.max() < 1:
        rng = np.random.default_rng(seed)
        count = _FINAL_RESAMPLE_COUNT if is_final else _RESAMPLE_COUNT
        samples = [evaluate_table(task, model.resample(rng), table) for _ in range(count)]
        variance += np.var(samples, axis=0, ddof=1)[1:]
    signs = np.array(
        [1.0 if constraint.is_upper_bound else -1.0 for constraint in task.goal.constraints]
    )
    skew = np.maximum(signs * third_cumulant, 0) / np.where(variance > 0, variance, np.inf)
    offset = MARGIN_STANDARD_ERRORS**2 / 2 * skew
    return prior + offset + np.sqrt(offset**2 + MARGIN_STANDARD_ERRORS**2 * variance)


def _compute_signal_errors(task: Task, model: EmpiricalModel, table: Array) -> Array:
    """Return `_compute_total_errors` in the units of each constraint, as (3, constraints)."""
    objective = task.goal
    occupancy = compute_occupancy(model, task.criterion, table)
    expectations = compute_feature_expectations(model, objective, occupancy)
    values = evaluate_objective_and_constraints(objective, expectations)[1:]
    names = [
        features.name if isinstance(features, SignalFeatures) else None
        for features in objective.features
    ]
    errors = np.zeros((3, len(values)))
    for name in dict.fromkeys(filter(None, names[len(objective.utility.terms) :])):
        error, third_cumulant, prior = _compute_total_errors(model, occupancy, name)
        if (shift := error + abs(third_cumulant) ** (1 / 3) + prior) > 0:
            shifted = tuple(
                total + np.array([shift, 0.0]) if signal_name == name else total
                for total, signal_name in zip(expectations, names, strict=True)
            )
            sensitivity = (
                evaluate_objective_and_constraints(objective, shifted)[1:] - values
            ) / shift
            # Adding the errors of several signals is safe however they are correlated.
            magnitude = np.abs(sensitivity)
            errors += [error * magnitude, third_cumulant * sensitivity**3, prior * magnitude]
    return errors


def _compute_total_errors(
    model: EmpiricalModel, occupancy: Occupancy, name: str
) -> tuple[float, float, float]:
    """Return the standard error, the third cumulant and the prior of the total of signal `name`.

    The standard error covers the noise within outcomes: resampling covers that between them.
    """
    signal = model.counts.signals[name]
    pair = model.pair
    is_sampled = model.outcome_index >= 0
    sample_weight = (
        is_sampled * occupancy.pair_mass.ravel()[pair] / np.bincount(pair, model.count)[pair]
    )
    variance = model.get_row_values(signal.variance, 0.0)
    above_mean = signal.maximum - signal.mean
    below_mean = signal.mean - signal.minimum
    # An outcome's third moment is taken from its range, which is exact if it has two values.
    asymmetry = model.get_row_values(above_mean - below_mean, 0.0)
    mean = model.signals[name]
    deviation = mean - np.bincount(pair, model.probability * mean)[pair]
    third_moment = deviation**3 + variance * (3 * deviation + asymmetry)
    max_noise = max(above_mean.max(), below_mean.max())
    return (
        np.sqrt((sample_weight**2 * model.count) @ variance),
        (sample_weight**3 * model.count) @ third_moment,
        _PRIOR_EVENT_COUNT * max_noise * sample_weight.max(),
    )
