"""Any Python value in any argument gives a valid result or an `InputError`."""

from contextlib import suppress

import numpy as np
import polars as pl
import pytest

import occupax as ox

UNUSUAL_VALUES = [None, "", "x", -1, 0, 2.5, np.nan, np.inf, 10**400, True, 1j, b"x", object(), len]
UNUSUAL_VALUES += [
    [],
    [1, "a"],
    [[1, 2], [3]],
    (0,),
    {},
    {"a": None},
    np.array(0.5),
    np.zeros((2, 2, 2, 2)),
]
ROWS = [("a", "go", "b", 1, 1), ("a", "stay", "a", 1, 0), ("b", "go", "a", 1, 2)]
MODEL = ox.TabularMDP.from_rows(ROWS, start="a")
DEMONSTRATION = ox.Episode(["a", "b", "a"], ["go", "go"])


def wrap_with_binding(build):
    return lambda **arguments: ox.Problem(MODEL, build(**arguments)).model_objective


def make_one_row_model(state, probability, terminated):
    row = (state, 0, state, probability, terminated)
    return ox.TabularMDP.from_rows([row], start="uniform", columns="terminated")


COLUMNS = {name: [0] for name in ("states", "actions", "state", "action", "next_state")}
CALLS = {
    "Problem": (
        lambda **arguments: ox.Problem(**arguments).model_objective,
        {"env": MODEL, "discount": None, "horizon": None, "average": False, "after_end": None}
        | {"constraints": (), "masks": True},
    ),
    "Total": (wrap_with_binding(ox.Total), {"name": "reward"}),
    "Entropy": (
        wrap_with_binding(ox.Entropy),
        {"order": 1, "actions": False, "groups": None, "dimensions": None},
    ),
    "LogCoverage": (wrap_with_binding(ox.LogCoverage), {"sigma": 1, "weights": None}),
    "CVaR": (wrap_with_binding(ox.CVaR), {"tail": 0.5, "of": "step"}),
    "MeanVariance": (wrap_with_binding(ox.MeanVariance), {"weight": 0.5, "of": "step"}),
    "Design": (wrap_with_binding(ox.Design), {"features": np.eye(2), "criterion": "D", "prior": 1}),
    "Imitation": (
        wrap_with_binding(ox.Imitation),
        {"demonstrations": [DEMONSTRATION], "divergence": None, "actions": None, "features": None},
    ),
    "target": (wrap_with_binding(ox.Imitation), {"target": [1, 2]}),
    "Episode": (
        wrap_with_binding(lambda **arguments: ox.Imitation([ox.Episode(**arguments)])),
        vars(DEMONSTRATION),
    ),
    "Demonstrations": (ox.Demonstrations.of, {"episodes": [DEMONSTRATION]}),
    "arithmetic": (
        lambda a, b, c, d: (a * ox.Reward() + b) / c <= d,
        {"a": 1, "b": 1, "c": 1, "d": 1},
    ),
    "TabularMDP": (
        ox.TabularMDP,
        COLUMNS | {"probability": [1], "start": 0, "terminated": None, "signals": None},
    ),
    "from_rows": (ox.TabularMDP.from_rows, {"rows": ROWS, "start": "a", "columns": ["reward"]}),
    "a row": (make_one_row_model, {"state": 0, "probability": 1, "terminated": False}),
    "from_arrays": (
        ox.TabularMDP.from_arrays,
        {"transitions": np.full((2, 2, 2), 0.5), "reward": None, "start": 0, "signals": None}
        | {"terminal": (), "states": None},
    ),
    "evaluate": (ox.evaluate, {"problem": ox.Problem(MODEL), "policy": "uniform", "seed": 0}),
    "Tiles": (ox.Tiles, {"tilings": 2, "widest": None, "grid": None}),
}


@pytest.mark.parametrize("name", CALLS)
def test_constructor_raises_only_input_error(name):
    call, valid_arguments = CALLS[name]
    call(**valid_arguments)
    for key in valid_arguments.keys() - {"policy"}:
        for value in UNUSUAL_VALUES:
            with suppress(ox.InputError):
                call(**valid_arguments | {key: value})


@pytest.mark.parametrize("read", [ox.read_model, ox.read_demonstrations])
def test_reader_rejects_a_value_that_is_not_a_file(read):
    for value in UNUSUAL_VALUES:
        with pytest.raises(ox.InputError):
            read(value)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ox.Problem(MODEL, average="false"), "True or False"),
        (lambda: ox.Problem(MODEL, masks="no"), "True or False"),
        (lambda: wrap_with_binding(ox.Utility)(f=np.sum, concave="False"), "True or False"),
        (lambda: ox.Imitation([ox.Episode(["a", "b"], ["go"], np.nan)]), "True or False"),
        (lambda: make_one_row_model(0, 1, np.nan), "terminated must be true or false"),
        (lambda: ox.TabularMDP.from_rows([(0, 0, 0, 1, -1e30)], start=0), "leave its rows out"),
        (lambda: make_one_row_model(np.nan, 1, False), "None or NaN"),
        (lambda: ox.TabularMDP.from_rows(pl.DataFrame({"state": [0]}), start=0), "to_dicts"),
        (lambda: ox.Problem(__file__), "read_model"),
        (
            lambda: ox.evaluate(ox.Problem(make_one_row_model(0, 1, False)), "uniform"),
            "has no reward",
        ),
    ],
)
def test_constructor_rejects_an_ambiguous_value(build, message):
    with pytest.raises(ox.InputError, match=message):
        build()
