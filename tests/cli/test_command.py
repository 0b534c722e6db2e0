"""`occupax learn`, `solve` and `tradeoff`, run from their command lines."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import occupax as ox
from occupax.algorithms import create_algorithm
from occupax.cli import main

# Fast pays 1 and costs 1; slow does neither.
MODEL = """state,action,next_state,probability,reward,Fuel Cost
road,fast,road,1,1,1
road,slow,road,1,0,0"""
SOLVE = "solve road.csv --start road --discount 0.9"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("OCCUPAX_TRACEBACK", raising=False)
    Path("road.csv").write_text(MODEL)

    def run_command(line, exit_code=0):
        with pytest.raises(SystemExit) as exit_info:
            main(shlex.split(line))
        out, error = capsys.readouterr()
        assert exit_info.value.code == exit_code, error
        return out, error

    return run_command


def test_solve_prints_the_summary_and_writes_the_policy(run_command):
    out, error = run_command(f"{SOLVE} --constraint 'mean(fuel_cost) <= 0.2' --policy-csv plan.csv")
    assert error == ""
    assert "discount 0.9" in out
    assert out.endswith("road   100.0%  slow (80.0%), fast (20.0%)\n")
    state, action, probability = Path("plan.csv").read_text().splitlines()[1].split(",")
    assert (state, action, float(probability)) == ("road", "fast", pytest.approx(0.2, abs=1e-6))


def test_solve_writes_a_policy_of_the_accumulated_return(run_command):
    run_command(f"{SOLVE} --horizon 2 --utility 'cvar(0.5, of=return)' --policy-csv p.csv")
    header, first, *_ = Path("p.csv").read_text().splitlines()
    assert (header, first) == (
        "time,state,reward_so_far_up_to,action,probability",
        "0,road,,fast,1.0",
    )


def test_policy_csv_may_be_in_the_run_directory_but_not_replace_the_history(run_command):
    assert "part of a run" in run_command(f"{SOLVE} --out run --policy-csv run/history.csv", 2)[1]
    run_command(f"{SOLVE} --out run --policy-csv run/plan.csv")
    assert Path("run/plan.csv").read_text().splitlines()[1] == "road,fast,1.0"


def test_flags_override_the_problem_file(run_command):
    Path("inner").mkdir()
    Path("inner/p.toml").write_text(
        'env = "../road.csv"\nstart = "road"\naverage = true\n'
        'constraints = ["total(Fuel Cost (EUR)) <= bound"]\n[parameters]\nbound = 0.5'
    )
    assert json.loads(run_command("solve inner/p.toml --json")[0])["value"] == pytest.approx(0.5)
    summary = json.loads(
        run_command("solve inner/p.toml --discount 0.9 --parameter bound=2 --json")[0]
    )
    assert (summary["value"], summary["gap"]) == pytest.approx((2, 0), abs=2e-6)
    assert summary["policy"][0] == {
        "state": "road",
        "action": "fast",
        "probability": pytest.approx(0.2),
    }


def test_solve_passes_env_args_and_start_to_the_environment(run_command):
    line = "solve FrozenLake-v1 --env-arg 'desc=[SFFG]' --env-arg is_slippery=false --discount 0.5"
    assert json.loads(run_command(f"{line} --json")[0])["value"] == pytest.approx(0.25)
    assert json.loads(run_command(f"{line} --start 1 --json")[0])["value"] == pytest.approx(0.5)


def test_solve_reports_the_largest_probability_correction(run_command):
    Path("thirds.csv").write_text(
        "state,action,next_state,probability,reward\n" + "a,go,a,0.333,1\n" * 3
    )
    assert "by at most 0.001" in run_command("solve thirds.csv --start a")[0]


def test_learn_matches_the_python_api_and_prints_only_json(run_command):
    Path("noisy_road.py").write_text(
        "import occupax\nprint('loading')\nmodel = occupax.read_model('road.csv', 'road')"
    )
    out, error = run_command(
        "learn noisy_road:model --discount 0.9 --algorithm nvrpg --setting step-size=0.05 "
        "--episodes 1e2 --seed 3 --policy table --json"
    )
    problem = ox.Problem(ox.read_model("road.csv", "road"), discount=0.9)
    result = ox.learn(
        problem, create_algorithm("nvrpg", step_size=0.05), episodes=100, seed=3, policy="table"
    )
    assert json.loads(out) == json.loads(json.dumps(result.summary()))
    assert error == "loading\n"


def test_tradeoff_writes_a_table_and_a_plot(run_command):
    out, _ = run_command(
        "tradeoff road.csv --start road --discount 0.9 --constraint 'total(fuel_cost) <= bound' "
        "--vary bound=-4:12:3 --csv curve.csv --plot curve.svg --json"
    )
    summary = json.loads(out)
    assert summary["settings"] == [-4, 4, 12]
    assert summary["value"] == pytest.approx([None, 4, 10])
    assert Path("curve.csv").read_text().splitlines()[1].endswith("infeasible")
    assert "shadow price" in Path("curve.svg").read_text()


@pytest.mark.parametrize(
    ("line", "exit_code", "message"),
    [
        ("learn FrozenLak-v1 --episodes 9", 2, "FrozenLake"),
        ("learn FrozenLake-v1 --discount 1.5", 2, "discount must be"),
        ("learn FrozenLake-v1 --episodes 0.5", 2, "whole number"),
        ("learn FrozenLake-v1 --algorithm nvrpg --setting stepsize=1", 2, "'step_size'"),
        ("learn FrozenLake-v1 --algorithm natural-pg --setting _step_budget=1", 2, "Unknown"),
        ("learn FrozenLake-v1 --setting step_size", 2, "NAME=VALUE"),
        ("learn FrozenLake-v1 --env-arg map_name=9x9", 2, "'9x9'"),
        ("learn CartPole-v1 --steps 1e12 --policy-csv plan.csv", 2, "cannot be enumerated"),
        (
            "learn FrozenLake-v1 --utility 'cvar(0.1, of=return)' --steps 1e12 --policy-csv a.csv",
            2,
            "the accumulated return",
        ),
        (f"{SOLVE} --constraint 'fuel_cost <= 1'", 2, "mean(fuel_cost)"),
        ("solve CartPole-v1", 2, "Use learn"),
        ("solve missing.csv", 2, "does not exist"),
        ("solve road.csv", 2, "such as 'road'"),
        (f"{SOLVE} --utility 'total(fuel)'", 2, "fuel_cost"),
        (f"{SOLVE} --policy-csv road.csv", 2, "inputs"),
        (f"{SOLVE} --policy-csv plan.xlsx", 2, "must end in .csv"),
        (f"{SOLVE} --utility {'reward+' * 500}1", 2, "500 numbers and names"),
        (f"{SOLVE} --policy-csv nowhere/plan.csv", 2, "cannot be written"),
        (f"{SOLVE} --constraint 'total(fuel_cost) <= -1'", 3, "fuel_cost"),
        (f"{SOLVE} --utility 'imitation(target={{road: 1, road: 2}})'", 2, "given twice"),
        ("tradeoff road.csv --utility 'w * reward' --vary w=1,000", 2, "got '1,000'"),
        ("tradeoff road.csv --start road --vary w=0,1", 2, "uses w"),
        ("tradeoff road.csv --utility 'w * reward' --vary w=0:1", 2, "FIRST:LAST:COUNT"),
    ],
    ids=lambda value: str(value)[:70],
)
def test_invalid_input_prints_one_message_and_preserves_the_model_file(
    run_command, line, exit_code, message
):
    out, error = run_command(line, exit_code)
    assert (out, error.count("\n"), Path("road.csv").read_text()) == ("", 1, MODEL)
    assert message in error


def run_python(*arguments, **environment):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_help_imports_no_numerical_library():
    process = run_python("-X", "importtime", "-m", "occupax", "--help")
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert (process.returncode, "solve" in process.stdout, "typer" in imported) == (0, True, True)
    assert not imported & {"jax", "numpy", "gymnasium", "polars", "scipy"}


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_compilation_cache_directory_is_private(run_command, tmp_path):
    line = "learn road.csv --start road --algorithm nvrpg --episodes 20 --no-evaluate"
    process = run_python("-m", "occupax", *line.split(), XDG_CACHE_HOME=str(tmp_path))
    assert (process.returncode, process.stderr) == (0, "")
    assert list((tmp_path / "occupax/jax").iterdir())
    assert (tmp_path / "occupax/jax").stat().st_mode & 0o077 == 0
