"""A model over (time, state, accumulated return), on which the risk of the return is exact."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from occupax._support.errors import NoModelError
from occupax.core.criterion import Criterion
from occupax.core.trajectory import Step
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.mdp.occupancy import Occupancy
from occupax.pytrees import Array

MAX_ROWS = 2_000_000
# The fraction of a discounted problem's mass that lies after the last stage.
_TRUNCATED_MASS_EXACT = 1e-12
_TRUNCATED_MASS_ROUNDED = 1e-4
# A coarser grid would not resolve the tail of the return distribution.
_MIN_GRID_POINTS = 50


class TooManyReturnsError(NoModelError):
    """The accumulated return takes too many values to enumerate."""


class _Stage(NamedTuple):
    """The nodes of one time step, sorted by state and then by accumulated return."""

    state: Array
    accumulated_return: Array


class _Rows(NamedTuple):
    node: Array
    base_row: Array
    probability: Array
    reward: Array
    next_state: Array
    """A state of the base model, or -1 where the episode terminates."""

    def take_rows(self, rows: Array) -> "_Rows":
        return _Rows(*(column[rows] for column in self))


class UnrolledMDP(TabularMDP):
    """An acyclic model whose states are the nodes (time, state, accumulated return), so sorted.

    Features see the steps of `base_model`, with the time and the accumulated return filled in. If
    `is_rounded`, that return is rounded stochastically, without bias, to a grid. Without
    `tracks_return` it stays 0, so only the time is unrolled.

    Attributes:
        criterion: The criterion to solve this model under. The rows already include any restarts.
        return_resolution: The spacing of the grid, or 0 if the return is exact.
        times: The time of each node.
        base_state: The state of `base_model` at each node.
        accumulated_return: The accumulated return at each node.
    """

    def __init__(
        self,
        base_model: TabularMDP,
        criterion: Criterion,
        is_rounded: bool = False,
        *,
        tracks_return: bool = True,
    ) -> None:
        self.base_model = base_model
        self._has_restarts = criterion.after_end == "restart"
        self.criterion = replace(criterion, after_end="stop") if self._has_restarts else criterion
        reward = base_model.signals.get("reward")
        self._tracks_return = tracks_return and reward is not None and reward.ndim == 1
        self._state_offsets = np.searchsorted(
            base_model.state, np.arange(len(base_model.states) + 1)
        )
        truncated_mass = _TRUNCATED_MASS_ROUNDED if is_rounded else _TRUNCATED_MASS_EXACT
        self._stage_count = criterion.compute_rollout_length(truncated_mass)
        self._return_ranges: list[tuple[Array, Array]] = []
        self.return_resolution = self._choose_resolution() if is_rounded else 0.0
        stages, stage_rows, next_nodes = zip(*self._iterate_stages(), strict=True)
        node_counts = [len(stage.state) for stage in stages]
        rows = _Rows(*map(np.concatenate, zip(*stage_rows, strict=True)))
        self.times = np.repeat(np.arange(len(stages), dtype=np.int32), node_counts)
        self.base_state, self.accumulated_return = map(np.concatenate, zip(*stages, strict=True))
        self._base_row = rows.base_row
        start = np.zeros(sum(node_counts))
        start[: node_counts[0]] = base_model.start[stages[0].state]
        signals = {name: column[rows.base_row] for name, column in base_model.signals.items()}
        if self._tracks_return:
            signals["reward"] = rows.reward
        super().__init__(
            range(sum(node_counts)),
            base_model.actions.names,
            state=rows.node,
            action=base_model.action[rows.base_row],
            next_state=np.concatenate(next_nodes),
            probability=rows.probability,
            start=start,
            terminated=rows.next_state < 0,
            signals=signals,
            name=base_model.name,
        )

    def _iterate_stages(self) -> Iterator[tuple[_Stage, _Rows, Array]]:
        """Yield each stage, its rows, and the node that each row leads to."""
        start_states = np.flatnonzero(self.base_model.start)
        stage = _Stage(start_states, np.zeros(len(start_states)))
        node_offset = 0
        capacity = MAX_ROWS
        for time in range(self._stage_count):
            rows = self._build_rows(stage.state, time, capacity)
            weight = float(self.criterion.compute_step_weight(np.float64(time)))
            if self.return_resolution:
                rows = self._round_rewards(rows, stage.accumulated_return, time, weight)
            is_continuing = rows.next_state >= 0
            next_return = stage.accumulated_return[rows.node] + weight * rows.reward
            next_stage, node_index = _deduplicate_nodes(
                rows.next_state[is_continuing], next_return[is_continuing]
            )
            next_node = np.zeros(len(is_continuing), int)
            next_node[is_continuing] = node_offset + len(stage.state) + node_index
            yield stage, rows._replace(node=rows.node + node_offset), next_node
            if not is_continuing.any():
                return
            node_offset += len(stage.state)
            capacity -= len(is_continuing)
            stage = next_stage

    def _build_rows(self, states: Array, time: int, capacity: float) -> _Rows:
        """Return the outcomes of `states` at `time`. `_Rows.node` is an index into `states`."""
        model = self.base_model
        row_counts = np.diff(self._state_offsets)[states]
        self._validate_row_count(int(row_counts.sum()), capacity)
        node, row_in_state = _expand_counts(row_counts)
        base_row = self._state_offsets[states][node] + row_in_state
        terminated = model.terminated[base_row]
        is_last_stage = time == self._stage_count - 1
        next_state = np.where(terminated | is_last_stage, -1, model.next_state[base_row])
        reward = model.signals["reward"][base_row] if self._tracks_return else np.zeros(len(node))
        rows = _Rows(node, base_row, model.probability[base_row], reward, next_state)
        if not self._has_restarts or is_last_stage:
            return rows
        start_states = np.flatnonzero(model.start)
        self._validate_row_count(len(node) + terminated.sum() * (len(start_states) - 1), capacity)
        row, start_index = _expand_counts(np.where(terminated, len(start_states), 1))
        rows = rows.take_rows(row)
        terminated = terminated[row]
        restart_state = start_states[start_index]
        return rows._replace(
            probability=rows.probability * np.where(terminated, model.start[restart_state], 1),
            next_state=np.where(terminated, restart_state, rows.next_state),
        )

    def _validate_row_count(self, row_count: float, capacity: float) -> None:
        if row_count > capacity:
            axes = "time, state and accumulated return" if self._tracks_return else "time and state"
            raise TooManyReturnsError(
                f"This utility requires a model over {axes}, which for {self.base_model.name} "
                f"exceeds the maximum of {MAX_ROWS:,} rows. Use a shorter horizon, a smaller "
                "discount, or learn."
            )

    def _choose_resolution(self) -> float:
        """Record each state's range of returns. Return the finest spacing within `MAX_ROWS`."""
        low = np.where(self.base_model.start > 0, 0, np.inf)
        high = -low
        row_count = 0
        total_range = 0.0
        max_range = 0.0
        for time in range(self._stage_count):
            states = np.flatnonzero(low <= high)
            rows = self._build_rows(states, time, MAX_ROWS / _MIN_GRID_POINTS - row_count)
            reward = self.criterion.compute_step_weight(np.float64(time)) * rows.reward
            min_return = low[states][rows.node] + reward
            max_return = high[states][rows.node] + reward
            row_count += len(reward)
            total_range += (max_return - min_return).sum()
            max_range = max(max_range, max_return.max(initial=0) - min_return.min(initial=0))
            # Terminating rows write to an extra last entry, which so bounds the final returns.
            low, high = np.full((2, len(self.base_model.states) + 1), [[np.inf], [-np.inf]])
            np.minimum.at(low, rows.next_state, min_return)
            np.maximum.at(high, rows.next_state, max_return)
            self._return_ranges.append((low, high))
            low = low[:-1]
            high = high[:-1]
        # Rounding splits each row in two, and adds up to three grid points at the ends of a range.
        return float(max(total_range / (MAX_ROWS / 4 - 3 * row_count), max_range / 4_000))

    def _round_rewards(
        self, rows: _Rows, accumulated_return: Array, time: int, weight: float
    ) -> _Rows:
        """Split each row in two, whose rewards lead to the adjacent grid points."""
        resolution = self.return_resolution
        low, high = (bound[rows.next_state] / resolution for bound in self._return_ranges[time])
        before = np.round(accumulated_return[rows.node] / resolution)
        after = np.clip(before + weight * rows.reward / resolution, np.floor(low), np.ceil(high))
        fraction = after - np.floor(after)
        probabilities = np.stack([1 - fraction, fraction], axis=1) * rows.probability[:, None]
        row, is_rounded_up = np.nonzero(probabilities)
        grid_steps = (np.floor(after) - before)[row] + is_rounded_up
        return rows.take_rows(row)._replace(
            probability=probabilities[row, is_rounded_up], reward=grid_steps * resolution / weight
        )

    def build_steps(self, *, next_masks: bool = False) -> Step:
        steps = self.base_model.build_steps(next_masks=next_masks)[self._base_row]
        return replace(
            steps,
            reward=self.signals["reward"] if self._tracks_return else steps.reward,
            time=self.times[self.state],
            earned=self.accumulated_return[self.state],
        )

    def compute_occupancy(self, table: Array) -> Occupancy:
        """Return λ of the policy `table`, of shape (nodes, actions), by one forward pass."""
        row_probability = table[self.state, self.action] * self.probability
        continuation = self.criterion.discount * row_probability * ~self.terminated
        visits = self.start.copy()
        time = self.times[self.state]
        for start, stop in pairwise(np.searchsorted(time, np.arange(time[-1] + 1))):
            rows = slice(start, stop)
            np.add.at(visits, self.next_state[rows], visits[self.state[rows]] * continuation[rows])
        terminations = visits[self.state] * row_probability * self.terminated
        absorbing_mass = terminations * self.criterion.compute_absorbing_mass(time)
        return Occupancy(visits[:, None] * table, absorbing_mass)

    def marginalize_occupancy(self, occupancy: Occupancy) -> Occupancy:
        """Sum `occupancy` over the time and the accumulated return, to that of `base_model`."""
        model = self.base_model
        pair_mass = np.zeros(model.shape)
        np.add.at(pair_mass, self.base_state, occupancy.pair_mass)
        absorbing_mass = np.bincount(self._base_row, occupancy.absorbing_mass, len(model.state))
        return Occupancy(pair_mass, absorbing_mass * model.terminated)


def _expand_counts(counts: Array) -> tuple[Array, Array]:
    """Return each index i repeated counts[i] times, and 0, 1, … within each repetition."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def _deduplicate_nodes(state: Array, accumulated_return: Array) -> tuple[_Stage, Array]:
    """Return the sorted nodes that differ by more than rounding, and each input's index in them."""
    order = np.lexsort((accumulated_return, state))
    state = state[order]
    accumulated_return = accumulated_return[order]
    is_new = np.diff(state, prepend=-1) > 0
    is_new[1:] |= np.diff(accumulated_return) > 1e-13 * np.abs(accumulated_return).max(initial=0)
    inverse = np.empty(len(order), int)
    inverse[order] = np.cumsum(is_new) - 1
    return _Stage(state[is_new], accumulated_return[is_new]), inverse
