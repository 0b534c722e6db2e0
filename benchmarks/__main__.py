"""Run the named benchmarks, or all of them, each in a separate process."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

MODULES = {
    path.stem: f"benchmarks.{path.parent.name}.{path.stem}"
    for path in Path(__file__).parent.glob("*/[a-z]*.py")
    if "\ndef main(" in path.read_text()
}
NAMES = sorted(MODULES)
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
parser.add_argument("--quick", action="store_true", help="small sizes and few seeds")
parser.add_argument("--only", metavar="PATTERN", help="for `everything`: the cases that match")
arguments = parser.parse_args()
if unknown_names := set(arguments.names) - set(NAMES):
    parser.error(f"no benchmark named {', '.join(unknown_names)}; choose from {', '.join(NAMES)}")
if arguments.only and arguments.names != ["everything"]:
    parser.error("--only applies only to the benchmark `everything`")
if len(arguments.names) == 1:
    patterns = [arguments.only] if arguments.only else []
    importlib.import_module(MODULES[arguments.names[0]]).main(arguments.quick, *patterns)
else:
    for name in arguments.names or NAMES:
        print(f"\n# {name}", flush=True)
        flags = ["--quick"] * arguments.quick
        subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], check=True)
