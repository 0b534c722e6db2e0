"""Register the commands, run one, and convert any exception to a message and an exit code."""

import atexit
import gc
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NoReturn

import platformdirs
import typer

from occupax._support.errors import Infeasible, OccupaxError
from occupax.cli import commands

EXIT_UNEXPECTED_ERROR = 1
EXIT_INVALID_INPUT = 2
EXIT_INFEASIBLE = 3
# The help lists these first, and the others alphabetically.
_PRIMARY_COMMANDS = ("learn", "solve", "evaluate")
# JAX scans the whole cache on each write, so a much larger one would slow down cold starts.
_MAX_CACHE_BYTES = 30_000_000


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"occupax {version('occupax')}")
        raise typer.Exit


def _configure_process(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Maximise any function of a policy's occupancy measure, from samples or exactly."""
    if "jax" not in sys.modules:  # Otherwise the command is embedded in another program.
        _reduce_garbage_collection()
        _enable_compilation_cache()


def _reduce_garbage_collection() -> None:
    """Imports and tracing create long-lived objects. Scanning them took a sixth of a short run."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache. The user's JAX variables take precedence."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    cache_directory = platformdirs.user_cache_path("occupax", appauthor=False) / "jax"
    with suppress(OSError):
        # The cache holds executable code, so only its owner may write to it.
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(cache_directory, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_CACHE_BYTES))


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_configure_process,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in sorted(names, key=lambda name: (*_PRIMARY_COMMANDS, name).index(name)):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        app.command(name)(getattr(module, name))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with `arguments` (by default, `sys.argv[1:]`), and exit."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        build_app()(arguments, prog_name="occupax")
    except Exception as error:
        if os.environ.get("OCCUPAX_TRACEBACK"):
            raise
        _exit_with_error(error)


def _exit_with_error(error: Exception) -> NoReturn:
    if isinstance(error, OccupaxError):
        message = str(error)
        exit_code = EXIT_INFEASIBLE if isinstance(error, Infeasible) else EXIT_INVALID_INPUT
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = (
            f"{type(error).__name__} at {frame.filename}, line {frame.lineno}: {error}\n"
            "Set OCCUPAX_TRACEBACK=1 to see the traceback."
        )
        exit_code = EXIT_UNEXPECTED_ERROR
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(exit_code)
