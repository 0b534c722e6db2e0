"""Certainty-equivalent planning: count transitions and solve the empirical model."""

import math
from dataclasses import replace
from typing import ClassVar, Self

import jax
import numpy as np

from occupax._support.errors import InputError, validate_positive_float
from occupax.algorithms.actor_critic.natural_pg import NaturalPG, NaturalPGState
from occupax.algorithms.base import DEFAULT_MAX_STEPS_STATUS, Algorithm
from occupax.algorithms.model_based import markov_test
from occupax.algorithms.model_based.behavior import (
    Behavior,
    find_frontier,
    perturb_policy,
    plan_exploration,
)
from occupax.algorithms.model_based.counts import TransitionCounts
from occupax.algorithms.model_based.empirical_model import EmpiricalModel
from occupax.algorithms.model_based.margins import evaluate_table
from occupax.algorithms.model_based.planner import PlanningResult, solve_model
from occupax.algorithms.model_based.sparse_table import SparseTable
from occupax.core.request import Request
from occupax.core.trajectory import Step, Trajectory
from occupax.policies.base import PolicyArchitecture, PolicySpec
from occupax.policies.return_table import AccumulatedReturnTable
from occupax.policies.table import Table
from occupax.pytrees import Array, PyTree, pytree, to_host
from occupax.task import Budget, Task

_MIN_BATCH_STEPS = 48
_MAX_ROUND_STEPS = 250_000
_MAX_BATCHES_PER_ROUND = 16
_MIN_KNOWN_PAIR_SAMPLES = 4
_MARKOV_TEST_STEPS = 50_000
# Without a budget: stop once doubling the samples gains less than this fraction of the total gain.
_MIN_RELATIVE_GAIN = 0.003
_ROUNDING_ERROR = 1e-12
_MIN_STEPS = 20_000
_MAX_STEPS = 5_000_000

_init_fallback = jax.jit(NaturalPG.init)
_step_fallback = jax.jit(NaturalPG.step)


@pytree
class CountPlanState:
    """A round ends with a new plan. Even rounds explore, and may take several batches."""

    key: Array
    counts: TransitionCounts
    plan: PlanningResult
    behavior: Behavior
    round_count: int
    round_start_step: int
    """The value of `step_count` when the round began."""
    exploration_batch_steps: int
    episode_count: int
    step_count: int
    recent_transitions: tuple[Step, Array] | None
    """The latest transitions and their `is_last` flags, for the Markov-property test."""
    last_convergence_check: tuple[int, SparseTable]
    """The step count and the planned policy when the samples last doubled."""
    stalled_doubling_count: int
    fallback: NaturalPGState | None = None

    @property
    def is_exploring(self) -> bool:
        return self.round_count % 2 == 0


