"""`solve`: the optimum of a known model, with a certificate."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from occupax._support.errors import InputError, validate_positive_float
from occupax._support.progress import show_progress_bar
from occupax.api.solve_return_risk import solve_return_risk
from occupax.evaluation.exact import build_optimum_result
from occupax.evaluation.undiscounted import add_undiscounted_means
from occupax.exact.mdp.stopping_criteria import Deadline
from occupax.exact.solvers.optimize import Optimum, optimize_policy
from occupax.policies.policy import Policy
from occupax.problem import Problem
from occupax.results.result import Result

LOCAL_OPTIMUM_NOTE = (
    "The optimum is local, with no certificate, because the problem is not known to be concave. "
    "If your own function is concave, declare it with Utility(f, concave=True)."
)
INFEASIBLE_NOTE = "No feasible policy was found, which does not prove that none exists."
NONSTATIONARY_OPTIMUM_NOTE = (
    "The long-run optimum divides its time between recurrent classes that a stationary policy "
    "cannot move between, or only too rarely to compute. This is the best stationary policy found. "
    "With discount= or horizon=, the optimum is attainable."
)
SLOW_MIXING_NOTE = (
    "This policy mixes slowly: its long-run average takes over a million steps to converge. For a "
    "policy that performs well sooner, pass discount= or horizon=."
)


def solve(
    problem: Problem,
    *,
    tolerance: float = 1e-6,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> Result:
    """Compute the optimal policy from the problem's known model.

    Args:
        problem: Its environment is a `TabularMDP`, or has a transition table `P`.
        tolerance: Stop once the optimality gap is at most tolerance × |value|. An offset common to
            all policies does not count, and near 0 the range of the rewards replaces |value|.
        time_limit: After this many seconds, as on Ctrl-C, return the best policy so far.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        A `Result` with the policy, its exact value, its optimality gap and the shadow prices.

    Raises:
        Infeasible: If it is proven that no policy satisfies the constraints.
        InputError: If an argument is invalid, or the environment has no known model.

    Example:
        >>> import occupax as ox
        >>> ox.solve(ox.Problem("FrozenLake-v1", discount=0.9)).status
        'optimal'
    """
    if not isinstance(problem, Problem):
        raise InputError(f"solve takes a Problem, such as ox.Problem(env, utility): {problem!r}.")
    tolerance = validate_positive_float("tolerance", tolerance)
    seconds = math.inf if time_limit is None else validate_positive_float("time_limit", time_limit)
    deadline = Deadline(time.monotonic() + seconds)
    solver = (
        solve_return_risk
        if problem.model_objective.observes_accumulated_return
        else _solve_for_table
    )
    constraint_names = [str(constraint) for constraint in problem.constraints]
    with show_progress_bar("solve", progress) as report_progress, _expire_on_interrupt(deadline):
        deadline.report_progress = lambda gap_ratio: report_progress(
            _estimate_progress(gap_ratio), f"gap {gap_ratio:.0e} × tolerance"
        )
        optimum, result = solver(
            problem, tolerance=tolerance, deadline=deadline, constraint_names=constraint_names
        )
    result = add_undiscounted_means(problem, result)
    pairs = zip(result.constraints, optimum.lagrange_multipliers, strict=True)
    reports = tuple(replace(report, price=float(multiplier)) for report, multiplier in pairs)
    return replace(
        result,
        gap=optimum.gap,
        constraints=reports,
        method="solve",
        settings={"tolerance": tolerance},
        status=_get_status(optimum, deadline),
        notes=result.notes + _build_notes(optimum),
    )


def _solve_for_table(problem: Problem, **settings: Any) -> tuple[Optimum, Result]:
    model = problem.model
    criterion = problem.criterion
    optimum = optimize_policy(model, criterion, problem.model_objective, **settings)
    policy = Policy.from_table(
        optimum.policy_table,
        model.env_spaces,
        criterion,
        action_mask=model.action_mask if model.env_spaces.has_action_mask else None,
        states=model.states,
        actions=model.actions,
    )
    return optimum, build_optimum_result(problem, policy, optimum)


def _estimate_progress(gap_ratio: float) -> float:
    """Map gap / tolerance to [0, 1]. It typically starts at about 1e7."""
    return max(1 - math.log10(max(gap_ratio, 1)) / 7, 0)


def _get_status(optimum: Optimum, deadline: Deadline) -> str:
    if optimum.is_solved and optimum.is_local:
        return "local optimum"
    if optimum.is_solved:
        return "approximate" if optimum.gap is None else "optimal"
    if deadline.is_expired:
        return "interrupted" if deadline.is_interrupted else "time limit"
    return "no further progress"


def _build_notes(optimum: Optimum) -> tuple[str, ...]:
    notes = {
        LOCAL_OPTIMUM_NOTE: optimum.is_local,
        INFEASIBLE_NOTE: not optimum.is_feasible,
        NONSTATIONARY_OPTIMUM_NOTE: optimum.requires_nonstationary_policy,
        SLOW_MIXING_NOTE: optimum.is_slow_mixing,
    }
    return tuple(note for note, applies in notes.items() if applies)


@contextmanager
def _expire_on_interrupt(deadline: Deadline) -> Iterator[None]:
    """The first Ctrl-C expires `deadline`. A second one raises `KeyboardInterrupt`."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def handle_interrupt(*_: object) -> None:
        deadline.is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
