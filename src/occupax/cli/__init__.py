"""The `occupax` command: parse the arguments, call the library and print the result.

Each module in `commands` defines the command of the same name. They defer their imports of JAX,
so that `--help` starts quickly.
"""

from occupax.cli.app import main

__all__ = ["main"]
