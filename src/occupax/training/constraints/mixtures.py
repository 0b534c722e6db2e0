"""Mix the iterates of a constrained run into a policy that satisfies the constraints.

No single iterate of a primal-dual method need be feasible. But z is linear in a mixture's weights,
so the samples from each interval of the run estimate the utility and the constraint values of any
mixture of those intervals.
"""

from dataclasses import replace

import jax
import numpy as np

from occupax.policies.table import normalize_rows, to_logits, to_probabilities
from occupax.pytrees import Array, PyTree, pytree
from occupax.task import Task
from occupax.training.constraints.history import ConstraintHistory, estimate_feature_expectations
from occupax.training.constraints.mixture_optimizer import MixtureOptimizer
from occupax.training.iteration_statistics import IterationStatistics
from occupax.utilities.objective import FeatureExpectations

_MAX_INTERVALS = 40
# Intervals are grouped into at most this many blocks, since more weights would overfit the noise.
_MAX_BLOCKS = 10


@pytree
class IterateHistory:
    """Statistics of consecutive intervals of a run, along the first axis of every array."""

    rollout_counts: Array
    feature_sums: FeatureExpectations
    """Σ z over each interval's rollouts."""
    visits: Array
    """Each interval's discounted state-action counts, if the policy is a table."""
    params: PyTree
    """Otherwise, the parameters of one iterate in each interval."""
    constraint_history: ConstraintHistory

    @classmethod
    def init(cls, task: Task) -> "IterateHistory":
        return cls(np.zeros(0), (), np.zeros(0), None, ConstraintHistory.init(task))

    def update(
        self, task: Task, params: PyTree, statistics: IterationStatistics
    ) -> "IterateHistory":
        rollout_count = float(statistics.finished_count)
        feature_sums = tuple(
            rollout_count * z for z in estimate_feature_expectations(task, statistics)
        )
        row = (
            rollout_count,
            feature_sums,
            statistics.visits,
            None if statistics.visits.size else params,
        )
        columns = jax.tree.map(lambda leaf: np.asarray(leaf)[None], row)
        if len(self.rollout_counts):
            previous_columns = (self.rollout_counts, self.feature_sums, self.visits, self.params)
            columns = jax.tree.map(
                lambda *leaves: np.concatenate(leaves), previous_columns, columns
            )
        rollout_counts, feature_sums, visits, params = columns
        history = self.constraint_history.update(task, statistics)
        extended = IterateHistory(rollout_counts, feature_sums, visits, params, history)
        return (
            extended
            if len(rollout_counts) <= _MAX_INTERVALS
            else extended._merge_shortest_intervals()
        )

    def _merge_shortest_intervals(self) -> "IterateHistory":
        """Merge the two adjacent intervals that have the fewest rollouts."""
        merged_index = 1 + np.argmin(self.rollout_counts[1:] + self.rollout_counts[:-1])
        starts = np.delete(np.arange(len(self.rollout_counts)), merged_index)
        rollout_counts, feature_sums, visits = jax.tree.map(
            lambda column: np.add.reduceat(column, starts),
            (self.rollout_counts, self.feature_sums, self.visits),
        )
        params = jax.tree.map(lambda column: column[starts], self.params)
        return replace(
            self,
            rollout_counts=rollout_counts,
            feature_sums=feature_sums,
            visits=visits,
            params=params,
        )

    def select_policy(
        self, task: Task, final_params: PyTree
    ) -> tuple[PyTree, Array | None, tuple[str, ...]]:
        """Return the parameters, the mixture weights if they are stacked, and any notes."""
        interval_count = len(self.rollout_counts)
        block_indices = (
            np.arange(interval_count) * min(_MAX_BLOCKS, interval_count) // interval_count
        )
        starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
        rollout_counts = np.add.reduceat(self.rollout_counts, starts)
        means = tuple(
            np.add.reduceat(z, starts) / rollout_counts[:, None] for z in self.feature_sums
        )
        optimizer = MixtureOptimizer(
            task.goal, means, self._compute_block_variances(rollout_counts)
        )
        weights = optimizer.optimize_weights()
        if self._is_final_policy_sufficient(optimizer, weights):
            return final_params, None, ()
        notes = _build_violation_notes(optimizer, weights)
        rollout_weights = (weights / rollout_counts)[block_indices]
        if self.visits.size:
            visits = np.tensordot(rollout_weights, self.visits, 1)
            return _build_table_logits(visits, final_params, rollout_weights.max()), None, notes
        member_indices = np.flatnonzero(rollout_weights)
        if len(member_indices) == 1:
            return jax.tree.map(lambda column: column[member_indices[0]], self.params), None, notes
        member_weights = (rollout_weights * self.rollout_counts)[member_indices]
        return (
            jax.tree.map(lambda column: column[member_indices], self.params),
            member_weights,
            notes,
        )

    def _compute_block_variances(self, rollout_counts: Array) -> Array:
        """Return the variance of each block's estimates, with the run's variance as a minimum."""
        history = self.constraint_history
        starts = np.searchsorted(
            np.cumsum(history.rollout_counts), np.cumsum(rollout_counts) - rollout_counts, "right"
        )
        variance_sums = np.add.reduceat(history.variances * history.rollout_counts[:, None], starts)
        variances = np.maximum(
            variance_sums / rollout_counts[:, None], history.standard_deviations**2
        )
        return variances / rollout_counts[:, None]

    def _is_final_policy_sufficient(self, optimizer: MixtureOptimizer, weights: Array) -> bool:
        """Whether the final policy is feasible with a margin, and as good as the mixture."""
        final_weights = np.eye(len(weights))[-1]
        estimates = self.constraint_history.estimates
        recent_violations = estimates[-max(2, len(estimates) // _MAX_BLOCKS) :, 1:]
        violation_bounds = optimizer.compute_confidence_bounds(final_weights)[0][1:]
        padded_violations = recent_violations.max(axis=0) + np.ptp(recent_violations, axis=0) / 2
        if not ((violation_bounds <= 0).all() and (padded_violations <= 0).all()):
            return False
        tolerance = 2 * np.sqrt(optimizer.variances[-1, 0])
        final_value = optimizer.evaluate_mixture(final_weights)[0][0]
        return bool(final_value + tolerance >= optimizer.evaluate_mixture(weights)[0][0])


def _build_table_logits(visits: Array, final_params: Array, visit_weight: float) -> Array:
    """Return the logits of the policy with these `visits`; `final_params` where there are none."""
    return to_logits(normalize_rows(visits + 0.01 * visit_weight * to_probabilities(final_params)))


def _build_violation_notes(optimizer: MixtureOptimizer, weights: Array) -> tuple[str, ...]:
    violated_numbers = np.flatnonzero(optimizer.evaluate_mixture(weights)[0][1:] > 0) + 1
    if not violated_numbers.size:
        return ()
    has_one_constraint = len(optimizer.objective.constraints) == 1
    label = "" if has_one_constraint else f" number {' and '.join(map(str, violated_numbers))}"
    return (
        f"No policy or mixture of policies from this run met the constraint{label} in the training "
        "samples; the nearest is returned. Increase the budget, or relax the bound.",
    )
