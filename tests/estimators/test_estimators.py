"""The Monte Carlo estimators against exact expectations on an enumerable model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import entr

import occupax as ox
from occupax import estimators
from tests.support import tiny_model

SHAPE = (tiny_model.HORIZON, tiny_model.STATE_COUNT, tiny_model.ACTION_COUNT)
NEW_LOGITS, OLD_LOGITS = np.random.default_rng(1).normal(size=(2, *SHAPE))


def compute_nonconcave_utility(occupancy):
    return jnp.sin(occupancy * jnp.arange(1, 7).reshape(3, 2)).sum()


def compute_exact_value(logits, after_end):
    occupancy, expected_return = tiny_model.compute_exact_occupancy(logits, after_end)
    return compute_nonconcave_utility(occupancy) + 0.5 * expected_return


def make_problem_and_task(after_end):
    utility = compute_nonconcave_utility + 0.5 * ox.Reward()
    problem = ox.Problem(
        tiny_model.make_model(),
        utility,
        horizon=tiny_model.HORIZON,
        discount=tiny_model.DISCOUNT,
        after_end=after_end,
    )
    return problem, tiny_model.make_task(problem)


def compute_expectation(estimator, logits, after_end):
    probabilities, paths = zip(*tiny_model.enumerate_paths(logits, after_end), strict=True)
    assert sum(probabilities) == pytest.approx(1)
    stacked = jax.tree.map(
        lambda *leaves: np.stack(leaves), *map(tiny_model.make_trajectory, paths)
    )
    path_estimates = jax.jit(jax.vmap(estimator))(stacked)
    return jax.tree.map(lambda values: np.tensordot(probabilities, values, 1), path_estimates)


def compute_utility_gradient(task, logits, after_end):
    """Terms are in the order of the sum: the reward, then the table."""
    table = jax.grad(compute_nonconcave_utility)(
        tiny_model.compute_exact_occupancy(logits, after_end)[0]
    ).ravel()
    return jnp.array([0.5, 0.0]), table


@pytest.mark.parametrize("after_end", ["stay", "stop", "restart"])
def test_estimators_are_unbiased(x64, after_end):
    problem, task = make_problem_and_task(after_end)
    utility_gradient = compute_utility_gradient(task, NEW_LOGITS, after_end)
    old_utility_gradient = compute_utility_gradient(task, OLD_LOGITS, after_end)

    def compute_estimates(trajectory):
        w = estimators.importance_weights(task, trajectory, OLD_LOGITS, NEW_LOGITS)
        g = estimators.gradient(task, trajectory, NEW_LOGITS, utility_gradient)
        return {
            "w": w,
            "visits": estimators.occupancy(task, trajectory),
            "u": estimators.occupancy(task, trajectory, 1 - w)[1],
            "g": g,
            "v": g - estimators.gradient(task, trajectory, OLD_LOGITS, old_utility_gradient, w),
        }

    mean = compute_expectation(compute_estimates, NEW_LOGITS, after_end)
    (occupancy, expected_return), (old_occupancy, _) = (
        tiny_model.compute_exact_occupancy(logits, after_end) for logits in (NEW_LOGITS, OLD_LOGITS)
    )
    gradient, old_gradient = (
        jax.grad(compute_exact_value)(logits, after_end) for logits in (NEW_LOGITS, OLD_LOGITS)
    )
    tolerances = {"rtol": 0, "atol": 1e-12}
    np.testing.assert_allclose(mean["w"], 1, **tolerances)
    np.testing.assert_allclose(mean["visits"][0][0], expected_return, **tolerances)
    np.testing.assert_allclose(mean["visits"][1], occupancy.ravel(), **tolerances)
    np.testing.assert_allclose(mean["u"], (occupancy - old_occupancy).ravel(), **tolerances)
    np.testing.assert_allclose(mean["g"], gradient, **tolerances)
    np.testing.assert_allclose(mean["v"], gradient - old_gradient, **tolerances)
    assert np.abs(gradient).max() > 0.01

    result = ox.evaluate(problem, np.asarray(jax.nn.softmax(NEW_LOGITS)))
    assert result.value == pytest.approx(
        float(compute_exact_value(NEW_LOGITS, after_end)), abs=1e-12
    )
    np.testing.assert_allclose(result.occupancy, occupancy, **tolerances)


def test_estimators_average_rollouts_across_chunks(x64):
    problem = ox.Problem(
        tiny_model.make_model(), compute_nonconcave_utility + ox.Reward(), discount=0.97
    )
    task = tiny_model.make_task(problem)
    rng = np.random.default_rng(0)
    utility_gradient = rng.normal(size=2), rng.normal(size=6)
    rollouts = []
    for length, terminates in [(1, True), (300, False), (130, True), (64, True)]:
        states = [*rng.integers(2, size=length), tiny_model.TERMINAL_STATE if terminates else 0]
        rollouts.append([(states[t], rng.integers(2), states[t + 1]) for t in range(length)])

    @jax.jit
    def compute_estimates(trajectory):
        w = estimators.importance_weights(
            task, trajectory, NEW_LOGITS[0] + 0.01 * OLD_LOGITS[0], NEW_LOGITS[0]
        )
        visits = estimators.occupancy(task, trajectory, w)
        return jnp.concatenate(
            [
                *visits,
                estimators.gradient(task, trajectory, NEW_LOGITS[0], utility_gradient, w).ravel(),
            ]
        )

    individual = [
        compute_estimates(tiny_model.make_trajectory(rollout, max_length=333))
        for rollout in rollouts
    ]
    batched = compute_estimates(tiny_model.make_trajectory(*rollouts, max_length=333))
    np.testing.assert_allclose(batched, np.mean(individual, axis=0), rtol=1e-10)


def test_occupancy_adds_absorbing_mass_in_closed_form(x64):
    task = tiny_model.make_task(
        ox.Problem(tiny_model.make_model(), lambda z: entr(z).sum(), discount=0.9)
    )
    (visits,) = estimators.occupancy(
        task, jax.device_put(tiny_model.make_trajectory([(0, 1, 1), (1, 0, 2)]))
    )
    np.testing.assert_allclose(visits.reshape(3, 2), [[0, 1], [0.9, 0], [4.05, 4.05]])
