import csv
import os
import shutil
import signal
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward

import occupax as ox
from occupax.experiments.job_pool import iterate_outcomes
from occupax.experiments.sweeps.case_names import find_case_directory_name
from occupax.experiments.sweeps.cases import build_python_cases
from tests.support.problems import (
    MACHINE_CSV,
    Corridor,
    assert_results_equal,
    count_saved_episodes,
    make_lake_problem,
    wait_until,
)

PROBLEM_TOML = """env = "m.csv"
start = "new"
discount = 0.9
algorithm = "nvrpg"
episodes = 80

[sweep]
seeds = 2
settings.step_size = [0.01, 0.3]
"""


class CoinEnv:
    """A JAX environment that is not a pytree."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, state, action):
        return action, action, 1.0, jax.random.bernoulli(key, 0.3), {}


def test_learn_seeds_matches_single_runs_without_recompiling(caplog):
    problem = ox.Problem(CoinEnv(), lambda occupancy: -jnp.sum(occupancy**2), discount=0.5)
    arguments = {"episodes": 40, "evaluate": False}
    with jax.enable_x64(True):
        single_run = ox.learn(problem, "nvrpg", seed=5, **arguments)
        with jax.log_compiles():
            ox.learn_seeds(problem, "nvrpg", seeds=2, workers=1, **arguments)
        results = ox.learn_seeds(problem, "nvrpg", seeds=[7, 5, 0, 1, 2, 3], workers=2, **arguments)
    assert_results_equal(results[1], single_run)
    assert single_run.policy.params.dtype == np.float64
    assert len({result.policy.params.tobytes() for result in results}) == 6
    assert "Compiling" not in caplog.text


def test_learn_seeds_distributes_threads_over_devices(python):
    script = """
import jax, occupax as ox
from occupax.experiments.job_pool import run_jobs
from tests.support.problems import make_lake_problem
import threading
barrier = threading.Barrier(2)
get_device_id = lambda _: (barrier.wait(), jax.numpy.zeros(1).device.id)[1]
assert sorted(run_jobs(get_device_id, range(2), workers=2, backend="threads")) == [0, 1]
results = ox.learn_seeds(make_lake_problem(), "nvrpg", seeds=3, episodes=80, workers=2)
for seed, result in enumerate(results):
    result.save(str(seed))
