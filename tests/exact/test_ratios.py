"""Objectives that are not concave, but whose global optimum can be found: means and risk."""

import itertools

import numpy as np
import pytest

import occupax as ox
from tests.exact.oracle import ReferenceProblem, assert_certified, build_bandit, build_random_model


def test_solve_finds_the_global_optimum_of_multimodal_mean_variance():
    def build_arm(mean, variance):
        return [(0.5, mean + sign * variance**0.5, 0) for sign in (-1, 1)]

    model = build_bandit(first=build_arm(0, 0), second=build_arm(1, 0.5), third=build_arm(3, 2))
    result = ox.solve(ox.Problem(model, ox.MeanVariance(1, of="step")))
    assert_certified(result, 1)
    assert result.policy.table()[0] == pytest.approx([0, 0, 1])


def compute_mean_variance(rewards, probabilities):
    return probabilities @ rewards - 0.7 * (
        probabilities @ rewards**2 - (probabilities @ rewards) ** 2
    )


def compute_cvar(rewards, probabilities):
    order = np.argsort(rewards)
    return (
        np.diff(np.minimum(np.cumsum(probabilities[order]), 0.2), prepend=0) @ rewards[order] / 0.2
    )


@pytest.mark.parametrize("termination_probability", [0.0, 0.3])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("utility", "formula"),
    [
        (ox.Mean("reward"), np.dot),
        (ox.MeanVariance(0.7, of="step"), compute_mean_variance),
        (ox.CVaR(0.2, of="step"), compute_cvar),
    ],
    ids=["mean", "mean-variance", "cvar"],
)
def test_solve_matches_the_best_deterministic_policy(
    utility, formula, seed, termination_probability
):
    model = build_random_model(seed, state_count=5, termination_probability=termination_probability)

    def evaluate_policy(actions):
        probabilities = model.probability * (model.action == np.array(actions)[model.state])
        chain = np.zeros((5, 5))
        np.add.at(chain, (model.state, model.next_state), 0.9 * probabilities * ~model.terminated)
        row_mass = np.linalg.solve(np.eye(5) - chain.T, model.start)[model.state] * probabilities
        return formula(model.signals["reward"], row_mass / row_mass.sum())

    optimum = max(map(evaluate_policy, itertools.product(*map(np.flatnonzero, model.has_outcomes))))
    assert_certified(ox.solve(ox.Problem(model, utility, discount=0.9)), optimum)


def test_solve_certifies_cvar_as_objective_and_as_constraint():
    model = build_random_model(1, state_count=4, termination_probability=0)
    reference = ReferenceProblem(model, average=True)
    rewards = model.signals["reward"]
    cost = reference.build_total("cost")
    risk = ox.CVaR(0.3, of="step")
    affine_pieces = [
        threshold - reference.build_total(np.maximum(threshold - rewards, 0)) / 0.3
        for threshold in np.unique(rewards)
    ]
    budget = 0.03 - reference.maximize(-cost)
    optimum = max(reference.maximize(piece, cost <= budget) for piece in affine_pieces)
    cvar_problem = ox.Problem(model, risk, average=True, constraints=[ox.Total("cost") <= budget])
    assert_certified(ox.solve(cvar_problem), optimum)
    cost_problem = ox.Problem(model, -ox.Total("cost"), average=True, constraints=[risk >= optimum])
    assert_certified(ox.solve(cost_problem), -budget)


def test_solve_certifies_a_mean_variance_constraint():
    model = build_bandit(safe=[(1, 1, 1)], risky=[(0.5, 0, 0), (0.5, 2, 0)])
    constraint = ox.MeanVariance(1, of="step") >= 0.6
    assert_certified(ox.solve(ox.Problem(model, -ox.Mean("cost"), constraints=[constraint])), -0.6)


def test_solve_rejects_a_mean_plus_another_term_only_if_episodes_terminate():
    utility = ox.Mean("reward") + ox.Entropy()
    with pytest.raises(ox.InputError, match="after_end='restart'"):
        ox.solve(ox.Problem(build_random_model(0), utility))
    assert (
        ox.solve(ox.Problem(build_random_model(0, termination_probability=0), utility)).status
        == "optimal"
    )
