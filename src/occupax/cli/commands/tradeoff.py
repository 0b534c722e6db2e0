import math
import re
from pathlib import Path
from typing import Annotated

from typer import Option

from occupax._support.errors import Infeasible, InputError, parse_finite_float
from occupax.cli import options
from occupax.cli.output import print_summary, redirect_user_output
from occupax.cli.output_paths import validate_output_file
from occupax.config.run_config import RunConfig


@options.add_config_flags(options.LEARN_FLAGS | options.SOLVE_FLAGS)
def tradeoff(
    run_config: RunConfig,
    vary: Annotated[
        str, Option(metavar="NAME=VALUES", help="Such as w=0,0.1,1 or w=FIRST:LAST:COUNT.")
    ],
    learn: Annotated[
        bool | None,
        Option("--learn/--solve", help="Default: learn if there is a budget or an algorithm."),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="A PNG, SVG or PDF file for the plot.")
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="A CSV file for the table.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Solve or learn over a range of one weight or constraint bound.

    Use a named parameter in the utility or a constraint: --utility 'reward + w * entropy'
    --vary w=0:1:11, or --constraint 'mean(spend) <= budget' --vary budget=20,40,80.
    """
    from occupax.config.problem_builder import build_env, build_problem
    from occupax.config.run_arguments import build_learn_arguments, build_solve_arguments
    from occupax.experiments import tradeoff as curves

    name, values_text = options.parse_assignment(vary)
    key = _find_config_key(name, run_config)
    settings = _parse_settings(values_text, curves.MAX_POINTS)
    validate_output_file(plot, ".png", ".svg", ".pdf", overwrite=overwrite, run_config=run_config)
    validate_output_file(csv, ".csv", overwrite=overwrite, run_config=run_config)
    if learn is None:
        learn = any((run_config.algorithm, run_config.episodes, run_config.steps))
    with redirect_user_output():
        env = build_env(run_config)
        curve = curves.tradeoff(
            lambda setting: build_problem(run_config.with_overrides({key: setting}), env),
            settings,
            "learn" if learn else "solve",
            name=name,
            **(build_learn_arguments if learn else build_solve_arguments)(run_config),
        )
    if not any(curve.results):
        raise Infeasible(
            f"Every setting is infeasible. For the last one: {curve.points[-1].reason}"
        )
    print_summary(curve, as_json)
    if csv is not None:
        curve.write_csv(csv)
    if plot is not None:
        curve.plot(plot)


def _find_config_key(name: str, run_config: RunConfig) -> str:
    """Return the key of `run_config` that `--vary name=...` overrides."""
    identifier_pattern = rf"(?<![\w.:]){re.escape(name)}(?![\w.:]|\s*[(=])"
    if re.search(identifier_pattern, " ".join((run_config.utility, *run_config.constraints))):
        return f"parameters.{name}"
    if name in ("discount", "horizon"):
        return name
    raise InputError(
        f"Neither the utility nor a constraint uses {name}. Write it in place of a number, as in "
        f"--utility 'reward + {name} * entropy'."
    )


def _parse_settings(text: str, max_count: int) -> list[float]:
    """Parse a comma-separated list, or an evenly spaced range FIRST:LAST:COUNT."""
    numbers = [parse_finite_float(value) for value in options.parse_list(text.replace(":", ","))]
    if all(map(math.isfinite, numbers)):
        if ":" not in text:
            return numbers
        if len(numbers) == 3 and numbers[2] in range(2, max_count + 1):
            first, last, count = numbers
            step = (last - first) / (count - 1)
            return [float(f"{first + index * step:.12g}") for index in range(int(count))]
    raise InputError(
        "--vary takes a list such as 0,0.1,1, or FIRST:LAST:COUNT with COUNT from 2 to "
        f"{max_count:,}; got {text!r}."
    )
