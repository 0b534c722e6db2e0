from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from occupax.cli import options
from occupax.cli.output import print_written_file, redirect_user_output
from occupax.cli.output_paths import validate_output_file


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run or sweep directories.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Default: report.html, inside RUN if only one is given."),
    ] = None,
    optimum: Annotated[
        bool, Option("--optimum/--no-optimum", help="Solve a known model, to plot its optimum.")
    ] = True,
    overwrite: options.Overwrite = False,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Write a self-contained HTML report on one or more runs."""
    from occupax.experiments.report.page import write_report_page
    from occupax.experiments.report.report import collect_report_entries

    directory = runs[0] if len(runs) == 1 and runs[0].is_dir() else Path()
    path = out or directory / "report.html"
    validate_output_file(path, ".html", ".htm", overwrite=overwrite)
    with redirect_user_output():
        entries = collect_report_entries(runs, optimum, trust)
        write_report_page(entries, path)
    values = [{"run": entry.name, "value": entry.result.summary()["value"]} for entry in entries]
    print_written_file(path, entries[0].result, as_json, runs=values)
