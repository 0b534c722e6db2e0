"""Select the policy to return, from the training samples alone.

The parameters between two iterations are scored with the lower of those iterations' value
estimates, so that one high outlier cannot make them the best. Under constraints the result is a
mixture: see `constraints.mixtures`.
"""

from dataclasses import replace

import jax
import numpy as np

from occupax.algorithms.scales import compute_rounding_error
from occupax.pytrees import Array, PyTree, pytree
from occupax.task import Task
from occupax.training.constraints.mixtures import IterateHistory
from occupax.training.iteration_statistics import IterationStatistics

# A drop is a collapse if it exceeds this many standard errors and this fraction of the improvement.
_COLLAPSE_STANDARD_ERRORS = 4.0
_COLLAPSE_IMPROVEMENT_FRACTION = 0.05
# The minimum number of iterations from which the noise of their values is estimated.
_MIN_ITERATIONS_FOR_NOISE = 10


@pytree
class BestPolicyTracker:
    """The best and the latest parameters, with the episode counts at which they were reached."""

    best_params: PyTree
    best_value: float
    best_episodes: int
    latest_params: PyTree
    latest_episodes: int
    values: Array
    """The value estimate of each iteration."""
    steps: Array
    """The step count of each iteration."""
    iterate_history: IterateHistory
    """Kept only under constraints."""

    @classmethod
    def init(cls, task: Task, params: PyTree) -> "BestPolicyTracker":
        return cls(
            best_params=params,
            best_value=-np.inf,
            best_episodes=0,
            latest_params=params,
            latest_episodes=0,
            values=np.zeros(0),
            steps=np.zeros(0),
            iterate_history=IterateHistory.init(task),
        )

    def update(
        self,
        task: Task,
        params: PyTree,
        statistics: IterationStatistics,
        value: float,
        episode_count: int,
    ) -> "BestPolicyTracker":
        """Record an iteration that estimated `value` and ended with `params`."""
        is_partial = len(self.steps) and statistics.step_count < self.steps[-1] / 2
        if is_partial and statistics.finished_count < 4:
            return self  # The last iteration of a budget may have too few samples.
        if task.goal.constraints and _is_nan_free(params):
            self = replace(
                self, iterate_history=self.iterate_history.update(task, params, statistics)
            )
        score = min([value, *self.values[-1:]])
        if score > self.best_value and _is_nan_free(self.latest_params):
            self = replace(
                self,
                best_params=self.latest_params,
                best_value=score,
                best_episodes=self.latest_episodes,
            )
        return replace(
            self,
            latest_params=params,
            latest_episodes=episode_count,
            values=np.append(self.values, value),
            steps=np.append(self.steps, statistics.step_count),
        )

    def select_policy(
        self, task: Task, final_params: PyTree
    ) -> tuple[PyTree, Array | None, tuple[str, ...]]:
        """Return the parameters, the mixture weights if they are stacked, and any notes."""
        fallback_note = f"The policy from episode {self.best_episodes:,} is returned instead."
        if len(self.iterate_history.rollout_counts) > 2:
            params = final_params if _is_nan_free(final_params) else self.best_params
            return self.iterate_history.select_policy(task, params)
        if not _is_nan_free(final_params):
            return self.best_params, None, (f"The parameters became NaN. {fallback_note}",)
        if len(self.values) < _MIN_ITERATIONS_FOR_NOISE:
            return final_params, None, ()
        # Consecutive differences estimate the noise. The largest may be the collapse itself.
        differences = np.sort(np.abs(np.diff(self.values)))
        standard_error = np.sqrt(np.mean(differences[: -1 - len(differences) // 25] ** 2))
        drop = self.best_value - self.values[-1]
        improvement = self.best_value - self.values[0]
        rounding_error = compute_rounding_error(self.best_value)
        threshold = max(
            _COLLAPSE_STANDARD_ERRORS * standard_error,
            _COLLAPSE_IMPROVEMENT_FRACTION * improvement,
            rounding_error,
        )
        if drop <= threshold:
            return final_params, None, ()
        note = (
            f"Training collapsed: the estimated value fell from {self.best_value:.4g} to "
            f"{self.values[-1]:.4g}. {fallback_note}"
        )
        return self.best_params, None, (note,)


def _is_nan_free(params: PyTree) -> bool:
    return not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(params))
