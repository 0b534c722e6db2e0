"""The default learner against PPO: steps and seconds until the sampled policy reaches a target.

Peers run in separate Python environments, named by OCCUPAX_PEER_PYTHON (Stable-Baselines3) and
OCCUPAX_REJAX_PYTHON. OCCUPAX_TASKS may hold a comma-separated subset of the tasks.
"""

import json
import os
import subprocess
import time
from contextlib import closing
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import occupax as ox
from benchmarks.support.race import TASKS, TORQUE_LIMIT, TargetEvaluator, make_env
from occupax.api.final_result import build_result
from occupax.sampling.factory import open_sampler
from occupax.task import Budget
from occupax.training.setup import prepare_training, resolve_algorithm

COMPILED_TASKS = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1")


def make_problem(name, is_compiled):
    env = name if is_compiled else partial(make_env, name)
    if name == "gentle pendulum":
        return ox.Problem(env, constraints=[ox.Mean("cost") <= TORQUE_LIMIT])
    if name == "fair reacher":
        return ox.Problem(env, ox.Utility(jnp.min, lambda step: step.reward, concave=True))
    return ox.Problem(env)


def train_to_target(name, problem, seed):
    evaluator = TargetEvaluator(name)
    with closing(open_sampler(problem)) as sampler:
        budget = Budget(steps=evaluator.task.max_steps)
        trainer, train_state = prepare_training(
            problem, sampler, resolve_algorithm("auto"), budget, seed, None
        )
        steps = 0
        while not trainer.get_stop_reason(train_state):
            train_state = trainer.run_iteration(
                train_state, steps=max(1, evaluator.next_evaluation_step - steps)
            )
            steps = train_state.step_count + (
                int(train_state.iteration_statistics.step_count)
                if train_state.iteration_statistics
                else 0
            )
            policy = build_result(problem, trainer, train_state).policy
            if evaluator.should_stop(steps, policy.episode):
                break
    return evaluator.get_outcome()


def run_occupax(name, is_compiled, seed_count):
    jax.clear_caches()
    problem = make_problem(name, is_compiled)
    start_time = time.perf_counter()
    ox.learn(problem, steps=2_100, evaluate=False)
    compile_seconds = time.perf_counter() - start_time
    return [
        train_to_target(name, problem, seed) | {"compiling": compile_seconds}
        for seed in range(seed_count)
    ]


def run_peer(variable, module, name, seed_count):
    if variable not in os.environ:
        return []
    command = [
        os.environ[variable],
        "-W",
        "ignore",
        "-m",
        f"benchmarks.{module}",
        name,
        str(seed_count),
    ]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def print_outcomes(name, learner, outcomes):
    """A seed that never reached the target counts as infinitely slow."""
    if not outcomes:
        return
    steps, seconds = (
        [outcome[key] if outcome["won"] else np.inf for outcome in outcomes]
        for key in ("steps", "seconds")
    )
    cold_seconds = np.median(seconds) + outcomes[0].get("compiling", 0)
    success_ratio = f"{sum(outcome['won'] for outcome in outcomes)}/{len(outcomes)}"
    print(
        f"| {name} | {learner} | {success_ratio} | {np.median(steps):,.0f} | {max(steps):,.0f} "
        f"| {cold_seconds:.2f} | {np.median(seconds):.2f} |",
        flush=True,
    )


def main(quick):
    seed_count = 2 if quick else 10
    names = os.environ.get("OCCUPAX_TASKS", "CartPole-v1" if quick else ",".join(TASKS)).split(",")
    print("| Task | Learner | Won | Median steps | Most steps | Seconds | Without compiling |")
    for name in names:
        print_outcomes(name, "auto", run_occupax(name, False, seed_count))
        print_outcomes(
            name,
            "Stable-Baselines3 PPO",
            run_peer("OCCUPAX_PEER_PYTHON", "peers.sb3_ppo", name, seed_count),
        )
        if name in COMPILED_TASKS:
            print_outcomes(name, "auto, compiled", run_occupax(name, True, seed_count))
            print_outcomes(
                name,
                "rejax PPO",
                run_peer("OCCUPAX_REJAX_PYTHON", "peers.rejax_ppo", name, seed_count),
            )
