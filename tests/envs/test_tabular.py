"""Models from labelled rows and from arrays."""

import itertools

import numpy as np
import pytest
from scipy import sparse

import occupax as ox

S = 4
A = 3
rng = np.random.default_rng(0)
P = rng.dirichlet(np.ones(S), (S, A)) * (rng.random((S, A, S)) < 0.7) + 0.1 * np.eye(S)[:, None]
P /= P.sum(axis=2, keepdims=True)
R = rng.normal(size=(S, A, S))
SQUARE = np.array([[[0.9, 0.1], [0.2, 0.8]], [[1, 0], [0.6, 0.4]]])

LAYOUTS = {
    "dense": lambda x: x,
    "nested": lambda x: x.tolist(),
    "flat": lambda x: x.reshape(S * A, S),
    "sparse": lambda x: sparse.csr_array(x.reshape(S * A, S)),
    "sparse matrix": lambda x: sparse.csc_matrix(x.reshape(S * A, S)),
    "sparse cube": sparse.coo_array,
    "list": lambda x: list(x.transpose(1, 0, 2)),
    "sparse list": lambda x: [sparse.csr_matrix(x[:, a]) for a in range(A)],
    "mapping": lambda x: {a: x[:, a].tolist() for a in range(A)},
}


def to_dense_table(model, column):
    table = np.zeros((*model.shape, model.shape[0]))
    np.add.at(table, (model.state, model.action, model.next_state), column)
    return table


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_from_arrays_builds_same_model_from_every_layout(layout):
    signals = {"by_state": R[:, 0, 0], "by_pair": R[:, :, 0]}
    model = ox.TabularMDP.from_arrays(layout(P), layout(R), start=0, signals=signals)
    np.testing.assert_allclose(to_dense_table(model, model.probability), P)
    np.testing.assert_allclose(to_dense_table(model, model.signals["reward"]), R * (P > 0))
    np.testing.assert_allclose(model.signals["by_state"], R[model.state, 0, 0])
    np.testing.assert_allclose(model.signals["by_pair"], R[model.state, model.action, 0])


def test_from_arrays_forbids_zero_rows_and_infinite_penalties():
    transitions = P.copy()
    reward = R[:, :, 0].copy()
    transitions[1, 2] = 0
    reward[3, 0] = -np.inf
    model = ox.TabularMDP.from_arrays(transitions, reward, start="uniform")
    assert np.argwhere(~model.action_mask).tolist() == [[1, 2], [3, 0]]


@pytest.mark.parametrize("terminal", [["c"], "c", np.array([False, False, True, False])])
def test_from_arrays_terminates_on_entering_terminal_state(terminal):
    model = ox.TabularMDP.from_arrays(P, start="a", states="abcd", terminal=terminal)
    assert (model.terminated == (model.next_state == 2)).all()


def test_from_arrays_does_not_densify_sparse_input():
    count = 200_000  # A dense matrix would take 320 GB.
    matrices = [sparse.eye_array(count), sparse.eye_array(count, k=1)]
    model = ox.TabularMDP.from_arrays(matrices, matrices, start=0)
    assert len(model.state) == 2 * count - 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transitions": P.transpose(1, 0, 2)}, r"pass axes=\('action'"),
        ({"transitions": SQUARE.tolist()}, "states or actions"),
        ({"transitions": SQUARE}, r"transitions has shape \(2, 2, 2\).*axes="),
        ({"transitions": list(SQUARE), "reward": SQUARE}, "reward has shape .*axes="),
        ({"axes": ("state", "action", "state")}, "axes must be a permutation"),
        ({"terminal": [True, False]}, "mask of length 2, for 4 states"),
        ({"transitions": 2 * P}, "add up to 2"),
        ({"reward": R[:, :, 0].T}, r"shape \(4, 3\)"),
        ({"states": "aabc"}, "4 different labels"),
    ],
)
def test_from_arrays_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ox.InputError, match=message):
        ox.TabularMDP.from_arrays(**{"transitions": P, "start": 0} | arguments)


def test_from_rows_orders_labels_by_first_appearance():
    rows = [((0, 1), "go", "end", 0.5, 2, True), ((0, 1), "go", "b", 0.5, 0, False)]
    rows += [("b", "back", (0, 1), 1, 1, False)]
    model = ox.TabularMDP.from_rows(rows, start=(0, 1), columns=("cost", "terminated"))
    assert (model.states, model.actions) == ([(0, 1), "b", "end"], ["go", "back"])
    assert model.next_state.tolist() == [2, 1, 0]
    assert model.terminated.tolist() == [True, False, False]
    assert model.signals["cost"].tolist() == [2, 0, 1]


