import importlib.util
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import occupax as ox
from tests.support.problems import assert_results_equal, wait_until

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")

ENV_MODULE_SOURCE = """import os, gymnasium

def make(dies):
    if dies and "ON_THE_CLUSTER" in os.environ:
        os._exit(1)
    return gymnasium.make("FrozenLake-v1")
"""
PROBLEM_TOML = """env = "beside:make"
utility = "entropy"
discount = 0.9
algorithm = "count-plan"
episodes = 30
env_args.dies = false
sweep.env_args.dies = [true, false]
"""


@pytest.fixture
def cluster():
    """A one-machine cluster on loopback. Yields the environment variables to connect to it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Ray keeps sockets in this directory, so its path must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Even with statistics off, Ray posts one report, and without this file it asks cloud
        # metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        variables = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it on loopback.
            "RAY_TASK_MAX_RETRIES": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        flags = f"""--head --block --node-ip-address=127.0.0.1 --port={port} --num-cpus=1
            --disable-usage-stats --include-dashboard=false --object-store-memory=100000000
            --temp-dir={home}/ray"""
        log = Path(home, "log")
        with log.open("w") as file:
            head = subprocess.Popen(
                [Path(sys.executable).with_name("ray"), "start", *flags.split()],
                env=os.environ | variables | {"ON_THE_CLUSTER": "1", "PYTHONUNBUFFERED": "1"},
                cwd=home,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            wait_until(lambda: "runtime started" in log.read_text() or head.poll() is not None)
            assert head.poll() is None, log.read_text()
            yield variables | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        finally:
            # Not `ray stop`, which would end every other cluster on the machine too.
            head.terminate()
            with suppress(subprocess.TimeoutExpired):
                head.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
            head.wait()


def test_ray_sweep_survives_a_worker_crash_and_matches_a_local_run(cluster, python, command):
    Path("problem").mkdir()
    Path("problem/beside.py").write_text(ENV_MODULE_SOURCE)
    Path("problem/p.toml").write_text(PROBLEM_TOML)
    sweep = ("sweep", "problem/p.toml", "--backend", "ray", "--out", "all", "--json")
    out, errors = python("-m", "occupax", *sweep, **cluster).communicate()
    assert out, errors
    crashed_run, finished_run = json.loads(out)["runs"]
    assert "worker died" in crashed_run["error"]
    command("learn", "problem/p.toml", "--out", "here")
    assert_results_equal(ox.load(finished_run["folder"]), ox.load("here"))


SIGTERM_SCRIPT = """import os, signal, ray, occupax as ox
ray.init(address=os.environ["RAY_ADDRESS"])
problem = ox.Problem("FrozenLake-v1", discount=0.9)

def terminate(result):
    print(result.episodes)
    signal.raise_signal(signal.SIGTERM)

ox.learn(problem, "count-plan", episodes=100, out="run", callback=terminate)
"""


def test_sigterm_saves_a_run_after_ray_init(cluster, python):
    process = python("-c", SIGTERM_SCRIPT, **cluster)
    output, errors = process.communicate()
    assert process.returncode == 143, errors
    assert ox.load("run").episodes == int(output.split()[-1]) > 0


def test_missing_cluster_error_turns_usage_statistics_off(monkeypatch):
    def init(**options):
        raise ConnectionError

    monkeypatch.setitem(
        sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False, init=init)
    )
    with pytest.raises(ox.InputError, match=r"--disable-usage-stats.*metadata services"):
        ox.learn_seeds(ox.Problem("FrozenLake-v1"), seeds=2, backend="ray")
    manual = Path(__file__).parents[2].joinpath("docs/sweeps.md").read_text("utf-8")
    assert "\nray start --head --disable-usage-stats\n" in manual
