"""The long-run average on models with several recurrent classes."""

import itertools

import numpy as np
import pytest
from scipy import stats

import occupax as ox
from benchmarks.exact.solver_models import make_inventory_model, make_queue_model


def solve_rows(rows, start, utility=None, *constraints):
    model = ox.TabularMDP.from_rows(rows, start=start, columns=("reward", "cost"))
    problem = ox.Problem(model, utility, average=True, constraints=constraints)
    result = ox.solve(problem)
    assert ox.evaluate(problem, result.policy).value == pytest.approx(result.value, abs=1e-7)
    assert all(report.met for report in result.constraints)
    return result


MULTICHAIN_ROWS = [
    ("start", "wait", "start", 1, 0, 0),
    ("start", "sail", "strait", 1, -5, 0),
    ("strait", "back", "start", 1, 0, 0),
    ("strait", "east", "east", 1, -5, 0),
    ("strait", "west", "west", 1, -5, 0),
    ("east", "wait", "east", 1, 2, 1),
    ("west", "wait", "west", 1, 1, 0),
    ("beyond", "wait", "beyond", 1, 100, 0),
]


def test_solve_ignores_an_unreachable_recurrent_class():
    result = solve_rows(MULTICHAIN_ROWS, "start")
    assert (result.status, result.value) == ("optimal", pytest.approx(2))


@pytest.mark.parametrize("utility", [ox.Reward(), ox.Reward() + 0.01 * ox.Entropy()], ids=str)
def test_solve_randomises_between_recurrent_classes_under_a_constraint(utility):
    result = solve_rows(MULTICHAIN_ROWS, "start", utility, ox.Mean("cost") <= 0.25)
    assert result.status == "optimal"
    assert result.occupancy.sum(axis=1) == pytest.approx([0, 0, 0.25, 0.75, 0], abs=1e-5)


def test_solve_connects_communicating_classes():
    rows = [
        ("rich", "stay", "rich", 1, 1, 1),
        ("rich", "move", "poor", 1, -1, 1),
        ("poor", "stay", "poor", 1, 0, 0),
        ("poor", "move", "rich", 1, -1, 1),
    ]
    result = solve_rows(rows, "poor", ox.Reward(), ox.Mean("cost") <= 0.3)
    assert (result.status, result.value) == ("optimal", pytest.approx(0.3, abs=1e-6))


@pytest.mark.parametrize("entropy_weight", [0, 1])
def test_solve_reports_slow_mixing_under_a_small_maintenance_budget(entropy_weight):
    """Servicing costs 240 a step and loses 20. So a budget of 200 covers 5/6 of the time."""
    rows = [(4, "wait", 4, 1, -20_000, 0)]
    for wear, loss in enumerate([0, 100, 900, 4_000, 20_000]):
        actions = [("wait", wear, 0), ("service", max(wear - 1, 0), 1_200)] * (wear < 4)
        for action, next_wear, cost in [*actions, ("overhaul", 0, 9_000)]:
            rows += [
                (wear, action, next_wear + k, p, -loss, cost) for k, p in enumerate([0.8, 0.2])
            ]
    result = solve_rows(
        rows, 0, ox.Reward() + entropy_weight * ox.Entropy(), ox.Mean("cost") <= 200
    )
    optimum = -3350 + entropy_weight * stats.entropy([4, 1, 1])
    assert (result.status, result.value) == ("optimal", pytest.approx(optimum, rel=2e-6))
    assert "million steps" in result.notes[0]


@pytest.mark.parametrize("capacity", [300, 2_000])
def test_solve_connects_classes_across_a_long_queue(capacity):
    """Either the queue is served, or it is left to fill."""
    problem = ox.Problem(
        make_queue_model(capacity), average=True, constraints=[ox.Mean("cost") <= 0.3]
    )
    result = ox.solve(problem)
    assert result.status == "optimal"
    assert ox.evaluate(problem, result.policy).value == pytest.approx(result.value, abs=1e-7)
    distribution = result.occupancy.sum(axis=1)
    assert min(distribution[:20].sum(), distribution[-20:].sum()) > 0.1


