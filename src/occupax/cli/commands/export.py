from pathlib import Path
from typing import Annotated

from typer import Option

from occupax.cli import options
from occupax.cli.output import print_written_file
from occupax.cli.output_paths import validate_output_file


def export(
    run: options.RunPath,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A .csv or .onnx file. Default: in the run directory, as CSV if the states "
            "can be enumerated.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a run's policy as a labelled table, or as an ONNX model."""
    from occupax.export.policy_table import has_table
    from occupax.results.saved_run import read_run

    saved_run = read_run(run)
    result = saved_run.read_result()
    path = out or saved_run.path / ("policy.csv" if has_table(result.policy) else "policy.onnx")
    validate_output_file(path, ".csv", ".onnx", overwrite=overwrite)
    result.export(path)
    print_written_file(path, result, as_json)
