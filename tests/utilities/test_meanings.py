"""Utility values against closed forms, and the accepted forms of each argument."""

import cvxpy as cp
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from tests.utilities import cases

# "c" is absorbing and "b" is unreachable. At γ = 0.75 the state distribution is (¼, 0, ¾).
ONE_WAY = ox.TabularMDP.from_rows(
    [
        ("a", "go", "c", 1, 0),
        ("b", "go", "c", 1, 0),
        ("c", "go", "c", 1, 0),
        ("c", "rest", "c", 1, 0),
    ],
    start="a",
)
FAST_OR_SLOW = ox.TabularMDP.from_rows(
    [("s", "fast", "s", 1, 1, 1), ("s", "slow", "s", 1, 0, 0)],
    start="s",
    columns=("reward", "cost"),
)


def evaluate_uniform(utility, model=cases.MODEL):
    return ox.evaluate(ox.Problem(model, utility, discount=0.75), "uniform").value


@pytest.mark.parametrize(
    ("utility", "expected"),
    [
        (ox.Entropy(), 0.562335),
        (ox.Entropy(order=0.5), 2 * np.log(0.25**0.5 + 0.75**0.5)),
        (ox.Entropy(order=10), -np.log(0.25**10 + 0.75**10) / 9),
        (ox.Imitation(target={"a": 1, "c": 3}), 0),
        (ox.Imitation(target={"b": 1}), -np.log(2)),
        (ox.Imitation(target={"c": 1}, divergence="kl"), np.log(0.75)),
        (ox.Design({"a": [2, 0], "b": [0, 1]}, prior=0.5), np.log(1.5 * 0.5)),
    ],
    ids=str,
)
def test_value_and_gradient_are_finite_at_zero_occupancy(utility, expected):
    problem = ox.Problem(ONE_WAY, utility, discount=0.75)
    assert evaluate_uniform(utility, ONE_WAY) == pytest.approx(expected, abs=1e-6)
    assert ox.solve(problem).value == pytest.approx(expected, abs=1e-6)
    objective = problem.model_objective
    gradient_at_zero = jax.jit(lambda z: jax.grad(objective.evaluate)(objective.clip_to_domain(z)))(
        objective.zeros()
    )
    assert np.isfinite(gradient_at_zero).all()


@pytest.mark.parametrize("constraint", [ox.Total("cost") <= 2, ox.Mean("cost") <= 0.2], ids=str)
def test_total_and_mean_constraints_use_total_and_per_step_units(constraint):
    result = ox.solve(ox.Problem(FAST_OR_SLOW, discount=0.9, constraints=[constraint]))
    assert result.value == pytest.approx(2, abs=1e-5)
    assert result.policy.probabilities("s")[0] == pytest.approx(0.2, abs=1e-5)


@pytest.mark.parametrize("episodes", [None, 4], ids=["exact", "sampled"])
def test_mean_excludes_time_after_termination(episodes):
    rows = [(step, "on", step + 1, 1, 1, step == 9) for step in range(10)]
    model = ox.TabularMDP.from_rows(rows, start=0, columns=("repair_cost", "terminated"))
    problem = ox.Problem(model, ox.Mean("Repair Cost"), discount=0.99)
    assert ox.evaluate(problem, "uniform", episodes=episodes).value == pytest.approx(1)


def test_entropy_agrees_for_all_forms_of_groups():
    group_indices = np.array([1, 0, 0, 2, 1, 0])
    variants = [
        group_indices,
        dict(enumerate(cases.GROUPS)),
        lambda state: cases.GROUPS[state],
        (lambda state: jnp.asarray(group_indices)[state], 3),
    ]
    expected = evaluate_uniform(ox.Entropy(groups=cases.GROUPS))
    assert [evaluate_uniform(ox.Entropy(groups=variant)) for variant in variants] == pytest.approx(
        [expected] * 4
    )
    # A uniform policy adds log 3 in every group.
    assert evaluate_uniform(ox.Entropy(groups=group_indices, actions=True)) == pytest.approx(
        expected + np.log(3)
    )


def test_design_agrees_for_all_forms_of_features():
    table = cases.PAIR_PHI
    variants = [
        {pair: table[pair] for pair in np.ndindex(table.shape[:2])},
        lambda step: jnp.asarray(table)[step.observation, step.action],
    ]
    assert [evaluate_uniform(ox.Design(variant)) for variant in variants] == pytest.approx(
        [evaluate_uniform(ox.Design(table))] * 2
    )


