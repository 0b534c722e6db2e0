"""Vertex solutions under many linear constraints, and the nearest feasible bounds."""

from dataclasses import replace

import numpy as np
import pytest

import occupax as ox
from tests.exact.oracle import (
    CRITERIA,
    ReferenceProblem,
    assert_certified,
    build_bandit,
    build_random_model,
    build_uniform_policy,
)


def build_model_with_costs(seed, state_count, cost_count):
    model = build_random_model(seed, state_count=state_count)
    costs = np.random.default_rng(seed).random((cost_count, len(model.state)))
    model.signals |= {f"cost{index}": cost for index, cost in enumerate(costs)}
    return model, [f"cost{index}" for index in range(cost_count)]


def evaluate_uniform_policy(model, utilities, criterion):
    problem = ox.Problem(model, constraints=[utility <= 0 for utility in utilities], **criterion)
    policy = build_uniform_policy(model)
    return np.array([report.use for report in ox.evaluate(problem, policy).constraints])


@pytest.mark.parametrize("criterion_name", ["restart", "horizon", "average"])
def test_solve_returns_a_vertex_under_forty_linear_constraints(criterion_name):
    criterion = CRITERIA[criterion_name]
    model, names = build_model_with_costs(1, 50, 40)
    bounds = evaluate_uniform_policy(model, [ox.Total(name) for name in names], criterion)
    bound_by_name = dict(zip(names, bounds, strict=True))
    constraints = [ox.Total(name) <= bound for name, bound in bound_by_name.items()]
    result = ox.solve(ox.Problem(model, constraints=constraints, **criterion))
    reference = ReferenceProblem(model, **criterion)
    formulas = [reference.build_total(name) <= bound for name, bound in bound_by_name.items()]
    assert_certified(result, reference.maximize(reference.build_total("reward"), *formulas))
    binding_count = sum(report.slack < 1e-9 for report in result.constraints)
    extra_action_count = ((result.policy.table() > 0).sum(axis=-1) - 1).sum()
    assert 0 < extra_action_count <= binding_count


def build_conflicting_problem(seed):
    """Bounds well beyond the uniform policy's values, so that several conflict at once."""
    rng = np.random.default_rng(seed)
    criterion = list(CRITERIA.values())[seed % len(CRITERIA)]
    model, names = build_model_with_costs(seed, 7, rng.integers(2, 6))
    utilities = [(ox.Mean if rng.random() < 0.3 else ox.Total)(name) for name in names]
    bounds = evaluate_uniform_policy(model, utilities, criterion)
    bounds *= rng.uniform(0.3, 1.0, len(bounds))
    constraints = [utility <= bound for utility, bound in zip(utilities, bounds, strict=True)]
    if seed % 4 == 0 and criterion.get("after_end") != "stop":
        constraints.insert(1, ox.Entropy() >= 1.8)
    return model, constraints, criterion


def solve_with_nearest_bounds(model, constraints, criterion):
    with pytest.raises(ox.Infeasible) as caught:
        ox.solve(ox.Problem(model, constraints=constraints, **criterion))
    nearest = caught.value.nearest
    relaxed = [
        replace(constraint, bound=nearest.get(str(constraint), constraint.bound))
        for constraint in constraints
    ]
    return ox.solve(ox.Problem(model, constraints=relaxed, **criterion))


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, 7, 8, 24, 72])
def test_nearest_bounds_are_feasible(seed):
    result = solve_with_nearest_bounds(*build_conflicting_problem(seed))
    assert all(report.met for report in result.constraints)


def test_infeasible_message_rounds_towards_feasibility():
    problem = ox.Problem(build_bandit(only=[(1, 0, 1 / 3)]), constraints=ox.Mean("cost") <= 0)
    with pytest.raises(ox.Infeasible, match=r"least possible is 0\.3333334\."):
        ox.solve(problem)
