"""Imitate a swing-up controller on Pendulum from ten episodes of states alone."""

import gymnasium
import numpy as np

import occupax as ox
from benchmarks.support.coverage import format_median_and_range


def compute_expert_action(observation):
    """Pump the energy up to that of standing upright, then balance."""
    cos, sin, angular_velocity = observation
    if cos > 0.85:
        torque = -10 * np.arctan2(sin, cos) - 2 * angular_velocity
    else:
        torque = (
            2 * np.copysign(1, angular_velocity) * np.tanh(15 * (1 - cos) - angular_velocity**2 / 2)
        )
    return np.clip([torque], -2, 2).astype(np.float32)


def collect_episodes(act, seeds):
    """Return the mean return over Gymnasium's own 200 steps, and the episodes."""
    env = gymnasium.make("Pendulum-v1")
    total = 0.0
    episodes = []
    for seed in seeds:
        states = [env.reset(seed=seed)[0]]
        truncated = False
        while not truncated:
            state, reward, _, truncated, _ = env.step(act(states[-1]))
            states.append(state)
            total += reward
        episodes.append(ox.Episode(np.array(states)))
    return total / len(episodes), episodes


def main(quick):
    evaluation_seeds = range(1_000, 1_010 if quick else 1_050)
    rng = np.random.default_rng(0)
    expert_return = collect_episodes(compute_expert_action, evaluation_seeds)[0]
    random_return = collect_episodes(
        lambda _: rng.uniform(-2, 2, 1).astype(np.float32), evaluation_seeds
    )[0]
    steps = 50_000 if quick else 500_000
    returns = []
    for seed in range(1 if quick else 5):
        demonstrations = collect_episodes(compute_expert_action, range(10 * seed, 10 * seed + 10))[
            1
        ]
        problem = ox.Problem("Pendulum-v1", ox.Imitation(demonstrations))
        policy = ox.learn(problem, steps=steps, seed=seed, evaluate=False).policy
        returns.append(collect_episodes(policy.episode(seed), evaluation_seeds)[0])
    normalized_scores = (np.array(returns) - random_return) / (expert_return - random_return)
    print(
        f"Return: random {random_return:.0f}, demonstrator {expert_return:.0f}, "
        f"imitation {format_median_and_range(returns, '.0f')}"
    )
    print(
        f"Normalised score after {steps:,} steps: "
        f"{format_median_and_range(normalized_scores, '.0%')}"
    )
