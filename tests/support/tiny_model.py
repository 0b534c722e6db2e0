"""A model small enough to enumerate every trajectory, and a reference for its occupancy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import occupax as ox
from occupax.core.trajectory import Step, Trajectory
from occupax.policies.base import PolicySpec
from occupax.task import Task

STATE_COUNT = 3
ACTION_COUNT = 2
HORIZON = 3
DISCOUNT = 0.8
TERMINAL_STATE = 2
_rng = np.random.default_rng(7)
# Entering the last state ends the episode.
P = _rng.dirichlet(np.ones(STATE_COUNT), size=(STATE_COUNT - 1, ACTION_COUNT))
REWARD = _rng.normal(size=P.shape)
START = np.array([0.6, 0.4, 0.0])


def make_model():
    state, action, next_state = np.indices(P.shape).reshape(3, -1)
    return ox.TabularMDP(
        range(STATE_COUNT),
        range(ACTION_COUNT),
        state=state,
        action=action,
        next_state=next_state,
        probability=P.ravel(),
        terminated=next_state == TERMINAL_STATE,
        signals={"reward": REWARD.ravel()},
        start=START,
    )


def make_task(problem, architecture=None):
    spec = PolicySpec(architecture or ox.Table(), problem.model.env_spaces, problem.criterion)
    return Task(problem.model_objective, np.zeros(0), spec)


def compute_exact_occupancy(logits, after_end):
    """(λ, the expected return) over HORIZON steps, differentiable in the logits."""
    table = jnp.broadcast_to(jax.nn.softmax(logits), (HORIZON, STATE_COUNT, ACTION_COUNT))
    distribution = jnp.asarray(START)
    occupancy = 0.0
    expected_return = 0.0
    for time in range(HORIZON):
        active = distribution[:TERMINAL_STATE, None] * table[time, :TERMINAL_STATE]
        absorbing = jnp.full(
            (1, ACTION_COUNT), distribution[TERMINAL_STATE] / ACTION_COUNT * (after_end == "stay")
        )
        occupancy += DISCOUNT**time * jnp.concatenate([active, absorbing])
        expected_return += DISCOUNT**time * (active[..., None] * P * REWARD).sum()
        distribution = (
            (active[..., None] * P)
            .sum(axis=(0, 1))
            .at[TERMINAL_STATE]
            .add(distribution[TERMINAL_STATE])
        )
        if after_end == "restart":
            distribution = (
                distribution.at[TERMINAL_STATE].set(0) + distribution[TERMINAL_STATE] * START
            )
    return occupancy, expected_return


def enumerate_paths(logits, after_end):
    """Return each trajectory's probability and its (state, action, next state) triples."""
    table = np.broadcast_to(jax.nn.softmax(logits), (HORIZON, STATE_COUNT, ACTION_COUNT))

    def extend_path(probability, state, transitions):
        if len(transitions) == HORIZON or (state == TERMINAL_STATE and after_end != "restart"):
            yield probability, transitions
        elif state == TERMINAL_STATE:
            for start_state in range(TERMINAL_STATE):
                yield from extend_path(probability * START[start_state], start_state, transitions)
        else:
            for action, next_state in itertools.product(range(ACTION_COUNT), range(STATE_COUNT)):
                step_probability = (
                    table[len(transitions), state, action] * P[state, action, next_state]
                )
                yield from extend_path(
                    probability * step_probability,
                    next_state,
                    [*transitions, (state, action, next_state)],
                )

    return [
        path
        for start_state in range(TERMINAL_STATE)
        for path in extend_path(START[start_state], start_state, [])
    ]


def make_trajectory(*rollouts, max_length=HORIZON):
    state, action, next_state = np.array(
        [transition for transitions in rollouts for transition in transitions], np.int32
    ).T
    time = np.concatenate([np.arange(len(transitions), dtype=np.int32) for transitions in rollouts])
    reward = REWARD[state, action, next_state]
    steps = Step(
        state, action, reward, next_state, next_state == TERMINAL_STATE, {}, time, 0 * reward
    )
    trajectory = Trajectory.from_steps(steps, np.append(time[1:] == 0, True), len(rollouts))
    return trajectory.pad_to_capacity(max_length * len(rollouts), len(rollouts))
