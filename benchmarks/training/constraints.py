"""How often the policy that `learn` returns is feasible, and what the safety margin costs."""

import jax.numpy as jnp
import numpy as np

import occupax as ox
from examples import safe_imitation


def make_random_model():
    """A reward and two signals, in very different units."""
    rng = np.random.default_rng(0)
    shape = (12, 3)
    transitions = rng.dirichlet(np.full(12, 0.2), shape)
    reward = rng.random(shape)
    signals = {"wear": 0.01 * (reward + rng.random(shape)), "fuel": 50 * rng.random(shape)}
    return ox.TabularMDP.from_arrays(transitions, 1_000 * reward, start=0, signals=signals)


def make_problems():
    model = make_random_model()
    constraints = [ox.Total("wear") <= 0.105, ox.Mean("fuel") <= 23]
    reward_constraint = ox.Reward() >= 6_300
    return {
        "two limits": ox.Problem(model, discount=0.9, constraints=constraints),
        "floor on reward": ox.Problem(
            model, ox.Entropy(actions=True), discount=0.9, constraints=[reward_constraint]
        ),
        "safe imitation": safe_imitation.problem(small=True),
    }


def make_cart_position_problem():
    """Balance the pole, with the cart at least 0.3 to the right on average."""
    position = ox.Utility(jnp.sum, features=lambda step: step.observation[0])
    return ox.Problem("CartPole-v1", discount=0.98, constraints=[position >= 0.3 * 50])


def main(quick):
    seeds = range(2 if quick else 5)
    episodes = 3_000
    print(
        f"{episodes:,} episodes, {len(seeds)} seeds; the gap is a fraction of the utility's range"
    )
    for name, problem in make_problems().items():
        optimum = ox.solve(problem).value
        unconstrained = ox.Problem(
            problem.env, problem.utility, discount=problem.criterion.discount
        )
        reference_values = [
            optimum,
            ox.solve(unconstrained).value,
            ox.evaluate(problem, "uniform").value,
        ]
        for algorithm in ("auto", "natural-pg", "nvrpg"):
            runs = [ox.learn(problem, algorithm, episodes=episodes, seed=seed) for seed in seeds]
            feasible_count = sum(all(report.met for report in run.constraints) for run in runs)
            gap = np.median([optimum - run.value for run in runs]) / np.ptp(reference_values)
            print(
                f"{name:16} {algorithm:11} met {feasible_count:2}   median gap {gap:.3f}",
                flush=True,
            )
    problem = make_cart_position_problem()
    runs = [ox.learn(problem, steps=100_000, seed=seed) for seed in seeds]
    print(
        f"CartPole, 100,000 steps: met {sum(run.constraints[0].met for run in runs)}, "
        f"median value {np.median([run.value for run in runs]):.1f} of at most 50, "
        f"median constraint value {np.median([run.constraints[0].use for run in runs]):.1f}, "
        "for a lower bound of 15"
    )
