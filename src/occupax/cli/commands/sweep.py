from typing import Annotated, Any

from typer import Exit, Option

import occupax as ox
from occupax.cli import options
from occupax.cli.output import print_summary, redirect_user_output
from occupax.config.run_config import RunConfig
from occupax.config.values import parse_value


@options.add_config_flags(options.LEARN_FLAGS, "seed")
def sweep(
    run_config: RunConfig,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUES", help="A grid axis, such as 'step_size=0.01,0.1'. Repeatable."
        ),
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="SEEDS", help="The number of seeds, or a list such as 3,4,5.")
    ] = None,
    out: options.OutputDirectory = None,
    workers: options.Workers = None,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="threads, processes or ray. Default: automatic.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Learn for many seeds and settings. A rerun skips the completed runs."""
    arguments: dict[str, Any] = {
        "vary": {
            name: options.parse_list(text)
            for name, text in map(options.parse_assignment, vary or ())
        },
        "seeds": seeds and (options.parse_list(seeds) if "," in seeds else parse_value(seeds)),
        "backend": backend,
    }
    with redirect_user_output():
        sweep_result = ox.sweep(run_config, out=out, workers=workers, **arguments)
    print_summary(sweep_result, as_json)
    if sweep_result.failures:
        raise Exit(1)
