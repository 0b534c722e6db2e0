import inspect
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import occupax as ox
from occupax._support.errors import InputError
from occupax.cli import options
from occupax.cli.output import print_summary, redirect_user_output
from occupax.config.problem_file import read_problem_file

_SAMPLE_SIZE_HELP = "The sample size of a Monte Carlo estimate, used even if the model is known."


def evaluate(
    source: Annotated[Path, Argument(metavar="RUN", help="A run directory, or a policy CSV file.")],
    episodes: Annotated[float | None, Option(metavar="COUNT", help=_SAMPLE_SIZE_HELP)] = None,
    steps: Annotated[float | None, Option(metavar="COUNT", help=_SAMPLE_SIZE_HELP)] = None,
    seed: Annotated[int, Option(metavar="NUMBER", help="The random seed.")] = 0,
    env: Annotated[
        str | None, Option(metavar="TEXT", help="An environment that replaces the run's.")
    ] = None,
    problem_file: options.ProblemFile = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
    **problem_flags: Any,
) -> None:
    """Evaluate a saved run's policy or a policy CSV. Flags override the run's problem."""
    from occupax._support.progress import show_progress_bar
    from occupax.api.resume import get_trusted_config
    from occupax.config.problem_builder import build_problem
    from occupax.config.run_arguments import build_learn_arguments
    from occupax.results.saved_run import read_run

    is_policy_file = source.suffix.lower() in (".csv", ".xlsx") and not source.is_dir()
    saved_run = None if is_policy_file else read_run(source)
    base_config = None
    if problem_file:
        base_config = read_problem_file(problem_file)
    elif saved_run:
        base_config = get_trusted_config(saved_run, trust)
    elif env is None:
        raise InputError(f"{source} holds a policy but no problem. Pass --env or --problem.")
    run_config = options.apply_flags({"env": env, **problem_flags}, base_config)
    sampling_arguments: Any = {"episodes": episodes, "steps": steps, "seed": seed}
    with redirect_user_output(), show_progress_bar("evaluate") as update_progress:
        update_progress(0.0, "evaluating")
        problem = build_problem(run_config)
        policy = (
            saved_run.read_result(build_learn_arguments(run_config).get("policy"))
            if saved_run
            else source
        )
        result = ox.evaluate(problem, policy, encoding=run_config.encoding, **sampling_arguments)
    print_summary(result, as_json)


def _declare_problem_flags(command: Any) -> None:
    """Replace `**problem_flags` with the shared flags in the signature that Typer reads."""
    *parameters, _ = inspect.signature(command).parameters.values()
    options.set_signature(command, parameters + options.make_flag_parameters(options.PROBLEM_FLAGS))


_declare_problem_flags(evaluate)
