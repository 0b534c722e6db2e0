import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from occupax.cli import main

ROOT = Path(__file__).parents[1]

# Tracing allocates many objects, and collecting at the default rate takes a sixth of the run.
gc.set_threshold(200_000, 50)


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    # Otherwise the command would set up its compilation cache for the rest of the tests.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def command(capsys):
    """Run the CLI in this process. Return its JSON, or stderr; `fails` is the expected status."""

    def run_command(*arguments, fails=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--json"])
        stdout, stderr = capsys.readouterr()
        assert (exit_info.value.code or 0) == fails, stderr
        return json.loads(stdout) if stdout else stderr

    return run_command


@pytest.fixture
def python(tmp_path_factory):
    """Start Python subprocesses that share a compilation cache and are killed after the test."""
    processes = []
    shared_variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": str(ROOT),
    }

    def start_process(*arguments, **variables):
        processes.append(
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | shared_variables | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()
