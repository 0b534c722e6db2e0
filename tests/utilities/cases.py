"""A small random model, and each concave utility on it with an equivalent cvxpy expression."""

from typing import NamedTuple

import cvxpy as cp
import jax.numpy as jnp
import numpy as np

import occupax as ox

STATE_COUNT = 6
ACTION_COUNT = 3
DISCOUNT = 0.8
MASS = 1 / (1 - DISCOUNT)

rng = np.random.default_rng(0)
TRANSITIONS = rng.dirichlet(np.full(STATE_COUNT, 0.25), (STATE_COUNT, ACTION_COUNT))
REWARD, COST = rng.random((2, STATE_COUNT, ACTION_COUNT))
VECTOR_REWARDS = rng.random((STATE_COUNT, ACTION_COUNT, 3)) ** 2
PHI = rng.normal(size=(STATE_COUNT, 3))
PAIR_PHI = rng.normal(size=(STATE_COUNT, ACTION_COUNT, 3))
WEIGHTS = rng.random(STATE_COUNT)
TARGET = rng.dirichlet(np.full(STATE_COUNT, 0.5))
GROUPS = ["b", "a", "a", "c", "b", "a"]
MEMBERSHIP = np.array([[group == name for group in GROUPS] for name in "bac"], float)
MODEL = ox.TabularMDP.from_arrays(TRANSITIONS, REWARD, start=0, signals={"cost": COST})

DEMONSTRATED_STATES = [0, 3, 3, 1, 4, 0, 3, 1]
DEMONSTRATED_ACTIONS = [2, 0, 1, 1, 0, 2, 1, 1]
DEMONSTRATIONS = [ox.Episode(DEMONSTRATED_STATES, DEMONSTRATED_ACTIONS)]
DEMONSTRATED_DISTRIBUTION = np.zeros((STATE_COUNT, ACTION_COUNT))
np.add.at(
    DEMONSTRATED_DISTRIBUTION,
    (DEMONSTRATED_STATES, DEMONSTRATED_ACTIONS),
    DISCOUNT ** np.arange(len(DEMONSTRATED_STATES)),
)
DEMONSTRATED_DISTRIBUTION /= DEMONSTRATED_DISTRIBUTION.sum()


class Case(NamedTuple):
    utility: object
    cvxpy_objective: object
    """The same function of the normalised (states, actions) occupancy, for cvxpy."""


def sum_over_actions(distribution):
    return cp.sum(distribution, axis=1)


def compute_entropy(distribution):
    return cp.sum(cp.entr(distribution))


def compute_jensen_shannon(distribution, target):
    mixture = (distribution + target) / 2
    return cp.sum(cp.rel_entr(distribution, mixture) + cp.rel_entr(target, mixture)) / 2


def compute_information(distribution, table):
    rows = table.reshape(-1, table.shape[-1])
    return rows.T @ cp.diag(cp.vec(distribution, order="C")) @ rows + 0.01 * np.eye(rows.shape[1])


def compute_feature_means(distribution, table):
    return cp.vec(distribution, order="C") @ table.reshape(STATE_COUNT * ACTION_COUNT, -1)


def get_vector_reward(step):
    return jnp.asarray(VECTOR_REWARDS)[step.observation, step.action]


