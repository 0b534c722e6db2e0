"""A test of the Markov property: whether the observation is the whole state.

A step's residual is its temporal-difference target minus the mean target of its state-action pair.
Under the Markov property it has mean zero given any history, so for every pair the later residuals
of the rollouts that took it must cancel. If they do not, that pair changed hidden state that
affects the value, and a plan on the empirical model would be wrong.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from occupax import estimators
from occupax.core.trajectory import Step
from occupax.pytrees import Array
from occupax.task import Task
from occupax.utilities.objective import FeatureExpectations

# Without hidden state, the maximum of thousands of z-scores stays below this in repeated tests.
_Z_SCORE_THRESHOLD = 5.5
_MAX_DISCOUNT = 0.98
_CHUNK_SIZE = 1_024

_compute_gradient = jax.jit(Task.slope)
_compute_rewards = jax.jit(estimators.compute_transition_rewards)


def detect_hidden_state(
    task: Task, expectations: FeatureExpectations, steps: Step, is_last: Array
) -> bool:
    """Return whether `steps` show hidden state that matters to the objective or to a constraint.

    Args:
        task: The objective and the constraints.
        expectations: The feature expectations at which their pseudo-rewards are computed.
        steps: NumPy steps on a finite space.
        is_last: Whether each step is the last of its rollout.
    """
    observations = np.stack([steps.observation, steps.next_observation])
    states, (state, next_state) = np.unique(observations, return_inverse=True)
    pair = steps.action.astype(np.int64) * len(states) + state
    next_state = np.where(steps.terminated, -1, next_state)
    # An offset in the reward matters only through the length of an episode.
    is_offset_free = task.criterion.after_end == "restart" or not steps.terminated.any()
    for reward in _compute_pseudo_rewards(task, expectations, steps):
        centered = reward - np.median(reward) if is_offset_free else reward
        statistic = _compute_statistic(
            pair, state, next_state, centered, is_last, task.criterion.discount
        )
        if statistic > _Z_SCORE_THRESHOLD:
            return True
    return False


def _compute_pseudo_rewards(
    task: Task, expectations: FeatureExpectations, steps: Step
) -> Iterator[Array]:
    """Yield the objective's pseudo-rewards, then each constraint's: their units are unrelated."""
    gradient = _compute_gradient(
        replace(task, lagrange_multipliers=np.ones(len(task.goal.constraints))), expectations
    )
    # Under a horizon the absorbing mass shrinks with the time, which is no hidden state.
    steps = replace(steps, time=np.zeros_like(steps.time))
    step_count = len(steps.time)
    rows = np.minimum(np.arange(math.ceil(step_count / _CHUNK_SIZE) * _CHUNK_SIZE), step_count - 1)
    chunks = [steps[chunk] for chunk in rows.reshape(-1, _CHUNK_SIZE)]
    for term_indices in task.goal.split_expectations(tuple(range(len(gradient)))):
        masked_gradient = tuple(
            np.asarray(term_gradient) * (index in term_indices)
            for index, term_gradient in enumerate(gradient)
        )
        rewards = [_compute_rewards(task, masked_gradient, chunk) for chunk in chunks]
        yield np.concatenate(rewards, dtype=float)[:step_count]


def _compute_statistic(
    pair: Array, state: Array, next_state: Array, reward: Array, is_last: Array, discount: float
) -> float:
    """Return the maximum z-score over pairs. `next_state` is -1 after termination."""
    discount = min(discount, _MAX_DISCOUNT)
    pair = np.unique(pair, return_inverse=True)[1]
    values = _estimate_state_values(state, next_state, reward, discount)
    targets = reward + discount * values[next_state]
    pair_counts = np.bincount(pair)
    residual = targets - (np.bincount(pair, targets) / pair_counts)[pair]
    residual[np.abs(residual) < 1e-6 * np.abs(targets).max()] = 0
    variance = (np.bincount(pair, residual**2) / pair_counts)[pair]
    rollout_index = np.cumsum(is_last) - is_last
    z_scores = [0.0]
    # Zero decay has the most power for an effect on the next step, and a slow one for later steps.
    for decay in (0.0, discount):
        future_sums = _compute_future_sums(residual, is_last, decay)
        by_rollout = sparse.csr_array((future_sums, (pair, rollout_index)))
        # Either estimate of the variance alone is unreliable under rare, large residuals.
        expected_variance = np.bincount(pair, _compute_future_sums(variance, is_last, decay**2))
        std = np.sqrt(np.maximum((by_rollout**2).sum(axis=1), expected_variance))
        z_scores.append(np.max(np.abs(by_rollout.sum(axis=1)) / np.where(std > 0, std, 1)))
    return float(max(z_scores))


def _estimate_state_values(
    state: Array, next_state: Array, reward: Array, discount: float
) -> Array:
    """Return each state's value under the sampled actions, then a zero for termination."""
    size = max(state.max(), next_state.max()) + 2
    sample_weight = 1 / np.bincount(state)[state]
    chain = sparse.csr_array((discount * sample_weight, (state, next_state % size)), (size, size))
    mean_rewards = np.bincount(state, sample_weight * reward, size)
    values = np.zeros(size)
    # Any function of the state keeps the test valid, so an approximate solution suffices.
    for _ in range(100):
        values = mean_rewards + chain @ values
    return values


def _compute_future_sums(values: Array, is_last: Array, decay: float) -> Array:
    """Return Σₖ decayᵏ⁻¹ · the value k ≥ 1 steps later in the same rollout."""
    shift_matrix = sparse.diags_array(
        ~is_last[:-1] * 1.0, offsets=1, shape=(len(is_last),) * 2, format="csr"
    )
    if not decay:
        return shift_matrix @ values
    system = sparse.eye_array(len(is_last), format="csr") - decay * shift_matrix
    return linalg.spsolve_triangular(system, shift_matrix @ values, lower=False)
