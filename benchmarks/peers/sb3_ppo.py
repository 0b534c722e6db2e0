"""SB3's PPO to a target: `python -m benchmarks.peers.sb3_ppo TASK SEEDS` prints JSON."""

import json
import sys

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.support.race import TORQUE_LIMIT, TargetEvaluator, make_env


def make_linear_schedule(initial_value):
    return lambda remaining: initial_value * remaining


def make_zoo_settings(num_envs, n_steps, gamma, gae_lambda, n_epochs, normalize=False, **overrides):
    settings = {"n_steps": n_steps, "gamma": gamma, "gae_lambda": gae_lambda, "n_epochs": n_epochs}
    return num_envs, normalize, settings | overrides


# The values of RL Baselines3 Zoo's hyperparams/ppo.yml. Our two variants take their originals'.
PENDULUM = make_zoo_settings(
    4, 1_024, 0.9, 0.95, 10, learning_rate=1e-3, use_sde=True, sde_sample_freq=4
)
CARTPOLE = make_zoo_settings(
    8,
    32,
    0.98,
    0.8,
    20,
    batch_size=256,
    learning_rate=make_linear_schedule(1e-3),
    clip_range=make_linear_schedule(0.2),
)
SETTINGS = {
    "CartPole-v1": CARTPOLE,
    "Pendulum-v1": PENDULUM,
    "Acrobot-v1": make_zoo_settings(16, 256, 0.99, 0.94, 4, normalize=True),
    "LunarLander-v3": make_zoo_settings(16, 1_024, 0.999, 0.98, 4, batch_size=64, ent_coef=0.01),
    "InvertedPendulum-v5": make_zoo_settings(
        1,
        32,
        0.999,
        0.9,
        5,
        normalize=True,
        batch_size=32,
        learning_rate=0.000222425,
        ent_coef=1.37976e-07,
        clip_range=0.4,
        max_grad_norm=0.3,
        vf_coef=0.19816,
    ),
    "fair reacher": make_zoo_settings(
        1,
        512,
        0.9,
        1.0,
        5,
        normalize=True,
        batch_size=32,
        learning_rate=0.000104019,
        ent_coef=7.52585e-08,
        clip_range=0.3,
        max_grad_norm=0.9,
        vf_coef=0.950368,
    ),
    "gentle pendulum": PENDULUM,
}


class LagrangianReward(gymnasium.Wrapper):
    """Subtracts the cost times a Lagrange multiplier, updated by dual ascent after each episode."""

    lagrange_multiplier = 0.0

    def reset(self, **keywords):
        if costs := getattr(self, "costs", None):
            violation = np.average(costs, weights=0.99 ** np.arange(len(costs))) - TORQUE_LIMIT
            self.lagrange_multiplier = max(0.0, self.lagrange_multiplier + 0.05 * violation)
        self.costs = []
        return self.env.reset(**keywords)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.costs.append(info["cost"])
        return (
            observation,
            reward - self.lagrange_multiplier * info["cost"],
            terminated,
            truncated,
            info,
        )


def make_training_env(name):
    env = make_env(name)
    if name == "fair reacher":
        # The four targets lie evenly around the arm, so equal weights are the best fixed ones.
        return gymnasium.wrappers.TransformReward(env, np.mean)
    return LagrangianReward(env) if name == "gentle pendulum" else env


class TargetCallback(BaseCallback):
    def __init__(self, evaluator, envs):
        super().__init__()
        self.evaluator = evaluator
        self.envs = envs
        self.is_finished = False

    def _act(self, observation):
        if isinstance(self.envs, VecNormalize):
            observation = self.envs.normalize_obs(observation)
        if self.model.use_sde:
            self.model.policy.reset_noise()
        return self.model.predict(observation, deterministic=False)[0]

    def _on_rollout_start(self):
        self.is_finished = self.evaluator.should_stop(
            self.model.num_timesteps, lambda seed: self._act
        )
        if self.model.use_sde:
            self.model.policy.reset_noise(self.envs.num_envs)

    def _on_step(self):
        return not self.is_finished


def run(name, seed):
    num_envs, normalize, settings = SETTINGS[name]
    evaluator = TargetEvaluator(name)
    envs = DummyVecEnv([lambda: make_training_env(name)] * num_envs)
    envs = VecNormalize(envs, gamma=settings["gamma"]) if normalize else envs
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **settings)
    model.learn(evaluator.task.max_steps, callback=TargetCallback(evaluator, envs))
    return evaluator.get_outcome()


if __name__ == "__main__":
    torch.set_num_threads(1)  # For networks this small, a second thread only slows PyTorch down.
    print(json.dumps([run(sys.argv[1], seed) for seed in range(int(sys.argv[2]))]))
