"""Utility and constraint expressions, `RunConfig` and the problem file."""

import json
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from occupax.config.expressions import ExpressionEvaluator, get_utility_classes
from occupax.config.problem_builder import build_problem
from occupax.config.problem_file import read_problem_file
from occupax.config.run_config import RunConfig
from occupax.config.syntax import ExpressionParser, get_constant_value
from occupax.config.values import parse_value

DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=150)
EVALUATOR = ExpressionEvaluator(parameters={"w": 0.5})


@pytest.mark.parametrize(
    ("text", "utility"),
    [
        ("Entropy()", ox.Entropy()),
        ("reward + 0.1 * entropy", ox.Reward() + 0.1 * ox.Entropy()),
        ("reward-log-coverage(sigma=w)", ox.Reward() - ox.LogCoverage(0.5)),
        ("(1 − w) × (reward + 4) / 2", 0.25 * ox.Reward() + 1),
        ("-total(repair cost) - mean(2020)", -ox.Total("repair cost") - ox.Mean("2020")),
        ("cvar(5%, of=return)", ox.CVaR(0.05, of="return")),
        ("mean_variance(1, of='step')", ox.MeanVariance(1, of="step")),
    ],
)
def test_build_utility_matches_the_python_expression(text, utility):
    assert str(EVALUATOR.build_utility(text)) == str(utility)


def test_build_constraints_accepts_either_direction_and_ranges():
    cost = ox.Mean("cost")
    assert EVALUATOR.build_constraints("mean(cost) <= 4e1") == [cost <= 40]
    assert EVALUATOR.build_constraints("-w ≤ mean(cost) ≤ 2") == [cost >= -0.5, cost <= 2]
    assert EVALUATOR.build_constraints("mean(cost) >= reward") == [cost >= ox.Reward()]


def test_get_utility_classes_lists_every_public_utility():
    names = "reward total mean entropy log-coverage imitation design mean-variance cvar utility"
    assert set(names.split()) == set(get_utility_classes())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("entropi <= 1", "Did you mean 'entropy'"),
        ("log-coverage(sigm=1) <= 1", "Did you mean 'sigma'"),
        ("log-coverage(high) <= 1", "sigma must be a number"),
        ("mean() <= 1", "It takes name"),
        ("mean(cost) < 1", "expected <= or >="),
        ("mean(cost) <= 0,5", "no comma in a number"),
        ("reward * entropy <= 1", "only be multiplied by a number"),
        ("reward / 0 <= 1", "nonzero number"),
        ("reward <= 1e999", "finite"),
        ("1 <= 2", "two numbers"),
        ("__import__('os').getcwd() <= 1", "Cannot parse"),
        ("(" * 500, "nest"),
        ("no_such_module:f <= 1", "no module 'no_such_module'"),
    ],
    ids=lambda value: value[:20],
)
def test_build_constraints_reports_the_cause_of_an_error(text, message):
    with pytest.raises(ox.InputError, match=message):
        EVALUATOR.build_constraints(text)


TOKENS = [*"()[]{},=+-*/'\" .%", "<=", ">=", "reward", "mean", "cvar", "entropy", "design", "w"]
TOKENS += ["of", "1", "0", "1e999", "9" * 400, "true", "utility", "order="]


VALID_TEXTS = ["reward", "w * entropy + 1", "mean(cost) <= 1", "0 <= cvar(0.1) <= 1", "network"]
RANDOM_TEXTS = st.lists(st.sampled_from(TOKENS), max_size=10).map("".join) | st.text(max_size=20)


def test_parsers_return_a_value_or_an_input_error():
    parsers = (
        EVALUATOR.build_utility,
        EVALUATOR.build_constraints,
        EVALUATOR.build_policy,
        parse_value,
    )

    def find_accepting_parsers(text):
        is_accepted = [False] * len(parsers)
        for index, parse in enumerate(parsers):
            with suppress(ox.InputError):
                parse(text.replace(":", ""))
                is_accepted[index] = True
        return is_accepted

    @DETERMINISTIC
    @given(RANDOM_TEXTS)
    def check_random_text(text):
        find_accepting_parsers(text)

    check_random_text()
    suffixes = [operator + token for operator in ("", " + ") for token in TOKENS]
    mutations = [text + suffix for text in VALID_TEXTS for suffix in suffixes]
    fractions = np.mean([find_accepting_parsers(text) for text in mutations], axis=0)
    assert fractions.min() >= 0.02