CONCAVE = {
    "entropy": Case(ox.Entropy(), lambda p: compute_entropy(sum_over_actions(p))),
    "entropy of pairs": Case(ox.Entropy(actions=True), compute_entropy),
    "entropy of groups": Case(
        ox.Entropy(groups=GROUPS), lambda p: compute_entropy(MEMBERSHIP @ sum_over_actions(p))
    ),
    "renyi": Case(
        ox.Entropy(order=0.5), lambda p: 2 * cp.log(cp.sum(cp.sqrt(sum_over_actions(p))))
    ),
    "weighted coverage": Case(
        ox.LogCoverage(0.1, weights=WEIGHTS),
        lambda p: WEIGHTS @ cp.log(MASS * sum_over_actions(p) + 0.1),
    ),
    "coverage of groups": Case(
        ox.LogCoverage(0.1, weights={"a": 1, "c": 3}, groups=dict(enumerate(GROUPS))),
        lambda p: np.array([0, 1, 3]) @ cp.log(MASS * MEMBERSHIP @ sum_over_actions(p) + 0.1),
    ),
    "jensen-shannon": Case(
        ox.Imitation(DEMONSTRATIONS),
        lambda p: -compute_jensen_shannon(p, DEMONSTRATED_DISTRIBUTION),
    ),
    "states alone": Case(
        ox.Imitation([ox.Episode(DEMONSTRATED_STATES)]),
        lambda p: (
            -compute_jensen_shannon(sum_over_actions(p), DEMONSTRATED_DISTRIBUTION.sum(axis=1))
        ),
    ),
    "kl": Case(
        ox.Imitation(DEMONSTRATIONS, "kl"),
        lambda p: -cp.sum(cp.rel_entr(DEMONSTRATED_DISTRIBUTION, p)),
    ),
    "squared": Case(
        ox.Imitation(DEMONSTRATIONS, "squared"),
        lambda p: -cp.sum_squares(p - DEMONSTRATED_DISTRIBUTION),
    ),
    "feature matching": Case(
        ox.Imitation(DEMONSTRATIONS, features=5 * PAIR_PHI),
        lambda p: (
            -cp.sum_squares(compute_feature_means(p - DEMONSTRATED_DISTRIBUTION, 5 * PAIR_PHI))
        ),
    ),
    "target": Case(
        ox.Imitation(target=7 * TARGET),
        lambda p: -compute_jensen_shannon(sum_over_actions(p), TARGET),
    ),
    "d-design": Case(
        ox.Design(PHI, prior=0.01),
        lambda p: cp.log_det(compute_information(sum_over_actions(p), PHI)),
    ),
    "a-design": Case(
        ox.Design(PAIR_PHI, "A", 0.01),
        lambda p: -cp.matrix_frac(np.eye(3), compute_information(p, PAIR_PHI)),
    ),
    "e-design": Case(
        ox.Design(PAIR_PHI, "E", 0.01), lambda p: cp.lambda_min(compute_information(p, PAIR_PHI))
    ),
    "max-min": Case(
        ox.Utility(jnp.min, features=get_vector_reward, concave=True),
        lambda p: cp.min(MASS * compute_feature_means(p, VECTOR_REWARDS)),
    ),
    "nash": Case(
        ox.Utility(lambda z: jnp.log(z).sum(), features=get_vector_reward, concave=True),
        lambda p: cp.sum(cp.log(MASS * compute_feature_means(p, VECTOR_REWARDS))),
    ),
    "sum": Case(
        ox.Reward() - 0.5 * ox.Total("cost") + 2 * ox.Entropy(actions=True) + 1,
        lambda p: MASS * cp.sum(cp.multiply(p, REWARD - 0.5 * COST)) + 2 * compute_entropy(p) + 1,
    ),
}

NONCONCAVE = {
    "renyi of order 3": ox.Entropy(order=3),
    "step mean-variance": ox.MeanVariance(4, of="step"),
    "step cvar": ox.CVaR(0.3, of="step"),
    "return mean-variance": ox.MeanVariance(2, of="return"),
    "return cvar": ox.CVaR(0.3, of="return"),
}
UTILITIES = {name: case.utility for name, case in CONCAVE.items()} | NONCONCAVE


def make_problem(name):
    if name.startswith("return"):
        return ox.Problem(MODEL, UTILITIES[name], horizon=3, discount=DISCOUNT)
    return ox.Problem(MODEL, UTILITIES[name], discount=DISCOUNT)


def solve_with_cvxpy(cvxpy_objective):
    distribution = cp.Variable((STATE_COUNT, ACTION_COUNT), nonneg=True)
    balance = (
        sum_over_actions(distribution) - DISCOUNT * compute_feature_means(distribution, TRANSITIONS)
        == MODEL.start / MASS
    )
    return cp.Problem(cp.Maximize(cvxpy_objective(distribution)), [balance]).solve(cp.CLARABEL)


def compute_distribution(table):
    chain = np.einsum("sa,sat->st", table, TRANSITIONS)
    return (
        np.linalg.solve(np.eye(STATE_COUNT) - DISCOUNT * chain.T, MODEL.start / MASS)[:, None]
        * table
    )


def compute_relative_gap(problem, result):
    """Return 1 for the value of the uniform policy, and 0 for the optimum."""
    optimum = ox.solve(problem).value
    return (optimum - result.value) / (optimum - ox.evaluate(problem, "uniform").value)
