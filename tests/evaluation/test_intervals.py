"""Monte Carlo estimates in cases where a simple mean of rollouts is biased or overconfident."""

import gymnasium
import numpy as np
import pytest
from scipy import stats

import occupax as ox
from benchmarks.evaluation.intervals import Stepped, cases, coverage
from occupax._support.statistics import compute_t_quantile
from occupax.envs.jax.protocol import TabularEnvironment
from occupax.evaluation import monte_carlo

CVAR = ox.CVaR(0.1, of="return")


def make_chain(*rows):
    return ox.TabularMDP.from_rows([(state, 0, *rest) for state, *rest in rows], start=0)


def interval_contains(result, expected):
    return result.interval[0] <= expected <= result.interval[1]


@pytest.mark.parametrize("name", ["The same, cut at 20 steps", "The same, cut at 200 steps"])
def test_interval_covers_the_exact_value_under_a_time_limit(name):
    assert coverage(*cases()[name], 40, range(6)).min() > 0.6


def test_interval_widens_when_few_steps_continue_many_truncations():
    # With 19 degrees of freedom, the cost's interval misses in each of these.
    assert coverage(*cases()["The same, cut at 20 steps"], 100, [19, 27, 31, 34]).min() == 1


def test_average_uses_longer_rollouts_for_a_slow_mixing_chain():
    result = ox.evaluate(
        ox.Problem(
            TabularEnvironment.from_model(
                make_chain((0, 0, 0.999, 0), (0, 1, 0.001, 0), (1, 1, 1, 1))
            ),
            average=True,
        ),
        "uniform",
    )
    assert result.value == pytest.approx(1, abs=0.01)


def test_evaluate_samples_more_for_a_rare_reward_or_withholds_the_interval():
    rows = [(0, 0, 0, 1 - 2e-4, 0, True), (0, 0, 0, 2e-4, 1, True)]
    model = ox.TabularMDP.from_rows(rows, start=0, columns=("reward", "terminated"))
    problem = ox.Problem(TabularEnvironment.from_model(model))
    result = ox.evaluate(problem, "uniform")
    assert interval_contains(result, 2e-4)
    assert result.scoring_steps > 20_000
    small_sample = ox.evaluate(problem, "uniform", episodes=20)
    assert small_sample.interval == (-np.inf, np.inf)
    assert "no interval for reward: 20 episodes" in str(small_sample)

    # Another term's variance does not bound the reward, and the constraint is not reported as met.
    lake = TabularEnvironment.from_model(cases()["Entropy"][0])
    mixed = ox.Problem(lake, ox.Reward() + 1e-4 * ox.Entropy(), constraints=ox.Reward() >= 0.5)
    small_sample = ox.evaluate(mixed, "uniform", episodes=20)
    assert small_sample.interval == (-np.inf, np.inf)
    assert not small_sample.constraints[0].met


def test_interval_allows_for_a_missed_event_when_all_episodes_agree():
    rows = [(0, 0, 0, 0.99, 1, True), (0, 0, 0, 0.01, 0, True)]
    model = ox.TabularMDP.from_rows(rows, start=0, columns=("reward", "terminated"))
    problem = ox.Problem(Stepped(model), constraints=ox.Reward() <= 0.95)
    result = ox.evaluate(problem, "uniform", episodes=40)
    assert result.value == 1
    assert not result.constraints[0].met
    assert result.interval[0] == pytest.approx(0.025 ** (1 / 40), abs=0.005)  # Clopper-Pearson


def test_cvar_has_no_interval_with_two_tail_episodes():
    problem = ox.Problem(Stepped(make_chain((0, 0, 0.5, 1), (0, 0, 0.5, 2))), CVAR, horizon=5)
    assert ox.evaluate(problem, "uniform", episodes=20).interval == (-np.inf, np.inf)
    assert np.ptp(ox.evaluate(problem, "uniform", episodes=100).interval) < 2


@pytest.mark.parametrize("degrees_of_freedom", [1, 2.5, 19, 100_000])
def test_t_quantile_matches_scipy(degrees_of_freedom):
    assert compute_t_quantile(degrees_of_freedom) == pytest.approx(
        stats.t.ppf(0.975, degrees_of_freedom), rel=1e-4
    )


def test_kl_is_finite_where_the_samples_miss_a_demonstrated_cell():
    demonstration = ox.Episode(np.linspace([1, 0, -8], [1, 0, 8], 50), np.zeros((50, 1)))
    problem = ox.Problem("Pendulum-v1", ox.Imitation([demonstration], "kl"), discount=0.9)
    result = ox.evaluate(problem, "uniform", episodes=20)
    assert -np.inf == result.interval[0] < result.value < result.interval[1] < np.inf


def test_evaluate_repeats_and_reports_an_unmatched_truncation_state():
    corridor = make_chain(*((state, min(state + 1, 9), 1, 1) for state in range(10)))
    env = gymnasium.wrappers.TimeLimit(Stepped(corridor), 5)
    result = ox.evaluate(ox.Problem(env, discount=0.9), "uniform", episodes=4)
    assert (result.value, result.unseen_share) == pytest.approx((10, 0.9**5))


def test_evaluate_accumulates_a_large_sample_in_batches(monkeypatch):
    monkeypatch.setattr(monte_carlo, "_MAX_BATCH_STEPS", 100)
    model = make_chain((0, 0, 0.5, 0), (0, 0, 0.5, 2))
    result = ox.evaluate(ox.Problem(Stepped(model), horizon=10), "uniform", episodes=205)
    assert interval_contains(result, 10)
    assert result.occupancy.sum() == pytest.approx(10)
    assert np.ptp(result.interval) == pytest.approx(2 * 2.09 * np.sqrt(10 / 205), rel=0.4)