def combine_expressions(operands):
    return st.one_of(
        st.builds(lambda a, b: (f"{a[0]} + {b[0]}", a[1] + b[1]), operands, operands),
        st.builds(lambda a, b: (f"{a[0]}-({b[0]})", a[1] - b[1]), operands, operands),
        st.builds(lambda a, b: (f"({a[0]}) * -({b[0]}) / 4", -a[1] * b[1] / 4), operands, operands),
    )


@DETERMINISTIC
@given(
    st.recursive(st.integers(0, 99).map(lambda n: (str(n), n)), combine_expressions, max_leaves=8)
)
def test_constant_expression_agrees_with_python(case):
    text, expected = case
    terms = ExpressionParser(text).parse_all(ExpressionParser.parse_sum)
    assert get_constant_value(terms) == pytest.approx(expected)


LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-1e300, 1e300)
    | st.text("a ,]", max_size=3)
)
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v) | st.dictionaries(st.text("ab"), v), max_leaves=5
)


@DETERMINISTIC
@given(VALUES)
def test_parse_value_round_trips_repr(value):
    assert parse_value(repr(value)) == value


@DETERMINISTIC
@given(
    st.dictionaries(
        st.sampled_from([*RunConfig().to_json(), "settings.a", "seed.a"]), VALUES, max_size=2
    )
)
def test_run_config_is_rejected_or_round_trips_through_json(values):
    try:
        run_config = RunConfig.from_json(values)
    except ox.InputError:
        return
    assert RunConfig.from_json(json.loads(json.dumps(run_config.to_json()))) == run_config


def test_with_overrides_resets_conflicting_keys():
    old = RunConfig(discount=0.9, episodes=5, algorithm="a", settings={"x": 1, "y": 2})
    new = old.with_overrides({"average": True, "steps": 1e3, "settings.x": 3})
    assert new == RunConfig(average=True, steps=1000, algorithm="a", settings={"x": 3, "y": 2})
    assert old.with_overrides({"settings.z": 1, "algorithm": "b"}).settings == {"z": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("discont = 0.9", "p.toml: Unknown key 'discont'. Did you mean 'discount'"),
        ("[setings]\na = 1", "Did you mean 'settings'"),
        ("average = 'false'", "average must be true or false"),
        ("episodes = 1.5", "whole number"),
        ("[settings]\na = 2020-01-01", "only strings"),
        ("[settings]\na = 1\nepisodes = 5", r"episodes is inside the table \[settings\]"),
        ("seed = 1\nutility = entropy", "line 2.*strings in straight quotes"),
        ("utility = “entropy”", "straight quotes"),
    ],
)
def test_read_problem_file_reports_the_cause_of_an_error(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text, encoding="utf-8")
    with pytest.raises(ox.InputError, match=message):
        read_problem_file(tmp_path / "p.toml")


def test_problem_file_resolves_modules_and_tables_in_its_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    files = {
        "my_ring.py": "import occupax as ox\n"
        "def ring(size):\n"
        "    rows = [(s, 'go', (s + 1) % size, 1, s) for s in range(size)]\n"
        "    return ox.TabularMDP.from_rows(rows, start=0)\n"
        "def first(occupancy):\n"
        "    return occupancy[0, 0]\n",
        "demos (1).csv": "episode,state\n1,0\n1,1\n",
        "groups.csv": "State;Group\n0;x\n1;y\n2;x\n",
        "features.csv": "state,a,b\n0,1,2\n2,3,4\n",
        "p.toml": '\ufeffEnv = "my_ring:ring"\nafter-end = "restart"\n'
        'utility = "my_ring:first + w * imitation(demos (1).csv, divergence=kl)"\n'
        'constraints = ["entropy(groups=groups.csv) >= 0", "design(features.csv) >= -9"]\n'
        "[env_args]\nsize = 3\n[parameters]\nw = 2\n[sweep]\nseed = [0, 1]\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    stored = read_problem_file(tmp_path / "p.toml").to_json()
    assert stored["sweep"] == {"seed": [0, 1]}
    problem = build_problem(RunConfig.from_json(stored))
    assert (problem.model.shape, problem.criterion.after_end) == ((3, 1), "restart")
    (_, custom), (weight, imitation) = problem.utility.summands
    assert (custom.f(np.eye(2)), weight, imitation.divergence) == (1, 2, "kl")
    assert imitation.demonstrations.observations.tolist() == [0, 1]
    groups, design = (constraint.utility for constraint in problem.constraints)
    assert groups.groups == {0: "x", 1: "y", 2: "x"}
    assert {state: row.tolist() for state, row in design.features.items()} == {0: [1, 2], 2: [3, 4]}
