"""Validate a command's output files before it does any work."""

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from occupax._support.errors import InputError
from occupax.config.run_config import RunConfig

if TYPE_CHECKING:
    from occupax.problem import Problem


def validate_output_file(
    path: Path | None, *suffixes: str, overwrite: bool, run_config: RunConfig | None = None
) -> None:
    """Raise unless the command may write `path`. The inputs of `run_config` are never replaced."""
    if path is None:
        return
    path = path.expanduser()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The file name {path} must end in {' or '.join(suffixes)}.")
    is_read_only = path.exists() and not os.access(path, os.W_OK)
    # An atomic write creates a temporary file in the directory.
    directory = path.resolve().parent
    if path.is_dir() or is_read_only or not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise InputError(f"{path} cannot be written. Use a file in an existing writable directory.")
    is_in_run_directory = any(path.with_name(name).exists() for name in ("run.json", ".lock"))
    if is_in_run_directory and path.name.lower() == "history.csv":
        raise InputError(f"{path} is part of a run. Write to another file.")
    if run_config and path.is_file() and _is_input_file(path, run_config):
        raise InputError(f"{path} is one of this problem's inputs. Write to another file.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Name another file, or add --overwrite to replace it.")


def _is_input_file(path: Path, run_config: RunConfig) -> bool:
    model_path = Path(run_config.get_directory("env")) / Path(run_config.env).expanduser()
    expressions = (run_config.utility, *run_config.constraints)
    is_in_expression = any(path.name in text for text in expressions)
    return is_in_expression or (model_path.exists() and path.samefile(model_path))


def validate_tabular_policy(problem: "Problem") -> None:
    """Raise unless a policy learned for `problem` can be written as a CSV table."""
    from occupax.policies.base import PolicySpec
    from occupax.policies.table import Table
    from occupax.sampling.factory import open_sampler
    from occupax.sampling.probe import Probe
    from occupax.task import Budget

    with closing(open_sampler(problem)) as sampler:
        objective = Probe(problem, sampler, Budget()).bind_objective()
        observes_return = objective.observes_accumulated_return
        spec = PolicySpec(Table(), sampler.env_spaces, problem.criterion, observes_return)
    if Table.compute_shape(spec) is None:
        reason = (
            "depends on the accumulated return"
            if observes_return
            else "has observations or actions that cannot be enumerated"
        )
        raise InputError(
            f"--policy-csv requires a tabular policy, but this policy {reason}. Save the run "
            "with --out, and then use occupax export."
        )
