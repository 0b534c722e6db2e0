"""N-VR-PG against a transcription of Algorithm 1, and end to end."""

import gymnasium
import jax
import numpy as np
import pytest
from scipy.special import softmax

import occupax as ox
from benchmarks.algorithms.method_risk import casino
from occupax import estimators
from occupax.task import Budget
from tests.support import tiny_model

GAMMA = 0.9
SIGMA = 0.125
ALPHA = 0.05
LENGTH = 12
UPDATES = 60
LAKE_OPTIMAL_VALUE = -62.39902
LAKE_UNIFORM_VALUE = -86.57787


def sample_rollout(theta, rng):
    transitions = []
    state = rng.choice(tiny_model.STATE_COUNT, p=tiny_model.START)
    while len(transitions) < LENGTH and state != tiny_model.TERMINAL_STATE:
        action = rng.choice(tiny_model.ACTION_COUNT, p=softmax(theta[state]))
        next_state = rng.choice(tiny_model.STATE_COUNT, p=tiny_model.P[state, action])
        transitions.append((state, action, next_state))
        state = next_state
    return transitions


def get_state_weights(transitions):
    """Return (state, weight) for each step, and for the absorbing mass."""
    pairs = [(state, GAMMA**h) for h, (state, _, _) in enumerate(transitions)]
    has_terminated = transitions[-1][2] == tiny_model.TERMINAL_STATE
    return (
        pairs
        + [(tiny_model.TERMINAL_STATE, GAMMA ** len(transitions) / (1 - GAMMA))] * has_terminated
    )


def estimate_occupancy(transitions):
    return sum(
        weight * np.eye(tiny_model.STATE_COUNT)[state]
        for state, weight in get_state_weights(transitions)
    )


def estimate_gradient(transitions, theta, r):
    total = np.zeros_like(theta)
    for t, (state, action, _) in enumerate(transitions):
        return_to_go = sum(
            weight * r[later_state] for later_state, weight in get_state_weights(transitions)[t:]
        )
        total[state] += return_to_go * (
            np.eye(tiny_model.ACTION_COUNT)[action] - softmax(theta[state])
        )
    return total


def compute_importance_weight(transitions, target, behavior):
    return np.prod([softmax(target[s])[a] / softmax(behavior[s])[a] for s, a, _ in transitions])


def compute_utility_gradient(occupancy):
    # Estimates can go negative; the gradient is taken just inside the domain.
    return 1 / (np.maximum(occupancy, 1e-3 / (1 - GAMMA) / tiny_model.STATE_COUNT) + SIGMA)


def run_algorithm_1(exponent, rng):
    """Algorithm 1 with the paper's indices. Returns the trajectories and the iterates."""
    theta = {0: np.zeros((tiny_model.STATE_COUNT, tiny_model.ACTION_COUNT))}
    tau = {0: sample_rollout(theta[0], rng)}
    occupancy = {0: estimate_occupancy(tau[0])}
    r = {-1: compute_utility_gradient(occupancy[0]), 0: compute_utility_gradient(occupancy[0])}
    d = {0: estimate_gradient(tau[0], theta[0], r[0])}
    theta[1] = theta[0] + ALPHA * d[0] / np.linalg.norm(d[0])
    for t in range(1, UPDATES):
        eta = (2 / (t + 1)) ** exponent
        tau[t] = sample_rollout(theta[t], rng)
        w = compute_importance_weight(tau[t], theta[t - 1], theta[t])
        u = estimate_occupancy(tau[t]) * (1 - w)
        occupancy[t] = eta * estimate_occupancy(tau[t]) + (1 - eta) * (occupancy[t - 1] + u)
        r[t] = compute_utility_gradient(occupancy[t])
        v = estimate_gradient(tau[t], theta[t], r[t - 1]) - w * estimate_gradient(
            tau[t], theta[t - 1], r[t - 2]
        )
        d[t] = eta * estimate_gradient(tau[t], theta[t], r[t - 1]) + (1 - eta) * (d[t - 1] + v)
        theta[t + 1] = theta[t] + ALPHA * d[t] / np.linalg.norm(d[t])
    return tau, theta


@pytest.mark.parametrize(("schedule", "exponent"), [("general", 2 / 3), ("concave", 1)])
def test_nvrpg_iterates_match_algorithm_1(x64, schedule, exponent):
    tau, theta = run_algorithm_1(exponent, np.random.default_rng(3))
    task = tiny_model.make_task(
        ox.Problem(tiny_model.make_model(), ox.LogCoverage(SIGMA), discount=GAMMA)
    )
    algorithm = ox.NVRPG(step_size=ALPHA, rollout_length=LENGTH, schedule=schedule)
    algorithm = algorithm.configure(task, Budget(UPDATES))
    state = algorithm.init(task, theta[0], None)
    step = jax.jit(algorithm.step)
    compute_weights = jax.jit(estimators.importance_weights)
    for t in range(UPDATES):
        trajectory = tiny_model.make_trajectory(tau[t], max_length=LENGTH)
        w = compute_weights(task, trajectory, state.previous_params, state.params)
        # A softmax's log-probability is √2-Lipschitz in the logits, which moved by α.
        assert abs(np.log(w)) <= np.sqrt(2) * ALPHA * len(tau[t])
        state = step(task, state, trajectory)
        np.testing.assert_allclose(state.params, theta[t + 1], atol=1e-10)
        assert np.linalg.norm(state.params - state.previous_params) == pytest.approx(ALPHA)


