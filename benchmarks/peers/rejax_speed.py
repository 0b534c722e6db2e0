"""Steps per second of rejax's PPO on CartPole, in the shapes of the `gpu` benchmark."""

import time

import jax
from rejax import PPO

from benchmarks.peers.rejax_ppo import CARTPOLE


def print_throughput(title, seed_count, iterations, **overrides):
    ppo = PPO.create(env="CartPole-v1", **CARTPOLE | overrides)

    def train_ppo(key):
        state = jax.lax.fori_loop(
            0, iterations, lambda _, state: ppo.train_iteration(state), ppo.init_state(key)
        )
        return state.actor_ts.params

    run = jax.jit(jax.vmap(train_ppo))
    keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
    seconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        jax.block_until_ready(run(keys))
        seconds.append(time.perf_counter() - start_time)
    rate = seed_count * iterations * ppo.iteration_size / seconds[1]
    print(f"| rejax, {title} | gpu | {rate:,.0f} | {seconds[0] - seconds[1]:.1f} |", flush=True)


if __name__ == "__main__":
    print_throughput("its own settings", 1, 100)
    for num_envs in (256, 4_096):
        print_throughput(
            f"{num_envs:,} envs", 1, 100, num_envs=num_envs, num_steps=64, num_minibatches=4
        )
    for seed_count in (128, 1_024):
        print_throughput(f"{seed_count:,} seeds", seed_count, 100)
