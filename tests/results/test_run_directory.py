import csv
import datetime
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import occupax as ox
from occupax.serialization import classes
from occupax.serialization.encoding import decode_tree, encode_tree
from occupax.serialization.records import Deserializer, serialize
from occupax.serialization.schema import FORMAT_VERSION
from tests.support.policies import POLICY_FACTORIES
from tests.support.problems import (
    MACHINE_CSV,
    assert_results_equal,
    make_lake_problem,
    make_machine_problem,
)

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "serialization" / "saved" / "format-1"


@pytest.fixture(scope="module")
def solved_result():
    return ox.solve(make_machine_problem(constraints=[ox.Mean("spend") <= 3]))


def test_load_reads_format_version_1():
    result = ox.load(FORMAT_1_DIRECTORY)
    metadata = json.loads((FORMAT_1_DIRECTORY / "run.json").read_text())
    assert (
        metadata["result"].pop("constraints")[0].items()
        <= result.summary()["constraints"][0].items()
    )
    assert metadata["result"].items() <= result.summary().items()
    assert list(result.policy.states) == ["new", "worn", "broken"]
    assert result.policy.act("new") == "wait"
    evaluation = ox.evaluate(
        make_machine_problem(constraints=[ox.Mean("spend") <= 6]), result.policy
    )
    assert evaluation.value == pytest.approx(result.value)
    assert evaluation.constraints[0].use == pytest.approx(result.constraints[0].use)


@pytest.mark.parametrize("name", POLICY_FACTORIES)
def test_load_preserves_the_actions_of_every_architecture(name):
    policy, observations = POLICY_FACTORIES[name]()
    result = ox.Result(policy, name, value=1.0, interval=(-np.inf, np.inf))
    result.save("run")
    loaded = ox.load("run")
    assert_results_equal(loaded, result)
    assert (loaded.policy.spec, loaded.interval) == (policy.spec, result.interval)
    for seed in range(5):
        actors = policy.episode(seed), loaded.policy.episode(seed)
        for observation in observations:
            np.testing.assert_equal(*(actor.act(observation, reward=1.0) for actor in actors))


def test_saved_run_loads_without_its_lambda_and_uses_standard_formats():
    problem = make_lake_problem(lambda occupancy: -jnp.sum(occupancy**2))
    result = ox.learn(problem, "nvrpg", episodes=80, out="run")
    assert_results_equal(ox.load("run"), result)
    stored = safetensors.numpy.load_file(next(Path("run").glob("*.safetensors")))
    np.testing.assert_array_equal(stored["result/occupancy"], result.occupancy)
    with open("run/history.csv", newline="") as file:
        values = [float(row["value"]) for row in csv.DictReader(file)]
    assert values == result.history["value"].tolist()
    assert json.loads(Path("run/run.json").read_text())["versions"]["jax"] == jax.__version__


def test_load_needs_the_architecture_of_a_custom_policy(solved_result):
    architecture = ox.Custom(lambda params, state: params[state], jnp.zeros((3, 2)))
    spec = replace(solved_result.policy.spec, architecture=architecture)
    policy = replace(solved_result.policy, spec=spec, params=[np.arange(6.0).reshape(3, 2)])
    replace(solved_result, policy=policy).save("run")
    assert ox.load("run").value == solved_result.value
    with pytest.raises(ox.InputError, match=r"ox.load\(folder, policy="):
        ox.load("run").policy.act("new")
    np.testing.assert_array_equal(
        ox.load("run", policy=architecture).policy.table(), policy.table()
    )


def test_load_preserves_label_types():
    labels = [(0, ("a", 1)), 2, "2", 2.5, True, "=é\n", datetime.date(2027, 1, 4)]
    rows = [(label, ("go", i), labels[i - 1], 1, 1) for i, label in enumerate(labels)]
    model = ox.TabularMDP.from_rows(rows, start=2)
    spec = ox.evaluate(ox.Problem(model), "uniform").policy.spec
    policy = ox.Policy(spec, np.zeros(7), None, model.action_mask, model.states, model.actions)
    ox.Result(policy, "").save("run")
    loaded = ox.load("run").policy
    assert [loaded.act(label) for label in labels] == [("go", i) for i in range(7)]


_leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=4),
    arrays.arrays(
        st.sampled_from([bool, np.int8, np.uint64, np.float32, float]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    ).map(np.transpose),
)
_keys = st.sampled_from(["a", "a/b", "b", "array", "class", "1"])
_trees = st.recursive(
    _leaves,
    lambda children: (
        st.lists(children) | st.tuples(children, children) | st.dictionaries(_keys, children)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(_trees)
def test_encode_tree_round_trips_any_tree(tree):
    stored = {}
    layout = json.loads(json.dumps(encode_tree(serialize(tree), "tree", stored), allow_nan=False))
    stored = safetensors.numpy.load(safetensors.numpy.save(stored))
    restored = Deserializer(classes.find_architecture_class).deserialize(
        decode_tree(layout, stored)
    )
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    for actual, expected in zip(jax.tree.leaves(restored), jax.tree.leaves(tree), strict=True):
        assert type(actual) is type(expected)
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_save_overwrites_only_on_request(solved_result, command):
    Path("m.csv").write_text(MACHINE_CSV)
    solved_result.save("run")
    Path("run/notes.txt").write_text("mine")
    solve = ("solve", "m.csv", "--start", "new", "--out", "run")
    assert "already holds a run" in command(*solve, fails=2)
    assert "Unknown" in command(*solve, "--overwrite", "--utility", "entopy", fails=2)
    assert_results_equal(ox.load("run"), solved_result)
    assert command(*solve, "--overwrite")["value"] == ox.load("run").value != solved_result.value
    assert Path("run/notes.txt").read_text() == "mine"
    assert len(list(Path("run").glob("*.safetensors"))) == 1

    Path("history.csv").write_text("my own")
    with pytest.raises(ox.InputError, match="is not a run directory"):
        solved_result.save(".", overwrite=True)
    with pytest.raises(ox.InputError, match="it is a file"):
        solved_result.save("history.csv")
    assert Path("history.csv").read_text() == "my own"
    command("learn", "m.csv", "--start", "nwe", "--out", "never", fails=2)
    assert not Path("never").exists()


def test_save_leaves_a_loadable_run_between_any_two_system_calls(solved_result, monkeypatch):
    solved_result.save("run")
    copies = []

    def copy_directory_before(call):
        def call_after_copy(*arguments, **keywords):
            copies.append(shutil.copytree("run", f"copy{len(copies)}"))
            return call(*arguments, **keywords)

        return call_after_copy

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, copy_directory_before(getattr(os, name)))
        replace(solved_result, value=-1.0).save("run", overwrite=True)
    values = [ox.load(copy).value for copy in copies]
    assert values == sorted(values, reverse=True)
    assert set(values) == {solved_result.value, -1.0}


@pytest.mark.parametrize("pattern", ["run.json", "*.safetensors"])
@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.99])
def test_load_names_a_truncated_file(solved_result, pattern, retained_fraction):
    solved_result.save("run")
    path = next(Path("run").glob(pattern))
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(ox.InputError, match=f"{path.name} is truncated or damaged"):
        ox.load("run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade occupax"),
        ({"format_version": 0}, "damaged"),
        ({"format": "other"}, "not written by occupax"),
        ({"arrays": "../other.safetensors"}, "damaged"),
        ({"arrays": "arrays-00000000.safetensors"}, "cannot be read"),
    ],
)
def test_load_rejects_invalid_metadata(solved_result, change, message):
    solved_result.save("run")
    path = Path("run/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ox.InputError, match=message):
        ox.load("run")


def test_command_imports_a_runs_modules_only_when_trusted(command, monkeypatch):
    Path("own_lake.py").write_text(
        "import gymnasium, pathlib\npathlib.Path('ran').touch()\n"
        "def make(): return gymnasium.make('FrozenLake-v1')"
    )
    value = command("solve", "own_lake:make", "--discount", 0.9, "--out", "run")["value"]
    assert command("evaluate", "run")["value"] == pytest.approx(value)

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another machine").absolute()))
    del sys.modules["own_lake"]
    os.remove("ran")
    assert ox.load("run").policy.act(0) in gymnasium.spaces.Discrete(4)
    command("export", "run")
    assert "--trust" in command("evaluate", "run", fails=2)
    assert classes.find_imported_class("own_lake:make") is None
    assert not Path("ran").exists()
    assert command("evaluate", "run", "--trust")["value"] == pytest.approx(value)
    assert Path("ran").exists()
    del sys.modules["own_lake"]


def test_evaluate_command_accepts_another_utility_and_an_episode_count(command):
    Path("m.csv").write_text(MACHINE_CSV)
    solution = command("solve", "m.csv", "--start", "new", "--discount", 0.9, "--out", "run")
    total_spend = command("evaluate", "run", "--utility", "total(spend)")["value"]
    # Repair at once: worn with probability 0.2 after each new step, so λ(worn) = 10 × 0.18 / 1.18.
    assert total_spend == pytest.approx(30 * 1.8 / 1.18, rel=1e-5)
    low, high = command("evaluate", "run", "--episodes", 400)["interval"]
    assert low < solution["value"] < high
