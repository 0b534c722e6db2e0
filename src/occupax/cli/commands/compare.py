import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import occupax as ox
from occupax._support.errors import InputError
from occupax.cli import options
from occupax.cli.output import print_summary, redirect_user_output
from occupax.config.run_config import RunConfig
from occupax.config.syntax import ExpressionParser
from occupax.config.values import parse_value


@options.add_config_flags(options.LEARN_FLAGS, "algorithm", "settings", "evaluate")
def compare(
    run_config: RunConfig,
    algorithms: Annotated[
        list[str] | None,
        Option(
            "--algorithms",
            "--algorithm",
            metavar="NAMES",
            help="Such as 'nvrpg,maxent' or 'nvrpg(step_size=0.01)'. Repeatable. Default: every "
            "algorithm that supports the problem.",
        ),
    ] = None,
    seeds: Annotated[
        int, Option(metavar="COUNT", help="The number of seeds, starting at --seed.")
    ] = 5,
    points: Annotated[
        int | None, Option(metavar="COUNT", help="The number of policies evaluated per run.")
    ] = None,
    scoring_episodes: Annotated[
        int | None, Option(metavar="COUNT", help="The number of episodes per evaluated policy.")
    ] = None,
    optimum: Annotated[
        str, Option(metavar="VALUE", help="The optimal value, or whether to solve for it.")
    ] = "true",
    workers: options.Workers = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="The directory for the table, the learning curves and the plot."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run several algorithms and seeds on one problem."""
    from occupax.config.problem_builder import build_problem
    from occupax.config.run_arguments import build_learn_arguments
    from occupax.experiments.comparison import prepare_output_directory

    with redirect_user_output():
        out = out and prepare_output_directory(out, overwrite)
        problem = build_problem(run_config)
        selected = None
        if algorithms:
            selected = [algorithm for text in algorithms for algorithm in _parse_algorithms(text)]
        comparison = ox.compare(
            problem,
            selected,
            episodes=run_config.episodes,
            steps=run_config.steps,
            seeds=range(run_config.seed, run_config.seed + seeds),
            policy=build_learn_arguments(run_config).get("policy"),
            points=points,
            scoring_episodes=scoring_episodes,
            evaluation_steps=run_config.evaluation_steps,
            optimum=parse_value(optimum),
            workers=workers,
        )
    print_summary(comparison, as_json)
    if out is not None:
        comparison.save(out, overwrite=overwrite)


def _parse_algorithms(text: str) -> list[Any]:
    """Parse a list such as 'nvrpg(step_size=0.01, baseline=false), maxent'."""
    from occupax.algorithms import create_algorithm

    algorithms = []
    for item in filter(str.strip, re.split(r",(?![^()]*\))", text)):
        call = ExpressionParser(item).parse_all(ExpressionParser.parse_call)
        if call.arguments:
            raise InputError(
                f"In {item.strip()!r}: pass each setting by keyword, as in step_size=0.01."
            )
        algorithms.append(create_algorithm(call.name, **call.keywords))
    return algorithms
