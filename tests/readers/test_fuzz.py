"""Fuzz the readers and parsers: a mutated input is accepted or raises `InputError`.

For a long run: OCCUPAX_FUZZ=5000 pytest tests/readers/test_fuzz.py
"""

import io
import os
import random
import zipfile
from contextlib import suppress

import numpy as np
import polars as pl
import pytest
import xlsxwriter

import occupax as ox
from occupax.config.expressions import ExpressionEvaluator
from occupax.config.problem_file import read_problem_file
from occupax.config.values import parse_value
from occupax.readers.by_label import read_labelled_values
from occupax.readers.tables import numerals

MUTATION_COUNT = int(os.environ.get("OCCUPAX_FUZZ", 40))
# A reader that rejects every mutation must not pass.
MIN_ACCEPTED_FRACTION = 0.05
FRAGMENTS = [
    *(character.encode() for character in ",;\t|\n\r\"' .-+*/#%$€()[]{}<>=:\\019\0é²٣−\ufeff"),
    *(b"", b"", b"NA", b"nan", b"inf", b"1e999", b"9" * 25, b"0.0", b"1/0", b"Total", b"\xff"),
    *(b"state", b"state_0", b"s'", b"true", b"none", b"<=", b"\n\n", b"#row", b"^x$", b"[1.5]"),
]
MODEL = b"""Pumps
State,Action,Next State,Probability,Reward,Cost (EUR),Done
new,wait,new,0.75,0,0,no
new,wait,worn,25%,-1.5,0,no
worn,fix,new,1,-3,"1,200.5",no
worn,wait,gone,1,-9,0,yes
"""
EPISODES = b"episode,step,state,action,next_state,done\nT1,0,0,1,1,0\nT1,1,1,0,2,1\nT2,0,0,1,1,0\n"
DATED = (
    b"episode,date,time,state\n1,15/03/2021,9:30,a\n1,2 Nov 2020,11:00 pm,b\n2,2020-01-02,8:00,a"
)
VECTORS = b"episode;t;obs_0;obs_1;action\n1;0;0,5;-2;[0.5 1.]\n1;1;1,25;3;[2. 0.]\n2;0;1;1;[1. 1.]"
PROBLEM = b"""env = "m.csv"
start = {new = 0.5, worn = 0.5}
constraints = ["mean(cost) <= 2"]
horizon = 10
[parameters]
w = 0.1
[settings]
step_size = 1e-2
"""


def mutate_bytes(data, rng):
    digit_indices = [index for index, byte in enumerate(data) if chr(byte) in "0123456789"]
    if digit_indices and rng.random() < 0.3:  # This mostly keeps the syntax valid.
        index = rng.choice(digit_indices)
        return data[:index] + rng.choice([b"0", b"1", b"2", b"7", b"25"]) + data[index + 1 :]
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        copy_start = rng.randrange(len(data) + 1)
        fragment = rng.choice(
            [rng.choice(FRAGMENTS)] * 4 + [data[copy_start : copy_start + rng.randrange(40)]]
        )
        length = rng.choice(
            [0, 1, 3, 12, len(fragment), len(fragment), len(fragment), rng.randrange(200)]
        )
        data = data[:start] + fragment + data[start + length :]
    return data


def mutate_archive(data, rng):
    """Usually mutate one member: the checksum rejects other mutations before parsing."""
    if rng.random() < 0.3:
        return mutate_bytes(data, rng)
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        target = rng.choice([name for name in old.namelist() if "docProps" not in name])
        for name in old.namelist():
            new.writestr(
                name, mutate_bytes(old.read(name), rng) if name == target else old.read(name)
            )
    return out.getvalue()


def write_to_bytes(write, *arguments, **keywords):
    write(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def write_workbook(file):
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["state", "action", "next_state", "probability", "reward"])
        sheet.write_row(1, 0, ["a", "go", "a", 1, 2.5])
        sheet.write_row(2, 0, ["a", "stay", "a", 1])
        sheet.merge_range("E2:E3", None, book.add_format())
        sheet.write_formula("E2", "=5/2", None, 2.5)


def check_model(path):
    model = ox.read_model(path, "uniform")
    np.testing.assert_allclose(np.bincount(model.pair, model.probability)[model.pair], 1)
    assert all(np.isfinite(column).all() for column in model.signals.values())


