"""Monte Carlo evaluation: sample new episodes, and sum their features by jackknife group."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import jax
import numpy as np

from occupax.core.criterion import AVERAGE_ROLLOUT_LENGTH
from occupax.core.request import Request
from occupax.core.trajectory import Step, Trajectory
from occupax.estimators import compute_expectations_on_host
from occupax.estimators.reward_estimator import replace_features
from occupax.evaluation.jackknife import (
    Estimates,
    compute_jackknife_estimates,
    compute_tail_degrees_of_freedom,
    compute_tolerances,
)
from occupax.evaluation.rollout_lengths import MIN_EPISODES, RolloutLengths
from occupax.evaluation.undiscounted import find_mean_signals, get_window
from occupax.policies.policy import Policy
from occupax.problem import Problem
from occupax.pytrees import Array, PyTree, combine
from occupax.sampling.base import MAX_COUNT, Sampler
from occupax.sampling.probe import Probe
from occupax.task import Budget, Task
from occupax.utilities.bins import register_steps
from occupax.utilities.context import UnseenSignalError
from occupax.utilities.features import SignalFeatures, StateActionBins, StateBins
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations

_GROUP_COUNT = 20
# About this many steps are held in memory at once.
_MAX_BATCH_STEPS = 500_000
# If the truncated mass is below this fraction, it is spread over each rollout's own late steps.
_NEGLIGIBLE_MASS_FRACTION = 0.002
# A long-run average is tried at these lengths, and sampled at 4 times the first without drift.
_TRIAL_LENGTHS = (1_000, 4_000, 16_000)
_LENGTH_PER_TRIAL = 4
BURN_IN_FRACTION = 0.2
# The pilot measures the episode length from this many episodes, or this fraction of the steps.
_PILOT_EPISODES = 10
_PILOT_FRACTION = 0.1


def _sum_features(task: Task, steps: Step, weights: Array) -> FeatureExpectations:
    with jax.enable_x64(True):
        return compute_expectations_on_host(task, steps, weights)


def _bind_objective(
    problem: Problem, sampler: Sampler, max_steps: float
) -> tuple[ConstrainedObjective, int]:
    """Return the bound objective, and the number of steps that its probe took."""
    probe = Probe(problem, sampler, Budget(steps=max_steps))
    if math.isfinite(max_steps):
        with suppress(UnseenSignalError):
            objective = probe.bind_objective()
            is_scale_free = all(
                isinstance(features, SignalFeatures) for features in objective.features
            )
            if not probe.step_count or is_scale_free:
                return objective, probe.step_count
    # Bins, ranges and the search for a rare signal must not vary with `max_steps`.
    full_probe = Probe(problem, sampler, Budget())
    return full_probe.bind_objective(), probe.step_count + full_probe.step_count


class MonteCarloEvaluator:
    """Accumulates sampled episodes of one policy into estimates with confidence intervals.

    The sample is stratified by time. The *head* is the time before `lengths.short`, which every
    rollout samples. The *tail* is the time after it, which only the long rollouts sample.

    Attributes:
        step_count: All steps taken, including those of probes, trials and the pilot.
        max_rollout_length: The length of the longest rollout in the estimate.
        has_drift: Whether a long-run average differed between early and late steps.
        lengths: The truncation lengths, after fitting them to `max_steps`.
    """

    def __init__(
        self,
        problem: Problem,
        sampler: Sampler,
        policy: Policy,
        seed: int,
        max_steps: float,
        validate_steps: Callable[[Step], None],
    ) -> None:
        self._validate_steps = validate_steps
        objective, self.step_count = _bind_objective(problem, sampler, max_steps)
        self._max_steps = max(max_steps, 2 * self.step_count)
        self._task = Task(objective, np.zeros(len(objective.constraints)), policy.spec)
        self._sampler = sampler
        self._members = policy.members
        self._criterion = problem.criterion
        self._member_weights = [1.0] if policy.weights is None else policy.weights
        self._rng = np.random.default_rng([seed, 2])
        self._sampler_state = sampler.init_state(int(self._rng.integers(2**63)))
        self._group_sizes = np.zeros(_GROUP_COUNT, int)
        self._included_step_count = 0
        zero_sums = tuple(np.zeros(features.size) for features in objective.features)
        # The sums over all groups, and then with each group left out.
        self._feature_sums = [zero_sums] * (1 + _GROUP_COUNT)
        # The same sums, but with no group left out of the tail.
        self._fixed_tail_sums = self._feature_sums
        self._long_count = 0
        self._leverage = np.zeros(_GROUP_COUNT)
        self._visits = 0.0
        self._absorbing_mass = 0.0
        self._truncated_mass = 0.0
        self._step_limit_mass = 0.0
        self._absolute_signal_sums = np.zeros(len(objective.features))
        self._undiscounted_sums = dict.fromkeys(find_mean_signals(problem), 0.0)
        self._undiscounted_step_count = 0.0
        self._rollout_step_count = 0
        self._episode_end_count = 0
        self.max_rollout_length = 0
        self.has_drift = False
        self._is_mixing_checked = not self._criterion.average
        self._full_lengths = self._choose_lengths()
        self._min_length = (
            AVERAGE_ROLLOUT_LENGTH if self._criterion.average else self._full_lengths.short
        )
        self.lengths = self._full_lengths.fit_step_limit(
            (1 - _PILOT_FRACTION) * self._remaining_steps, self._min_length
        )

    @property
    def episode_count(self) -> int:
        """The number of episodes in the estimate."""
        return int(self._group_sizes.sum())

    @property
    def objective(self) -> ConstrainedObjective:
        return self._task.goal

    @property
    def occupancy(self) -> Array | None:
        shape = self._sampler.env_spaces.table_shape
        return shape and np.reshape(self._visits, shape) / self.episode_count

    @property
    def absorbing_mass_fraction(self) -> float:
        return self._compute_mass_fraction(self._absorbing_mass)

    @property
    def truncated_mass_fraction(self) -> float:
        return self._compute_mass_fraction(self._truncated_mass)

    @property
    def step_limit_mass_fraction(self) -> float:
        """The fraction of the mass past the rollouts that `max_steps` shortened."""
        return self._compute_mass_fraction(self._step_limit_mass)

    @property
    def is_too_small(self) -> bool:
        """Whether `max_steps` left too few or too short rollouts for an interval."""
        is_too_short = self.max_rollout_length == self.lengths.long < self._min_length
        is_too_few = self.episode_count < MIN_EPISODES
        return math.isfinite(self._max_steps) and (is_too_few or is_too_short)

    @property
    def undiscounted_means(self) -> dict[str, float]:
        sums = self._undiscounted_sums
        return {name: total / self._undiscounted_step_count for name, total in sums.items()}

    @property
    def tolerances(self) -> Array:
        """The rounding error of the utility's value, then of each constraint's."""
        means = combine((1 / self.episode_count, self._feature_sums[0]))
        return compute_tolerances(
            self._task.goal, means, self._absolute_signal_sums / self.episode_count
        )

    @property
    def _remaining_steps(self) -> float:
        return self._max_steps - self.step_count

    @property
    def _episode_length(self) -> float:
        """The mean number of steps until the environment ends or truncates an episode."""
        count = self._episode_end_count
        return self._rollout_step_count / count if count else math.inf

    def _compute_mass_fraction(self, total_mass: float) -> float:
        return float(total_mass / self.episode_count / self._criterion.mass)

    def choose_episode_count(self, budget: Budget) -> int:
        """Return the sample size for `budget`, from a pilot that is independent of the sample."""
        min_step_count = self._sampler.min_step_count
        pilot_end = self.step_count + _PILOT_FRACTION * min(budget.steps, self._remaining_steps)
        for _ in range(0, _PILOT_EPISODES, min_step_count):
            if (max_steps := int(pilot_end - self.step_count)) >= min_step_count:
                member = self._rng.choice(len(self._members), p=self._member_weights)
                self._sample_rollouts(
                    self._members[member].params, min_step_count, self.lengths.long, max_steps
                )
        episodes = self.lengths.count_episodes(budget.steps, self._episode_length)
        return _GROUP_COUNT * max(1, int(min(budget.episodes, episodes) / _GROUP_COUNT))

    def add_episodes(self, episodes: int) -> Estimates:
        """Sample `episodes` more, within `max_steps`, and return estimates from all so far."""
        requested_count = self.episode_count + episodes
        while batch_size := self._choose_batch_size(requested_count - self.episode_count):
            self._add_batch(batch_size)
        objective = self._task.goal
        means = self._compute_means(self._feature_sums)
        step_weight = self._criterion.mass / self._included_step_count
        # Satterthwaite's approximation, since the truncation correction weights groups unevenly.
        sum_of_squares = (self._leverage**2).sum()
        degrees_of_freedom = (
            self._leverage.sum() ** 2 / sum_of_squares if sum_of_squares else np.inf
        )
        if self._long_count < self.episode_count and self.max_rollout_length > self.lengths.short:
            fixed_tail_means = self._compute_means(self._fixed_tail_sums)
            tail_degrees_of_freedom = compute_tail_degrees_of_freedom(
                objective, means, fixed_tail_means, self._long_count
            )
            degrees_of_freedom = np.minimum(degrees_of_freedom, tail_degrees_of_freedom)
        return compute_jackknife_estimates(
            objective,
            means,
            self.episode_count,
            step_weight,
            self.truncated_mass_fraction,
            degrees_of_freedom,
        )

    def _compute_means(self, sums: list[FeatureExpectations]) -> list[FeatureExpectations]:
        counts = [
            self.episode_count,
            *(self.episode_count - self._group_sizes[: self.episode_count]),
        ]
        return [combine((1 / count, z)) for count, z in zip(counts, sums, strict=False)]

    def _choose_batch_size(self, requested_count: int) -> int:
        """Return 0 once `requested_count` is 0, or too few steps remain."""
        lengths = self.lengths
        remaining = self._remaining_steps
        expected_count = lengths.count_episodes(remaining, self._episode_length)
        if self.episode_count and expected_count < 2:
            return 0
        # The episode length is an estimate, so a batch risks only half of the remaining steps.
        max_within_budget = max(
            lengths.count_episodes(remaining),
            min(expected_count, max(MIN_EPISODES, expected_count // 2)),
        )
        max_within_memory = lengths.count_episodes(_MAX_BATCH_STEPS, self._episode_length)
        return min(requested_count, max(2, min(max_within_budget, max_within_memory)))

    def _add_batch(self, batch_size: int) -> None:
        order = self._rng.permutation(batch_size)
        groups = (self.episode_count + order) % _GROUP_COUNT
        is_long = order < self.lengths.count_long(batch_size)
        members = self._rng.choice(len(self._members), batch_size, p=self._member_weights)
        # The rollouts that each long one represents: in the batch, then without each group.
        is_included = groups != np.arange(-1, _GROUP_COUNT)[:, None]
        tail_scales = is_included.sum(axis=1) / np.maximum((is_included & is_long).sum(axis=1), 1)
        for member in np.unique(members):
            index_sets = [
                np.flatnonzero((members == member) & (is_long == flag)) for flag in (1, 0)
            ]
            lengths = (self.lengths.long, self.lengths.short)
            batches = [
                self._sample_rollouts(self._members[member].params, len(indices), length).steps
                for indices, length in zip(index_sets, lengths, strict=True)
                if len(indices)
            ]
            steps = jax.tree.map(lambda *columns: np.concatenate(columns), *batches)
            indices = np.concatenate(index_sets)
            is_last = np.append(steps.time[1:] == 0, True)
            trajectory = Trajectory.from_steps(steps, is_last, len(indices))
            self._accumulate_rollouts(trajectory, groups[indices], is_long[indices], tail_scales)
        self._long_count += int(is_long.sum())

    def _sample_rollouts(
        self, params: PyTree, episodes: int, length: int, max_steps: int = MAX_COUNT
    ) -> Trajectory:
        self._sampler_state, trajectory = self._sampler.collect_rollouts(
            self._sampler_state,
            self._task.policy_spec,
            Request(params, episodes, max_length=length),
            remaining_steps=max_steps,
        )
        self._validate_steps(trajectory.steps)
        self._task = replace(self._task, goal=register_steps(self._task.goal, trajectory.steps))
        self.step_count += int(trajectory.budget_step_count)
        self._rollout_step_count += int(trajectory.step_count)
        last_times = trajectory.steps.time[trajectory.episode_ends[: trajectory.finished_count]]
        self._episode_end_count += int((last_times + 1 < length).sum())
        if self._task.goal.observes_accumulated_return:
            return trajectory.fill_accumulated_returns(self._criterion)
        return trajectory

    def _accumulate_rollouts(
        self, trajectory: Trajectory, groups: Array, is_long: Array, tail_scales: Array
    ) -> None:
        steps = trajectory.steps
        criterion = self._criterion
        lengths = steps.time[trajectory.episode_ends] + 1
        is_truncated = ~steps.terminated[trajectory.episode_ends] | (
            criterion.after_end == "restart"
        )
        reaches_tail = lengths >= self.lengths.short
        # The long rollouts account for the tail of a short one.
        needs_correction = is_truncated & (is_long | ~reaches_tail)
        remaining_mass = needs_correction * criterion.compute_mass_from(lengths)
        scaled_remaining_mass = remaining_mass * np.where(reaches_tail, tail_scales[0], 1)
        step_limit_mass = 0.0
        if self.lengths.long < self._full_lengths.long and not criterion.average:
            step_limit_mass = scaled_remaining_mass[lengths == self.lengths.long].sum()
        is_in_tail = steps.time >= self.lengths.short
        if within_rollout_weights := self._compute_within_rollout_weights(
            trajectory, remaining_mass, scaled_remaining_mass
        ):
            base_weights, correction_weights, truncated_mass = within_rollout_weights
            tail_weights = (
                base_weights * is_in_tail
                + correction_weights * reaches_tail[trajectory.episode_index]
            )
            head_weights = (
                base_weights * ~is_in_tail
                + correction_weights * ~reaches_tail[trajectory.episode_index]
            )
            weights = head_weights + tail_scales[0] * tail_weights
            sums, fixed_tail_sums = self._sum_strata(
                trajectory, head_weights, tail_weights, groups, tail_scales
            )
        else:
            # Slow to import, and rarely needed.
            from occupax.evaluation.truncation import TruncationCorrection

            correction = TruncationCorrection(trajectory, is_truncated, criterion)

            def compute_weights(group: int) -> tuple[Array, float]:
                scale = tail_scales[1 + group]
                truncation_scales = needs_correction * np.where(reaches_tail, scale, 1)
                step_scales = np.where(is_in_tail, scale, 1)
                return correction.compute_weights(groups != group, step_scales, truncation_scales)

            weights, truncated_mass = compute_weights(-1)
            self._leverage += np.bincount(
                groups[trajectory.episode_index], weights**2, _GROUP_COUNT
            )
            sums = [_sum_features(self._task, steps, weights)] * (1 + _GROUP_COUNT)
            for group in range(_GROUP_COUNT):
                if group in groups or tail_scales[1 + group] != tail_scales[0]:
                    sums[1 + group] = _sum_features(self._task, steps, compute_weights(group)[0])
            fixed_tail_sums = sums
        self._feature_sums = combine((1, self._feature_sums), (1, sums))
        self._fixed_tail_sums = combine((1, self._fixed_tail_sums), (1, fixed_tail_sums))
        if shape := self._sampler.env_spaces.table_shape:
            visit_task = replace_features(
                self._task, StateActionBins(StateBins(shape[0]), shape[1])
            )
            self._visits += _sum_features(visit_task, steps, weights)[0]
        absorbing_mass = criterion.compute_absorbing_mass(steps.time)
        self._absorbing_mass += (weights * steps.terminated * absorbing_mass).sum()
        self._truncated_mass += max(truncated_mass, step_limit_mass)
        self._step_limit_mass += step_limit_mass
        self._absolute_signal_sums += self._sum_absolute_signals(steps, weights)
        self._add_undiscounted(steps, np.where(is_in_tail, tail_scales[0], 1))
        self._group_sizes += np.bincount(groups, minlength=_GROUP_COUNT)
        self._included_step_count += len(weights)
        self.max_rollout_length = max(self.max_rollout_length, int(lengths.max()))
        if not self._is_mixing_checked and len(groups) > 1:
            self.has_drift = self._detect_drift(trajectory, self.lengths.long)
            self._is_mixing_checked = True

    def _compute_within_rollout_weights(
        self, trajectory: Trajectory, remaining_mass: Array, scaled_remaining_mass: Array
    ) -> tuple[Array, Array, float] | None:
        """Return step weights, corrections for `remaining_mass`, and the uncorrected mass.

        Returns None if the rollouts need a `TruncationCorrection` from other rollouts' steps.
        """
        criterion = self._criterion
        time = trajectory.steps.time
        lengths = time[trajectory.episode_ends] + 1
        zeros = np.zeros(len(time))
        if criterion.average:
            is_late = time >= int(BURN_IN_FRACTION * self.lengths.long)
            is_complete = (lengths == self.lengths.long).all()
            return (
                (is_late * len(remaining_mass) / is_late.sum(), zeros, 0.0) if is_complete else None
            )
        weights = criterion.compute_step_weight(time) * 1.0
        if (
            criterion.horizon
            or self._task.policy_spec.observes_accumulated_return
            or self._task.goal.observes_accumulated_return
        ):
            # The time or the return is part of the state, so no other step can be substituted.
            return weights, zeros, scaled_remaining_mass.sum()
        if scaled_remaining_mass.mean() > _NEGLIGIBLE_MASS_FRACTION * criterion.mass:
            return None
        is_late = time >= lengths[trajectory.episode_index] // 2
        return (
            weights,
            is_late * (remaining_mass / (lengths - lengths // 2))[trajectory.episode_index],
            0.0,
        )

    def _sum_strata(
        self,
        trajectory: Trajectory,
        head_weights: Array,
        tail_weights: Array,
        groups: Array,
        tail_scales: Array,
    ) -> tuple[list[FeatureExpectations], list[FeatureExpectations]]:
        """Return the increments of `_feature_sums` and `_fixed_tail_sums`."""
        head_sums = self._compute_leave_out_sums(trajectory, head_weights, groups)
        if not tail_weights.any():
            return head_sums, head_sums
        tail_sums = self._compute_leave_out_sums(trajectory, tail_weights, groups)
        included_fractions = (groups != np.arange(-1, _GROUP_COUNT)[:, None]).mean(axis=1)
        strata = zip(head_sums, tail_sums, tail_scales, strict=True)
        sums = [combine((1, head_sum), (scale, tail_sum)) for head_sum, tail_sum, scale in strata]
        pairs = zip(head_sums, included_fractions * tail_scales[0], strict=True)
        return sums, [combine((1, head_sum), (scale, tail_sums[0])) for head_sum, scale in pairs]

    def _compute_leave_out_sums(
        self, trajectory: Trajectory, weights: Array, groups: Array
    ) -> list[FeatureExpectations]:
        """Return the feature sums of all rollouts, and then with each group left out."""
        step_groups = np.where(weights != 0, groups[trajectory.episode_index], -1)
        group_masks = (step_groups == group for group in range(_GROUP_COUNT))
        group_sums = [
            _sum_features(self._task, trajectory.steps[is_in_group], weights[is_in_group])
            for is_in_group in group_masks
        ]
        total = combine(*((1, sums) for sums in group_sums))
        return [total, *(combine((1, total), (-1, sums)) for sums in group_sums)]

    def _sum_absolute_signals(self, steps: Step, weights: Array) -> Array:
        """Return Σ weight · |signal| for each term of the objective; 0 if it is not of a signal."""
        return np.array(
            [
                weights @ np.abs(steps.signal(features.name))
                if isinstance(features, SignalFeatures)
                else 0.0
                for features in self._task.goal.features
            ]
        )

    def _add_undiscounted(self, steps: Step, step_scales: Array) -> None:
        if self._undiscounted_sums:
            weights = step_scales * (steps.time < get_window(self._criterion))
            self._undiscounted_step_count += weights.sum()
            for name in self._undiscounted_sums:
                self._undiscounted_sums[name] += weights @ steps.signal(name)

    def _choose_lengths(self) -> RolloutLengths:
        """Return the lengths before `max_steps` applies. For an average, this runs the trials."""
        min_step_count = self._sampler.min_step_count
        if not self._criterion.average:
            return RolloutLengths.from_criterion(self._criterion, min_step_count)
        params = self._members[int(np.argmax(self._member_weights))].params
        for length in _TRIAL_LENGTHS:
            # A trial must leave enough steps for the sample that follows it.
            trial_lengths = RolloutLengths(length, length, min_step_count)
            self._is_mixing_checked = (
                trial_lengths.count_episodes(self._remaining_steps / 2) >= _GROUP_COUNT
            )
            if not self._is_mixing_checked:
                break
            self.has_drift = self._detect_drift(
                self._sample_rollouts(params, _GROUP_COUNT, length), length
            )
            if not self.has_drift:
                break
        return RolloutLengths(
            _LENGTH_PER_TRIAL * length, _LENGTH_PER_TRIAL * length, min_step_count
        )

    def _detect_drift(self, trajectory: Trajectory, length: int) -> bool:
        """Whether the estimates from the early and the late steps differ significantly."""
        if trajectory.step_count < length * trajectory.episodes or length < _GROUP_COUNT:
            return False  # A time limit truncates them, so a greater length has no effect.
        groups = np.arange(trajectory.episodes) % _GROUP_COUNT
        included_fractions = 1 - np.bincount(groups) / len(groups)
        objective = self._task.goal
        relative_time = trajectory.steps.time / length
        window_estimates = []
        tolerances = 0.0
        is_late = relative_time >= BURN_IN_FRACTION
        for window in ((relative_time >= BURN_IN_FRACTION / 4) & ~is_late, is_late):
            weights = window / window.sum()
            total, *leave_out_sums = self._compute_leave_out_sums(trajectory, weights, groups)
            pairs = zip(included_fractions, leave_out_sums, strict=False)
            means = [total, *(combine((1 / fraction, z)) for fraction, z in pairs)]
            # An infinite count removes the allowance for missed events, which hides drift.
            window_estimates.append(
                compute_jackknife_estimates(objective, means, np.inf, 1 / window.sum())
            )
            absolute_means = self._sum_absolute_signals(trajectory.steps, weights)
            tolerances += compute_tolerances(objective, total, absolute_means)
        early, late = window_estimates
        is_different = ~np.isclose(early.values, late.values, rtol=0, atol=tolerances)
        is_significant = early.excludes_values(late.values) & late.excludes_values(early.values)
        return bool((is_different & is_significant).any())
