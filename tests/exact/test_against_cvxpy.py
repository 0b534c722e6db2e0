"""Optima, certificates and shadow prices on seeded random models."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from tests.exact.oracle import (
    CRITERIA,
    ReferenceProblem,
    assert_certified,
    build_constraint_cases,
    build_random_model,
    build_utility_cases,
    get_gain,
)

UTILITIES = build_utility_cases()
UNNORMALIZED_UTILITIES = ("reward", "coverage", "max-min", "nash", "norm", "squares", "distance")


def assert_matches_cvxpy(seed, criterion_name, utility_name, constraint_index, tolerance=1e-6):
    model = build_random_model(seed)
    criterion = CRITERIA[criterion_name]
    utility, build_objective = UTILITIES[utility_name]
    cases = list(build_constraint_cases(model, criterion).values())
    constraints, build_constraints = cases[constraint_index % len(cases)]
    problem = ox.Problem(model, utility, constraints=constraints, **criterion)
    result = ox.solve(problem, tolerance=tolerance)
    reference = ReferenceProblem(model, **criterion)
    optimum = reference.maximize(build_objective(reference), *build_constraints(reference))
    assert_certified(result, optimum, tolerance)
    return problem, result


@pytest.mark.parametrize("constraint_index", range(4))
@pytest.mark.parametrize("utility", ["reward", "coverage"])
@pytest.mark.parametrize("criterion", CRITERIA)
def test_solve_matches_cvxpy_for_every_criterion_and_constraint(
    criterion, utility, constraint_index
):
    problem, result = assert_matches_cvxpy(
        constraint_index + 1, criterion, utility, constraint_index
    )
    evaluation = ox.evaluate(problem, result.policy)
    assert evaluation.value == pytest.approx(result.value, rel=1e-9)
    assert evaluation.occupancy == pytest.approx(result.occupancy, abs=1e-8)
    assert [c.use for c in evaluation.constraints] == pytest.approx(
        [c.use for c in result.constraints]
    )


@pytest.mark.parametrize("repetition", range(2))
@pytest.mark.parametrize("utility", UTILITIES)
def test_solve_matches_cvxpy_for_every_utility(utility, repetition):
    index = list(UTILITIES).index(utility) + 3 * repetition
    criteria = [name for name in CRITERIA if name != "stop" or utility in UNNORMALIZED_UTILITIES]
    assert_matches_cvxpy(index, criteria[index % len(criteria)], utility, index)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1_000),
    criterion=st.sampled_from([name for name in CRITERIA if name != "stop"]),
    utility=st.sampled_from(["reward", "entropy", "reward+pair-entropy", "js", "kl"]),
    constraint_index=st.integers(0, 3),
    tolerance=st.sampled_from([0.3, 1e-2, 1e-4]),
)
def test_gap_bounds_the_error_at_a_loose_tolerance(
    seed, criterion, utility, constraint_index, tolerance
):
    assert_matches_cvxpy(seed, criterion, utility, constraint_index, tolerance)


@pytest.mark.parametrize("criterion", ["stay", "horizon", "average"])
@pytest.mark.parametrize(
    ("utility", "constrained", "sign"),
    [
        (ox.Reward(), ox.Total("cost"), 1),
        (ox.Reward(), ox.Mean("cost"), 1),
        (ox.Entropy(), ox.Mean("cost"), 1),
        (ox.Reward(), ox.Entropy(), -1),
        (ox.Mean("reward"), ox.Total("cost"), 1),
        (ox.CVaR(0.3, of="step"), ox.Mean("cost"), 1),
        (ox.Entropy(order=2), ox.Total("cost"), 1),
    ],
    ids=str,
)
def test_lagrange_multipliers_match_finite_differences(criterion, utility, constrained, sign):
    model = build_random_model(3)

    def solve(objective, *bounds):
        constraints = [
            constrained <= bound if sign > 0 else constrained >= bound for bound in bounds
        ]
        problem = ox.Problem(model, objective, constraints=constraints, **CRITERIA[criterion])
        return ox.solve(problem, tolerance=1e-9)

    (unconstrained,) = solve(utility, 1e3 * sign).constraints
    assert unconstrained.price == 0
    bound = 0.63 * unconstrained.use - 0.37 * sign * solve(-sign * constrained).value
    step = 1e-3 * abs(bound - unconstrained.use)
    relaxed = solve(utility, bound + sign * step)
    tightened = solve(utility, bound - sign * step)
    derivative = (relaxed.value - tightened.value) / (2 * step)
    assert derivative > 0
    assert solve(utility, bound).constraints[0].price == pytest.approx(derivative, rel=2e-3)


def test_solve_matches_cvxpy_under_many_linear_constraints():
    model = build_random_model(5)
    bounds = np.linspace(0.3, 0.6, 8)
    gains = model.signals.pop("gain")
    model.signals |= {f"c{k}": np.roll(gains[:, k % 3], k) for k in range(8)}
    reference = ReferenceProblem(model, discount=0.9, after_end="restart")
    formulas = [reference.build_total(f"c{k}") >= 8 * bound for k, bound in enumerate(bounds)]
    constraints = [ox.Total(f"c{k}") >= 8 * bound for k, bound in enumerate(bounds)]
    problem = ox.Problem(model, discount=0.9, after_end="restart", constraints=constraints)
    assert_certified(
        ox.solve(problem), reference.maximize(reference.build_total("reward"), *formulas)
    )


def test_solve_matches_cvxpy_under_a_nonsmooth_constraint():
    model = build_random_model(2)
    reference = ReferenceProblem(build_random_model(2), discount=0.9)
    gains = reference.build_total("gain")
    bound = 0.97 * reference.maximize(cp.min(gains))
    min_gain = ox.Utility(jnp.min, features=get_gain, concave=True)
    result = ox.solve(
        ox.Problem(model, ox.Entropy(), discount=0.9, constraints=[min_gain >= bound])
    )
    assert result.constraints[0].price > 0
    assert_certified(result, reference.maximize(reference.build_state_entropy(), gains >= bound))


@pytest.mark.parametrize("order", [2, 4])
def test_solve_matches_cvxpy_for_renyi_entropy_above_order_one(order):
    model = build_random_model(4)
    reference = ReferenceProblem(build_random_model(4), discount=0.9)
    norm = -reference.maximize(-cp.pnorm(reference.state_distribution, order))
    result = ox.solve(ox.Problem(model, ox.Entropy(order=order), discount=0.9))
    assert_certified(result, order * np.log(norm) / (1 - order))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_optimal_occupancy_is_invariant_to_the_units(scale):
    def solve_for_occupancy(scale):
        utility = scale * (ox.Reward() + ox.Entropy())
        constraint = scale * ox.Mean("cost") <= scale / 2
        problem = ox.Problem(build_random_model(1), utility, constraints=[constraint])
        return ox.solve(problem, tolerance=1e-9 * min(scale, 1)).occupancy

    assert solve_for_occupancy(scale) == pytest.approx(solve_for_occupancy(1), abs=1e-2)
