import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from occupax import cli
from occupax._support.statistics import compute_bootstrap_interval, compute_interquartile_mean

PROBLEM = ox.Problem("FrozenLake-v1", ox.LogCoverage(), discount=0.8)
SMALL_BUDGET = {"episodes": 400, "workers": 1}


@pytest.fixture(scope="module")
def comparison():
    algorithms = {"=$x^$": "variational-pg", "planner": ox.MaxEnt(rounds=10)}
    return ox.compare(PROBLEM, algorithms, seeds=[3, 4, 5, 6], points=4, **SMALL_BUDGET)


def test_compare_curves_match_the_intermediate_policies_of_learn(comparison):
    snapshots = []
    result = ox.learn(PROBLEM, "variational-pg", episodes=400, seed=4, callback=snapshots.append)
    policies = [
        [r for r in snapshots if r.episodes <= count][-1].policy for count in (100, 200, 300)
    ]
    values = [ox.evaluate(PROBLEM, policy).value for policy in ["uniform", *policies]]
    assert comparison.samples.tolist() == [0, 100, 200, 300, 400]
    np.testing.assert_allclose(comparison.curves["=$x^$"][1], [*values, result.value])


def test_comparison_table_ranks_interquartile_means_against_the_optimum(comparison):
    best, worst = comparison.table
    interquartile_mean = np.sort([result.value for result in comparison.results["planner"]])[
        1:3
    ].mean()
    optimum = ox.solve(PROBLEM).value
    uniform = ox.evaluate(PROBLEM, "uniform").value
    assert (best.algorithm, best.value) == ("planner", pytest.approx(interquartile_mean))
    assert best.relative_gap == pytest.approx((optimum - interquartile_mean) / (optimum - uniform))
    assert best.interval[0] <= best.value <= best.interval[1]
    assert best.episodes == worst.episodes == 400
    assert f"{optimum:.6g}" in str(comparison)


def test_comparison_save_escapes_labels_and_does_not_overwrite(comparison, tmp_path):
    comparison.save(tmp_path)
    rows = list(csv.DictReader((tmp_path / "curves.csv").read_text().splitlines()))
    assert len(rows) == 2 * 4 * 5
    assert (rows[6]["algorithm"], rows[6]["seed"], rows[6]["episodes"]) == ("'=$x^$", "4", "100")
    assert float(rows[6]["value"]) == comparison.curves["=$x^$"][1, 1]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert comparison.plot().axes[0].lines[-1].get_ydata()[0] == comparison.optimum
    with pytest.raises(ox.InputError, match="already holds"):
        comparison.save(tmp_path)


def test_comparison_table_ranks_a_feasible_policy_above_an_infeasible_one():
    rows = [("s", "fast", "s", 1, 1, 1), ("s", "slow", "s", 1, 0, 0)]
    model = ox.TabularMDP.from_rows(rows, start="s", columns=("reward", "cost"))
    problem = ox.Problem(model, discount=0.9, constraints=[ox.Mean("cost") <= 0.2])
    algorithms = [ox.PrimalDual(rounds=1), ox.PrimalDual()]
    first, second = ox.compare(
        problem, algorithms, seeds=1, steps=60_000, workers=1, points=1
    ).table
    assert (first.algorithm, first.met, first.interval) == ("primal-dual", 1, None)
    assert (second.algorithm, second.met) == ("primal-dual(rounds=1)", 0)
    assert second.value > first.value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithms": ["maxent", "reinforce"], "episodes": 10**9}, "reinforce needs a linear"),
        ({"algorithms": ["maxnet"]}, "Did you mean 'maxent'"),
        ({"algorithms": []}, "at least one"),
        ({"seeds": [1, 1]}, "no duplicates"),
        ({"optimum": "best"}, "optimum"),
        ({"algorithms": "maxent", "points": 0}, "points"),
    ],
)
def test_compare_rejects_invalid_arguments_before_any_run(arguments, message):
    with pytest.raises(ox.InputError, match=message):
        ox.compare(PROBLEM, **arguments)


def test_compare_command_matches_the_python_api(comparison, capsys, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    flags = "--utility log-coverage --discount 0.8 --episodes 400 --seed 3 --seeds 4 --workers 1"
    algorithms = ["--algorithms", "maxent(rounds=10, step_size=none), variational-pg"]
    with pytest.raises(SystemExit) as exit_info:
        cli.main(
            ["compare", "FrozenLake-v1", *flags.split(), *algorithms, "--points", "1", "--json"]
        )
    summary = json.loads(capsys.readouterr().out)
    assert exit_info.value.code == 0
    assert summary["gap"] == pytest.approx(comparison.optimum - comparison.table[0].value)
    assert [row["value"] for row in summary["algorithms"]] == [r.value for r in comparison.table]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.floats(-1e6, 1e6), min_size=4, max_size=20))
def test_interquartile_mean_ignores_the_worst_seed(values):
    collapsed = [-1e30, *sorted(values)[1:]]
    assert compute_interquartile_mean(collapsed) == pytest.approx(
        compute_interquartile_mean(values), abs=1e-6
    )


@pytest.mark.parametrize("seeds", [5, 10, 20])
def test_bootstrap_interval_has_about_nominal_coverage(seeds):
    low, high = compute_bootstrap_interval(np.random.default_rng(0).normal(size=(seeds, 1_200)))
    assert 0.91 < np.mean((low < 0) & (high > 0)) < 0.99