@pytest.mark.parametrize(
    ("features", "uniform", "optimum"),
    [
        # Fast is worth -1.5, -0.5, 0.5 and 1.5 at the four times.
        (lambda step: (step.time - 1.5) * step.reward, 0, 2),
        # The accumulated return is 0, 1, 2 and 3 under fast, and half that under a uniform policy.
        (lambda step: step.earned, 3, 6),
    ],
    ids=["time", "earned"],
)
def test_features_can_read_time_and_accumulated_return(features, uniform, optimum):
    problem = ox.Problem(FAST_OR_SLOW, ox.Utility(jnp.sum, features, concave=True), horizon=4)
    assert ox.evaluate(problem, "uniform").value == pytest.approx(uniform)
    assert ox.evaluate(problem, "uniform", episodes=2_000).value == pytest.approx(uniform, abs=0.2)
    assert ox.solve(problem).value == pytest.approx(optimum, abs=1e-5)
    assert ox.learn(problem, episodes=50).value == pytest.approx(optimum, abs=1e-2)


def test_jitted_markov_features_do_not_augment_the_observation():
    utility = ox.Utility(jnp.sum, jax.jit(lambda step: step.reward))
    assert not ox.Problem(FAST_OR_SLOW, utility).model_objective.observes_accumulated_return


class TwoObjectiveEnv(gymnasium.Env):
    """Each action rewards one of two objectives, the second at a third of the rate."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = np.array([[3.0, 0.0], [0.0, 1.0]])[action]
        return np.full(1, action, np.float32), reward, False, False, {"wear": 2.0 * action}


@pytest.mark.parametrize(
    ("utility", "expected"),
    [
        (ox.Utility(jnp.min, features=lambda step: step.reward), 1),
        (ox.Utility(jnp.sum, features=lambda step: step.signals["wear"]), 2),
        (ox.Utility(jnp.sum, features=lambda step: step.next_observation), 1),
        (ox.Entropy(groups=(lambda observation: observation[0] > 0.5, 2)), 0.562335),
    ],
)
def test_features_can_read_any_step_field(utility, expected):
    result = ox.evaluate(ox.Problem(TwoObjectiveEnv, utility, horizon=2), "uniform", episodes=600)
    assert result.value == pytest.approx(expected, rel=0.08)


def test_learn_attains_max_min_optimum_on_mo_gymnasium():
    mo_gymnasium = pytest.importorskip("mo_gymnasium")
    max_min = ox.Utility(jnp.min, features=lambda step: step.reward, concave=True)
    problem = ox.Problem(lambda: mo_gymnasium.make("fruit-tree-v0", depth=5), max_min, horizon=5)
    fruits = problem.env().unwrapped.tree[-32:]
    probabilities = cp.Variable(32, nonneg=True)
    optimum = cp.Problem(
        cp.Maximize(cp.min(probabilities @ fruits)), [cp.sum(probabilities) == 1]
    ).solve()
    assert ox.learn(problem, episodes=500).value == pytest.approx(optimum, abs=0.15)
    assert fruits.mean(axis=0).min() < optimum - 0.5


@pytest.mark.parametrize(
    ("make_utility", "message"),
    [
        (lambda: ox.Entropy(groups=[0, 1]), "each of 6 states; got 2"),
        (lambda: ox.Entropy(groups={0: "a"}), "omits 5"),
        (lambda: ox.Entropy(groups=cases.GROUPS, dimensions=[0]), "not both"),
        (lambda: ox.Entropy(order=0), "positive"),
        (lambda: ox.Entropy(order=100), "limited to 10"),
        (lambda: ox.Utility(jnp.sum, lambda step: step.signals["cots"]), "Did you mean 'cost'"),
        (lambda: ox.Utility(jnp.sum, lambda step: step.signals["reward"]), "step.reward"),
        (lambda: ox.LogCoverage(weights=-cases.WEIGHTS), "at least 0"),
        (lambda: ox.LogCoverage(weights={"z": 1}, groups=cases.GROUPS), "Unknown group 'z'"),
        (lambda: ox.Design(cases.PHI.T), r"shape \(6, d\) or \(6, 3, d\)"),
        (lambda: ox.Design(cases.PHI * np.nan), "finite"),
        (lambda: ox.Design({0: [1, 2], 1: [1]}), "same count"),
        (lambda: ox.Design(cases.PHI, "G"), "Known: D, A, E"),
        (lambda: ox.Design(cases.PHI, prior=-1), "at least 0"),
        (lambda: ox.Design(np.ones((6, 201))), "to 200 features"),
        (lambda: ox.Utility(lambda table: table.argmax() * 1.0), "no gradient"),
        (lambda: ox.Utility(lambda table: np.log(table).sum()), "NumPy"),
    ],
)
def test_utility_rejects_invalid_input(make_utility, message):
    with pytest.raises(ox.InputError, match=message):
        evaluate_uniform(make_utility())


def test_cvar_rejects_vector_reward():
    with pytest.raises(ox.InputError, match=r"array of shape \(2,\)"):
        ox.evaluate(ox.Problem(TwoObjectiveEnv, ox.CVaR(0.1, of="step"), horizon=2), "uniform")
