from typing import Annotated, Any

from typer import Option

import occupax as ox
from occupax.cli import options
from occupax.cli.output import print_summary, redirect_user_output
from occupax.config.problem_file import read_problem_file

_BUDGET_OPTION = Option(
    metavar="COUNT", help="A new total budget, counted from the start of the run."
)


def resume(
    run: options.RunPath,
    episodes: Annotated[float | None, _BUDGET_OPTION] = None,
    steps: Annotated[float | None, _BUDGET_OPTION] = None,
    evaluation_steps: Annotated[
        float | None, Option(metavar="COUNT", help="Steps for the final evaluation.")
    ] = None,
    checkpoint_every: options.CheckpointEvery = None,
    log: options.LogDirectory = None,
    problem_file: options.ProblemFile = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Finish a run from its last checkpoint, or extend it."""
    from occupax.config.problem_builder import build_problem

    counts: Any = {
        "episodes": episodes,
        "steps": steps,
        "checkpoint_every": checkpoint_every,
        "evaluation_steps": evaluation_steps,
    }
    with redirect_user_output():
        problem = build_problem(read_problem_file(problem_file)) if problem_file else None
        callback = ox.TensorBoard(log) if log else None
        result = ox.resume(run, problem, **counts, trust=trust, callback=callback)
    print_summary(result, as_json)