def test_nvrpg_defaults_match_the_paper():
    task = tiny_model.make_task(ox.Problem(tiny_model.make_model(), discount=0.95))
    settings = ox.NVRPG().configure(task, Budget(9_999)).settings
    assert settings == {
        "step_size": pytest.approx(3 / 10_000 ** (2 / 3)),
        "rollout_length": 185,
        "batch_size": 1,
        "baseline": False,
        "schedule": "general",
    }


@pytest.fixture(scope="module")
def lake():
    return ox.Problem("FrozenLake8x8-v1", ox.LogCoverage(), discount=0.95)


@pytest.mark.parametrize(("episodes", "max_gap"), [(10_000, 0.5), (100_000, 0.15)])
def test_nvrpg_reduces_the_optimality_gap_on_frozen_lake(lake, episodes, max_gap):
    result = ox.learn(lake, "nvrpg", episodes=episodes)
    assert (
        0
        < (LAKE_OPTIMAL_VALUE - result.value) / (LAKE_OPTIMAL_VALUE - LAKE_UNIFORM_VALUE)
        < max_gap
    )
    assert result.episodes == episodes
    assert not result.notes


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_nvrpg_is_invariant_to_the_utility_scale(lake, scale):
    scaled = ox.Problem("FrozenLake8x8-v1", scale * ox.LogCoverage(), discount=0.95)
    tables = [ox.learn(problem, "nvrpg", episodes=80).policy.table() for problem in (lake, scaled)]
    np.testing.assert_allclose(*tables, atol=1e-3)
    assert np.ptp(tables[0]) > 0.1


@pytest.mark.parametrize("name", ["nvrpg", "tsivr-pg"])
def test_momentum_does_not_overshoot_a_constraint(name):
    rng = np.random.default_rng(13)
    transitions = rng.dirichlet(np.full(3, 0.3), (3, 2))
    reward, cost = rng.random((2, 3, 2))
    model = ox.TabularMDP.from_arrays(transitions, reward, start=0, signals={"cost": cost + reward})
    # The minimum total cost is 10.61, and the unconstrained optimum costs 12.40.
    problem = ox.Problem(model, discount=0.9, constraints=[ox.Total("cost") <= 10.79])
    results = [ox.learn(problem, name, episodes=3_000, seed=seed) for seed in range(2)]
    assert all(result.constraints[0].met for result in results)


def test_nvrpg_optimizes_a_risk_measure_of_the_return():
    problem = ox.Problem(casino(0), ox.CVaR(0.2, of="return"), horizon=5)
    optimal_value = ox.solve(problem).value
    uniform_value = ox.evaluate(problem, "uniform").value
    assert optimal_value - ox.learn(problem, "nvrpg", episodes=20_000).value < 0.3 * (
        optimal_value - uniform_value
    )


def test_nvrpg_keeps_the_policy_under_a_zero_gradient():
    result = ox.learn(
        ox.Problem("FrozenLake8x8-v1", 0 * ox.LogCoverage(), discount=0.95), "nvrpg", episodes=50
    )
    np.testing.assert_array_equal(result.policy.table(), 0.25)


def evaluate_episode_length(policy):
    return ox.evaluate(ox.Problem("CartPole-v1", horizon=200), policy, episodes=40).value


def test_nvrpg_trains_a_network_on_gymnasium_cartpole():
    env = gymnasium.make("CartPole-v1", max_episode_steps=200)
    result = ox.learn(ox.Problem(env), "nvrpg", episodes=300, evaluate=False)
    assert evaluate_episode_length(result.policy) > 150
    assert result.unseen_share > 0.05
    assert any("never saw" in note for note in result.notes)


def test_nvrpg_returns_an_earlier_policy_and_a_note_after_a_collapse():
    algorithm = ox.NVRPG(step_size=0.03, rollout_length=200)
    collapse_count = 0
    for seed in range(6):
        result = ox.learn(
            ox.Problem("CartPole-v1"), algorithm, episodes=1_500, seed=seed, evaluate=False
        )
        if result.history["value"][-1] < 12:  # One action topples the pole in nine steps.
            collapse_count += 1
            assert any("collapsed" in note for note in result.notes)
            assert evaluate_episode_length(result.policy) > 20
    assert collapse_count


def test_nvrpg_reports_an_early_collapse():
    algorithm = ox.NVRPG(step_size=30.0, rollout_length=200)
    result = ox.learn(ox.Problem("CartPole-v1"), algorithm, episodes=20_000, evaluate=False)
    assert result.history["value"][-1] < 12
    assert any("collapsed" in note for note in result.notes)


def test_nvrpg_reports_no_collapse_under_a_rare_reward():
    lake = ox.Problem("FrozenLake-v1")
    results = [ox.learn(lake, "nvrpg", episodes=800, seed=seed) for seed in range(10)]
    assert not any(result.notes for result in results)
