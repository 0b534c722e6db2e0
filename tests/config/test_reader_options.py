"""`encoding`, `sheet` and `time_limit` reach the readers from flags and problem files."""

import json

import pytest

import occupax as ox
from occupax.cli import main
from occupax.config.expressions import ExpressionEvaluator
from occupax.config.problem_builder import build_problem
from occupax.config.problem_file import read_problem_file

FILES = {
    "model.csv": "state,action,next_state,reward\nusé,go,usé,2",
    "demos.csv": "episode,state,action,next_state,done\n1,usé,go,usé,1",
    "weights.csv": "state,weight\nusé,3",
}


@pytest.fixture(autouse=True)
def write_cp1252_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, "cp1252")


@pytest.mark.parametrize("flag", ["--encoding=cp1252", "--env-arg=encoding=cp1252"])
def test_command_passes_encoding_to_the_model_reader(capsys, flag):
    with pytest.raises(SystemExit) as exit_info:
        main(["solve", "model.csv", "--start", "usé", "--discount", "0.5", "--json", flag])
    assert exit_info.value.code == 0
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(4)


def test_problem_file_passes_encoding_and_time_limit_to_every_reader(tmp_path):
    (tmp_path / "problem.toml").write_text(
        'env = "model.csv"\nstart = "usé"\nencoding = "cp1252"\n'
        'utility = "imitation(demos.csv, time_limit=1)"\n'
        'constraints = ["log-coverage(weights=weights.csv) >= -9"]',
        "utf-8",
    )
    problem = build_problem(read_problem_file("problem.toml"))
    assert problem.utility.demonstrations.terminated.tolist() == [False]
    assert problem.constraints[0].utility.weights == {"usé": 3}


def test_expression_encoding_overrides_the_default():
    evaluator = ExpressionEvaluator(encoding="utf-16")
    utility = evaluator.build_utility("imitation(demos.csv, encoding=cp1252)")
    assert utility.demonstrations.observations.tolist() == ["usé", "usé"]
    assert utility.demonstrations.terminated.tolist() == [True]


def test_expression_rejects_an_option_that_no_file_takes():
    with pytest.raises(ox.InputError, match="no file that time_limit= applies to"):
        ExpressionEvaluator(encoding="cp1252").build_utility(
            "log-coverage(weights=weights.csv, time_limit=3)"
        )
