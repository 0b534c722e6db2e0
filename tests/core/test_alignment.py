"""Series and data frames are aligned by label wherever values by state or pair are accepted."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import occupax as ox

STATES = ["new", "worn", "failed"]
ACTIONS = ["wait", "repair"]
RNG = np.random.default_rng(0)
TRANSITIONS = RNG.dirichlet(np.ones(3), (3, 2))
BY_PAIR = pd.DataFrame([[1.0, 2], [3, 4], [5, 6]], STATES, ACTIONS)
REVERSED = BY_PAIR.iloc[::-1, ::-1]


def build_model(reward=None, **overrides):
    arguments = {"transitions": TRANSITIONS, "start": "new", "states": STATES, "actions": ACTIONS}
    return ox.TabularMDP.from_arrays(reward=reward, **arguments | overrides)


def evaluate_uniform(utility):
    return ox.evaluate(ox.Problem(build_model(), utility, discount=0.5), "uniform").value


@pytest.mark.parametrize(
    ("build_utility", "labelled", "array"),
    [
        (lambda x: ox.Imitation(target=x), REVERSED, BY_PAIR.to_numpy()),
        (lambda x: ox.Imitation(target=x), REVERSED.stack(), BY_PAIR.to_numpy()),
        (lambda x: ox.Imitation(target=x), pd.Series({"worn": 1, "new": 3}), [3, 1, 0]),
        (lambda x: ox.LogCoverage(weights=x), REVERSED["wait"], [1, 3, 5]),
        (lambda x: ox.LogCoverage(weights=x), REVERSED[["wait"]], [1, 3, 5]),
        (ox.Design, BY_PAIR.iloc[::-1], BY_PAIR.to_numpy()),
    ],
)
def test_utility_aligns_values_by_label(build_utility, labelled, array):
    expected = evaluate_uniform(build_utility(array))
    assert evaluate_uniform(build_utility(labelled)) == pytest.approx(expected, rel=1e-12)


def test_start_aligns_series_by_label():
    start = pd.Series({"failed": 0.25, "new": 0.75, "worn": 0})
    assert build_model(start=start).start.tolist() == [0.75, 0, 0.25]
    assert build_model(start=start[["failed", "new"]]).start.tolist() == [0.75, 0, 0.25]


def get_expected_rewards(model):
    weighted = model.probability * model.signals["reward"]
    return np.bincount(model.pair, weighted).reshape(model.shape)


LONG = REVERSED.stack().rename_axis(["state", "action"]).reset_index(name="value")
PAIR_FORMS = {
    "frame": REVERSED,
    "default index": BY_PAIR.iloc[:, ::-1].reset_index(drop=True),
    "state column": REVERSED.reset_index(names="state"),
    "multi-index": REVERSED.stack(),
    "long": LONG,
    "polars": pl.DataFrame(REVERSED.reset_index(names="state").to_dict("list")),
    "unlabelled": pd.DataFrame(BY_PAIR.to_numpy()),
    "unlabelled polars": pl.DataFrame(BY_PAIR.to_numpy()),
}


@pytest.mark.parametrize("reward", PAIR_FORMS.values(), ids=PAIR_FORMS)
def test_from_arrays_aligns_reward_by_label(reward):
    np.testing.assert_allclose(get_expected_rewards(build_model(reward)), BY_PAIR)


def test_from_arrays_aligns_series_by_label():
    terminal = pd.Series({"failed": True, "worn": False, "new": False})
    model = build_model(REVERSED["wait"], terminal=terminal)
    np.testing.assert_allclose(get_expected_rewards(model), [[1, 1], [3, 3], [5, 5]])
    assert model.is_terminal.tolist() == [False, False, True]
    numbered = ox.TabularMDP.from_arrays(TRANSITIONS, pd.Series({2: 5, 0: 1, 1: 3}), start=0)
    np.testing.assert_allclose(get_expected_rewards(numbered)[:, 0], [1, 3, 5])


MATRICES = {
    action: pd.DataFrame(TRANSITIONS[:, index], STATES, STATES)
    for index, action in enumerate(ACTIONS)
}
TRANSITION_FORMS = {
    "mapping": {"wait": MATRICES["wait"].iloc[:, ::-1], "repair": MATRICES["repair"].iloc[::-1]},
    "multi-index": pd.DataFrame(
        TRANSITIONS.reshape(6, 3), pd.MultiIndex.from_product([STATES, ACTIONS]), STATES
    ).iloc[:, ::-1],
}


@pytest.mark.parametrize("transitions", TRANSITION_FORMS.values(), ids=TRANSITION_FORMS)
def test_from_arrays_takes_labels_from_transition_frames(transitions):
    signals = {"probability_again": transitions}
    model = ox.TabularMDP.from_arrays(transitions, REVERSED, start="new", signals=signals)
    assert (model.states, model.actions) == (STATES, ACTIONS)
    np.testing.assert_allclose(model.probability, TRANSITIONS.ravel())
    np.testing.assert_allclose(model.signals["probability_again"], TRANSITIONS.ravel())
    np.testing.assert_allclose(get_expected_rewards(model), BY_PAIR)


def test_from_arrays_reads_the_only_labelled_order_by_position():
    model = ox.TabularMDP.from_arrays(TRANSITIONS, BY_PAIR, start=0)
    np.testing.assert_allclose(get_expected_rewards(model), BY_PAIR)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": BY_PAIR.rename(columns={"wait": "wiat"})}, "reward .*Unknown action 'wiat'"),
        ({"reward": BY_PAIR.iloc[[0, 0, 1]]}, "reward repeats state 'new'"),
        ({"reward": BY_PAIR.iloc[:2]}, "State 'failed', action 'wait': reward is nan"),
        ({"reward": BY_PAIR, "signals": {"cost": REVERSED}, "states": None}, "Pass states="),
        (
            {"transitions": [MATRICES["wait"].iloc[::-1, ::-1].reset_index(drop=True)] * 2},
            "labels on one axis only",
        ),
    ],
)
def test_from_arrays_rejects_labels_that_cannot_be_aligned(arguments, message):
    with pytest.raises(ox.InputError, match=message):
        build_model(**arguments)


def test_demonstrations_align_frame_columns_across_episodes():
    first = pd.DataFrame({"x": [1.0, 2], "y": [3.0, 4]})
    episodes = ox.Demonstrations.of([ox.Episode(first), ox.Episode(first[["y", "x"]])])
    assert episodes.observations.tolist() == [[1, 3], [2, 4]] * 2
    assert episodes.parts[0] == ["state_x", "state_y"]