@pytree
class CountPlan(Algorithm[CountPlanState]):
    """Certainty-equivalent planning with directed exploration, for finite problems.

    With n the number of steps so far and N the transition counts, each round is:

        sample growth · n steps, and add them to N
        P̂(s′ | s, a) = N(s, a, s′) / N(s, a)
        π ← argmax F(λ(π)) on P̂, with each constraint tightened by its confidence margin

    The behaviour policy alternates between π with action noise and a policy planned to reach
    untried and rarely sampled pairs. If a test of the Markov property detects hidden state,
    `NaturalPG` takes over for the rest of the budget.

    Attributes:
        growth: The size of a round, as a fraction of the steps so far. None is 0.15, or 1 for a
            risk measure of the return.
        noise: The probability of deviating from the plan at each step. In exploration rounds it
            is divided by the number of steps that the deviation would lose.

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.CountPlan(growth=0.5)
        >>> algorithm.name, algorithm.settings["growth"]
        ('count-plan', 0.5)
    """

    name: ClassVar[str] = "count-plan"
    on_host: ClassVar[bool] = True
    bootstraps_on_truncation: ClassVar[bool] = True
    default_budget: ClassVar[Budget] = Budget()

    growth: float | None = None
    noise: float = 0.2
    _fallback_algorithm: NaturalPG = NaturalPG(trace=1.0)
    _episode_budget: float = math.inf
    _step_budget: float = math.inf

    @property
    def _budget(self) -> Budget:
        return Budget(self._episode_budget, self._step_budget)

    def default_policy(self, task: Task, budget: Budget) -> PolicyArchitecture:
        return AccumulatedReturnTable() if task.goal.observes_accumulated_return else Table()

    def configure(self, task: Task, budget: Budget) -> Self:
        is_table = task.policy_spec.architecture in (Table(), AccumulatedReturnTable())
        if task.env_spaces.table_shape is None or not is_table:
            raise InputError(
                f"{self.name} requires finite observation and action spaces, and a tabular policy. "
                "Use natural-pg."
            )
        if not 0 <= self.noise <= 1:
            raise InputError(f"noise must be from 0 to 1; got {self.noise!r}.")
        # Planning over the accumulated return is far more expensive than sampling.
        default_growth = 1.0 if task.goal.observes_accumulated_return else 0.15
        growth = default_growth if self.growth is None else self.growth
        return replace(
            self,
            growth=validate_positive_float("growth", growth),
            _fallback_algorithm=self._fallback_algorithm.configure(task, budget),
            _episode_budget=float(budget.episodes),
            _step_budget=float(budget.steps),
        )

    def init(self, task: Task, params: PyTree, key: Array) -> CountPlanState:
        action_count = _get_logits_shape(task)[-1]
        observes_return = task.goal.observes_accumulated_return
        table = (
            SparseTable.init_uniform(action_count)
            if observes_return
            else SparseTable.from_logits(params)
        )
        plan = PlanningResult(
            params=params if observes_return else None,
            action_probabilities=table,
            state_occupancy=np.zeros(len(table.states)),
            feature_expectations=(),
            value=math.nan,
            lagrange_multipliers=np.zeros(len(task.goal.constraints)),
        )
        return CountPlanState(
            key=key,
            counts=TransitionCounts.init(action_count),
            plan=plan,
            behavior=Behavior(table, task.criterion.compute_rollout_length()),
            round_count=0,
            round_start_step=0,
            exploration_batch_steps=_MIN_BATCH_STEPS,
            episode_count=0,
            step_count=0,
            recent_transitions=None,
            last_convergence_check=(0, table),
            stalled_doubling_count=0,
        )

    def request(self, task: Task, state: CountPlanState) -> Request:
        if state.fallback:
            return self._fallback_algorithm.request(task, state.fallback)
        round_steps = self._compute_round_steps(state)
        step_count = state.round_start_step + round_steps - state.step_count
        if state.is_exploring:
            min_steps = max(_MIN_BATCH_STEPS, round_steps // _MAX_BATCHES_PER_ROUND)
            step_count = max(min(step_count, state.exploration_batch_steps), min_steps)
        return Request(
            state.behavior.policy.to_logits(_get_logits_shape(task)),
            steps=step_count,
            max_length=state.behavior.rollout_length,
            policy_spec=PolicySpec(Table(), task.env_spaces, task.criterion),
        )

    def _compute_round_steps(self, state: CountPlanState) -> int:
        step_count = math.ceil((self.growth or 0) * state.round_start_step)
        return min(max(step_count, _MIN_BATCH_STEPS), _MAX_ROUND_STEPS)

    def step(self, task: Task, state: CountPlanState, trajectory: Trajectory) -> CountPlanState:
        if state.fallback:
            capacity = self.request(task, state).compute_capacity(task.criterion)
            padded = trajectory.pad_to_capacity(*capacity)
            fallback = _step_fallback(self._fallback_algorithm, task, state.fallback, padded)
            step_count = state.step_count + int(trajectory.budget_step_count)
            return replace(state, step_count=step_count, fallback=to_host(fallback))
        state = _record_batch(task, state, trajectory)
        remaining_steps = (
            state.round_start_step + self._compute_round_steps(state) - state.step_count
        )
        is_round_over = not state.is_exploring or remaining_steps < _MIN_BATCH_STEPS
        if is_round_over or self._is_budget_spent(state):
            state = self._finish_round(task, state)
        counts = state.counts
        if state.is_exploring:
            state_occupancy = state.plan.get_state_occupancy(counts.states)
            behavior = plan_exploration(counts, task.criterion, state_occupancy, self.noise)
        else:
            behavior = perturb_policy(
                counts, task.criterion, state.plan.action_probabilities, self.noise
            )
        return replace(state, behavior=behavior)

    def _is_budget_spent(self, state: CountPlanState) -> bool:
        return self._budget.compute_used_fraction(state.episode_count, state.step_count) >= 1

    def _finish_round(self, task: Task, state: CountPlanState) -> CountPlanState:
        # `AccumulatedReturnTable` has no default row, which the pooled state would need.
        model = EmpiricalModel(
            state.counts, allow_pooling=not task.goal.observes_accumulated_return
        )
        may_converge = state.stalled_doubling_count > 0 and state.step_count >= _MIN_STEPS
        is_final = self._is_budget_spent(state) or (self._budget.is_unbounded and may_converge)
        seed = [*state.key, state.round_count]
        plan = solve_model(task, model, state.plan.action_probabilities, seed, is_final=is_final)
        state = replace(
            state, plan=plan, round_count=state.round_count + 1, round_start_step=state.step_count
        )
        if state.step_count >= 2 * state.last_convergence_check[0]:
            state = self._check_convergence(task, state, model)
        if self._budget.is_unbounded and find_frontier(state.counts, task.criterion).any():
            state = replace(state, stalled_doubling_count=0)
        return state

    def _check_convergence(
        self, task: Task, state: CountPlanState, model: EmpiricalModel
    ) -> CountPlanState:
        """At each doubling of the samples, test the Markov property and check for convergence."""
        previous_table = state.last_convergence_check[1]
        state = replace(
            state, last_convergence_check=(state.step_count, state.plan.action_probabilities)
        )
        if task.goal.observes_accumulated_return:
            return replace(state, stalled_doubling_count=2)
        assert state.recent_transitions is not None
        if markov_test.detect_hidden_state(
            task, state.plan.feature_expectations, *state.recent_transitions
        ):
            logits = np.zeros(_get_logits_shape(task))
            fallback = _init_fallback(self._fallback_algorithm, task, logits, state.key)
            return replace(state, fallback=to_host(fallback), recent_transitions=None)
        if not self._budget.is_unbounded:
            return state
        value, previous_value, uniform_value = (
            evaluate_table(task, model, model.restrict_policy(table))[0]
            for table in (
                state.plan.action_probabilities,
                previous_table,
                SparseTable.init_uniform(model.shape[1]),
            )
        )
        gain = abs(value - uniform_value)
        # While all policies have the same value, a rare reward may still be unsampled.
        has_gain = gain > _ROUNDING_ERROR * abs(value)
        is_stalled = has_gain and abs(value - previous_value) < _MIN_RELATIVE_GAIN * gain
        count = state.stalled_doubling_count + 1 if is_stalled else 0
        return replace(state, stalled_doubling_count=count)

    def answer(self, task: Task, state: CountPlanState) -> tuple[PyTree, None]:
        if state.fallback:
            return self._fallback_algorithm.answer(task, state.fallback)
        if state.plan.params is not None:
            return state.plan.params, None
        return state.plan.action_probabilities.to_logits(_get_logits_shape(task)), None

    def samples_its_answer(self, state: CountPlanState) -> bool:
        return state.fallback is not None

    def centers_signals(self, state: CountPlanState) -> bool:
        return state.fallback is not None and self._fallback_algorithm.centers_signals(
            state.fallback
        )

    def get_lagrange_multipliers(self, state: CountPlanState) -> Array | None:
        return None if state.fallback else state.plan.lagrange_multipliers

    def report(self, state: CountPlanState) -> dict[str, Array]:
        # The samples come from behaviour policies, so they do not estimate the plan's value.
        return {} if state.fallback else {"value": state.plan.value}

    def get_notes(self, state: CountPlanState) -> tuple[str, ...]:
        if not state.fallback:
            return ()
        return (
            "The samples showed that the observation hides part of the state, so the empirical "
            "model was discarded and natural-pg learned the policy.",
            *self._fallback_algorithm.get_notes(state.fallback),
        )

    def get_stop_reason(self, state: CountPlanState) -> str | None:
        if not self._budget.is_unbounded:
            return None
        if state.fallback:
            return self._fallback_algorithm.get_stop_reason(state.fallback)
        if state.step_count >= _MAX_STEPS:
            return DEFAULT_MAX_STEPS_STATUS.format(count=_MAX_STEPS, unit="steps")
        is_plan_current = state.round_start_step == state.step_count
        if is_plan_current and state.step_count >= _MIN_STEPS and state.stalled_doubling_count >= 2:
            return "doubling the samples, twice over, no longer improved the plan"
        return None


def _get_logits_shape(task: Task) -> tuple[int, ...]:
    """Return the shape of the behaviour policy's table, which never sees the accumulated return."""
    shape = Table.compute_shape(task.policy_spec) or task.env_spaces.table_shape
    assert shape is not None
    return shape


def _record_batch(task: Task, state: CountPlanState, trajectory: Trajectory) -> CountPlanState:
    transitions = (trajectory.steps, trajectory.is_last)
    if state.recent_transitions:
        transitions = jax.tree.map(
            lambda *arrays: np.concatenate(arrays)[-_MARKOV_TEST_STEPS:],
            state.recent_transitions,
            transitions,
        )
    batch_steps = state.exploration_batch_steps
    if state.is_exploring:
        batch_steps = _adapt_batch_steps(state.counts, trajectory.steps, batch_steps)
    return replace(
        state,
        counts=state.counts.update(task, trajectory, state.behavior.rollout_length),
        exploration_batch_steps=batch_steps,
        episode_count=state.episode_count + int(np.count_nonzero(trajectory.steps.time == 0)),
        step_count=state.step_count + int(trajectory.budget_step_count),
        recent_transitions=transitions,
    )


def _adapt_batch_steps(counts: TransitionCounts, steps: Step, batch_steps: int) -> int:
    """Return the next exploration batch's size, given the `counts` from before these `steps`.

    If rarely sampled pairs occur only early in a batch, its policy became stale, so the size
    shrinks. If they occur evenly, or not at all, it doubles.
    """
    action_count = counts.is_forbidden.shape[1]
    pairs = steps.observation * action_count + steps.action
    order = np.argsort(pairs, kind="stable")
    sorted_pairs = pairs[order]
    known_pairs = counts.outcomes[:, 0] * action_count + counts.outcomes[:, 1]
    cumulative_counts = np.cumsum(np.append([0.0], counts.outcome_counts))
    earlier_samples = (
        cumulative_counts[np.searchsorted(known_pairs, sorted_pairs, side="right")]
        - cumulative_counts[np.searchsorted(known_pairs, sorted_pairs)]
        + np.arange(len(pairs))
        - np.searchsorted(sorted_pairs, sorted_pairs)
    )
    informative_indices = order[earlier_samples < _MIN_KNOWN_PAIR_SAMPLES]
    if len(informative_indices):
        return int(4 * np.median(informative_indices))
    return min(2 * max(batch_steps, len(pairs)), _MAX_ROUND_STEPS)
