"""The occupancy polytope of the long-run average, on unichain and multichain models.

In the long run all time is spent in end components. For an internal pair, which stays in its
component, x is the long-run frequency. For any other pair, an exit, x is the expected number of
uses before the policy reaches the component in which it stays.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from occupax.core.criterion import Criterion
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.linalg.arrays import BoolArray, FloatArray, IndexArray, SparseMatrix
from occupax.exact.linalg.chain_solver import ChainSolver
from occupax.exact.mdp.components import build_reaching_policy, find_end_components
from occupax.exact.mdp.polytope import BalanceEquations, OccupancyPolytope, PlanningResult
from occupax.exact.mdp.sparse_mdp import SparseMDP
from occupax.exact.mdp.stationary_policy import StationaryPolicyExtractor
from occupax.exact.mdp.stopping_criteria import ROUNDOFF, StoppingCriteria
from occupax.exact.mdp.undiscounted_iteration import (
    compute_group_maxima,
    maximize_gain,
    maximize_total_reward,
)
from occupax.exact.mdp.visitation import (
    REGULARIZING_DISCOUNT,
    compute_expected_visits,
    compute_long_run_visits,
    compute_stationary_distribution,
)

MAX_MIXING_STEPS = 1e6
"""A policy that needs more steps to approach its long-run average is reported as slow to mix."""


class AveragePolytope(OccupancyPolytope):
    """The states are partitioned into components: maximal end components, and single states.

    Attributes:
        state_component: The component of each state.
        pair_component: The component of each pair.
        is_internal: Whether each pair stays inside its end component.
        durations: The time that a visit to each state takes: 1, or 0 at the restart node.
        internal_mdp: The sub-MDP of the internal pairs.
        is_in_end_component: Whether each state belongs to `internal_mdp`.
        end_component_index: For each state of `internal_mdp`, its index among the end components.
    """

    def __init__(self, model: TabularMDP, criterion: Criterion) -> None:
        super().__init__(model, criterion)
        mdp = self.sparse_mdp
        self.state_component, self.is_internal = find_end_components(mdp, np.ones(self.size, bool))
        self.pair_component = self.state_component[mdp.pair_state_index]
        self._decision_weights = self.is_internal
        self._component_count = int(self.state_component.max()) + 1
        self.durations = np.ones(mdp.state_count)
        self.durations[-1] = not self.has_restart_node
        self.internal_mdp, self.is_in_end_component = mdp.restrict_to_pairs(self.is_internal)
        self._end_components, self.end_component_index = np.unique(
            self.state_component[self.is_in_end_component], return_inverse=True
        )
        self._is_enabled = np.ones(self.size, bool)
        """False for the pairs that `fix_components` has excluded."""

    @cached_property
    def _exits(self) -> IndexArray:
        return np.flatnonzero(self._is_enabled & ~self.is_internal)

    @cached_property
    def _is_variable(self) -> BoolArray:
        """The enabled pairs of the reachable states."""
        mdp = self.sparse_mdp
        is_reachable = mdp.find_reachable_states(self._is_enabled | self.is_internal)
        return self._is_enabled & is_reachable[mdp.pair_state_index]

    @cached_property
    def _quotient(self) -> tuple[SparseMDP, IndexArray]:
        """The MDP over components, whose actions are the exits and staying in an end component.

        With it, the index of each of its pairs in `_exits` followed by `_end_components`.
        """
        mdp = self.sparse_mdp
        aggregation = self._build_membership_matrix(self.state_component).T
        stay_rows = sparse.csr_array((len(self._end_components), self._component_count))
        transition = sparse.vstack([mdp.transition[self._exits] @ aggregation, stay_rows], "csr")
        component = np.concatenate([self.pair_component[self._exits], self._end_components])
        must_exit = np.isin(
            self._end_components, self.pair_component[self.is_internal & ~self._is_enabled]
        )
        order = np.argsort(component, kind="stable")
        order = order[~np.append(np.zeros(len(self._exits), bool), must_exit)[order]]
        return SparseMDP(component[order], transition[order], mdp.start @ aggregation), order

    def _build_membership_matrix(self, component: IndexArray) -> SparseMatrix:
        arrays = np.ones(len(component)), (component, np.arange(len(component)))
        return sparse.csr_array(arrays, shape=(self._component_count, len(component)))

    @cached_property
    def _max_exit_count(self) -> float:
        """An upper bound on the expected number of steps in the quotient MDP."""
        quotient, _ = self._quotient
        _, step_counts, residual = maximize_total_reward(quotient, np.ones(quotient.pair_count))
        return float(quotient.start @ step_counts / (1 - residual)) if residual < 0.5 else np.inf

    def _solve_quotient(self, reward: FloatArray, bias: FloatArray) -> tuple[IndexArray, float]:
        """Return the optimal exits and a bound on reward · x, for any `bias` on `internal_mdp`."""
        mdp = self.internal_mdp
        state_index = mdp.pair_state_index
        if self.has_restart_node and self.is_in_end_component[-1]:
            bias = np.append(bias[:-1], mdp.transition[[-1]] @ bias)
        pair_gains = reward[self.is_internal] + mdp.transition @ bias - bias[state_index]
        pair_gains += ROUNDOFF * (np.abs(bias[state_index]) + np.abs(pair_gains))
        is_timed = self.durations[self.is_in_end_component][state_index] > 0
        gain_bounds = compute_group_maxima(
            self.end_component_index[state_index[is_timed]], pair_gains[is_timed]
        )
        if len(gain_bounds) == 1:
            return self._exits[:0], float(gain_bounds[0])
        quotient, order = self._quotient
        quotient_reward = np.concatenate([np.zeros(len(self._exits)), gain_bounds])[order]
        pairs, values, residual = maximize_total_reward(quotient, quotient_reward)
        actions = order[pairs]
        exits = self._exits[actions[actions < len(self._exits)]]
        bound = float(quotient.start @ values) + (residual and residual * self._max_exit_count)
        return exits, min(bound, float(gain_bounds.max()))

    def maximize_reward(
        self,
        reward: FloatArray,
        criteria: StoppingCriteria,
        warm_start: PlanningResult | None = None,
    ) -> PlanningResult:
        mdp = self.sparse_mdp
        pairs, bias = maximize_gain(
            self.internal_mdp,
            self.end_component_index,
            reward[self.is_internal],
            self.durations[self.is_in_end_component],
            np.zeros(self.internal_mdp.state_count) if warm_start is None else warm_start.values,
            criteria,
        )
        exits, bound = self._solve_quotient(reward, bias)
        policy = mdp.build_deterministic_policy(np.flatnonzero(self.is_internal)[pairs])
        if len(self._end_components) == 1:
            # Every policy reaches that component, so the transient rewards break the tie.
            greedy_policy = mdp.build_deterministic_policy(mdp.select_greedy_pairs(reward))
            return PlanningResult(mdp.normalize_to_policy(policy, greedy_policy), bound, bias)
        return PlanningResult(self._route_to_exits(policy, exits), bound, bias)

    def _route_to_exits(self, policy: FloatArray, exits: IndexArray) -> FloatArray:
        """Change `policy` in each component that has one of `exits`, to reach and take that."""
        mdp = self.sparse_mdp
        exit_policy = mdp.build_deterministic_policy(exits)
        is_exit_state = mdp.sum_by_state(exit_policy) > 0
        if not is_exit_state.any():
            return policy
        has_exit = np.bincount(self.state_component, is_exit_state)[self.pair_component] > 0
        reaching_policy = build_reaching_policy(mdp, self.is_internal, is_exit_state)
        return np.where(has_exit, mdp.normalize_to_policy(exit_policy, reaching_policy), policy)

    def compute_occupancy_vector(self, policy: FloatArray) -> FloatArray:
        mdp = self.sparse_mdp
        frequencies, transient_visits = compute_long_run_visits(
            mdp.build_chain(policy), mdp.start, self.durations, mdp.solver_hints
        )
        states = mdp.pair_state_index
        return np.where(self.is_internal, frequencies[states], transient_visits[states]) * policy

    def compute_component_masses(self, x: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return, for each component, the probability of staying and the expected exit count."""
        stay_mass = np.bincount(self.pair_component, x * self.is_internal)
        exit_mass = np.bincount(self.pair_component, x * ~self.is_internal)
        return stay_mass.astype(float), exit_mass.astype(float)

    def extract_policies(self, x: FloatArray, fallback: FloatArray) -> Iterator[FloatArray]:
        return StationaryPolicyExtractor(self, x, fallback).extract_policies()

    def find_fractional_components(self, x: FloatArray) -> tuple[IndexArray, BoolArray]:
        """Find the components that `x` both stays in and exits, which no stationary policy can.

        Returns:
            Those components, the most fractional first, and whether `x` mostly stays in each.
        """
        stay_mass, exit_mass = self.compute_component_masses(x)
        fractionality = np.minimum(stay_mass, exit_mass)
        components = np.argsort(-fractionality)[: np.count_nonzero(fractionality > 1e-6)]
        return components, (stay_mass > exit_mass)[components]

    def fix_components(self, components: IndexArray, must_stay: BoolArray) -> "AveragePolytope":
        """Return the face that never exits `components` where `must_stay`, and else never stays."""
        face = AveragePolytope(self.model, self.criterion)
        is_exiting = np.isin(self.pair_component, components[~must_stay])
        is_staying = np.isin(self.pair_component, components[must_stay])
        face._is_enabled = self._is_enabled & ~np.where(self.is_internal, is_exiting, is_staying)
        return face

    def is_slow_mixing(self, policy: FloatArray, x: FloatArray) -> bool:
        mdp = self.sparse_mdp
        chain = mdp.build_chain(policy) * (1 - 1 / MAX_MIXING_STEPS)
        distribution = (
            compute_expected_visits(chain, mdp.start, mdp.solver_hints) / MAX_MIXING_STEPS
        )
        return bool(np.abs(distribution - mdp.sum_by_state(x * self.is_internal)).sum() > 0.2)

    @cached_property
    def random_walk(self) -> tuple[ChainSolver, FloatArray]:
        """The uniform policy on `internal_mdp`: its solver, and x with mass 1 in each component."""
        mdp = self.internal_mdp
        chain = mdp.build_chain(mdp.uniform_policy)
        solver = ChainSolver(chain * REGULARIZING_DISCOUNT)
        distribution = compute_stationary_distribution(
            solver, chain, np.ones(mdp.state_count), self.end_component_index
        )
        x = np.zeros(self.size)
        x[self.is_internal] = distribution[mdp.pair_state_index] * mdp.uniform_policy
        return solver, x

    @cached_property
    def _has_equation(self) -> BoolArray:
        """The states with a balance equation. That of a component's first state is redundant."""
        is_internal_variable = self._is_variable & self.is_internal
        has_equation = self.sparse_mdp.sum_by_state(is_internal_variable.astype(float)) > 0
        has_equation[np.unique(self.state_component, return_index=True)[1]] = False
        return has_equation

    @cached_property
    def equations(self) -> BalanceEquations:
        mdp = self.sparse_mdp
        variables = np.flatnonzero(self._is_variable)
        components = np.unique(self.pair_component[variables])
        balance = mdp.balance_matrix
        aggregation = self._build_membership_matrix(self.state_component)
        pair_durations = self.is_internal * self.durations[mdp.pair_state_index]
        stay_mass = self._build_membership_matrix(self.pair_component) * pair_durations
        net_exits = aggregation @ (balance * ~self.is_internal)
        component_rows = (net_exits + stay_mass).tocsr()[components]
        state_rows = (balance * self.is_internal).tocsr()[self._has_equation]
        matrix = sparse.vstack([state_rows, component_rows], "csr")[:, variables]
        matrix.eliminate_zeros()
        rhs = np.append(np.zeros(state_rows.shape[0]), (aggregation @ mdp.start)[components])
        return BalanceEquations(variables, mdp.pair_state_index[variables], matrix, rhs)

    def compute_dual_bound(self, reward: FloatArray, duals: FloatArray) -> float:
        bias = np.zeros(self.sparse_mdp.state_count)
        bias[self._has_equation] = duals[: self._has_equation.sum()]
        # Unreachable pairs must not raise the bound.
        reward = np.where(self._is_variable, reward, reward[self._is_variable].min())
        return self._solve_quotient(reward, bias[self.is_in_end_component])[1]
