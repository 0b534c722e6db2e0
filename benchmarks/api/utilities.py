"""Each utility's cost on a model of 100 states and one of 100,000: time and memory.

`evaluate` runs exactly, on the uniform policy. `learn` takes 20,000 steps of N-VR-PG. Both include
binding the utility and compiling. Memory is the peak of NumPy and Python during `evaluate`;
a dense states-by-states array would be 80,000 MB.
"""

import time
import tracemalloc

import jax.numpy as jnp
import numpy as np

import occupax as ox

ACTION_COUNT = 4
FEATURE_COUNT = 6


def make_ring_model(state_count):
    """Each action moves a few states along a ring, or slips. Rewards are integers."""
    rng = np.random.default_rng(0)
    state, action, slips = (
        indices.ravel() for indices in np.indices((state_count, ACTION_COUNT, 2))
    )
    move = np.where(slips, 0, np.array([-7, -1, 1, 7])[action])
    return ox.TabularMDP(
        range(state_count),
        range(ACTION_COUNT),
        state=state,
        action=action,
        next_state=(state + move) % state_count,
        probability=np.where(slips, 0.2, 0.8),
        start=0,
        signals={"reward": rng.integers(5, size=len(state))},
    )


def make_utilities(state_count):
    rng = np.random.default_rng(1)
    features = rng.normal(size=(state_count, FEATURE_COUNT))
    weights = rng.random(state_count)
    demonstrations = [ox.Episode(np.arange(51) % state_count, [2] * 50)] * 10
    return {
        "entropy": ox.Entropy(),
        "entropy of pairs": ox.Entropy(actions=True),
        "entropy of groups": ox.Entropy(groups=np.arange(state_count) // 10),
        "Rényi": ox.Entropy(order=0.5),
        "weighted coverage": ox.LogCoverage(weights=weights),
        "Jensen-Shannon": ox.Imitation(demonstrations),
        "KL": ox.Imitation(demonstrations, "kl"),
        "squared distance": ox.Imitation(target=weights, divergence="squared"),
        "feature matching": ox.Imitation(demonstrations, features=features),
        "D-design": ox.Design(features),
        "A-design": ox.Design(features, "A"),
        "E-design": ox.Design(features, "E"),
        "max-min": ox.Utility(jnp.min, features=lambda step: jnp.stack([step.reward, step.action])),
        "step mean-variance": ox.MeanVariance(1, of="step"),
        "step CVaR": ox.CVaR(0.1, of="step"),
        "return mean-variance": ox.MeanVariance(1, of="return"),
        "return CVaR": ox.CVaR(0.1, of="return"),
    }


def time_call(function, *arguments, **settings):
    start_time = time.perf_counter()
    function(*arguments, **settings)
    return time.perf_counter() - start_time


def measure_utility(model, utility):
    def make_problem():
        criterion = {"horizon": 12} if "return" in str(utility) else {"discount": 0.99}
        return ox.Problem(model, utility, **criterion)

    evaluate_seconds = time_call(ox.evaluate, make_problem(), "uniform")
    tracemalloc.start()
    ox.evaluate(make_problem(), "uniform")
    peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    learn_seconds = time_call(ox.learn, make_problem(), "nvrpg", steps=20_000, evaluate=False)
    return f"{evaluate_seconds:9.2f}{learn_seconds:7.2f}{peak_megabytes:7.0f}"


def main(quick):
    sizes = (100,) if quick else (100, 100_000)
    cases = [(make_ring_model(state_count), make_utilities(state_count)) for state_count in sizes]
    print(" " * 21 + "".join(f"{state_count:16,} states" for state_count in sizes))
    print(" " * 21 + " evaluate  learn     MB" * len(sizes))
    for name in cases[0][1]:
        print(
            f"{name:21}"
            + "".join(measure_utility(model, utilities[name]) for model, utilities in cases),
            flush=True,
        )
