"""Build the `Result` of a training run, and evaluate its policy."""

from dataclasses import replace

import numpy as np

from occupax.api.checkpoints import count_samples
from occupax.evaluation.evaluate import compute_max_steps, evaluate_policy
from occupax.policies.policy import Policy
from occupax.problem import Problem
from occupax.pytrees import Array, to_host
from occupax.results.result import ConstraintReport, Result
from occupax.task import Budget
from occupax.training.trainer import Trainer, TrainState

_MIN_REPORTED_TRUNCATED_MASS = 0.02
_MIN_REPORTED_IDLE_FRACTION = 0.1
_EVALUATION_FIELDS = (
    "value",
    "interval",
    "occupancy",
    "constraints",
    "scoring_steps",
    "ended_share",
    "grid",
    "terminal_states",
)


def build_result(
    problem: Problem, trainer: Trainer, state: TrainState, saved_mask: Array | None = None
) -> Result:
    """Return the unevaluated result at `state`. `saved_mask` is a resumed run's action mask."""
    algorithm = trainer.algorithm
    sampler = trainer.sampler
    task = trainer.build_task(state)
    params, weights = to_host(algorithm.answer(task, state.algorithm_state))
    notes: tuple[str, ...] = ()
    if algorithm.samples_its_answer(state.algorithm_state) and weights is None:
        params, weights, notes = state.best_policy_tracker.select_policy(task, params)
    notes += algorithm.get_notes(state.algorithm_state)
    episodes, steps = count_samples(state)
    if sampler.idle_step_count > _MIN_REPORTED_IDLE_FRACTION * steps:
        notes += (
            f"{sampler.idle_step_count:,} of the steps were taken by sub-environments that had no "
            "episode to run. Use fewer of them, or a larger batch_size.",
        )
    history = dict(state.history)
    recent_truncation = history.pop("unseen", np.zeros(1))[-10:].mean()
    truncated_fraction = recent_truncation * (not algorithm.bootstraps_on_truncation)
    if truncated_fraction > _MIN_REPORTED_TRUNCATED_MASS:
        notes += (
            f"Rollouts were truncated with {truncated_fraction:.0%} of the discounted mass "
            f"remaining, which {algorithm.name} never saw. For episodes of a fixed length, pass "
            "horizon=.",
        )
    action_mask = sampler.get_known_action_mask()
    if action_mask is not None and saved_mask is not None:
        action_mask = np.where(action_mask.any(axis=1, keepdims=True), action_mask, saved_mask)
    return Result(
        policy=Policy(
            task.policy_spec, params, weights, action_mask, sampler.states, sampler.actions
        ),
        problem=str(problem),
        history=history,
        method=algorithm.name,
        settings=algorithm.settings,
        status=trainer.get_stop_reason(state) or "",
        notes=notes,
        episodes=episodes,
        steps=steps,
        unseen_share=float(truncated_fraction),
    )


def evaluate_result(
    problem: Problem,
    result: Result,
    trainer: Trainer,
    state: TrainState,
    seed: int,
    evaluation_steps: int | None = None,
) -> Result:
    """Return `result` with its policy's evaluation and its shadow prices."""
    result = add_evaluation(problem, result, seed, evaluation_steps, trainer.budget)
    shadow_prices = trainer.algorithm.get_lagrange_multipliers(state.algorithm_state)
    if shadow_prices is None:
        shadow_prices = state.multiplier_controller.shadow_prices
    reports = (
        replace(report, price=float(shadow_price)) if _has_shadow_price(report) else report
        for report, shadow_price in zip(result.constraints, shadow_prices, strict=True)
    )
    return replace(result, constraints=tuple(reports))


def _has_shadow_price(report: ConstraintReport) -> bool:
    """The multiplier of a clearly violated constraint diverges, so it is not a shadow price."""
    tolerance = report.noise if report.straddles_bound else 0.0
    return report.met or -report.slack <= tolerance


def add_evaluation(
    problem: Problem,
    result: Result,
    seed: int,
    evaluation_steps: int | None = None,
    budget: Budget | None = None,
) -> Result:
    """Return `result` with its policy's value, from the model or by Monte Carlo.

    Sampling takes about `evaluation_steps`, or by default at most the training `budget`.
    """
    max_steps = compute_max_steps(result, budget or Budget())
    evaluation = evaluate_policy(
        problem, result.policy, steps=evaluation_steps, seed=seed, max_steps=max_steps
    )
    result = replace(result, **{name: getattr(evaluation, name) for name in _EVALUATION_FIELDS})
    truncated_fraction = max(result.unseen_share, evaluation.unseen_share)
    return replace(result, notes=result.notes + evaluation.notes, unseen_share=truncated_fraction)