def check_episodes(path):
    assert ox.read_demonstrations(path).steps > 0


ARRAYS = {
    "obs": np.arange(1024).astype(np.uint8).reshape(4, 256),
    "actions": [0, 1, 0, 1],
    "done": [0, 1, 0, 1],
}
FILES = {
    "model.csv": (MODEL, check_model),
    "semicolons.csv": (
        MODEL.replace(b",", b";").replace(b".", b",").replace(b"1;2", b"1.2"),
        check_model,
    ),
    "model.xlsx": (write_to_bytes(write_workbook), check_model),
    "episodes.csv": (EPISODES, check_episodes),
    "dated.csv": (DATED, check_episodes),
    "vectors.csv": (VECTORS, check_episodes),
    "episodes.npz": (write_to_bytes(np.savez, **ARRAYS), check_episodes),
    "features.csv": (
        b"state,x,y\na,1,0.5\nb,2,1/3\n",
        lambda p: read_labelled_values(p, "features"),
    ),
    "groups.csv": (
        b"state,action,group\na,go,1\nb,go,2\n",
        lambda p: read_labelled_values(p, "groups"),
    ),
    "weights.npy": (
        write_to_bytes(np.save, np.ones(3)),
        lambda p: read_labelled_values(p, "weights"),
    ),
    "problem.toml": (PROBLEM, lambda path: read_problem_file(path).to_json()),
}


@pytest.mark.parametrize("name", FILES)
def test_reader_accepts_or_rejects_a_mutated_file(name, tmp_path):
    data, read = FILES[name]
    path = tmp_path / name
    path.write_bytes(data)
    read(path)
    mutate = mutate_archive if data.startswith(b"PK") else mutate_bytes
    accepted_count = 0
    for seed in range(MUTATION_COUNT):
        path.write_bytes(mutate(data, random.Random(seed)))
        with suppress(ox.InputError):
            read(path)
            accepted_count += 1
    assert MIN_ACCEPTED_FRACTION <= accepted_count / MUTATION_COUNT < 1


EVALUATOR = ExpressionEvaluator("no such directory")
TEXTS = {
    "2 * reward - (entropy(actions=true, order=2) + 1e-1) / 4": EVALUATOR.build_utility,
    "imitation(target={a: 1, (0, 1): 25%}) + cvar(0.1, of='return')": EVALUATOR.build_utility,
    "-1 <= mean(Repair Cost (EUR)) + log-coverage(weights=[1, 2]) ≤ 4": EVALUATOR.build_constraints,
    "network(hidden=[32, 32])": EVALUATOR.build_policy,
    "{new: 0.8, 'worn': [1, (2, none)]}": parse_value,
}


@pytest.mark.parametrize("text", TEXTS)
def test_parser_accepts_or_rejects_a_mutated_expression(text):
    TEXTS[text](text)
    accepted_count = 0
    for seed in range(10 * MUTATION_COUNT):
        mutated = mutate_bytes(text.encode(), random.Random(seed)).decode(errors="surrogateescape")
        with suppress(ox.InputError):
            str(TEXTS[text](mutated))
            accepted_count += 1
    assert MIN_ACCEPTED_FRACTION <= accepted_count / (10 * MUTATION_COUNT) < 1


@pytest.mark.parametrize("data", [b'state,x\na,1\nb,"', b"state]", "state,x\na,1/3٣".encode()])
def test_read_labelled_values_rejects_regression_inputs(data, tmp_path):
    (path := tmp_path / "features.csv").write_bytes(data)
    with pytest.raises(ox.InputError):
        read_labelled_values(path, "features")


def test_parse_numerals_agrees_with_float_on_mutated_numerals():
    rng = random.Random(0)
    sources = [b"-1234.5", b"1e-3", b"1,234.50", b"(12%)", b"$3/4"]
    cells = [
        mutate_bytes(rng.choice(sources), rng).decode(errors="ignore")
        for _ in range(50 * MUTATION_COUNT)
    ]
    comparison_count = 0
    for cell, point in numerals.parse_numerals(pl.Series(cells)).select("cell", "point").rows():
        with suppress(ValueError):
            assert point is None or point == pytest.approx(float(cell), nan_ok=True), cell
            comparison_count += point is not None
    assert comparison_count > MUTATION_COUNT
