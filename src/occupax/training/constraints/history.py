"""Estimates of the utility and the constraint violations by iteration, and their variances."""

import jax
import jax.numpy as jnp
import numpy as np

from occupax.pytrees import Array, pytree
from occupax.task import Task
from occupax.training.iteration_statistics import IterationStatistics
from occupax.utilities.features import SignalFeatures
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations

MARGIN_STANDARD_ERRORS = 3.0
"""The safety margin from each bound. Selection bias uses about one of these standard errors."""

# A cost is rare if its mean in an iteration is within the first number of standard errors of zero,
# and is not rare from the second on. For an event count, that is 4 and 9 events per iteration.
_RARE_STANDARD_ERRORS = (2.0, 3.0)


def evaluate_objective_and_constraints(
    objective: ConstrainedObjective, z: FeatureExpectations
) -> Array:
    """Return the utility, then each constraint's violation, at a noisy estimate `z`."""
    clipped = objective.clip_to_domain(z)
    return jnp.append(objective.evaluate(clipped), objective.compute_violations(clipped))


@jax.jit
def _evaluate_iteration(
    objective: ConstrainedObjective, z: FeatureExpectations
) -> tuple[Array, Array]:
    """Return the estimates at `z`, and each violation at zero signals (0 if not of signals)."""
    pairs = zip(objective.features, z, strict=True)
    zero_signal_z = tuple(
        expectations.at[0].set(0) if isinstance(features, SignalFeatures) else expectations
        for features, expectations in pairs
    )
    reads_only_signals = [
        all(isinstance(term.features, SignalFeatures) for term in constraint.violation.terms)
        for constraint in objective.constraints
    ]
    violations = evaluate_objective_and_constraints(objective, zero_signal_z)[1:]
    zero_cost_violations = jnp.where(jnp.array(reads_only_signals), violations, 0)
    return evaluate_objective_and_constraints(objective, z), zero_cost_violations


def estimate_feature_expectations(
    task: Task, statistics: IterationStatistics
) -> FeatureExpectations:
    """Return an iteration's z, rescaled to include the mass after truncation."""
    truncated_fraction = (
        float(statistics.truncated_mass) / int(statistics.finished_count) / task.criterion.mass
    )
    expectations = (np.asarray(z, float) for z in statistics.feature_expectations)
    pairs = zip(task.goal.terms, expectations, strict=True)
    return tuple(
        z if term.observes_accumulated_return else z / max(1 - truncated_fraction, 1e-6)
        for term, z in pairs
    )


@pytree
class ConstraintHistory:
    """One row for each iteration of a constrained run."""

    estimates: Array
    """`evaluate_objective_and_constraints` at each iteration's z."""
    rollout_counts: Array
    zero_cost_violations: Array
    """Each constraint's violation if its cost were zero. Negative for an upper bound on a cost."""

    @classmethod
    def init(cls, task: Task) -> "ConstraintHistory":
        constraint_count = len(task.goal.constraints)
        return cls(
            np.zeros((0, 1 + constraint_count)), np.zeros(0), np.zeros((0, constraint_count))
        )

    def update(self, task: Task, statistics: IterationStatistics) -> "ConstraintHistory":
        row, zero_cost_violations = _evaluate_iteration(
            task.goal, estimate_feature_expectations(task, statistics)
        )
        return ConstraintHistory(
            np.vstack([self.estimates, np.nan_to_num(np.asarray(row))]),
            np.append(self.rollout_counts, statistics.finished_count),
            np.vstack([self.zero_cost_violations, np.nan_to_num(np.asarray(zero_cost_violations))]),
        )

    @property
    def mean_costs(self) -> Array:
        """Each constraint's cost in one rollout, averaged over the run."""
        return np.average(self.estimates[:, 1:] - self.zero_cost_violations, 0, self.rollout_counts)

    @property
    def bounds(self) -> Array:
        """The bound on each of `mean_costs`."""
        return -np.average(self.zero_cost_violations, 0, self.rollout_counts)

    @property
    def rarity(self) -> Array:
        """For each constraint, from 0 to 1: whether one iteration sees too few cost events."""
        baseline = self.zero_cost_violations
        is_cost = (baseline < 0) & (self.estimates[:, 1:] >= baseline)
        standard_error = np.sqrt(self.variances[:, 1:].mean(axis=0) / self.rollout_counts.mean())
        z_score = self.mean_costs / np.where(standard_error > 0, standard_error, np.inf)
        return (
            np.interp(z_score, _RARE_STANDARD_ERRORS, [1, 0]) * is_cost.all(axis=0) * (z_score > 0)
        )

    @property
    def variances(self) -> Array:
        """The approximate per-rollout variance of each entry of `estimates`.

        It comes from second differences, so a linear trend does not count as noise.
        """
        if len(self.estimates) < 3:
            return np.zeros(self.estimates.shape)
        variance_factors = np.convolve(1 / self.rollout_counts, [1, 4, 1], "valid")
        variances = np.diff(self.estimates, 2, axis=0) ** 2 / variance_factors[:, None]
        return np.pad(variances, [(1, 1), (0, 0)], "edge")

    @property
    def standard_deviations(self) -> Array:
        """The per-rollout standard deviation of each estimate, over the later half of the run.

        Samples that miss a rare cost also show no variance. That variance is about proportional to
        the mean, so that of a policy at the bound is used as a minimum.
        """
        variances = self.variances
        recent_variances = variances[-max(12, len(self.estimates) // 2) :].mean(axis=0)
        costs = np.where(self.mean_costs > 0, self.mean_costs, np.inf)
        variances_at_bound = self.rarity * variances[:, 1:].mean(axis=0) * self.bounds / costs
        return np.sqrt(np.maximum(recent_variances, np.append(0, variances_at_bound)))
