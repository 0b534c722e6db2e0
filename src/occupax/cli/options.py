"""The flags that several commands share.

A flag that sets a `RunConfig` field defaults to None, so that it overrides the problem file only
when it is given.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from occupax._support.errors import InputError
from occupax.config.problem_file import read_problem_file
from occupax.config.run_config import RunConfig
from occupax.config.values import parse_value

# Typer does not look inside `type` statements.
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
PolicyCsv = Annotated[
    Path | None, Option(metavar="FILE", help="Write the whole policy to this CSV file.")
]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
OutputDirectory = Annotated[Path | None, Option(metavar="DIR", help="The output directory.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace existing output files, or a run in the output directory."),
]
CheckpointEvery = Annotated[
    float | None,
    Option(metavar="EPISODES", help="The checkpoint interval. Default: every few seconds."),
]
LogDirectory = Annotated[
    Path | None,
    Option("--tensorboard", metavar="DIR", help="Write TensorBoard logs to this directory."),
]
ProblemFile = Annotated[
    Path | None,
    Option("--problem", metavar="FILE", help="A problem file that replaces the run's problem."),
]
Trust = Annotated[
    bool, Option("--trust", help="Import the modules that a run from another machine names.")
]
Workers = Annotated[
    int | None, Option(metavar="COUNT", help="The number of parallel runs. Default: one per core.")
]
type _Command = Callable[..., None]


def _make_flag(value_type: Any, metavar: str | None, help_text: str, *names: str) -> Any:
    option = Option(*names, metavar=metavar, help=help_text, show_default=False)
    return Annotated[value_type | None, option]


_ENV_ARGUMENT = Argument(
    help="A Gymnasium id, a CSV or xlsx model, module:name, or a TOML problem file."
)
PROBLEM_FLAGS = {
    "utility": _make_flag(
        str, "TEXT", "The utility to maximise, such as 'reward + entropy'. Default: reward."
    ),
    "constraints": _make_flag(
        list[str],
        "TEXT",
        "A constraint, such as 'mean(spend) <= 40'. Repeatable.",
        "--constraint",
        "--constraints",
    ),
    "parameters": _make_flag(
        list[str],
        "NAME=NUMBER",
        "A named number for the utility and the constraints. Repeatable.",
        "--parameter",
    ),
    "discount": _make_flag(
        float, "NUMBER", "The discount factor. Default: 0.99, without --horizon or --average."
    ),
    "horizon": _make_flag(float, "STEPS", "A finite horizon."),
    "average": _make_flag(bool, None, "Use the long-run average criterion."),
    "after_end": _make_flag(str, "RULE", "After termination: stay (the default), stop or restart."),
    "masks": _make_flag(bool, None, "Apply action masks. Default: yes."),
    "start": _make_flag(
        str, "STATE", "A model's initial state, uniform, or '{new: 0.8, worn: 0.2}'."
    ),
    "env_args": _make_flag(
        list[str], "NAME=VALUE", "A keyword argument of the environment. Repeatable.", "--env-arg"
    ),
    "encoding": _make_flag(
        str, "NAME", "The encoding of CSV files, such as cp1252. Default: UTF-8."
    ),
}
LEARN_FLAGS = {
    "algorithm": _make_flag(str, "NAME", "The algorithm, such as auto (the default) or nvrpg."),
    "settings": _make_flag(
        list[str], "NAME=VALUE", "A hyperparameter of the algorithm. Repeatable.", "--setting"
    ),
    "episodes": _make_flag(float, "COUNT", "The training budget, in episodes."),
    "steps": _make_flag(float, "COUNT", "The training budget, in environment steps."),
    "seed": _make_flag(int, "NUMBER", "The random seed. Default: 0."),
    "policy": _make_flag(
        str, "CLASS", "The architecture, such as table, network or 'network(hidden=[32, 32])'."
    ),
    "evaluate": _make_flag(bool, None, "Evaluate the final policy. Default: yes."),
    "evaluation_steps": _make_flag(
        float, "COUNT", "Steps for the final evaluation. Default: at most the budget."
    ),
}
SOLVE_FLAGS = {
    "tolerance": _make_flag(float, "NUMBER", "The relative optimality gap. Default: 1e-6."),
    "time_limit": _make_flag(
        float, "SECONDS", "Stop after this time, and return the best policy so far with its gap."
    ),
}


def make_flag_parameters(flags: Mapping[str, Any]) -> list[inspect.Parameter]:
    """Make one keyword-only parameter, with the default None, for each flag."""
    return [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for name, flag in flags.items()
    ]


def set_signature(command: Any, parameters: Sequence[inspect.Parameter]) -> None:
    """Set the signature and the annotations from which Typer derives the flags of `command`."""
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def add_config_flags(flags: dict[str, Any], *excluded: str) -> Callable[[_Command], _Command]:
    """Make a decorator that adds ENV, `PROBLEM_FLAGS` and `flags`, except those `excluded`.

    The decorated command receives their values as one `RunConfig`, in its first parameter.
    """
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    config_flags = {
        name: flag for name, flag in (PROBLEM_FLAGS | flags).items() if name not in excluded
    }
    config_parameters = [
        inspect.Parameter("env", keyword_only, annotation=Annotated[str, _ENV_ARGUMENT]),
        *make_flag_parameters(config_flags),
    ]

    def decorate_command(command: _Command) -> _Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in ("env", *config_flags)}
            command(apply_flags(values), **arguments)

        _, *parameters = inspect.signature(command).parameters.values()
        parameters = [parameter.replace(kind=keyword_only) for parameter in parameters]
        set_signature(run_command, config_parameters + parameters)
        return run_command

    return decorate_command


def apply_flags(flags: dict[str, Any], base: RunConfig | None = None) -> RunConfig:
    """Apply the given flags to the problem file that `env` names, or else to `base`."""
    overrides = {name: value for name, value in flags.items() if value is not None}
    is_problem_file = overrides.get("env", "").lower().endswith(".toml")
    base = read_problem_file(overrides.pop("env")) if is_problem_file else base or RunConfig()
    for table_name in ("env_args", "settings", "parameters"):
        for name, text in map(parse_assignment, overrides.pop(table_name, ())):
            overrides[f"{table_name}.{name}"] = parse_value(text)
    if overrides.get("start", "").lstrip().startswith("{"):
        overrides["start"] = parse_value(overrides["start"])
    return base.with_overrides(overrides, directory=".")


def parse_assignment(text: str) -> tuple[str, str]:
    """Split NAME=VALUE. Hyphens in the name become underscores."""
    name, separator, value = text.partition("=")
    if not separator or not name.strip():
        raise InputError(f"Expected NAME=VALUE, not {text!r}.")
    return name.strip().replace("-", "_"), value


def parse_list(text: str) -> list[Any]:
    """Parse comma-separated values. A comma inside brackets belongs to its value."""
    values = parse_value(f"[{text}]")
    return list(values[0] if len(values) == 1 and isinstance(values[0], list) else values)