def test_solve_certifies_a_design_supported_on_distant_states():
    design = ox.Design(np.random.default_rng(1).normal(size=(300, 4)))
    problem = ox.Problem(make_queue_model(300), design, average=True)
    result = ox.solve(problem)
    assert result.status == "optimal"
    assert ox.evaluate(problem, result.policy).value == pytest.approx(result.value, abs=1e-7)


@pytest.mark.parametrize("probability", [1e-6, 1e-9, 1e-12])
def test_evaluate_is_exact_with_rare_transitions_between_classes(probability):
    rows = [(0, 0, 1, 0.3, 0), (0, 0, 0, 0.7, 0), (1, 0, 0, 1, 0), (1, 1, 2, 1, 0)]
    rows += [(2, 0, 3, 0.3, 1), (2, 0, 2, 0.7, 1), (3, 0, 2, 1, 1), (3, 1, 0, 1, 1)]
    table = np.array(
        [[1, 0], [1 - 3 * probability, 3 * probability], [1, 0], [1 - probability, probability]]
    )
    problem = ox.Problem(ox.TabularMDP.from_rows(rows, start=0), average=True)
    assert ox.evaluate(problem, table).value == pytest.approx(0.75, abs=1e-10)


def test_solve_reports_the_gap_if_no_stationary_policy_is_optimal():
    rows = [("in", "stay", "in", 1, 0, 0), ("in", "leave", "out", 1, 0, 0)]
    result = solve_rows([*rows, ("out", "stay", "out", 1, 0, 0)], "in", ox.Entropy())
    assert result.value == pytest.approx(0, abs=1e-6)
    assert result.gap == pytest.approx(np.log(2), abs=1e-5)
    assert result.status != "optimal"
    assert "stationary policy" in result.notes[0]


def test_solve_stays_in_a_component_if_exiting_is_infeasible():
    rows = [("in", "stay", "in", 1, 1, 0), ("in", "leave", "out", 1, 0, 0)]
    result = solve_rows(
        [*rows, ("out", "stay", "out", 1, 2, 1)], "in", None, ox.Mean("cost") <= 0.9
    )
    assert (result.value, result.gap) == pytest.approx((1, 0.9))


def test_solve_certifies_a_model_with_rarely_visited_states():
    problem = ox.Problem(make_inventory_model(400), ox.Reward() + 0.1 * ox.Entropy(), average=True)
    assert ox.solve(problem).status == "optimal"


@pytest.mark.parametrize("seed", range(40))
def test_solve_matches_the_best_deterministic_policy_on_multichain_models(seed):
    rng = np.random.default_rng(seed)
    state_count = 6
    transitions = np.zeros((state_count, 2, state_count))
    for state, action in np.ndindex(state_count, 2):
        # Most transitions go to higher states, so that some classes are closed.
        targets = np.clip(state + rng.integers(-1, 3, rng.integers(1, 3)), 0, state_count - 1)
        np.add.at(transitions[state, action], targets, 1 / len(targets))
    reward = rng.normal(size=(state_count, 2))

    def compute_gain(actions):
        lazy_chain = (np.eye(state_count) + transitions[range(state_count), actions]) / 2
        return np.linalg.matrix_power(lazy_chain, 2**14)[0] @ reward[range(state_count), actions]

    optimum = max(map(compute_gain, itertools.product(range(2), repeat=state_count)))
    model = ox.TabularMDP.from_arrays(transitions, reward, start=0)
    result = ox.solve(ox.Problem(model, average=True))
    assert result.status == "optimal"
    assert result.value == pytest.approx(optimum, abs=1e-9)
    assert compute_gain(result.policy.table().argmax(axis=1)) == pytest.approx(optimum, abs=1e-9)
    regularized = ox.solve(ox.Problem(model, ox.Reward() + 1e-3 * ox.Entropy(), average=True))
    assert (
        optimum - 1e-5 <= regularized.value <= regularized.value + regularized.gap <= optimum + 2e-3
    )
