"""Steps and seconds to a target score on Gymnasium's environments. The peers import it too."""

import time
from dataclasses import dataclass

import gymnasium
import numpy as np

TORQUE_LIMIT = 0.75


class TorqueCost(gymnasium.Wrapper):
    """Pendulum, with the squared torque as a cost."""

    def step(self, action):
        *step, info = self.env.step(action)
        return *step, info | {"cost": float(np.clip(action[0], -2, 2) ** 2)}


@dataclass(frozen=True)
class TargetTask:
    target: float
    max_steps: int
    min_screening_score: float
    """A score over five episodes below which the other fifteen are not run."""


TASKS = {
    "CartPole-v1": TargetTask(475, 100_000, 400),
    "Pendulum-v1": TargetTask(-200, 300_000, -350),
    "LunarLander-v3": TargetTask(100, 200_000, 30),
    "Acrobot-v1": TargetTask(-100, 300_000, -130),
    "InvertedPendulum-v5": TargetTask(950, 100_000, 700),
    "gentle pendulum": TargetTask(-250, 100_000, -400),
    "fair reacher": TargetTask(20, 60_000, 18),
}


def make_env(name):
    if name == "gentle pendulum":
        return TorqueCost(gymnasium.make("Pendulum-v1"))
    if name == "fair reacher":
        import mo_gymnasium

        return mo_gymnasium.make("mo-reacher-v5")
    return gymnasium.make(name)


class TargetEvaluator:
    """Evaluates the stochastic policy after every 10% more steps, with the timer paused."""

    def __init__(self, name, max_steps=None):
        self.name = name
        self.task = TASKS[name]
        self.env = make_env(name)
        self.max_steps = max_steps or self.task.max_steps
        self.next_evaluation_step = 256
        self.steps = 0
        self.seconds = 0.0
        self.reached_target = False
        self.start_time = time.perf_counter()

    def should_stop(self, steps, make_actor):
        """`make_actor(seed)` returns a function from an observation to a sampled action."""
        if steps < self.next_evaluation_step:
            return False
        self.seconds += time.perf_counter() - self.start_time
        self.steps = steps
        self.next_evaluation_step = 1.1 * steps
        episodes = [self._run_episode(make_actor, seed) for seed in range(5)]
        if self._compute_score(episodes, ignore_constraint=True) >= self.task.min_screening_score:
            episodes += [self._run_episode(make_actor, seed) for seed in range(5, 20)]
            self.reached_target = self._compute_score(episodes) >= self.task.target
        self.start_time = time.perf_counter()
        return self.reached_target or steps >= self.max_steps

    def get_outcome(self):
        return {"steps": self.steps, "seconds": self.seconds, "won": bool(self.reached_target)}

    def _run_episode(self, make_actor, seed):
        act = make_actor(seed)
        observation, _ = self.env.reset(seed=10_000 + seed)
        total = 0.0
        costs = []
        done = False
        while not done:
            observation, reward, terminated, truncated, info = self.env.step(act(observation))
            total = total + reward
            done = terminated or truncated
            costs.append(info.get("cost", 0.0))
        return total, np.average(costs, weights=0.99 ** np.arange(len(costs)))

    def _compute_score(self, episodes, ignore_constraint=False):
        totals, costs = zip(*episodes, strict=True)
        is_feasible = ignore_constraint or np.mean(costs) <= 1.05 * TORQUE_LIMIT
        # With several objectives, the score is their minimum.
        return np.mean(totals, axis=0).min() if is_feasible else -np.inf
