"""Policy evaluation: exact on a known model, or else by Monte Carlo with a confidence interval."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from occupax._support.devices import prefer_cpu
from occupax._support.errors import InputError, NoModelError, validate_int
from occupax.envs.gymnasium.factory import make_env
from occupax.evaluation.jackknife import Estimates
from occupax.evaluation.monte_carlo import BURN_IN_FRACTION, MonteCarloEvaluator
from occupax.evaluation.policy_inputs import PartialPolicy, convert_policy, read_if_path
from occupax.evaluation.undiscounted import add_undiscounted_means, attach_means, get_window
from occupax.policies.function import FunctionArchitecture
from occupax.policies.policy import Policy
from occupax.policies.table import Table
from occupax.problem import Problem
from occupax.results.result import Result, build_constraint_reports
from occupax.sampling.base import MAX_COUNT, Sampler
from occupax.sampling.factory import open_sampler
from occupax.task import Budget
from occupax.utilities.bins import get_collision_notes
from occupax.utilities.context import UnseenSignalError

# The default sample sizes, for compiled and for Python environments.
_COMPILED_BUDGET = Budget(episodes=10_000, steps=200_000)
_PYTHON_BUDGET = Budget(episodes=2_000, steps=20_000)
# The default sample is doubled up to this many times, while an estimate depends on rare events.
_MAX_DOUBLINGS = 3
_MIN_REPORTED_TIME_LIMIT_MASS = 0.002
_MIN_REPORTED_TRUNCATION = 1e-6
# A linear solve may leave this fraction of the mass in a state that is never reached.
_UNREACHED_FRACTION = 1e-13
_STEP_LIMIT_HINT = "Raise it with evaluation_steps= in learn, or steps= in evaluate."


def evaluate(
    problem: Problem,
    policy: Any,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
) -> Result:
    """Compute the utility and each constraint's value under `policy`.

    The values are exact if the problem has a known model. Otherwise they are Monte Carlo estimates
    from new episodes, with 95% confidence intervals.

    Args:
        problem: The environment, the utility and the constraints.
        policy: A `Policy`, a `Result`, "uniform", a function from an observation to an action or to
            probabilities, a mapping or data frame by label, a vector of actions, an array of
            (states, actions) or (horizon, states, actions) probabilities, or the path of a policy
            CSV file.
        episodes: Estimate from this many episodes, even if the model is known.
        steps: Estimate from about this many steps, even if the model is known. With `episodes`,
            sampling stops when either is reached.
        seed: The seed of the samples.
        encoding: The text encoding of a policy CSV file, such as "cp1252". By default, UTF-8.

    Returns:
        A `Result`. Its `interval` is None if the value is exact.

    Raises:
        InputError: If an argument is invalid, `policy` does not match the environment's spaces, or
            it has no valid action in a state that it reaches.

    Example:
        >>> import occupax as ox
        >>> round(ox.evaluate(ox.Problem("FrozenLake-v1"), "uniform").value, 4)
        0.0124
    """
    if not isinstance(problem, Problem):
        raise InputError(f"evaluate takes a Problem and then a policy, not {problem!r}.")
    steps = None if steps is None else validate_int("steps", steps, minimum=2)
    policy = read_if_path(policy, encoding)
    use_model = episodes is None and steps is None
    return evaluate_policy(
        problem, policy, episodes=episodes, steps=steps, seed=seed, use_model=use_model
    )


def evaluate_policy(
    problem: Problem,
    policy: Any,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    max_steps: float = math.inf,
    use_model: bool = True,
) -> Result:
    """`evaluate`, with two more options for callers that have a training budget.

    `max_steps` caps the default sample, and does not apply to `episodes` or `steps`. With
    `use_model`, a known model takes precedence over `steps`.
    """
    if episodes is not None:
        episodes = validate_int("episodes", episodes, minimum=2)
        max_steps = math.inf
    policy = policy.policy if isinstance(policy, Result) else policy
    seed = validate_int("seed", seed, minimum=0)
    initial_check_steps = problem.model_check_steps
    with prefer_cpu():
        result = _evaluate_on_model(problem, policy) if use_model and episodes is None else None
        if result is None:
            with _open_sampler_for(problem, policy) as (sampler, partial_policy):
                sampled_policy = _apply_policy_mask(partial_policy.policy, sampler)
                evaluator = MonteCarloEvaluator(
                    problem,
                    sampler,
                    sampled_policy,
                    seed,
                    steps or max_steps,
                    partial_policy.validate_steps,
                )
                estimates = _collect_sample(evaluator, sampler, episodes, steps)
                result = _build_sampled_result(problem, partial_policy.policy, evaluator, estimates)
    model_check_steps = problem.model_check_steps - initial_check_steps
    return replace(result, scoring_steps=result.scoring_steps + model_check_steps)


def compute_max_steps(training_result: Result, budget: Budget) -> float:
    """Return the default cap on the evaluation steps of a run with this training `budget`.

    For a run that stopped early, the cap exceeds its training steps, since its budget did.
    """
    budget_fraction = budget.compute_used_fraction(training_result.episodes, training_result.steps)
    budget_steps = training_result.steps / budget_fraction if budget_fraction else math.inf
    return max(training_result.steps, min(budget_steps, _PYTHON_BUDGET.steps))


def _evaluate_on_model(problem: Problem, policy: Any) -> Result | None:
    # A signal may be in `info` but not in the table, and returns may be too many to enumerate.
    with suppress(NoModelError, UnseenSignalError):
        model = problem.model
        objective = problem.model_objective
        # These import SciPy, which Monte Carlo evaluation does not need.
        from occupax.evaluation.exact import evaluate_exactly
        from occupax.evaluation.return_risk import evaluate_return_risk

        partial_policy = convert_policy(policy, model, problem.criterion)
        spec = partial_policy.policy.spec
        if objective.observes_accumulated_return or spec.observes_accumulated_return:
            result = evaluate_return_risk(problem, partial_policy.policy)
        elif Table.compute_shape(spec) is not None:
            result = evaluate_exactly(problem, partial_policy.policy)
        else:
            return None
        if partial_policy.errors:
            visits = np.asarray(result.occupancy).sum(axis=1) * ~np.asarray(result.terminal_states)
            partial_policy.validate_states(
                np.flatnonzero(visits > _UNREACHED_FRACTION * visits.sum())
            )
        return add_undiscounted_means(problem, result)
    return None


@contextmanager
def _open_sampler_for(problem: Problem, policy: Any) -> Iterator[tuple[Sampler, PartialPolicy]]:
    with ExitStack() as stack:
        sampler = stack.enter_context(closing(open_sampler(problem)))
        partial_policy = convert_policy(policy, sampler, problem.criterion)
        calls_python = isinstance(partial_policy.policy.spec.architecture, FunctionArchitecture)
        if calls_python and isinstance(problem.env, EnvSpec) and sampler.is_compiled:
            # JAX cannot trace most Python functions, so Gymnasium's own environment is stepped.
            python_problem = copy.copy(problem)
            python_problem.env = partial(make_env, problem.env)
            sampler = stack.enter_context(closing(open_sampler(python_problem)))
        yield sampler, partial_policy


def _apply_policy_mask(policy: Policy, sampler: Sampler) -> Policy:
    """Fold the policy's action mask into its table, since samplers apply only the environment's."""
    policy_mask = policy.action_mask
    env_mask = sampler.action_mask
    is_enforced = sampler.env_spaces.has_action_mask and (
        env_mask is None or (env_mask == policy_mask).all()
    )
    spec = policy.spec
    if policy_mask is None or is_enforced or Table.compute_shape(spec) is None:
        return policy
    tables = np.array([member.table() for member in policy.members])
    table = tables[0] if policy.weights is None else tables
    return Policy.from_table(table, spec.env_spaces, spec.criterion, weights=policy.weights)


def _collect_sample(
    evaluator: MonteCarloEvaluator, sampler: Sampler, episodes: int | None, steps: int | None
) -> Estimates:
    default_budget = _COMPILED_BUDGET if sampler.is_compiled else _PYTHON_BUDGET
    if episodes and not steps:
        return evaluator.add_episodes(episodes)
    default_count = evaluator.choose_episode_count(default_budget)
    if steps:
        return evaluator.add_episodes(episodes or MAX_COUNT)
    estimates = evaluator.add_episodes(default_count)
    for _ in range(_MAX_DOUBLINGS):
        if estimates.depends_on_rare_events:
            estimates = evaluator.add_episodes(evaluator.episode_count)
    return estimates


def _build_sampled_result(
    problem: Problem, policy: Policy, evaluator: MonteCarloEvaluator, estimates: Estimates
) -> Result:
    intervals = list(zip(estimates.low.tolist(), estimates.high.tolist(), strict=True))
    if evaluator.is_too_small:
        intervals = [(-math.inf, math.inf)] * len(intervals)
    reports = build_constraint_reports(problem, estimates.values[1:], evaluator.tolerances[1:])
    reports = tuple(
        replace(report, interval=interval, noise=float(half_width))
        for report, interval, half_width in zip(
            reports, intervals[1:], estimates.half_widths[1:], strict=True
        )
    )
    result = Result(
        policy=policy,
        problem=str(problem),
        value=float(estimates.values[0]),
        interval=intervals[0],
        occupancy=evaluator.occupancy,
        constraints=reports,
        notes=_build_notes(problem, evaluator, estimates),
        scoring_steps=evaluator.step_count,
        ended_share=evaluator.absorbing_mass_fraction,
        unseen_share=evaluator.truncated_mass_fraction,
    )
    step_count = min(get_window(problem.criterion), evaluator.max_rollout_length)
    return attach_means(problem, result, evaluator.undiscounted_means, step_count)


def _build_notes(
    problem: Problem, evaluator: MonteCarloEvaluator, estimates: Estimates
) -> tuple[str, ...]:
    utilities = [problem.utility, *(constraint.utility for constraint in problem.constraints)]
    pairs = zip(utilities, estimates.is_interval_withheld, strict=True)
    withheld_names = dict.fromkeys(str(utility) for utility, is_withheld in pairs if is_withheld)
    length = evaluator.max_rollout_length
    step_limit_fraction = evaluator.step_limit_mass_fraction
    time_limit_fraction = evaluator.truncated_mass_fraction - step_limit_fraction
    notes = []
    if time_limit_fraction > _MIN_REPORTED_TIME_LIMIT_MASS:
        notes.append(
            f"{time_limit_fraction:.1%} of the occupancy mass lies past the environment's time "
            "limit, and was not sampled."
        )
    if withheld_names:
        notes.append(
            f"There is no interval for {' or '.join(withheld_names)}: {evaluator.episode_count:,} "
            "episodes cannot bound a signal that was 0 in all of them, or a CVaR tail of fewer "
            "than five episodes."
        )
    if estimates.has_imputed_bins:
        notes.append(
            "Some bins had no visits, which makes a value infinite. Each was given a pseudo-count "
            "of half a step, and the interval is unbounded on that side."
        )
    if problem.criterion.average and length < evaluator.lengths.long:
        notes.append(
            f"The long-run average is extrapolated from rollouts of at most {length:,} steps, the "
            "environment's time limit."
        )
    elif problem.criterion.average:
        notes.append(
            f"The long-run average covers steps {int(BURN_IN_FRACTION * length):,} to {length:,} "
            "of each rollout."
        )
    if evaluator.has_drift:
        notes.append(
            "The average was still drifting early in the rollouts, so the long-run value may lie "
            "outside the interval."
        )
    if evaluator.is_too_small:
        notes.append(
            "There is no interval: the evaluation's step limit allowed only "
            f"{evaluator.episode_count:,} episodes of at most {length:,} steps. {_STEP_LIMIT_HINT}"
        )
    elif step_limit_fraction > _MIN_REPORTED_TRUNCATION:
        notes.append(
            f"The evaluation's step limit truncated rollouts after {length:,} steps, before the "
            f"last {100 * step_limit_fraction:.2g}% of the occupancy mass. {_STEP_LIMIT_HINT}"
        )
    return tuple(notes) + get_collision_notes(evaluator.objective)
