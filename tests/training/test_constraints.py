import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from occupax.training.constraints.history import ConstraintHistory
from occupax.training.constraints.mixture_optimizer import MixtureOptimizer
from tests.utilities import cases

FAST_OR_SLOW = ox.TabularMDP.from_rows(
    [("s", "fast", "s", 1, 1, 1), ("s", "slow", "s", 1, 0, 0)],
    start="s",
    columns=("reward", "cost"),
)


def make_one_state_problem(*constraints):
    return ox.Problem(FAST_OR_SLOW, discount=0.9, constraints=constraints)


@pytest.mark.parametrize("algorithm", ["auto", "nvrpg"])
@pytest.mark.parametrize("constraint", [ox.Total("cost") <= 2, ox.Mean("cost") <= 0.2], ids=str)
def test_learn_returns_a_feasible_table_near_the_bound(algorithm, constraint):
    result = ox.learn(
        make_one_state_problem(constraint),
        algorithm,
        episodes=200 if algorithm == "auto" else 5_000,
    )
    assert result.constraints[0].met
    assert 0.17 < result.policy.table()[0, 0] <= 0.2 + 1e-6


def test_learn_is_invariant_to_the_scale_of_a_constraint():
    unscaled, scaled = (
        ox.learn(
            make_one_state_problem(unit * ox.Total("cost") <= unit * 2), "nvrpg", episodes=5_000
        )
        for unit in (1, 2**-20)
    )
    assert scaled.policy.table() == pytest.approx(unscaled.policy.table(), abs=1e-3)
    assert scaled.constraints[0].price == pytest.approx(2**20 * unscaled.constraints[0].price, 0.01)


def test_learn_satisfies_a_linear_and_a_concave_constraint():
    constraints = [ox.Mean("cost") <= 0.4, ox.Entropy(actions=True) >= 2.3]
    problem = ox.Problem(cases.MODEL, discount=cases.DISCOUNT, constraints=constraints)
    optimum = ox.solve(problem)
    assert all(report.price > 0 for report in optimum.constraints)
    for seed in range(3):
        result = ox.learn(problem, "nvrpg", episodes=20_000, seed=seed)
        assert all(report.met for report in result.constraints)
        assert 0 < cases.compute_relative_gap(problem, result) < 0.25


def test_learn_gives_an_inactive_constraint_a_zero_shadow_price():
    result = ox.learn(make_one_state_problem(ox.Total("cost") <= 20), "nvrpg", episodes=2_000)
    assert result.value > 9.9
    assert result.constraints[0].price == 0


def test_learn_reports_an_infeasible_constraint():
    result = ox.learn(make_one_state_problem(ox.Total("cost") <= -1), "nvrpg", episodes=2_000)
    assert "NOT MET" in str(result)
    assert "the nearest is returned" in str(result)
    assert result.constraints[0].use < 0.1


def test_learn_satisfies_a_constraint_with_a_network():
    position = ox.Utility(jnp.sum, features=lambda step: step.observation[0])
    problem = ox.Problem("CartPole-v1", discount=0.98, constraints=[position >= 10])
    result = ox.learn(problem, steps=60_000)
    assert result.constraints[0].interval[1] >= 10
    assert result.value > 40


def test_constraint_history_estimates_noise_under_a_trend():
    rng = np.random.default_rng(0)
    rollout_counts = np.tile([10.0, 40.0], 1_000)
    estimates = (
        np.arange(2_000)[:, None]
        + [1, 7] * rng.normal(size=(2_000, 2)) / rollout_counts[:, None] ** 0.5
    )
    history = ConstraintHistory(estimates, rollout_counts, np.zeros((2_000, 1)))
    assert history.standard_deviations == pytest.approx([1, 7], rel=0.1)


@pytest.mark.parametrize("error", [0, 0.1])
def test_mixture_optimizer_keeps_a_margin_of_three_standard_errors(error):
    means = np.array([[0.0, 10.0], [10.0, 10.0]])
    objective = make_one_state_problem(ox.Total("cost") <= 2).model_objective
    slow, fast = MixtureOptimizer(
        objective, (means, means), np.full((2, 2), error**2)
    ).optimize_weights()
    assert 10 * fast + 3 * error * np.hypot(slow, fast) == pytest.approx(2, abs=1e-4)


def test_mixture_optimizer_reaches_the_margin_with_noisy_blocks():
    objective = make_one_state_problem(ox.Total("cost") <= 2).model_objective
    rng = np.random.default_rng(0)
    for _ in range(40):
        costs = np.concatenate([[5, 1], rng.normal(2, 0.3, 8)])
        means = np.column_stack([costs, np.full(10, 10.0)])
        errors = np.tile(rng.uniform(0.08, 0.16, (10, 1)), 2)
        weights = MixtureOptimizer(objective, (means, means), errors**2).optimize_weights()
        assert weights @ costs + 3 * np.linalg.norm(weights * errors[:, 0]) < 2.005
        assert weights @ costs > 1.85


@pytest.mark.parametrize("seed", range(3))
def test_learn_recovers_from_a_saturated_infeasible_policy(seed):
    # The costly action's reward is so high that the policy saturates before the multiplier grows.
    rng = np.random.default_rng(20)
    shape = (12, 3)
    transitions = rng.dirichlet(np.full(12, 0.2), shape)
    rewards = rng.random(shape)
    signals = {"wear": rewards + rng.random(shape)}
    model = ox.TabularMDP.from_arrays(transitions, rewards, start=0, signals=signals)
    problem = ox.Problem(model, discount=0.9, constraints=[ox.Total("wear") <= 9.5])
    result = ox.learn(problem, "natural-pg", episodes=2_000, seed=seed)
    assert result.constraints[0].met
    assert result.value > 0.95 * ox.solve(problem).value


def test_natural_pg_meets_a_bound_on_a_rare_cost():
    rows = [
        ("s", "fast", "s", 0.01, 1, 1),
        ("s", "fast", "s", 0.99, 1, 0),
        ("s", "slow", "s", 1, 0.5, 0),
    ]
    model = ox.TabularMDP.from_rows(rows, start="s", columns=("reward", "cost"))
    problem = ox.Problem(model, discount=0.9, constraints=[ox.Mean("cost") <= 0.002])
    results = [ox.learn(problem, "natural-pg", steps=10_000, seed=seed) for seed in range(5)]
    assert all(result.constraints[0].use <= 0.002 for result in results)


def test_constraint_history_uses_the_variance_at_the_bound_for_a_missed_rare_cost():
    # Event counts are Poisson, so a rollout at the bound has a variance equal to the bound.
    bound = 0.05
    rollout_counts = np.full(2_000, 10.0)
    rates = np.repeat([0.1, 0.0], 1_000)
    costs = np.random.default_rng(0).poisson(rates * rollout_counts) / rollout_counts
    estimates = np.column_stack([np.zeros(2_000), costs - bound])
    history = ConstraintHistory(estimates, rollout_counts, np.full((2_000, 1), -bound))
    assert history.standard_deviations[1] == pytest.approx(np.sqrt(bound), rel=0.1)