"""
    process = python("-c", script, JAX_NUM_CPU_DEVICES="2")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    for seed in range(3):
        assert_results_equal(
            ox.load(str(seed)), ox.learn(make_lake_problem(), "nvrpg", episodes=80, seed=seed)
        )


def test_sweep_command_skips_finished_runs(command):
    Path("m.csv").write_text(MACHINE_CSV)
    Path("p.toml").write_text(PROBLEM_TOML)
    first = command("sweep", "p.toml", "--out", "all")
    runs = first["runs"]
    pairs = [(run["settings.step_size"], run["seed"]) for run in runs]
    assert pairs == [(0.01, 0), (0.01, 1), (0.3, 0), (0.3, 1)]
    assert first["table"][1]["value"] == pytest.approx((runs[2]["value"] + runs[3]["value"]) / 2)
    single_run = command("learn", "p.toml", "--setting", "step_size=0.3", "--seed", 1)
    assert (
        single_run["value"] == runs[3]["value"] == command("evaluate", runs[3]["folder"])["value"]
    )
    with open("all/sweep.csv", newline="") as file:
        assert [float(row["value"]) for row in csv.DictReader(file)] == [r["value"] for r in runs]
    assert len(command("report", "all", "--no-optimum")["runs"]) == 4

    def get_modification_times():
        return [Path(run["folder"], "run.json").stat().st_mtime_ns for run in runs[1:]]

    before = get_modification_times()
    shutil.rmtree(runs[0]["folder"])
    assert command("sweep", "p.toml", "--out", "all") == first
    assert get_modification_times() == before

    Path("m.csv").write_text(MACHINE_CSV.replace("10,0", "20,0"))
    changed = command(
        "sweep",
        "p.toml",
        "--out",
        "all",
        "--seeds",
        1,
        "--vary",
        "settings.step_size=0.3,-1",
        fails=1,
    )
    assert changed["runs"][0]["value"] > 1.5 * runs[2]["value"]
    assert "positive number" in changed["runs"][1]["error"]
    assert get_modification_times() == before


def make_scaled_coin_env(scale):
    coin = CoinEnv()
    coin.step = lambda key, state, action: (action, action, scale, False, {})
    return coin


@pytest.mark.parametrize(
    "make_problem",
    [
        lambda w: make_lake_problem(lambda occupancy: w * jnp.sum(occupancy[0])),
        lambda w: make_lake_problem(ox.Utility(jnp.sum, features=lambda step: w * step.reward)),
        lambda w: ox.Problem(make_scaled_coin_env(w)),
        lambda w: ox.Problem(lambda: TransformReward(Corridor(), lambda reward: reward + w)),
    ],
)
def test_case_directory_name_changes_with_a_user_function(make_problem):
    def get_directory_name(weight):
        return find_case_directory_name(
            build_python_cases(make_problem(weight), {"algorithm": "count-plan"}, [{}])[0]
        )

    assert get_directory_name(1.0) == get_directory_name(1.0) != get_directory_name(2.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"step_size": 0.1}}, "a list of values"),
        ({"vary": {"stepsize": [0.1]}}, "Did you mean 'step_size'"),
        ({"seeds": [1, 1]}, "no duplicates"),
        ({"seeds": 1000, "vary": {"episodes": range(1000)}}, "the maximum is"),
        ({"vary": {"episodes": range(1, 10**12)}}, "the maximum is"),
        ({"seeds": 10**12}, "the maximum is"),
        ({"backend": "rey"}, "Did you mean 'ray'"),
    ],
)
def test_sweep_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ox.InputError, match=message):
        ox.sweep(make_lake_problem(), "nvrpg", **arguments)


def test_iterate_outcomes_isolates_a_failed_or_killed_job():
    def run_job(number):
        if number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return 6 // number, os.getpid()

    outcomes = dict(iterate_outcomes(run_job, [2, 0, 1, 3], workers=1, isolated=True))
    assert (outcomes[0][0], outcomes[3][0]) == (3, 2)
    assert isinstance(outcomes[1], ZeroDivisionError)
    assert "worker died" in str(outcomes[2])
    with pytest.raises(ProcessLookupError):
        os.kill(outcomes[3][1], 0)


def test_learn_seeds_results_do_not_depend_on_the_backend():
    problem = ox.Problem(Corridor(), discount=0.9)
    arguments = {"algorithm": "count-plan", "episodes": 30, "evaluate": False}
    process_results = ox.learn_seeds(problem, seeds=2, workers=2, **arguments)
    for seed, result in enumerate(process_results):
        assert_results_equal(result, ox.learn(problem, seed=seed, **arguments))
    problem.env.lock = threading.Lock()
    assert_results_equal(ox.learn_seeds(problem, seeds=2, **arguments)[1], process_results[1])
    with pytest.raises(ox.InputError, match="cannot be sent"):
        ox.learn_seeds(problem, seeds=2, workers=2, **arguments)


@pytest.mark.parametrize("backend", ["threads", "processes"])
def test_sweep_command_saves_and_unlocks_every_run_on_sigterm(backend, python, command):
    Path("m.csv").write_text(MACHINE_CSV)
    Path("p.toml").write_text(PROBLEM_TOML)
    flags = ("--episodes", 1e9, "--workers", 2, "--backend", backend, "--out", "all")
    process = python("-m", "occupax", "sweep", "p.toml", *flags)
    wait_until(
        lambda: sum(map(bool, map(count_saved_episodes, Path().glob("all/*/*")))) == 2, process
    )
    process.terminate()
    # The pipes close only once every worker has exited too.
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 143
    run_directories = list(Path().glob("all/*/*"))
    assert len(run_directories) == 2
    for directory in run_directories:
        episode_budget = count_saved_episodes(directory) + 8
        assert (
            command("resume", directory, "--episodes", episode_budget)["episodes"] == episode_budget
        )


def test_sweep_resumes_a_failed_run(monkeypatch):
    arguments = {"seeds": 2, "episodes": 160, "workers": 1, "out": "all"}
    with monkeypatch.context() as patch:
        patch.setattr("occupax.api.checkpoints._MIN_INTERVAL_SECONDS", 0)
        patch.setattr("occupax.api.checkpoints._MAX_TIME_FRACTION", np.inf)
        patch.setattr(
            "occupax.api.learn.evaluate_result",
            lambda *arguments: 1 / arguments[4] and arguments[1],
        )
        (failure,) = ox.sweep(make_lake_problem(), "nvrpg", **arguments).failures
    assert "ZeroDivisionError" in failure.error
    assert 0 < count_saved_episodes(failure.folder) < 160
    repeated_sweep = ox.sweep(make_lake_problem(), "nvrpg", **arguments)
    assert_results_equal(
        repeated_sweep.results[0], ox.learn(make_lake_problem(), "nvrpg", episodes=160)
    )


def test_optuna_example_finds_a_better_step_size():
    example = pytest.importorskip("examples.optuna_search")
    study = example.search(trials=5, episodes=800)
    shortest = min(study.trials, key=lambda trial: trial.params["step_size"])
    assert study.best_value > shortest.value + 0.1
