"""rejax PPO to a target: `python -m benchmarks.peers.rejax_ppo TASK SEEDS` prints JSON."""

import json
import sys
import time

import jax
import numpy as np
from rejax import PPO

from benchmarks.support.race import TargetEvaluator

MAX_STEPS = 3_000_000
# The values of rejax's own configs/gymnax files.
CARTPOLE = {
    "agent_kwargs": {"activation": "tanh"},
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 0.00075,
    "max_grad_norm": 0.5,
}
SETTINGS = {
    "CartPole-v1": CARTPOLE,
    "Acrobot-v1": CARTPOLE | {"normalize_observations": True},
    "Pendulum-v1": {
        "agent_kwargs": {"activation": "swish"},
        "num_envs": 100,
        "num_steps": 100,
        "num_epochs": 10,
        "num_minibatches": 10,
        "learning_rate": 0.001,
        "max_grad_norm": 10,
        "gamma": 0.995,
        "ent_coef": 0.0,
        "normalize_observations": True,
    },
}


def run(name, seed_count):
    start_time = time.perf_counter()
    ppo = PPO.create(env=name, **SETTINGS[name])
    # Each call of init_state makes a new class, which would compile again.
    structure = jax.tree.structure(jax.eval_shape(ppo.init_state, jax.random.PRNGKey(0)))
    init_leaves = jax.jit(lambda key: jax.tree.leaves(ppo.init_state(key)))
    run_iteration = jax.jit(
        lambda leaves: jax.tree.leaves(ppo.train_iteration(structure.unflatten(leaves)))
    )
    jax.block_until_ready(run_iteration(run_iteration(init_leaves(jax.random.PRNGKey(0)))))
    compile_seconds = time.perf_counter() - start_time

    @jax.jit
    def act(leaves, observation, key_seed):
        return ppo.make_act(structure.unflatten(leaves))(observation, jax.random.PRNGKey(key_seed))

    def train_to_target(seed):
        evaluator = TargetEvaluator(name, MAX_STEPS)
        steps = 0
        rng = np.random.default_rng(seed)
        leaves = init_leaves(jax.random.PRNGKey(seed))

        def sample_action(observation):
            action = np.asarray(act(leaves, observation, rng.integers(2**31)))
            return action.reshape(evaluator.env.action_space.shape)[()]

        while not evaluator.should_stop(steps, lambda _: sample_action):
            leaves = jax.block_until_ready(run_iteration(leaves))
            steps = steps + ppo.iteration_size
        return evaluator.get_outcome() | {"compiling": compile_seconds}

    return [train_to_target(seed) for seed in range(seed_count)]


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], int(sys.argv[2]))))