def test_from_rows_rejects_misspelt_key():
    row = {"state": 0, "action": 0, "next_state": 0, "probability": 0.5}
    with pytest.raises(ox.InputError, match="Row 0 has no 'rewrad'"):
        ox.TabularMDP.from_rows([row | {"reward": 1}, row | {"rewrad": 1}], start=0)


@pytest.mark.parametrize("terminal", [[2], 2, [0, 0, 1], np.eye(3)[2], [False, False, True]])
def test_from_arrays_accepts_terminal_labels_or_mask(terminal):
    model = ox.TabularMDP.from_arrays(np.full((3, 1, 3), 1 / 3), start=0, terminal=terminal)
    assert (model.terminated == (model.next_state == 2)).all()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_array])
def test_from_arrays_follows_axes(order, convert):
    axes = [("state", "action", "next_state")[axis] for axis in order]
    arrays = [convert(array.transpose(order)) for array in (P, R)]
    model = ox.TabularMDP.from_arrays(*arrays, start=0, axes=axes, signals={"cost": R[:, :, 0]})
    np.testing.assert_allclose(to_dense_table(model, model.probability), P)
    np.testing.assert_allclose(to_dense_table(model, model.signals["reward"]), R * (P > 0))
    np.testing.assert_allclose(model.signals["cost"], R[model.state, model.action, 0])


def test_from_arrays_reads_stacked_action_matrices_with_axes():
    stacked = np.vstack(P.transpose(1, 0, 2))
    axes = ("action", "state", "next_state")
    model = ox.TabularMDP.from_arrays(stacked, R[:, :, 0].T.ravel(), start=0, axes=axes)
    np.testing.assert_allclose(to_dense_table(model, model.probability), P)
    np.testing.assert_allclose(model.signals["reward"], R[model.state, model.action, 0])


def test_from_arrays_needs_no_axes_if_there_is_one_valid_model():
    symmetric = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    assert ox.TabularMDP.from_arrays(symmetric, start=0).next_state.tolist() == [0, 1, 1, 0]
    # With the action first, state 1 would be entered and have no actions.
    one_action = np.array([[[0, 1], [0, 0]], [[1, 0], [0, 0]]])
    assert ox.TabularMDP.from_arrays(one_action, start=0).next_state.tolist() == [1, 0]


def build_pit_model(terminal_rows, **arguments):
    transitions = np.zeros((3, 2, 3))
    transitions[0, [0, 1], [1, 2]] = 1
    transitions[[1, 2], :, [1, 2]] = terminal_rows
    states = ["start", "pit", "goal"]
    defaults = {"start": "start", "states": states, "terminal": states[1:]}
    return ox.TabularMDP.from_arrays(transitions, **defaults | arguments)


@pytest.mark.parametrize("terminal_rows", [0, 1])
def test_from_arrays_earns_terminal_state_reward_once(terminal_rows):
    model = build_pit_model(terminal_rows, reward=[0, -1, 1], signals={"cost": np.ones((3, 2))})
    result = ox.solve(ox.Problem(model, discount=0.9))
    assert result.value == pytest.approx(0.9)
    assert result.policy.table()[0].tolist() == pytest.approx([0, 1], abs=1e-6)
    assert model.is_terminal.tolist() == [False, True, True]
    assert model.signals["cost"].tolist() == [1, 1, 0, 0, 0, 0]


def test_from_arrays_counts_terminal_state_cost_with_reward_by_pair():
    model = build_pit_model(0, reward=np.ones((3, 2)), signals={"cost": [0, 4, 0]}, start="uniform")
    problem = ox.Problem(model, ox.Total("cost"), discount=0.9)
    assert ox.evaluate(problem, "uniform").value == pytest.approx(0.5 * 0.9 * 4)


def test_is_terminal_excludes_a_last_decision():
    rows = [(0, action, 0, 1, action, True) for action in range(2)]
    bandit = ox.TabularMDP.from_rows(rows, start=0, columns=("reward", "terminated"))
    assert bandit.is_terminal.tolist() == [False]


def test_from_rows_reads_a_signal_of_length_one_as_a_scalar():
    model = ox.TabularMDP.from_rows([("a", "x", "a", 1.0, [2.0])], start="a")
    assert model.signals["reward"].shape == (1,)
    assert ox.solve(ox.Problem(model, discount=0.5)).value == pytest.approx(4)
