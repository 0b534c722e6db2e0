"""linear-pg against Algorithm 2, and both occupancy-model methods against exact values."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import occupax as ox
from benchmarks.support.coverage import coverage
from benchmarks.support.wide_grid import WideGrid
from occupax import estimators
from occupax.sampling.factory import open_sampler
from occupax.task import Budget
from occupax.training.setup import prepare_training

GAMMA = 0.8
SIGMA = 0.3
ALPHA = 0.05
BETA = 0.07
K = 6
N = 3
H = 7
MODEL = ox.TabularMDP.from_rows(
    [
        (0, 0, 0, 0.5, 1, False),
        (0, 0, 1, 0.5, 0, False),
        (0, 1, 1, 1.0, 0, False),
        (1, 0, 0, 1.0, 2, False),
        (1, 1, 1, 0.6, 0, False),
        (1, 1, 2, 0.4, 5, True),
    ],
    columns=("reward", "terminated"),
    start={0: 0.7, 1: 0.3},
)
PHI = np.array([[1, 0], [1, 0.5], [0.2, 1]])


def prepare_algorithm(problem, algorithm):
    sampler = open_sampler(problem)
    trainer, train_state = prepare_training(
        problem, sampler, algorithm, Budget(episodes=99), 0, None
    )
    return (
        trainer.algorithm,
        trainer.task,
        train_state.algorithm_state,
        sampler,
        train_state.sampler_state,
    )


def estimate_occupancy(steps):
    """Return λ(τ), with the absorbing mass split between the actions."""
    table = np.zeros((3, 2))
    np.add.at(table, (steps.observation, steps.action), GAMMA**steps.time)
    table[2] += steps.terminated[-1] * GAMMA ** len(steps.time) / (1 - GAMMA) / 2
    return table


def estimate_gradient(steps, theta, reward):
    """Return g(τ, θ, r)."""
    total = np.zeros((3, 2))
    for t, (state, action) in enumerate(zip(steps.observation, steps.action, strict=True)):
        return_to_go = (GAMMA ** steps.time[t:] * reward[steps.observation[t:]]).sum()
        return_to_go += estimate_occupancy(steps)[2].sum() * reward[2]
        total[state] += return_to_go * (np.eye(2)[action] - softmax(theta[state]))
    return total


@pytest.mark.parametrize("draws", ["start", "uniform"])
def test_linear_pg_iterates_match_algorithm_2(draws):
    settings = ox.LinearPG(
        features=lambda state: jnp.asarray(PHI)[state],
        draws=draws,
        fit_steps=K,
        fit_rate=BETA,
        batch_size=N,
        learning_rate=ALPHA,
        rollout_length=H,
        baseline=False,
    )
    problem = ox.Problem(MODEL, ox.LogCoverage(SIGMA), discount=GAMMA)
    algorithm, task, state, sampler, sampler_state = prepare_algorithm(problem, settings)
    step = jax.jit(lambda state, trajectory: algorithm.step(task, state, trajectory))
    theta = np.zeros((3, 2))
    omega = np.zeros((2, 2))
    reward = None
    sampled_pairs = set()
    for t in range(5):
        request = algorithm.request(task, state)
        sampler_state, trajectory = sampler.collect_rollouts(
            sampler_state, task.policy_spec, request
        )
        rollouts = [trajectory.steps[trajectory.episode_index == i] for i in range(K + N)]
        key = jax.random.fold_in(state.estimate.key, t)
        domain = algorithm._occupancy_models[0].domain
        pairs = np.asarray(algorithm.reward_estimator.sample_pairs(domain, trajectory, key))
        sampled_pairs |= set(map(tuple, pairs))
        if draws == "start":
            assert pairs[:, 0].tolist() == [steps.observation[0] for steps in rollouts[1 : K + 1]]

        for (s, a), rollout in zip(pairs, rollouts, strict=False):
            omega[a] -= BETA * 2 * (PHI[s] @ omega[a] - estimate_occupancy(rollout)[s, a]) * PHI[s]
        floor = 1e-3 / (1 - GAMMA) / 6
        new_reward = 1 / (np.maximum((PHI @ omega.T).sum(axis=1), floor) + SIGMA)
        reward = new_reward if reward is None else reward
        theta = theta + ALPHA / N * sum(
            estimate_gradient(steps, theta, reward) for steps in rollouts[K:]
        )
        reward = new_reward

        state = step(state, trajectory.pad_to_capacity(*request.compute_capacity(task.criterion)))
        np.testing.assert_allclose(state.estimate.weights[0]["omega"], omega.ravel(), atol=1e-5)
        np.testing.assert_allclose(state.params, theta, atol=1e-5)
    assert len(sampled_pairs) == (4 if draws == "start" else 6)


def test_one_hot_model_gives_the_lagrangian_gradient_and_a_held_out_fit():
    utility = ox.Entropy(order=2) + 0.5 * ox.Imitation(target=np.ones((3, 2))) + ox.Reward()
    problem = ox.Problem(MODEL, utility, discount=GAMMA, constraints=[ox.Entropy() >= 0.5])
    algorithm, task, state, sampler, sampler_state = prepare_algorithm(
        problem, ox.LinearPG(batch_size=50)
    )
    task = replace(task, lagrange_multipliers=np.array([0.7]))
    request = algorithm.request(task, state)
    sampler_state, first = sampler.collect_rollouts(sampler_state, task.policy_spec, request)
    _, second = sampler.collect_rollouts(sampler_state, task.policy_spec, request)

    @jax.jit
    def compute_estimates(first, second):
        estimator = replace(algorithm.reward_estimator, fit_rate=1.0)
        z = estimators.occupancy(task, first)
        estimate = estimator.update(task, state.estimate, first)
        model_returns = estimator.compute_returns(
            task, estimator.update(task, estimate, first), second
        )
        fit = estimator.update(task, estimate, second).held_out_fit
        occupancies = estimators.occupancy(task, second)[0], z[0]
        log_likelihood = (
            occupancies[0] @ jnp.log(occupancies[1] / occupancies[1].sum()) / occupancies[0].sum()
        )
        return model_returns, estimators.returns(task, second, task.slope(z)), fit, log_likelihood

    model_returns, expected_returns, fit, log_likelihood = compute_estimates(first, second)
    np.testing.assert_allclose(model_returns, expected_returns, rtol=1e-3, atol=1e-4)
    assert float(fit) == pytest.approx(float(log_likelihood), abs=1e-5)


def test_pg_oma_nearly_maximizes_entropy_on_frozen_lake():
    problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.95)
    optimal_value = ox.solve(problem).value
    uniform_value = ox.evaluate(problem, "uniform").value
    result = ox.learn(problem, "pg-oma", episodes=20_000)
    assert (optimal_value - result.value) / (optimal_value - uniform_value) < 0.1
    assert result.history["held_out_fit"][-10:].mean() == pytest.approx(-result.value, abs=0.1)


@pytest.mark.parametrize(("name", "model_name"), [("linear-pg", "Tiles"), ("pg-oma", "Mixture")])
def test_occupancy_models_explore_a_hundred_million_states(name, model_name):
    problem = ox.Problem(WideGrid(10_000), ox.Entropy(), discount=0.95)
    result = ox.learn(problem, name, steps=200_000, policy=ox.Network((16,)), evaluate=False)
    assert model_name in str(result.settings)
    # A uniform policy covers about 100 states.
    assert coverage(problem, result.policy, 300, lambda cells: cells)[0] > 2 * 100


@pytest.mark.parametrize(
    ("algorithm", "utility", "message"),
    [
        (ox.LinearPG(features="tile"), ox.Entropy(), "Did you mean 'tiles'"),
        (ox.LinearPG(features="tiles"), ox.Reward(), "would do nothing"),
        (ox.LinearPG(features=ox.Radial(4, grid=(2, 2))), ox.Entropy(), "4 listed states"),
        (ox.LinearPG(features=lambda state: jnp.log(state)), ox.Entropy(), "must be finite"),
        (ox.LinearPG(fit_steps=5), ox.Entropy(), "fit_steps=5 requires draws="),
        (ox.PGOMA(fit_rate=2), ox.Entropy(), "at most 1"),
        (ox.PGOMA(model="mixtures"), ox.Entropy(), "Did you mean 'mixture'"),
    ],
)
def test_configure_rejects_invalid_settings(algorithm, utility, message):
    with pytest.raises(ox.InputError, match=message):
        ox.learn(ox.Problem(MODEL, utility), algorithm)
