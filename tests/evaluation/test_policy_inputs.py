"""The forms of a policy that `evaluate` accepts."""

import json
import sys
from dataclasses import replace

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import occupax as ox
from occupax.cli import main

ROWS = [
    ("new", "run", "worn", 1, 10, False),
    ("new", "repair", "new", 1, -1, False),
    ("worn", "run", "scrap", 1, -200, True),
    ("worn", "repair", "new", 1, -5, False),
]
# Run when new, and repair when worn.
CYCLE_VALUE = (10 - 0.9 * 5) / (1 - 0.9**2)
CYCLE = {"worn": "repair", "new": "run"}
LONG_COLUMNS = {"state": ["worn", "new"], "action": ["repair", "run"]}


def make_problem(rows=ROWS, utility=None, **criterion):
    model = ox.TabularMDP.from_rows(rows, start=rows[0][0], columns=("reward", "terminated"))
    return ox.Problem(model, utility, **(criterion or {"discount": 0.9}))


CYCLE_POLICIES = {
    "function": CYCLE.__getitem__,
    "function to probabilities": lambda state: [1, 0] if state == "new" else np.array([0.0, 1.0]),
    "function to a mapping": lambda state: {CYCLE[state]: 1.0},
    "mapping": CYCLE,
    "nested mapping": {"worn": {"repair": 1, "run": 0}, "new": {"run": 1}},
    "mapping of pairs": {("worn", "repair"): 1, ("new", "run"): 1},
    "labels": ["run", "repair", None],
    "indices": np.array([0, 1, 0]),
    "series": pd.Series(CYCLE),
    "series of pairs": pd.Series({("worn", "repair"): 1.0, ("new", "run"): 1.0}),
    "frame": pd.DataFrame({"repair": [1, 0], "run": [0, 1]}, index=["worn", "new"]),
    "frame of actions": pd.DataFrame({"choice": CYCLE}),
    "polars frame": pl.DataFrame({"repair": [1, 0], "state": ["worn", "new"], "run": [0, 1]}),
    "long frame": pd.DataFrame(LONG_COLUMNS),
    "long polars frame": pl.DataFrame(LONG_COLUMNS | {"probability": [1.0, 1.0]}),
}


@pytest.mark.parametrize("name", CYCLE_POLICIES)
def test_evaluate_accepts_a_policy_by_label(name):
    result = ox.evaluate(make_problem(), CYCLE_POLICIES[name])
    assert (result.value, result.interval) == (pytest.approx(CYCLE_VALUE), None)


def test_evaluate_aligns_a_complete_frame_by_label():
    # By position, this frame repairs for ever, and earns -10.
    frame = pd.DataFrame({"repair": [0, 0, 0], "run": [1, 1, 1]}, index=["new", "worn", "scrap"])
    assert ox.evaluate(make_problem(), frame).value == pytest.approx(10 - 0.9 * 200)


def test_evaluate_passes_the_time_to_a_function():
    def choose_action(state, time):
        return "run" if time == 2 else "repair"

    assert ox.evaluate(make_problem(horizon=3), choose_action).value == pytest.approx(8)
    with pytest.raises(ox.InputError, match="horizon"):
        ox.evaluate(make_problem(), choose_action)


@pytest.mark.parametrize("episodes", [None, 4])
def test_evaluate_needs_an_action_only_in_reached_states(episodes):
    result = ox.evaluate(make_problem(), {"new": "repair"}, episodes=episodes)
    assert result.value == pytest.approx(-10)
    with pytest.raises(ox.InputError, match=r"reaches state 'worn'.*omitted"):
        ox.evaluate(make_problem(), {"new": "run"}, episodes=episodes)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"new": "rnu", "worn": "run"}, "Did you mean 'run'"),
        ({"nwe": "run"}, "Unknown state 'nwe'"),
        ({"new": {"run": 0.7}, "worn": "run"}, "not probabilities"),
        (lambda state: [2.0, -3.0], "not probabilities"),
        (lambda state: 1 / 0, "ZeroDivisionError"),
        (lambda state: np.random.default_rng().choice(2, p=[0.98, 0.02]), "its probabilities"),
        (["run", "repair"], "each of the 3 states"),
        (pd.Series(["run", "repair"], index=["new", "new"]), "more than once"),
        (pd.DataFrame({"state": ["new"] * 2, "action": ["run", "repair"]}), "add up to 1"),
        (pd.DataFrame(LONG_COLUMNS | {"time": [0, 1]}), "horizon"),
        (pd.DataFrame(LONG_COLUMNS | {"probability": [1, 1], "year": [0, 1]}), "column 'year'"),
        ("missing.csv", "missing.csv"),
    ],
)
def test_evaluate_rejects_an_invalid_policy(policy, message):
    with pytest.raises(ox.InputError, match=message):
        ox.evaluate(make_problem(), policy)


def test_evaluate_rejects_an_action_that_is_not_allowed():
    with pytest.raises(ox.InputError, match=r"state 'worn'.*not allowed"):
        ox.evaluate(make_problem(ROWS[:3]), CYCLE)


@pytest.mark.parametrize(
    ("states", "actions", "vector"),
    [("ab", (1, 2, 3), [1, 2]), ("ab", "xy", [0.0, 1.0]), ((1, 0), "xy", ["x", "y"])],
)
def test_evaluate_rejects_an_ambiguous_vector(states, actions, vector):
    rows = [(state, action, state, 1, 0, False) for state in states for action in actions]
    problem = make_problem(rows)
    with pytest.raises(ox.InputError, match="Pass a mapping"):
        ox.evaluate(problem, vector)


