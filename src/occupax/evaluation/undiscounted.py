"""The undiscounted mean of a signal, reported beside a discounted `Mean` constraint."""

from collections.abc import Mapping
from dataclasses import replace

from occupax.core.criterion import Criterion
from occupax.problem import Problem
from occupax.results.result import Result
from occupax.utilities.base import BaseUtility, SumUtility
from occupax.utilities.reward import Mean

# Without a horizon, the mean covers 99% of the discounted mass, within these numbers of steps.
_MASS_AFTER_WINDOW = 1e-2
_MIN_WINDOW = 1_000
_MAX_WINDOW = 10_000


def get_window(criterion: Criterion) -> int:
    """How many steps from the start of a rollout the undiscounted mean covers."""
    length = criterion.compute_rollout_length(_MASS_AFTER_WINDOW)
    return criterion.horizon or min(max(length, _MIN_WINDOW), _MAX_WINDOW)


def find_mean_signals(problem: Problem) -> set[str]:
    """The signals of the discounted constraints that are sums of `Mean` terms."""
    if problem.criterion.discount == 1:
        return set()
    utilities = (constraint.utility for constraint in problem.constraints)
    sums = filter(None, map(_decompose_sum_of_means, utilities))
    return {name for weighted_names, _ in sums for _, name in weighted_names}


def attach_means(
    problem: Problem, result: Result, means: Mapping[str, float], step_count: int
) -> Result:
    """Fill in the reports of `result`, from the undiscounted `means` of `find_mean_signals`."""
    reports = list(result.constraints)
    for index, constraint in enumerate(problem.constraints):
        if means and (terms := _decompose_sum_of_means(constraint.utility)):
            weighted_names, constant = terms
            mean = constant + sum(weight * means[name] for weight, name in weighted_names)
            reports[index] = replace(
                reports[index], undiscounted_mean=float(mean), undiscounted_steps=step_count
            )
    return replace(result, constraints=tuple(reports))


def add_undiscounted_means(problem: Problem, result: Result) -> Result:
    """Add the exact undiscounted mean to each discounted `Mean` constraint of an exact result."""
    names = find_mean_signals(problem)
    if not names or result.interval is not None:
        return result
    # It imports SciPy, which Monte Carlo evaluation does not need.
    from occupax.evaluation.undiscounted_visits import count_undiscounted_visits

    model = problem.model
    visits, step_count = count_undiscounted_visits(
        problem, result.policy, get_window(problem.criterion)
    )
    weights = visits[model.state, model.action] * model.probability
    means = {name: weights @ model.signals[name] / weights.sum() for name in names}
    return attach_means(problem, result, means, step_count)


def _decompose_sum_of_means(utility: BaseUtility) -> tuple[list[tuple[float, str]], float] | None:
    """The (weight, signal) pairs and the constant; None if any term is not a `Mean`."""
    total = utility if isinstance(utility, SumUtility) else SumUtility(((1.0, utility),))
    pairs = [
        (weight, summand.name) for weight, summand in total.summands if isinstance(summand, Mean)
    ]
    return (pairs, total.constant) if len(pairs) == len(total.summands) else None
