"""Every way that a solve ends other than at a certified optimum."""

import signal
import time

import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from occupax.exact.solvers.interior_point.predictor_corrector import InteriorPointMethod
from tests.exact.oracle import ReferenceProblem, build_bandit, build_random_model

BANDIT = build_bandit(fast=[(1, 1, 3)], slow=[(1, 0, 1)])


def catch_infeasible(model, *constraints, utility=None):
    with pytest.raises(ox.Infeasible) as caught:
        ox.solve(ox.Problem(model, utility, discount=0.9, constraints=constraints))
    return caught.value


@pytest.mark.parametrize("utility", [ox.Reward(), ox.Entropy(actions=True)], ids=str)
def test_infeasible_reports_the_minimum_of_the_constraint_function(utility):
    error = catch_infeasible(BANDIT, ox.Reward() >= 0, ox.Total("cost") <= 5, utility=utility)
    assert "total(cost) <= 5 cannot be met: the least possible is 10." in str(error)
    assert error.nearest == {"total(cost) <= 5": pytest.approx(10)}


def test_infeasible_names_only_the_conflicting_constraints():
    error = catch_infeasible(BANDIT, ox.Reward() <= 9, ox.Reward() >= 5, ox.Mean("cost") <= 1.5)
    assert "mean(cost) <= 1.5 conflicts with reward >= 5" in str(error)
    assert error.nearest == {"reward >= 5": 5, "mean(cost) <= 1.5": pytest.approx(2)}


def test_nearest_bounds_are_tight_and_feasible():
    model = build_random_model(1)
    reference = ReferenceProblem(build_random_model(1), discount=0.9)
    error = catch_infeasible(model, ox.Mean("cost") <= 0.01, ox.Entropy() >= 5)
    cost, entropy = error.nearest.values()
    max_slack = reference.maximize(cost * reference.step_count - reference.build_total("cost"))
    assert max_slack == pytest.approx(0, abs=1e-6)
    relaxed = [ox.Mean("cost") <= cost, ox.Entropy() >= entropy]
    result = ox.solve(ox.Problem(model, discount=0.9, constraints=relaxed))
    assert all(report.met for report in result.constraints)


def test_infeasible_reports_the_nearest_bound_of_a_convex_constraint():
    reference = ReferenceProblem(build_random_model(2), discount=0.9)
    max_entropy = reference.maximize(reference.build_state_entropy())
    error = catch_infeasible(build_random_model(2), ox.Entropy() >= max_entropy + 1e-3)
    assert list(error.nearest.values()) == [pytest.approx(max_entropy)]


@pytest.mark.parametrize("utility", [ox.Reward(), ox.Entropy(actions=True)], ids=str)
def test_solve_certifies_a_feasible_set_without_interior(utility):
    for constraints in ([ox.Mean("cost") <= 1], [ox.Mean("cost") <= 2, ox.Mean("cost") >= 2]):
        result = ox.solve(ox.Problem(BANDIT, utility, constraints=constraints))
        assert result.status == "optimal"
        assert result.constraints[0].use == pytest.approx(constraints[0].bound)


@pytest.fixture
def problem_and_optimum():
    reference = ReferenceProblem(build_random_model(1), discount=0.9)
    cost = reference.build_total("cost")
    budget = 0.1 - reference.maximize(-cost)
    constraints = [ox.Total("cost") <= budget]
    problem = ox.Problem(build_random_model(1), ox.Entropy(), discount=0.9, constraints=constraints)
    return problem, reference.maximize(reference.build_state_entropy(), cost <= budget)


@pytest.mark.parametrize("status", ["interrupted", "time limit"])
def test_solve_returns_a_feasible_incumbent_and_its_gap_when_stopped(
    status, problem_and_optimum, monkeypatch
):
    problem, optimum = problem_and_optimum
    original_step = InteriorPointMethod.step
    step_lengths = []

    def record_step(method):
        step_lengths.append(original_step(method))
        if len(step_lengths) == 3 and status == "interrupted":
            signal.raise_signal(signal.SIGINT)
        return step_lengths[-1]

    monkeypatch.setattr(InteriorPointMethod, "step", record_step)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(step_lengths)))
    result = ox.solve(problem, time_limit=3 if status == "time limit" else None)
    assert (result.status, len(step_lengths)) == (status, 3)
    assert 1e-6 < optimum - result.value <= result.gap < 1
    assert result.constraints[0].met
    assert ox.evaluate(problem, result.policy).value == pytest.approx(result.value)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    "utility", [ox.Reward(), ox.Entropy(), ox.MeanVariance(1, of="step"), ox.Mean("cost")], ids=str
)
@pytest.mark.parametrize("criterion", [{}, {"average": True}, {"horizon": 4}], ids=str)
def test_gap_is_valid_after_an_immediate_timeout(utility, criterion):
    problem = ox.Problem(build_random_model(1), utility, **criterion)
    timed_out = ox.solve(problem, time_limit=1e-9)
    assert timed_out.value + timed_out.gap >= ox.solve(problem).value - 1e-12


def test_solve_gives_no_certificate_without_declared_concavity():
    def negative_distance(occupancy):
        return -((occupancy - 1) ** 2).sum()

    result = ox.solve(ox.Problem(build_random_model(0), negative_distance, discount=0.9))
    declared = ox.Problem(
        build_random_model(0), ox.Utility(negative_distance, concave=True), discount=0.9
    )
    assert (result.status, result.gap) == ("local optimum", None)
    assert "local" in result.notes[0]
    assert result.value == pytest.approx(ox.solve(declared).value, abs=1e-4)


@pytest.mark.parametrize(
    "utility", [-ox.Entropy(), lambda x: jnp.sin(3 * x).sum()], ids=["convex", "multimodal"]
)
def test_local_optimum_is_at_least_as_good_as_nearby_policies(utility):
    problem = ox.Problem(build_random_model(2), utility, discount=0.9)
    result = ox.solve(problem)
    action_mask = problem.model.action_mask
    assert (result.status, result.gap) == ("local optimum", None)
    for random_policy in np.random.default_rng(0).dirichlet(np.ones(3), (20, 7)):
        nearby = 0.99 * result.policy.table() + 0.01 * random_policy * action_mask
        nearby /= nearby.sum(axis=1, keepdims=True)
        assert ox.evaluate(problem, nearby).value <= result.value + 1e-5


def test_solve_does_not_raise_infeasible_after_a_failed_local_search():
    constraint = ox.Utility(lambda x: -((x - 1) ** 2).sum()) >= 1
    result = ox.solve(ox.Problem(BANDIT, discount=0.9, constraints=[constraint]))
    assert not result.constraints[0].met
    assert result.gap is None
    assert "does not prove" in result.notes[-1]


@pytest.mark.parametrize(
    ("utility", "settings", "message"),
    [
        (ox.Reward(), {"tolerance": 0}, "tolerance must be a positive number"),
        (ox.Reward(), {"time_limit": -1}, "time_limit must be a positive number"),
        (ox.Utility(lambda x: jnp.log(x).sum(), concave=True), {}, "add a small constant"),
    ],
)
def test_solve_rejects_invalid_settings_and_undefined_utilities(utility, settings, message):
    assert not build_random_model(0).has_outcomes.all()
    with pytest.raises(ox.InputError, match=message):
        ox.solve(ox.Problem(build_random_model(0), utility), **settings)
