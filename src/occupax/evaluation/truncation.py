"""Correct for truncation, by continuing each truncated rollout from similar sampled steps.

A rollout that is truncated at observation o continues, with equal probability, from each sampled
step at o: to the end of that step's rollout, and on again if that rollout was truncated too. This
needs no model and no further samples, only new weights on the existing steps.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import solve_banded
from scipy.sparse import linalg
from scipy.spatial import KDTree

from occupax.core.criterion import Criterion
from occupax.core.trajectory import Trajectory
from occupax.pytrees import Array

_NEIGHBOR_COUNT = 8
# A long-run average is taken over the steps reached after this many continuations.
_CONTINUATION_COUNT = 16
# The weight of a rollout's own last step, which it repeats if no other step matches.
_SELF_LOOP_WEIGHT = 1e-12


class TruncationCorrection:
    """Reweights steps. A *truncation state* is an observation where a rollout was truncated."""

    def __init__(self, trajectory: Trajectory, is_truncated: Array, criterion: Criterion) -> None:
        self._trajectory = trajectory
        self._criterion = criterion
        self._truncated_rollouts = np.flatnonzero(is_truncated)
        self._state_indices, matches = _match_truncation_states(
            trajectory, self._truncated_rollouts
        )
        episode_ends = trajectory.episode_ends
        episode_index = trajectory.episode_index
        step_indices = np.arange(trajectory.capacity)
        self_loop_weights = np.full(len(self._truncated_rollouts), _SELF_LOOP_WEIGHT)
        self_loops = (
            self_loop_weights,
            (self._state_indices, episode_ends[self._truncated_rollouts]),
        )
        self._matches = matches + sparse.csr_array(self_loops, matches.shape)
        final_states = np.zeros(len(episode_ends), int)
        final_states[self._truncated_rollouts] = self._state_indices
        exit_discounts = (
            criterion.discount ** (episode_ends[episode_index] + 1.0 - step_indices)
            * is_truncated[episode_index]
        )
        self._exit_matrix = sparse.csr_array(
            (exit_discounts, (step_indices, final_states[episode_index])), matches.shape[::-1]
        )
        # Mass that enters at a step flows along its rollout, discounted at each step.
        self._banded_flow_matrix = np.stack(
            [np.ones(len(step_indices)), -criterion.discount * ~trajectory.is_last]
        )

    def compute_weights(
        self, is_included: Array, step_scales: Array, truncation_scales: Array
    ) -> tuple[Array, float]:
        """Return each step's weight, and the mass at truncation states with no matching step.

        Both are totals over rollouts.

        Args:
            is_included: For each rollout, whether to treat it as sampled.
            step_scales: Multiplies each step's uncorrected weight.
            truncation_scales: Multiplies the mass after each rollout's truncation.
        """
        trajectory = self._trajectory
        criterion = self._criterion
        time = trajectory.steps.time
        is_step_included = is_included[trajectory.episode_index]
        match_counts = self._matches @ is_step_included
        normalizer = sparse.diags_array(1 / np.maximum(match_counts, _SELF_LOOP_WEIGHT))
        entry_probabilities = normalizer @ self._matches * is_step_included
        state_transitions = (entry_probabilities @ self._exit_matrix).T
        lengths = time[trajectory.episode_ends] + 1.0
        truncated_mass = is_included * truncation_scales * criterion.discount**lengths
        state_mass = np.bincount(
            self._state_indices, truncated_mass[self._truncated_rollouts], len(match_counts)
        )
        if criterion.average:
            for _ in range(_CONTINUATION_COUNT):
                state_mass = state_transitions @ state_mass
        else:
            system = (sparse.eye_array(len(match_counts)) - state_transitions).tocsc()
            state_mass = np.atleast_1d(linalg.spsolve(system, state_mass))
        added_weights = solve_banded(
            (1, 0), self._banded_flow_matrix, state_mass @ entry_probabilities
        )
        unmatched_mass = state_mass[match_counts < 0.5].sum()
        if criterion.average:
            scale = is_included.sum() / (added_weights.sum() or 1)
            return added_weights * scale, unmatched_mass * scale
        base_weights = is_step_included * step_scales * criterion.compute_step_weight(time)
        return base_weights + added_weights, unmatched_mass


def _match_truncation_states(
    trajectory: Trajectory, rollout_indices: Array
) -> tuple[Array, sparse.csr_array]:
    """Return each rollout's truncation state, and the (states, steps) matrix of matching steps."""
    steps = trajectory.steps
    observations = steps.observation
    last_steps = steps[trajectory.episode_ends[rollout_indices]]
    # A truncation that coincides with a restart continues from an initial observation.
    initial_observations = observations[trajectory.episode_starts[rollout_indices]]
    queries = np.where(
        last_steps.terminated, initial_observations.T, last_steps.next_observation.T
    ).T
    if observations.ndim == 1:
        states, state_indices = np.unique(queries, return_inverse=True)
        step_indices = np.flatnonzero(np.isin(observations, states))
        match_states = np.searchsorted(states, observations[step_indices])
    else:
        is_varying = observations.max(axis=0) > observations.min(axis=0)
        scale = np.where(is_varying, observations.std(axis=0, dtype=float), np.inf)
        neighbor_count = min(_NEIGHBOR_COUNT, len(observations))
        tree = KDTree(observations / scale, balanced_tree=False)
        step_indices = tree.query(queries / scale, neighbor_count)[1].ravel()
        state_indices = np.arange(len(rollout_indices))
        match_states = np.repeat(state_indices, neighbor_count)
    shape = (state_indices.max() + 1, len(observations))
    return state_indices, sparse.csr_array(
        (np.ones(len(match_states)), (match_states, step_indices)), shape
    )