def test_evaluate_calls_a_function_with_the_environments_observations():
    def choose_action(observation):
        total, _, _ = observation
        return int(total < 17)

    problem = ox.Problem("Blackjack-v1", discount=0.9)
    result = ox.evaluate(problem, choose_action, episodes=20)
    assert result.policy.probabilities((16, 10, 0)).tolist() == [0, 1]
    assert result.policy.probabilities((17, 2, 1)).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("CartPole-v1", lambda observation: 1 if observation[3] > 0 else 0),
        ("Pendulum-v1", lambda observation: np.array([-0.5 * float(observation[2])])),
    ],
)
def test_evaluate_runs_a_python_function_on_continuous_observations(name, function):
    class FixedStart(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=3)

    env = FixedStart(gymnasium.make(name))
    observation, _ = env.reset()
    expected = 0.0
    for _ in range(30):
        observation, reward, terminated, _, _ = env.step(function(observation))
        expected += reward
        assert not terminated
    result = ox.evaluate(ox.Problem(env, horizon=30), function, episodes=2)
    assert result.value == pytest.approx(expected, rel=1e-5)
    assert result.policy.act(observation) == pytest.approx(np.clip(function(observation), -2, 2))
    # An id would run compiled, where the function cannot be traced.
    assert ox.evaluate(ox.Problem(name, horizon=30), result, episodes=4).scoring_steps >= 120


def test_evaluate_traces_a_function_on_a_jax_environment():
    class Decay:
        observation_space = gymnasium.spaces.Box(-2, 2, (1,))
        action_space = gymnasium.spaces.Box(-3, 1, (1,))

        def reset(self, key):
            return jnp.ones(1), jnp.ones(1)

        def step(self, key, state, action):
            return state + action, state + action, state[0], False, {}

    result = ox.evaluate(ox.Problem(Decay(), horizon=3), lambda x: -x / 2, episodes=2)
    assert result.value == pytest.approx(1.75)


def make_labelled_problem(utility=None, **criterion):
    """A spreadsheet would change each of these labels, so the CSV file guards them."""
    rows = []
    for state, other in (("007", "=1+1"), ("=1+1", "007")):
        rows += [
            (state, "'hold", state, 1, 1.5, False),
            (state, "1/2", other, 0.5, 4 * (state == "007"), False),
            (state, "1/2", "total", 0.5, 3, True),
        ]
    return make_problem(rows, utility, **criterion)


@pytest.mark.parametrize(
    ("utility", "criterion"),
    [
        (ox.Entropy(), {"discount": 0.9}),
        (ox.Reward(), {"horizon": 4}),
        (ox.CVaR(0.6, of="return"), {"horizon": 4}),
    ],
)
def test_evaluate_reads_an_exported_policy(utility, criterion, tmp_path):
    problem = make_labelled_problem(utility, **criterion)
    solved = ox.solve(problem)
    solved.export(path := tmp_path / "policy.csv")
    assert solved.value > ox.evaluate(problem, "uniform").value + 1e-3
    for policy in (path, str(path), pd.read_csv(path)):
        assert ox.evaluate(problem, policy).value == pytest.approx(solved.value)


def test_evaluate_reads_an_exported_mixture(tmp_path):
    problem = make_problem()
    members = [ox.evaluate(problem, policy) for policy in (CYCLE, {"new": "repair"})]
    params = np.stack([member.policy.params for member in members])
    mixture = replace(members[0].policy, params=params, weights=np.array([0.25, 0.75]))
    replace(members[0], policy=mixture).export(tmp_path / "policy.csv")
    expected = 0.25 * CYCLE_VALUE - 0.75 * 10
    assert ox.evaluate(problem, tmp_path / "policy.csv").value == pytest.approx(expected)
    low, high = ox.evaluate(problem, tmp_path / "policy.csv", episodes=200).interval
    assert low < expected < high < low + 8


def test_command_evaluates_a_policy_csv(tmp_path, monkeypatch, capsys):
    def run_command(line):
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        return exit_info.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    columns = ["state", "action", "next_state", "probability", "reward", "terminated"]
    pd.DataFrame(ROWS, columns=columns).to_csv("model.csv", index=False)
    problem = "model.csv --start new --discount 0.9"
    assert run_command(f"solve {problem} --policy-csv policy.csv")[0] == 0
    for flags in ("", "--steps 2000"):
        code, output, error = run_command(f"evaluate policy.csv --env {problem} --json {flags}")
        assert code == 0, error
        assert json.loads(output)["value"] == pytest.approx(CYCLE_VALUE, rel=1e-4)
        assert bool(json.loads(output)["interval"]) == bool(flags)
    code, _, error = run_command("evaluate policy.csv")
    assert code == 2
    assert "--env" in error


def test_save_keeps_the_value_of_a_function_policy(tmp_path):
    result = ox.evaluate(ox.Problem("CartPole-v1", horizon=20), lambda _: 0, episodes=4)
    result.save(tmp_path / "run")
    loaded = ox.load(tmp_path / "run")
    assert loaded.value == result.value
    with pytest.raises(ox.InputError, match="your own code"):
        loaded.policy.act(np.zeros(4), time=0)


def test_evaluate_reads_a_policy_csv_in_another_encoding(tmp_path):
    problem = make_problem(
        [("usé", action, "usé", 1, len(action), False) for action in ("a", "bé")]
    )
    (path := tmp_path / "policy.csv").write_text("state;action\nusé;bé\n", "cp1252")
    with pytest.raises(ox.InputError, match="encoding="):
        ox.evaluate(problem, path)
    assert ox.evaluate(problem, path, encoding="cp1252").value == pytest.approx(20)
