"""Recovers stationary policies from a long-run average occupancy.

Normalising x in each state is not enough. x may divide its mass between recurrent classes that
such a policy never moves between, and it does not define the policy at the transient states.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.mdp.components import build_reaching_policy
from occupax.exact.mdp.undiscounted_iteration import compute_group_maxima
from occupax.exact.mdp.visitation import (
    REGULARIZING_DISCOUNT,
    compute_expected_visits,
    compute_long_run_visits,
)

if TYPE_CHECKING:
    from occupax.exact.mdp.average import AveragePolytope

# The mass of the circulation between classes. Less loses less value, but is worse conditioned.
_CIRCULATION_MASSES = (1e-7, 1e-8, 1e-9, 1e-10, 3e-7, 1e-6, 1e-5, 1e-4, 1e-3)
_PRUNED_MASSES = (1e-8, 1e-6)
_MAX_CYCLE_COUNT = 5


class StationaryPolicyExtractor:
    """In each end component, its policies either stay or exit, as most of x does."""

    def __init__(self, polytope: "AveragePolytope", x: FloatArray, fallback: FloatArray) -> None:
        self._polytope = polytope
        self._mdp = polytope.sparse_mdp
        self._fallback = fallback
        stay_mass, exit_mass = polytope.compute_component_masses(x)
        self._is_fractional = len(polytope.find_fractional_components(x)[0]) > 0
        self._is_staying = (stay_mass > exit_mass)[polytope.pair_component]
        self._stay_probability = self._is_staying * stay_mass[polytope.pair_component]
        self._frequencies = x * (self._is_staying & polytope.is_internal)
        exit_counts = x * (~self._is_staying & ~polytope.is_internal)
        self._transient_visits = self._compute_transient_visits(exit_counts)

    def extract_policies(self) -> Iterator[FloatArray]:
        """Yield policies that normalise x, and then policies that also connect its classes."""
        frequencies = self._frequencies
        ascending = np.sort(frequencies)
        # Numerical noise in x may lead a policy out of its class for ever, so it is pruned.
        thresholds = ascending[np.searchsorted(np.cumsum(ascending)[:-1], _PRUNED_MASSES)]
        min_frequency = frequencies.min(where=frequencies > 0, initial=thresholds[0])
        policies = []
        for threshold in np.unique([min_frequency, *thresholds]):
            policies.append(self._build_policy(frequencies * (frequencies >= threshold)))
            yield policies[-1]
        if self._is_fractional or not frequencies.any():
            return

        def compute_distance(other: FloatArray) -> float:
            return float(np.abs(other - frequencies).sum())

        # Rare transitions preserve the classes' masses only if each class is exactly balanced.
        balanced = min(map(self._compute_frequencies, policies), key=compute_distance)
        balanced = balanced if compute_distance(balanced) < 1e-3 else frequencies
        circulation = self._build_circulation(balanced)
        for mass in _CIRCULATION_MASSES if circulation.any() else _CIRCULATION_MASSES[:1]:
            yield self._build_policy(balanced + mass * circulation)

    def _build_policy(self, frequencies: FloatArray) -> FloatArray:
        mdp = self._mdp
        fallback = self._fallback
        is_recurrent = mdp.sum_by_state(frequencies) > 0
        if not is_recurrent[self._is_staying[mdp.pair_offsets[:-1]]].all():
            reaching_policy = build_reaching_policy(mdp, self._polytope.is_internal, is_recurrent)
            fallback = np.where(self._is_staying, reaching_policy, fallback)
        return mdp.normalize_to_policy(frequencies + self._transient_visits, fallback)

    def _compute_frequencies(self, policy: FloatArray) -> FloatArray:
        """Return the long-run frequencies of `policy`, started from the state distribution of x."""
        mdp = self._mdp
        durations = self._polytope.durations
        start = mdp.sum_by_state(self._frequencies) * durations
        chain = mdp.build_chain(policy)
        state_frequencies, _ = compute_long_run_visits(chain, start, durations, mdp.solver_hints)
        return np.asarray(start.sum() * state_frequencies[mdp.pair_state_index] * policy)

    def _build_circulation(self, frequencies: FloatArray) -> FloatArray:
        """Return a balanced flow that connects the classes: cycles, and if needed a random walk."""
        polytope = self._polytope
        min_mass = _CIRCULATION_MASSES[0]
        circulation = np.zeros(len(frequencies))
        for iteration in range(_MAX_CYCLE_COUNT):
            policy = self._build_policy(frequencies + min_mass * circulation)
            attained = polytope.compute_occupancy_vector(policy) * polytope.is_internal
            surplus = self._mdp.sum_by_state(attained - frequencies)
            deficit_state = int(surplus.argmin())
            is_connected = polytope.state_component == polytope.state_component[deficit_state]
            surplus_state = int(np.where(is_connected, surplus, -np.inf).argmax())
            if np.minimum(-surplus[deficit_state], surplus[surplus_state]) < 10 * min_mass:
                break
            cycle = self._compute_path_visits(surplus_state, deficit_state)
            cycle += self._compute_path_visits(deficit_state, surplus_state)
            circulation += cycle / cycle.sum()
            if iteration == _MAX_CYCLE_COUNT // 2:
                circulation += self._stay_probability * polytope.random_walk[1]
        return circulation

    def _compute_path_visits(self, source: int, target: int) -> FloatArray:
        """Return the expected visits to each pair of a shortest-path policy between two states."""
        mdp = self._mdp
        states = np.arange(mdp.state_count)
        is_target = states == target
        policy = build_reaching_policy(mdp, self._polytope.is_internal, is_target)
        continuation = REGULARIZING_DISCOUNT * ~is_target[:, None]
        chain = mdp.build_chain(policy).multiply(continuation).tocsr()
        chain.eliminate_zeros()
        visits = compute_expected_visits(chain, 1.0 * (states == source)) * ~is_target
        return np.asarray(visits[mdp.pair_state_index] * policy)

    def _compute_transient_visits(self, exit_counts: FloatArray) -> FloatArray:
        """Add visits to internal pairs that carry each component's inflow to `exit_counts`."""
        polytope = self._polytope
        mdp = self._mdp
        component = polytope.end_component_index
        state_index = polytope.internal_mdp.pair_state_index
        outflow = mdp.sum_by_state(exit_counts)[polytope.is_in_end_component]
        if not outflow.any():
            return exit_counts
        component_outflow = np.bincount(component, outflow)[component]
        inflow = (mdp.start + exit_counts @ mdp.transition)[polytope.is_in_end_component]
        inflow *= component_outflow / np.maximum(np.bincount(component, inflow)[component], 1e-300)
        solver, walk_frequencies = polytope.random_walk
        state_flow = solver.solve_visits(inflow - outflow, 1e-12)
        signed_flow = state_flow[state_index] * polytope.internal_mdp.uniform_policy
        # Adding a circulation changes no balance, and makes every entry positive.
        circulation = np.maximum(walk_frequencies[polytope.is_internal], 1e-300)
        pair_component = component[state_index]
        multiple = compute_group_maxima(pair_component, -signed_flow / circulation)[pair_component]
        visits = exit_counts.copy()
        visits[polytope.is_internal] = np.maximum(signed_flow + multiple * circulation, 0)
        visits[polytope.is_internal] += 1e-9 * component_outflow[state_index] * circulation
        return visits
