"""The contract of `RewardEstimator`, against exact values and gradients on an enumerable model."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from occupax import estimators
from occupax.task import Budget
from occupax.utilities.features import SignalFeatures
from tests.support import tiny_model

SHAPE = (tiny_model.HORIZON, tiny_model.STATE_COUNT, tiny_model.ACTION_COUNT)
LOGITS = np.random.default_rng(1).normal(size=SHAPE).astype(np.float32) / 2
MULTIPLIERS = np.array([0.7, 0.3])


def make_task():
    problem = ox.Problem(
        tiny_model.make_model(),
        ox.Entropy(order=2) + 0.5 * ox.Reward(),
        constraints=[ox.Entropy() >= 0.5, ox.Total("reward") <= 0.2],
        horizon=tiny_model.HORIZON,
        discount=tiny_model.DISCOUNT,
    )
    return replace(tiny_model.make_task(problem), lagrange_multipliers=MULTIPLIERS)


def compute_exact_values(logits, objective):
    occupancy, expected_return = tiny_model.compute_exact_occupancy(logits, "stay")

    def compute_expectation(features):
        if isinstance(features, SignalFeatures):
            return jnp.array([expected_return, 0])  # No term here reads the step count.
        return occupancy.ravel() if features.reads_action else occupancy.sum(axis=1)

    z = tuple(map(compute_expectation, objective.features))
    return jnp.append(objective.evaluate(z), objective.compute_violations(z))


def make_stratified_batch():
    """Every possible episode, repeated in proportion to its probability."""
    paths = tiny_model.enumerate_paths(LOGITS, "stay")
    episodes = [path for probability, path in paths for _ in range(round(30_000 * probability))]
    return tiny_model.make_trajectory(*episodes)


@pytest.mark.parametrize(
    "algorithm",
    [ox.NaturalPG(), ox.LinearPG(fit_rate=1.0)],
    ids=["feature_expectations", "occupancy_model"],
)
def test_reward_estimator_matches_exact_values_and_gradients(algorithm):
    task = make_task()
    estimator = algorithm.configure(task, Budget(episodes=100)).reward_estimator

    @jax.jit
    def estimate(batch):
        state = estimator.init(task, np.zeros(2, np.uint32))
        # A model's value is measured on the batch after the one that it was fitted to.
        state = jax.lax.fori_loop(0, 2, lambda _, old: estimator.update(task, old, batch), state)
        rewards = estimator.compute_rewards(task, state, batch.steps)

        def compute_policy_gradient(column):
            discounted = task.criterion.compute_step_weight(batch.steps.time) * column
            return estimators.score(
                task, batch, LOGITS, estimators.compute_sums_to_go(batch, discounted)
            )

        returns = estimator.compute_returns(task, state, batch)
        return {
            "values": estimator.estimate_values(task, state),
            "rewards": rewards,
            "lagrangian_rewards": estimator.compute_lagrangian_rewards(task, state, batch.steps),
            "jacobian": jax.lax.map(compute_policy_gradient, rewards.T),
            "lagrangian_gradient": estimators.score(task, batch, LOGITS, returns),
        }

    actual = jax.device_get(estimate(make_stratified_batch()))
    values = jax.jit(compute_exact_values)(LOGITS, task.goal)
    jacobian = np.asarray(jax.jit(jax.jacobian(compute_exact_values))(LOGITS, task.goal))
    weights = np.append(1, -MULTIPLIERS)
    assert np.abs(jacobian).reshape(3, -1).max(axis=1).min() > 5e-3
    np.testing.assert_allclose(actual["values"], values, atol=2e-3)
    np.testing.assert_allclose(actual["jacobian"], jacobian, atol=5e-4)
    np.testing.assert_allclose(
        actual["lagrangian_gradient"], np.tensordot(weights, jacobian, 1), atol=5e-4
    )
    np.testing.assert_allclose(actual["lagrangian_rewards"], actual["rewards"] @ weights, atol=1e-5)
