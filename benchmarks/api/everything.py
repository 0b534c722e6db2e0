"""Every algorithm, utility, sampler, solver path, reader and command, at 1×, 10× and 100×.

Each case runs in a separate process, after its imports. "Cold" is the first call at a size, and
"warm" the next. A command is cold when its compilation cache is empty. Its baseline ("bare") is
starting JAX and then running the warm job. Memory is read from Linux's /proc.
"""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import chdir, suppress
from pathlib import Path

import occupax as ox
from benchmarks.api.everything_cases import build_cases
from benchmarks.api.everything_inputs import measure_min_seconds

MAX_REPEATED_SECONDS = 2.5
"""A slower cold call at 100× is not repeated. Its time is an upper bound on the warm call's."""
CASE_TIMEOUT_SECONDS = 40
"""After this timeout, a case reports only the sizes that it has finished."""
COLUMNS = ["Case", "Small size", "Cold, s", "Warm, s", "Warm ÷ bare", "Peak MB", "Command, s"]


def read_peak_megabytes(process="self"):
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(match[1]) / 1024 if match else 0


def time_process(*arguments):
    """Return the seconds and peak MB, with the compilation cache in the current directory."""
    variables = {"XDG_CACHE_HOME": os.getcwd(), "PYTHONPATH": str(Path(__file__).parents[2])}
    start_time = time.perf_counter()
    peak_megabytes = 0
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak_megabytes = max(peak_megabytes, read_peak_megabytes(child.pid))
            time.sleep(0.005)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return time.perf_counter() - start_time, peak_megabytes


def time_command(job):
    return time_process("-m", "occupax", *job.prepare_command().split())


def measure_case(name, scales, directory, pipe):
    """Send a mapping of measurements through `pipe` for each of `scales`."""
    with chdir(directory), suppress(ox.InputError if name.startswith("network") else ()):
        for scale in scales:
            job = build_cases()[name](scale)
            row = {}
            Path("/proc/self/clear_refs").write_text("5")  # Reset the peak resident size.
            if job.recompiles or scale == 1:
                row["cold"] = timeit.timeit(job.call, number=1)
            row["bound"] = scale == 100 and row.get("cold", 0) > MAX_REPEATED_SECONDS
            warm_seconds = row["cold"] if row["bound"] else measure_min_seconds(job.call, 1)
            row |= {"size": job.size, "warm": warm_seconds, "peak": read_peak_megabytes()}
            row["ratio"] = row["warm"] / job.time_baseline()
            if job.prepare_command and (
                scale == 1 or (job.recompiles and name.startswith("command"))
            ):
                row["command cold"] = time_command(job)[0]
            if name.startswith("command"):
                row["command"], row["command peak"] = time_command(job)
            pipe.send(row)


def collect_rows(name, scales):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, *{getattr(ox, export).__module__ for export in ox.__all__}]
    )
    parent_pipe, child_pipe = context.Pipe()
    rows = []
    deadline = time.monotonic() + CASE_TIMEOUT_SECONDS
    with tempfile.TemporaryDirectory() as directory, suppress(EOFError):
        process = context.Process(target=measure_case, args=(name, scales, directory, child_pipe))
        process.start()
        child_pipe.close()
        while len(rows) < len(scales) and parent_pipe.poll(deadline - time.monotonic()):
            rows.append(parent_pipe.recv())
        process.kill()
    process.join()
    if process.exitcode > 0:
        raise RuntimeError(f"The case {name!r} failed.")
    return rows


def format_measurements(rows, key):
    def format_value(row):
        return "≤" * (row["bound"] and key in ("warm", "ratio")) + f"{float(f'{row[key]:.2g}'):g}"

    return ", ".join(format_value(row) for row in rows if key in row)


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main(quick, only=""):
    scales = (1, 10) if quick else (1, 10, 100)
    jax_seconds = min(time_process("-c", "import jax; jax.devices()")[0] for _ in range(2))
    help_seconds = time_process("-m", "occupax", "--help")[0]
    print(f"Starting JAX takes {jax_seconds:.2f} s, and `occupax --help` {help_seconds:.2f} s.\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    for name in filter(re.compile(only).search, build_cases()):
        if not (rows := collect_rows(name, scales)):
            continue  # The algorithm does not support this problem.
        size = rows[0]["size"] + f" (stopped at {CASE_TIMEOUT_SECONDS} s)" * (
            len(rows) < len(scales)
        )
        cells = [format_measurements(rows, key) for key in ("cold", "warm", "ratio")]
        if "command" not in rows[0]:
            print_row(
                name,
                size,
                *cells,
                format_measurements(rows[-1:], "peak"),
                format_measurements(rows, "command cold"),
            )
            continue
        print_row(
            name.replace("command", "call"),
            size,
            *cells,
            format_measurements(rows[-1:], "peak"),
            "",
        )
        rows = [row | {"ratio": row["command"] / (jax_seconds + row["warm"])} for row in rows]
        cells = [format_measurements(rows, key) for key in ("command cold", "command", "ratio")]
        print_row(name, size, *cells, format_measurements(rows[-1:], "command peak"), "")
