"""REINFORCE, TSIVR-PG and the variational gradient, against exact gradients and plain loops."""

from contextlib import closing

import jax
import numpy as np
import pytest
from scipy.special import softmax

import occupax as ox
from benchmarks.support.lakes import SIGMA, CoveredLake, iterates
from occupax.sampling.factory import open_sampler
from occupax.task import Budget
from occupax.training.setup import prepare_training

DISCOUNT = 0.8
LAKE = CoveredLake("FrozenLake-v1", DISCOUNT)
ARMS = ox.TabularMDP.from_rows([("s", "poor", "s", 1, 0), ("s", "rich", "s", 1, 1)], start="s")


def get_final_state(problem, algorithm, episodes):
    *_, (_, train_state) = iterates(problem, algorithm, episodes, seed=0)
    return jax.tree.map(np.asarray, train_state.algorithm_state)


def compute_relative_error(estimate, exact):
    return np.linalg.norm(estimate - exact) / np.linalg.norm(exact)


def test_reinforce_steps_along_the_gradient_of_the_return():
    # The return is 5 p for p = softmax(θ)[1], whose gradient at zero is 5 (−1/4, 1/4).
    settings = ox.Reinforce(learning_rate=0.1, batch_size=4_000)
    state = get_final_state(ox.Problem(ARMS, discount=DISCOUNT), settings, 4_000)
    np.testing.assert_allclose(state.params, [[-0.125, 0.125]], rtol=0.15)


@pytest.mark.parametrize("scale", [1e-12, 1e15])
def test_reinforce_default_step_size_is_scale_invariant(scale):
    unscaled, scaled = (
        ox.learn(
            ox.Problem(ARMS, weight * ox.Reward(), discount=DISCOUNT), "reinforce", episodes=40
        )
        for weight in (1.0, scale)
    )
    assert unscaled.policy.table()[0, 1] > 0.95
    np.testing.assert_allclose(scaled.policy.table(), unscaled.policy.table(), rtol=1e-3)


def compute_reference_estimates(trajectory, behavior, target, reward):
    """Return the means of λ_ω(τ) and g_ω(τ, target, reward), by a loop over the steps."""
    steps = trajectory.steps
    occupancy = np.zeros(16)
    gradient = np.zeros((16, 4))
    behavior = softmax(behavior, axis=1)
    target = softmax(target, axis=1)
    for row, (s, a, t) in enumerate(zip(steps.observation, steps.action, steps.time, strict=True)):
        if t == 0:
            omega = 1.0
            score = np.zeros((16, 4))
        omega *= target[s, a] / behavior[s, a]
        score[s] += np.eye(4)[a] - target[s]
        step_occupancy = omega * DISCOUNT**t * np.eye(16)[s]
        if steps.terminated[row]:
            step_occupancy[steps.next_observation[row]] += (
                omega * DISCOUNT ** (t + 1) / (1 - DISCOUNT)
            )
        occupancy += step_occupancy
        gradient += (reward @ step_occupancy) * score
    return occupancy / trajectory.episodes, gradient / trajectory.episodes


def test_tsivr_pg_matches_its_recurrences():
    learning_rate = 0.12
    radius = 0.5
    settings = ox.TSIVRPG(
        learning_rate=learning_rate, large_batch=9, batch_size=3, epoch_length=4, radius=radius
    )
    with closing(open_sampler(LAKE.problem)) as sampler:
        trainer, train_state = prepare_training(
            LAKE.problem, sampler, settings, Budget(1_000), 0, None
        )
        task = trainer.task
        algorithm = trainer.algorithm
        state = train_state.algorithm_state
        sampler_state = train_state.sampler_state
        step = jax.jit(type(algorithm).step)
        batch_sizes = []
        truncated = set()
        theta = old_theta = g = np.zeros((16, 4))
        occupancy = reward = old_reward = np.zeros(16)
        for update in range(12):
            request = jax.tree.map(np.asarray, algorithm.request(task, state))
            sampler_state, trajectory = sampler.collect_rollouts(
                sampler_state, task.policy_spec, request
            )
            state = step(
                algorithm,
                task,
                state,
                trajectory.pad_to_capacity(*request.compute_capacity(task.criterion)),
            )
            batch_sizes.append(int(trajectory.episodes))

            batch_occupancy, batch_g = compute_reference_estimates(trajectory, theta, theta, reward)
            if update % 4 == 0:
                occupancy = batch_occupancy
                reward = 1 / (np.maximum(occupancy, 5e-3 / 16) + SIGMA)
                g = compute_reference_estimates(trajectory, theta, theta, reward)[1]
            else:
                weighted_occupancy, weighted_g = compute_reference_estimates(
                    trajectory, theta, old_theta, old_reward
                )
                occupancy = occupancy + batch_occupancy - weighted_occupancy
                g = g + batch_g - weighted_g
            old_reward = reward
            reward = 1 / (np.maximum(occupancy, 5e-3 / 16) + SIGMA)
            gradient_norm = np.linalg.norm(g)
            truncated.add(bool(learning_rate * gradient_norm > radius))
            old_theta = theta
            theta = theta + min(learning_rate, radius / gradient_norm) * g
            np.testing.assert_allclose(state.occupancy[0], occupancy, atol=1e-3)
            np.testing.assert_allclose(state.params, theta, atol=2e-3)
    assert batch_sizes == [9, 3, 3, 3] * 3
    assert truncated == {True, False}


def test_tsivr_pg_corrects_the_occupancy_after_a_large_step():
    settings = ox.TSIVRPG(learning_rate=9, radius=1.5, large_batch=3_000, batch_size=3_000)
    state = get_final_state(LAKE.problem, settings, 6_000)
    before, after = LAKE.visits_of([np.zeros((16, 4)), state.previous_params])
    assert (
        compute_relative_error(state.occupancy[0], after)
        < compute_relative_error(before, after) / 3
    )


def test_variational_pg_converges_to_the_gradient_and_the_dual_reward():
    settings = ox.VariationalPG(batch_size=40_000, dual_step_size=1e-5, baseline=True)
    state = get_final_state(LAKE.problem, settings, 40_000)
    start = np.zeros((16, 4))
    assert compute_relative_error(state.dual[0], LAKE.visits_of([start])[0]) < 0.02
    assert compute_relative_error(state.direction, LAKE.gradients([start])[0]) < 0.15
    unit_update = state.params / np.linalg.norm(state.params)
    np.testing.assert_allclose(
        unit_update, state.direction / np.linalg.norm(state.direction), atol=1e-5
    )


@pytest.mark.parametrize("name", ["tsivr-pg", "variational-pg", "maxent", "primal-dual"])
def test_defaults_learn_without_recompiling_for_a_new_budget_or_seed(name, caplog):
    ox.learn(LAKE.problem, name, episodes=50)
    with jax.log_compiles():
        result = ox.learn(LAKE.problem, name, episodes=20_000, seed=1)
    assert not [record.message for record in caplog.records if "Compiling" in record.message]
    assert result.episodes == 20_000
    uniform_value = LAKE.values([np.zeros((16, 4))])[0]
    assert LAKE.optimum - result.value < 0.2 * (LAKE.optimum - uniform_value)
