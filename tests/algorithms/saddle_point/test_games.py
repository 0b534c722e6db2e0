"""MaxEnt and the primal-dual game, and the mixtures that they return."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from benchmarks.support.lakes import SIGMA, CoveredLake

SPEED_MODEL = ox.TabularMDP.from_rows(
    [("s", "fast", "s", 1, 1, 1), ("s", "slow", "s", 1, 0, 0)],
    start="s",
    columns=("reward", "cost"),
)
CONSTRAINED_PROBLEM = ox.Problem(SPEED_MODEL, discount=0.9, constraints=[ox.Mean("cost") <= 0.2])
TARGET = 0.37
TARGET_PROBLEM = ox.Problem(
    SPEED_MODEL,
    ox.Utility(lambda occupancy: -((occupancy[0, 0] - TARGET) ** 2), concave=True),
    horizon=1,
)
LAKE = CoveredLake("FrozenLake-v1", 0.8)


def simulate_rounds(rounds, weight, beta):
    """Return the probability of "fast" after `rounds` best responses to the dual reward."""
    mixture = point = 0.5
    for k in range(1, rounds + 1):
        best_response = float(point < TARGET)
        mixture += weight(k) * (best_response - mixture)
        point += beta(k) * (best_response - point)
    return mixture


def get_frank_wolfe_step(k):
    return 2 / (k + 2)


@pytest.mark.parametrize(
    ("algorithm", "weight", "beta"),
    [
        (ox.MaxEnt(rounds=9), get_frank_wolfe_step, get_frank_wolfe_step),
        (ox.MaxEnt(rounds=9, step_size=0.1), lambda k: 0.1, lambda k: 0.1),
        (ox.PrimalDual(rounds=9, cost_player="leader"), get_frank_wolfe_step, get_frank_wolfe_step),
        (ox.PrimalDual(rounds=9), get_frank_wolfe_step, lambda k: (k + 1) ** -0.5),
    ],
)
def test_game_rounds_follow_their_recurrence(algorithm, weight, beta):
    assert simulate_rounds(9, get_frank_wolfe_step, get_frank_wolfe_step) != pytest.approx(
        simulate_rounds(9, get_frank_wolfe_step, lambda k: (k + 1) ** -0.5), abs=1e-3
    )
    table = ox.learn(TARGET_PROBLEM, algorithm, episodes=180).policy.table()
    assert table[0, 0, 0] == pytest.approx(simulate_rounds(9, weight, beta), abs=1e-5)


@pytest.mark.parametrize("name", ["maxent", "primal-dual"])
def test_tabular_mixture_weights_its_members_by_occupancy(name):
    # The best mixture is half "stay for ever" and half "leave at once". Averaging those two
    # policies would leave with probability 1/2, and spend far too little time at home.
    rows = [("home", "stay", "home", 1), ("home", "leave", "away", 1), ("away", "stay", "away", 1)]
    model = ox.TabularMDP.from_rows(rows, start="home", columns=())
    result = ox.learn(ox.Problem(model, ox.Entropy(), discount=0.9), name, episodes=50)
    assert result.policy.weights is None
    assert result.policy.table()[0, 1] == pytest.approx(1 / 9, abs=0.005)
    assert result.policy.table()[1, 1] == 0
    assert result.value == pytest.approx(np.log(2), abs=1e-3)


@pytest.mark.parametrize(
    "criterion",
    [{"average": True}, {"horizon": 8}, {"discount": 0.9, "after_end": "restart"}],
    ids=str,
)
def test_maxent_plans_under_each_criterion(criterion):
    problem = ox.Problem("FrozenLake-v1", ox.Entropy(), **criterion)
    optimal_value = ox.solve(problem).value
    uniform_value = ox.evaluate(problem, "uniform").value
    result = ox.learn(problem, ox.MaxEnt(rounds=60), steps=30_000)
    assert result.steps <= 30_000
    assert optimal_value - result.value < 0.1 * (optimal_value - uniform_value)


def test_maxent_finds_a_reward_that_needs_directed_exploration():
    rows = [(s, "on", min(s + 1, 19), 1, float(s == 19)) for s in range(20)]
    rows += [(s, "back", 0, 1, 0.0) for s in range(20)]
    problem = ox.Problem(ox.TabularMDP.from_rows(rows, start=0), discount=0.9)
    # Policies from before the reward was found keep a little of the weight.
    assert ox.learn(problem, "maxent", episodes=200).value > 0.85 * 10 * 0.9**19


def test_primal_dual_meets_a_constraint_and_reports_its_multiplier():
    result = ox.learn(CONSTRAINED_PROBLEM, "primal-dual", episodes=2_000)
    (report,) = result.constraints
    assert 0.185 < report.use <= 0.2
    assert report.price == pytest.approx(10, rel=0.2)


def test_primal_dual_meets_a_concave_lower_bound():
    problem = ox.Problem("FrozenLake-v1", discount=0.95, constraints=[ox.Entropy() >= 2.45])
    result = ox.learn(problem, "primal-dual", episodes=10_000)
    assert result.constraints[0].met
    assert result.value > 0.93 * ox.solve(problem).value


def test_primal_dual_minimizes_and_reports_an_infeasible_constraint():
    problem = ox.Problem(SPEED_MODEL, discount=0.9, constraints=[ox.Mean("cost") <= -1])
    (report,) = ox.learn(problem, "primal-dual", episodes=200).constraints
    assert not report.met
    assert report.use < 0.15


def test_primal_dual_reweights_a_trained_mixture_to_its_bound():
    for seed in range(3):
        result = ox.learn(
            CONSTRAINED_PROBLEM, "primal-dual", episodes=10_000, policy="linear", seed=seed
        )
        assert 0.1 < result.constraints[0].use <= 0.203


@pytest.fixture(scope="module")
def mixture_result():
    return ox.learn(LAKE.problem, ox.MaxEnt(rounds=6), episodes=12_000, policy="linear")


def test_mixture_is_evaluated_at_its_mean_occupancy(mixture_result):
    members = mixture_result.policy.members
    np.testing.assert_allclose(mixture_result.policy.weights, np.arange(1, 8) / 28, rtol=1e-6)
    occupancy = mixture_result.policy.weights @ LAKE.visits_of(
        [np.log(member.table()) for member in members]
    )
    assert mixture_result.value == pytest.approx(np.log(occupancy + SIGMA).sum(), abs=1e-5)
    uniform_value = LAKE.values([np.zeros((16, 4))])[0]
    assert LAKE.optimum - mixture_result.value < 0.5 * (LAKE.optimum - uniform_value)


def test_mixture_follows_one_member_per_episode(mixture_result):
    with pytest.raises(ox.InputError, match="mixture"):
        mixture_result.policy.act(0)
    actions = [mixture_result.policy.episode(seed).act(0) for seed in range(2_000)]
    probabilities = mixture_result.policy.weights @ [
        member.probabilities(0) for member in mixture_result.policy.members
    ]
    np.testing.assert_allclose(np.bincount(actions, minlength=4) / 2_000, probabilities, atol=0.04)


def test_mixture_keeps_its_value_after_save_and_load(mixture_result, tmp_path):
    mixture_result.save(tmp_path / "run")
    loaded = ox.load(tmp_path / "run")
    assert ox.evaluate(LAKE.problem, loaded.policy).value == pytest.approx(
        mixture_result.value, abs=1e-6
    )


@pytest.mark.parametrize("policy", ["table", "linear"])
def test_maxent_resumes_to_the_same_policy(policy, tmp_path):
    arguments = {"algorithm": ox.MaxEnt(rounds=6), "episodes": 600, "policy": policy}
    uninterrupted = ox.learn(LAKE.problem, **arguments)
    ox.learn(
        LAKE.problem,
        **arguments,
        out=tmp_path / "run",
        callback=lambda result: result.episodes >= 300,
    )
    assert ox.resume(tmp_path / "run", LAKE.problem).value == uninterrupted.value


def test_maxent_learns_a_mixture_on_continuous_observations():
    utility = ox.Utility(
        lambda z: -(jnp.abs(z[0] - 8) ** 2), features=lambda s: s.action[None] * 1.0, concave=True
    )
    problem = ox.Problem(gymnasium.make("CartPole-v1"), utility, horizon=10)
    result = ox.learn(
        problem, ox.MaxEnt(rounds=15), episodes=2_000, policy="linear", evaluate=False
    )
    assert len(result.policy.members) == 16
    # The uniform policy pushes right 5 times, for a value of −9.
    assert ox.evaluate(problem, result.policy, episodes=1_000).value > -3
