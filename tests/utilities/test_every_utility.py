"""Every utility against cvxpy, finite differences and a short training run."""

import cvxpy as cp
import jax
import numpy as np
import pytest

import occupax as ox
from occupax.exact.mdp.features import compute_feature_expectations
from occupax.exact.mdp.occupancy import compute_occupancy
from occupax.exact.mdp.unrolled import UnrolledMDP
from tests.utilities import cases


@pytest.mark.parametrize("name", cases.CONCAVE)
def test_solve_matches_cvxpy_optimum_and_policy_value(name):
    cvxpy_objective = cases.CONCAVE[name].cvxpy_objective
    result = ox.solve(cases.make_problem(name))
    assert result.value == pytest.approx(cases.solve_with_cvxpy(cvxpy_objective), abs=2e-5)
    assert result.gap <= 1e-5 * max(1, abs(result.value))
    policy_value = cvxpy_objective(
        cp.Constant(cases.compute_distribution(result.policy.table()))
    ).value
    assert result.value == pytest.approx(policy_value, abs=1e-8)


def test_solve_minimizes_power_sum_for_renyi_order_above_one():
    min_power_sum = -cases.solve_with_cvxpy(
        lambda p: -cp.sum(cp.power(cases.sum_over_actions(p), 3))
    )
    result = ox.solve(cases.make_problem("renyi of order 3"))
    assert result.value == pytest.approx(-np.log(min_power_sum) / 2, abs=1e-5)


@pytest.mark.parametrize("name", cases.UTILITIES)
def test_objective_gradient_matches_finite_differences(name):
    problem = cases.make_problem(name)
    rng = np.random.default_rng(1)
    model = problem.model
    objective = problem.model_objective
    if objective.observes_accumulated_return:
        model = UnrolledMDP(model, problem.criterion)
        objective = objective.specialize_to_model(model.build_steps())

    def sample_expectations():
        table = rng.dirichlet(np.full(cases.ACTION_COUNT, 3.0), len(model.states))
        if objective.observes_accumulated_return:
            return compute_feature_expectations(model, objective, model.compute_occupancy(table))
        return compute_feature_expectations(
            model, objective, compute_occupancy(model, problem.criterion, table)
        )

    @jax.jit
    def compute_directional_derivatives(z, other_z):
        direction = [b - a for a, b in zip(z, other_z, strict=True)]
        derivative = sum(
            s @ w
            for s, w in zip(objective.compute_gradient(z, np.zeros(0)), direction, strict=True)
        )
        forward, backward = (
            objective.evaluate([a + step * w for a, w in zip(z, direction, strict=True)])
            for step in (1e-6, -1e-6)
        )
        return derivative, (forward - backward) / 2e-6

    with jax.enable_x64(True):
        derivative, difference = map(
            float, compute_directional_derivatives(sample_expectations(), sample_expectations())
        )
    assert abs(derivative) > 1e-4
    assert derivative == pytest.approx(difference, rel=1e-5)


@pytest.mark.parametrize("name", cases.UTILITIES)
def test_learn_closes_most_of_the_gap(name):
    problem = cases.make_problem(name)
    result = ox.learn(problem, episodes=300)
    assert -1e-4 <= cases.compute_relative_gap(problem, result) <= 0.15
