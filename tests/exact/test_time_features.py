"""Features that read `step.time` unroll the model over time alone."""

import numpy as np
import pytest
from scipy.optimize import linprog

import occupax as ox
from occupax.exact.mdp import unrolled
from tests.exact.oracle import build_bandit

# The irrational rewards make the accumulated return take thousands of values.
MODEL = build_bandit(
    cheap=[(0.5, np.pi, 1), (0.5, np.e, 1)], costly=[(0.5, 2**0.5, 3), (0.5, 3**0.5, 3)]
)
EARLY_STEP_COUNT = 2


def build_problem(model=MODEL, **criterion):
    """Minimise the cost, with a discounted total of at least 1.5 costly actions early on."""
    early_costly_count = ox.Utility(
        lambda total: total, features=lambda step: (step.time < EARLY_STEP_COUNT) * step.action
    )
    return ox.Problem(model, -ox.Total("cost"), constraints=early_costly_count >= 1.5, **criterion)


@pytest.mark.parametrize(
    ("criterion", "step_count"), [({"horizon": 30}, 30), ({"discount": 0.8}, 5)], ids=str
)
def test_solve_certifies_a_cost_objective_with_a_time_feature(criterion, step_count, monkeypatch):
    monkeypatch.setattr(unrolled, "MAX_ROWS", 1_000)
    problem = build_problem(**criterion)
    result = ox.solve(problem)
    assert (result.status, result.interval) == ("optimal", None)
    assert result.value == pytest.approx(-(step_count + 2 * 1.5), abs=1e-8)
    assert result.constraints[0].price == pytest.approx(2)
    evaluation = ox.evaluate(problem, result)
    assert evaluation.interval is None
    assert evaluation.value == pytest.approx(result.value, rel=1e-12)
    assert evaluation.constraints[0].met


def test_solve_returns_a_table_by_time_for_per_step_budgets():
    model = build_bandit(idle=[(1, 0, 0)], work=[(1, 1, 2)])
    budgets = [0.5, 3.0, 1.0]
    constraints = [
        ox.Utility(
            lambda total: total,
            features=lambda step, time=time: (step.time == time) * step.signals["cost"],
        )
        <= budget
        for time, budget in enumerate(budgets)
    ]
    result = ox.solve(ox.Problem(model, horizon=3, constraints=constraints))
    expected = linprog(-np.ones(3), 2 * np.eye(3), budgets, bounds=(0, 1))
    assert result.status == "optimal"
    assert result.policy.table()[:, 0, 1] == pytest.approx(expected.x)


def test_solve_adds_a_mean_to_a_time_feature_where_no_episode_ends_early():
    bonus = ox.Utility(lambda total: total, features=lambda step: (step.time == 0) * step.action)
    result = ox.solve(ox.Problem(MODEL, bonus - ox.Mean("cost"), horizon=4))
    assert (result.status, result.value) == ("optimal", pytest.approx(1 - 6 / 4))


def test_solve_needs_no_reward_signal_with_a_time_feature():
    rows = [(0, "cheap", 0, 1, 1), (0, "costly", 0, 1, 3)]
    model = ox.TabularMDP.from_rows(rows, start=0, columns=("cost",))
    assert ox.solve(build_problem(model, horizon=4)).value == pytest.approx(-7)


def test_solve_reads_other_signals_beside_the_risk_of_the_return():
    model = build_bandit(safe=[(1, 1, 2)], risky=[(0.5, 0, 1), (0.5, 4, 1)])
    constraint = ox.CVaR(0.5, of="return") >= 0.25
    result = ox.solve(ox.Problem(model, -ox.Total("cost"), horizon=1, constraints=constraint))
    # A probability p of "safe" gives a CVaR of p.
    assert (result.status, result.value) == ("optimal", pytest.approx(-1.25))


def test_evaluate_is_exact_with_a_time_feature():
    result = ox.evaluate(build_problem(horizon=200), "uniform")
    assert result.interval is None
    assert (result.value, result.constraints[0].use) == pytest.approx((-400, 1))
    assert not result.constraints[0].met


def test_learn_is_evaluated_exactly_with_a_time_feature():
    result = ox.learn(build_problem(horizon=6), episodes=60)
    assert result.interval is None
    assert result.constraints[0].met
    assert result.value == pytest.approx(-9, abs=0.1)
