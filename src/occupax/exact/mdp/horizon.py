"""The finite-horizon occupancy polytope, with one stage for each time, and backward induction."""

from functools import cached_property

import numpy as np
from scipy import sparse

from occupax._support.errors import InputError
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import MAX_PAIR_COUNT
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.mdp.polytope import BalanceEquations, OccupancyPolytope, PlanningResult
from occupax.exact.mdp.sparse_mdp import SparseMDP
from occupax.exact.mdp.stopping_criteria import ROUNDOFF, StoppingCriteria


class HorizonPolytope(OccupancyPolytope):
    def __init__(self, model: TabularMDP, criterion: Criterion) -> None:
        assert criterion.horizon is not None
        self._stage_count = criterion.horizon
        pair_count = model.has_outcomes.size
        if self._stage_count * pair_count > MAX_PAIR_COUNT:
            raise InputError(
                f"A policy for horizon={self._stage_count} on {pair_count:,} state-action pairs "
                f"exceeds the maximum of {MAX_PAIR_COUNT:,} entries. Pass a shorter horizon, or "
                "discount= or average=True in its place."
            )
        super().__init__(model, criterion, self._stage_count)

    def maximize_reward(
        self,
        reward: FloatArray,
        criteria: StoppingCriteria,
        warm_start: PlanningResult | None = None,
    ) -> PlanningResult:
        mdp = self.sparse_mdp
        stage_rewards = reward.reshape(self._stage_count, -1)
        policy = np.zeros(stage_rewards.shape)
        values = np.zeros(mdp.state_count)
        for time in reversed(range(self._stage_count)):
            q_values = stage_rewards[time] + mdp.transition @ values
            pairs = mdp.select_greedy_pairs(q_values)
            policy[time, pairs] = 1
            values = q_values[pairs]
            if self.has_restart_node:
                values[-1] = stage_rewards[time, -1] + mdp.start @ values
            values += ROUNDOFF * np.abs(values)
        return PlanningResult(policy.ravel(), float(mdp.start @ values), values)

    def compute_occupancy_vector(self, policy: FloatArray) -> FloatArray:
        mdp = self.sparse_mdp
        x = policy.reshape(self._stage_count, -1).copy()
        state_mass = mdp.start
        transposed = mdp.transition.T
        for stage in x:
            if self.has_restart_node:
                state_mass = state_mass + state_mass[-1] * mdp.start
            stage *= state_mass[mdp.pair_state_index]
            state_mass = transposed @ stage
            if self.has_restart_node:
                state_mass -= stage[-1] * mdp.start
        return np.maximum(x.ravel(), 0)

    @cached_property
    def equations(self) -> BalanceEquations:
        mdp = self.sparse_mdp
        stage_count = self._stage_count
        # The restart node's pair takes no time, so it leads to its own stage.
        durations = self.pad_restart_pair(np.ones(len(self.pair_indices)))[:, None]
        transition = sparse.kron(
            sparse.eye_array(stage_count, k=1), mdp.transition * durations, format="csr"
        )
        transition = transition + sparse.kron(
            sparse.eye_array(stage_count), mdp.transition * (1 - durations), format="csr"
        )
        transition.eliminate_zeros()
        stage_offsets = np.arange(stage_count)[:, None] * mdp.state_count
        pair_state_index = (stage_offsets + mdp.pair_state_index).ravel()
        start = np.append(mdp.start, np.zeros((stage_count - 1) * mdp.state_count))
        return BalanceEquations.from_mdp(SparseMDP(pair_state_index, transition, start))
