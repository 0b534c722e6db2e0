"""On the 8×8 lake, the gap against the number of features, and their approximation-error floor."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import occupax as ox
from benchmarks.support.coverage import format_median_and_range
from benchmarks.support.lakes import SIGMA, CoveredLake, print_table
from occupax.estimators.occupancy_models.domain import Domain
from occupax.estimators.occupancy_models.features import as_feature_map_spec

GRID = (8, 8)
EPISODES = 50_000


@jax.jit
def _run_exact_ascent(transitions, projection):
    def compute_occupancy(logits):
        chain = jnp.einsum("sa,san->ns", jax.nn.softmax(logits), transitions)
        return jnp.linalg.solve(jnp.eye(64) - 0.95 * chain, jnp.eye(64)[0])

    def apply_update(carry, _):
        logits, state = carry
        exact, pull_back = jax.vjp(compute_occupancy, carry[0])
        (gradient,) = pull_back(1 / (jnp.maximum(projection @ exact, 0) + SIGMA))
        updates, state = optimizer.update(-gradient, state)
        return (logits + updates, state), None

    optimizer = optax.adam(0.05)
    logits = jnp.zeros((64, 4))
    return jax.lax.scan(apply_update, (logits, optimizer.init(logits)), length=1_500)[0][0]


def compute_asymptotic_value(lake, features):
    """Return the final value with exact targets and gradients, so with approximation error only."""
    bins = lake.problem.model_objective.features[0]
    env_spaces = lake.problem.model.env_spaces
    basis = as_feature_map_spec(features).bind(Domain.from_bins(bins, env_spaces, GRID))
    points = basis.domain.enumerate_points()
    projection = jax.jacfwd(
        lambda occupancy: basis.compute_inner_products(
            basis.add_solution(jnp.zeros(basis.size), points, occupancy), points
        )
    )(jnp.zeros(64))
    return lake.values([_run_exact_ascent(lake.transitions, projection)])[0]


def measure_gaps(problem, algorithm, seeds):
    optimum = ox.solve(problem).value
    uniform_value = ox.evaluate(problem, "uniform").value
    results = [ox.learn(problem, algorithm, episodes=EPISODES, seed=seed) for seed in seeds]
    fit = np.median([result.history["held_out_fit"][-10:].mean() for result in results])
    distributions = [result.occupancy.sum(axis=1) / result.occupancy.sum() for result in results]
    entropy = np.median(
        [-distribution @ np.log(distribution + 1e-300) for distribution in distributions]
    )
    return [
        (optimum - result.value) / (optimum - uniform_value) for result in results
    ], -fit - entropy


def main(quick):
    lake = CoveredLake("FrozenLake8x8-v1", 0.95)
    seeds = range(1 if quick else 5)
    uniform_value = ox.evaluate(lake.problem, "uniform").value
    feature_maps = [ox.OneHot(), *(ox.Radial(count, grid=GRID) for count in (36, 16))]
    feature_maps += [ox.Fourier(36, grid=GRID)]
    other_algorithms = [
        ox.PGOMA(model=model) for model in (feature_maps[1], ox.GaussianMixture(grid=GRID))
    ]
    other_algorithms += [ox.LinearPG(draws="uniform"), ox.LinearPG(draws="start", baseline=False)]
    rows = [("Method", "Gap", "Floor", "Misfit, nats")]
    for features in feature_maps[: 2 if quick else None]:
        gaps, model_kl = measure_gaps(lake.problem, ox.LinearPG(features=features), seeds)
        error_floor = (lake.optimum - compute_asymptotic_value(lake, features)) / (
            lake.optimum - uniform_value
        )
        rows.append(
            (
                features,
                format_median_and_range(gaps, ".3f"),
                f"{error_floor:.3f}",
                f"{model_kl:.2f}",
            )
        )
    for algorithm in other_algorithms[: 0 if quick else None]:
        gaps, model_kl = measure_gaps(lake.problem, algorithm, seeds)
        name = algorithm.settings.get("model") or f"draws={algorithm.draws}"
        rows.append(
            (
                f"{algorithm.name}, {name}",
                format_median_and_range(gaps, ".3f"),
                "",
                f"{model_kl:.2f}",
            )
        )
    print_table(rows)
