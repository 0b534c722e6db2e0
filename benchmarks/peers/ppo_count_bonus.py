"""Stable-Baselines3's PPO on MountainCar, with a count-based bonus of 1/√count as its only reward.

Prints the policy's arrays, with the seconds spent so far, after each of the given step counts.
"""

import json
import sys
import time
from collections import Counter

START_TIME = time.perf_counter()

import gymnasium  # noqa: E402
import torch  # noqa: E402
from stable_baselines3 import PPO  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize  # noqa: E402


class CountBonus(gymnasium.Wrapper):
    def __init__(self, env, counts):
        super().__init__(env)
        self.counts = counts

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        position, velocity = observation.tolist()
        cell = (position + 1.2) // (1.8 / 32), (velocity + 0.07) // (0.14 / 32)
        self.counts[cell] += 1
        return observation, self.counts[cell] ** -0.5, terminated, truncated, info


def train_ppo(seed, step_counts):
    import_end_time = time.perf_counter()
    counts = Counter()
    torch.set_num_threads(1)
    vector_env = make_vec_env(
        "MountainCar-v0", 16, seed, wrapper_class=lambda e: CountBonus(e, counts)
    )
    env = VecNormalize(vector_env)
    # The RL Zoo's settings for this environment.
    model = PPO("MlpPolicy", env, n_steps=16, gae_lambda=0.98, n_epochs=4, seed=seed, device="cpu")
    for step_count in step_counts:
        model.learn(step_count - model.num_timesteps, reset_num_timesteps=False)
        end_time = time.perf_counter()
        actor = model.policy
        layers = [*actor.mlp_extractor.policy_net.parameters(), *actor.action_net.parameters()]
        arrays = [array.tolist() for array in (env.obs_rms.mean, env.obs_rms.var, *layers)]
        yield {
            "seconds": end_time - import_end_time,
            "with_imports": end_time - START_TIME,
            "params": arrays,
        }


if __name__ == "__main__":
    seed, *step_counts = map(int, sys.argv[1:])
    print(json.dumps(list(train_ppo(seed, step_counts))))
