"""Published optima, and the known failure modes of occupancy solvers."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import occupax as ox
from tests.exact import textbook
from tests.exact.oracle import build_bandit, build_random_model


def assert_optimum(problem, expected, atol=5e-6):
    result = ox.solve(problem, tolerance=1e-8)
    assert result.status == "optimal"
    assert result.value == pytest.approx(expected, abs=atol)
    assert result.gap <= 1e-8 * max(1, abs(result.value))
    assert ox.evaluate(problem, result.policy).value == pytest.approx(result.value, rel=1e-10)
    return result


@pytest.mark.parametrize(
    ("build_problem", "published_value"),
    [
        (textbook.build_forest, 26.244),
        (textbook.build_two_state, -8.57142857),
        (textbook.build_inventory, 4.1875),
        # Published as 1,666.67.
        (textbook.build_machine_maintenance, -5_000 / 3),
        (textbook.build_risky_choice, 0.3),
    ],
)
def test_solve_matches_the_published_optimum(build_problem, published_value):
    problem = build_problem()
    table = assert_optimum(problem, published_value, 1e-8).policy.table()
    assert (table[..., ~problem.model.action_mask] == 0).all()


def test_solve_randomises_in_the_risky_choice_case():
    table = ox.solve(textbook.build_risky_choice()).policy.table()
    assert table[0, 0, :2] == pytest.approx([0.2, 0.8])


def test_solve_orders_by_time_step_in_the_inventory_case():
    table = ox.solve(textbook.build_inventory()).policy.table()
    assert table[:, 0].argmax(axis=1).tolist() == [3, 2, 0]


def test_solve_reports_the_exact_value_of_its_policy():
    assert_optimum(textbook.build_forest(discount=0.96), 74.6496)


@pytest.mark.parametrize(
    ("env", "utility", "settings", "optimum"),
    [
        ("FrozenLake-v1", ox.Reward(), {}, 0.542026),
        ("FrozenLake8x8-v1", ox.Reward(), {}, 0.414640),
        ("CliffWalking-v1", ox.Reward(), {}, -12.247898),
        ("CliffWalkingSlippery-v1", ox.Reward(), {}, -46.352672),
        ("Taxi-v4", ox.Reward(), {}, 6.327464),
        ("Taxi-v4", ox.Reward(), {"masks": False}, 6.327464),
        ("Taxi-v4", ox.Reward(), {"horizon": 200}, 7.93),
        ("FrozenLake8x8-v1", ox.Entropy(), {}, 3.860996),
        ("FrozenLake8x8-v1", ox.LogCoverage(), {"discount": 0.95}, -62.39902),
        ("FrozenLake8x8-v1", ox.LogCoverage(), {}, 11.40325),
        ("FrozenLake8x8-v1", ox.LogCoverage(), {"after_end": "stop"}, -22.63507),
    ],
)
def test_solve_matches_the_reference_optima_of_toy_text(env, utility, settings, optimum):
    atol = 1e-5 if isinstance(utility, ox.LogCoverage) else 1e-6
    assert_optimum(ox.Problem(env, utility, **settings), optimum, atol)


@pytest.mark.parametrize(("side", "optimum"), [(8, 4.150132), (32, 6.564714), (100, 7.201702)])
def test_solve_matches_the_maximum_entropy_of_generated_lakes(side, optimum):
    from benchmarks.exact.solver_models import make_lake_model

    result = ox.solve(ox.Problem(make_lake_model(side**2), ox.Entropy()))
    assert result.value - 5e-7 <= optimum <= result.value + result.gap + 5e-7
    assert result.gap <= 1e-6 * optimum


@pytest.mark.parametrize(
    ("constraint", "price"), [(ox.Total("cost") <= 2, 1), (ox.Mean("cost") <= 0.2, 10)]
)
def test_shadow_price_has_the_units_of_its_bound(constraint, price):
    model = build_bandit(fast=[(1, 1, 1)], slow=[(1, 0, 0)])
    result = assert_optimum(ox.Problem(model, discount=0.9, constraints=[constraint]), 2, 1e-12)
    assert result.policy.table()[0] == pytest.approx([0.2, 0.8])
    assert result.constraints[0].price == pytest.approx(price)
    assert result.constraints[0].slack == pytest.approx(0, abs=1e-12)


def test_mean_excludes_steps_after_termination():
    rows = [(step, "go", step + 1, 1, 1, step == 9) for step in range(10)]
    model = ox.TabularMDP.from_rows(rows, start=0, columns=("cost", "terminated"))
    assert_optimum(ox.Problem(model, ox.Mean("cost")), 1, 1e-12)


def test_solve_gives_an_unreachable_state_zero_occupancy():
    rows = [("a", "go", "c", 1, 0), ("b", "go", "b", 1, 0), ("c", "go", "c", 1, 0)]
    model = ox.TabularMDP.from_rows(rows, start="a")
    result = assert_optimum(ox.Problem(model, ox.Entropy(), discount=0.75), 0.562335)
    assert np.isfinite(result.policy.table()).all()


def test_solve_uses_memory_proportional_to_the_row_count():
    states = np.arange(30_000)
    transitions = [
        sparse.csr_array((np.ones(30_000), (states, np.roll(states, k)))) for k in (-1, 1)
    ]
    problem = ox.Problem(
        ox.TabularMDP.from_arrays(transitions, start=0), ox.Entropy(), discount=0.9
    )
    tracemalloc.start()
    result = ox.solve(problem, tolerance=1e-3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.status == "optimal"
    assert peak < 100e6


def test_solve_is_independent_of_jax_enable_x64():
    def solve_for_value(x64):
        with jax.enable_x64(x64):
            design = ox.Design(np.cos(np.arange(14).reshape(7, 2)))
            distance = ox.Utility(lambda x: -jnp.abs(x - 0.1).sum(), concave=True)
            return ox.solve(
                ox.Problem(build_random_model(0), ox.Entropy() + design + distance)
            ).value

    assert solve_for_value(False) == solve_for_value(True)


def test_design_aligns_a_prior_frame_by_feature_name():
    features = pd.DataFrame({"a": [1.0], "b": [0.0]}, index=["here"])
    prior = pd.DataFrame(np.diag([5.0, 2.0]), index=["b", "a"], columns=["b", "a"])
    problem = ox.Problem(build_bandit(only=[(1, 0, 0)]), ox.Design(features, prior=prior))
    assert ox.evaluate(problem, "uniform").value == pytest.approx(np.log((1 + 2) * 5))
