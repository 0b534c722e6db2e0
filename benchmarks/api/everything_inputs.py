"""Generated inputs for `everything`, and the baselines that its times are divided by."""

import timeit
from functools import cache
from pathlib import Path

import gymnasium
import jax
import numpy as np
import polars as pl
from gymnasium.envs.toy_text.utils import categorical_sample
from scipy import sparse
from scipy.sparse.linalg import splu

import occupax as ox

ACTION_COUNT = 5
OUTCOME_COUNT = 3
FEATURE_COUNT = 4
EPISODE_LENGTH = 100


@cache
def build_grid_rows(state_count):
    """Return the rows of a toroidal grid. Wind may displace a move by a cell, or terminate it."""
    rng = np.random.default_rng(state_count)
    width = round(state_count**0.5)
    state, action, outcome = (
        indices.ravel() for indices in np.indices((state_count, ACTION_COUNT, OUTCOME_COUNT))
    )
    moves = np.array([0, 1, -1, width, -width])
    wind = rng.choice(moves, len(state)) * (outcome > 0)
    return pl.DataFrame(
        {
            "state": state,
            "action": action,
            "next_state": (state + moves[action] + wind) % state_count,
            "probability": rng.dirichlet([8, 1, 1], state_count * ACTION_COUNT).ravel(),
            "terminated": (outcome == 2) & (rng.random(len(state)) < 0.2),
            "reward": rng.binomial(3, 0.1 + 0.15 * action),
            "cost": (action * rng.random(len(state))).round(3),
        }
    )


@cache
def build_grid_model(state_count):
    columns = {column.name: column.to_numpy() for column in build_grid_rows(state_count)}
    signals = {name: columns.pop(name) for name in ("reward", "cost")}
    return ox.TabularMDP(
        range(state_count), range(ACTION_COUNT), **columns, signals=signals, start=0
    )


class GridEnv(gymnasium.Env):
    """The same grid, stepped as Gymnasium's toy-text environments are."""

    def __init__(self, state_count):
        self.observation_space = gymnasium.spaces.Discrete(state_count)
        self.action_space = gymnasium.spaces.Discrete(ACTION_COUNT)
        self.rows = build_grid_rows(state_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not isinstance(self.rows, list):
            self.rows = self.rows.drop("state", "action").rows()
        self.state = 0
        return self.state, {}

    def step(self, action):
        first_row = (self.state * ACTION_COUNT + action) * OUTCOME_COUNT
        outcomes = self.rows[first_row : first_row + OUTCOME_COUNT]
        outcome_index = categorical_sample([outcome[1] for outcome in outcomes], self.np_random)
        self.state, _, terminated, reward, cost = outcomes[outcome_index]
        return self.state, reward, terminated, False, {"cost": cost}


class PointMassEnv:
    """A user's JAX environment: a controlled point in the plane."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, key):
        return (jax.random.normal(key, (2,)),) * 2

    def step(self, key, state, action):
        state = 0.9 * state + action + 0.1 * jax.random.normal(key, (2,))
        return state, state, -(state**2).sum(), False, {}


def make_features(state_count):
    return np.random.default_rng(1).normal(size=(state_count, FEATURE_COUNT))


def build_demonstration_rows(step_count, state_count=100):
    rng = np.random.default_rng(2)
    state = rng.integers(state_count, size=step_count)
    action = rng.integers(ACTION_COUNT, size=step_count)
    return pl.DataFrame(
        {"episode": np.arange(step_count) // EPISODE_LENGTH, "state": state, "action": action}
    )


def make_demonstrations(state_count):
    episodes = build_demonstration_rows(10 * EPISODE_LENGTH, state_count).partition_by("episode")
    return [
        ox.Episode(episode["state"].to_numpy(), episode["action"].to_numpy())
        for episode in episodes
    ]


def write_frame(frame, name):
    """Write `frame` to the current directory in the format of `name`'s suffix; return `name`."""
    if name.endswith(".npz"):
        np.savez(name, **{column.name: column.to_numpy() for column in frame})
    elif name.endswith(".xlsx"):
        frame.write_excel(name)
    else:
        frame.write_csv(name)
    return name


def write_minari_dataset(step_count):
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    path = Path(f"minari-{step_count}", "data").absolute()
    env = GridEnv(100)
    path.parent.mkdir()
    storage = MinariStorage.new(path, env.observation_space, env.action_space)
    storage.update_metadata({"dataset_id": "yard-v0", "minari_version": minari.__version__})
    flags = [False] * (EPISODE_LENGTH - 1)
    storage.update_episodes(
        EpisodeBuffer(
            observations=episode["state"].to_numpy(),
            actions=episode["action"].to_numpy()[:-1],
            rewards=np.zeros(EPISODE_LENGTH - 1),
            terminations=flags,
            truncations=flags,
        )
        for episode in build_demonstration_rows(step_count).partition_by("episode")
    )
    return path


def measure_min_seconds(function, repeats=3):
    """Return the minimum time of `repeats` calls, or the time of one call if it exceeds 0.2 s."""
    first_seconds = timeit.timeit(function, number=1)
    return (
        first_seconds
        if first_seconds > 0.2
        else min(timeit.repeat(function, number=1, repeat=repeats))
    )


def time_env_steps(env, step_count):
    """Return the seconds for `step_count` random steps of `env`, extrapolated from 3,000."""
    num_envs = getattr(env, "num_envs", None)
    actions = [env.action_space.sample() for _ in range(3_000 // (num_envs or 1))]
    if isinstance(env.action_space, gymnasium.spaces.Discrete):
        actions = [int(action) for action in actions]

    def run_steps():
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if not num_envs and (terminated or truncated):
                env.reset()

    return measure_min_seconds(run_steps, 2) * step_count / 3_000


def time_jax_scan(env, step_count):
    """Return the seconds for `step_count` steps of a JAX environment in a plain compiled scan."""

    def step(state, key):
        action = jax.random.uniform(key, env.action_space.shape, minval=-1)
        state, observation, reward, *_ = env.step(key, state, action)
        return state, (observation, reward)

    keys = jax.random.split(jax.random.key(0), step_count)
    scan = jax.jit(lambda keys: jax.lax.scan(step, env.reset(keys[0])[0], keys))
    jax.block_until_ready(scan(keys))
    return measure_min_seconds(lambda: jax.block_until_ready(scan(keys)))


def time_factorization(model):
    """Return the seconds to build and factorise I − γP for the uniform policy."""

    def factorize():
        weights = 0.99 * model.probability * ~model.terminated / ACTION_COUNT
        shape = model.shape[0], model.shape[0]
        transitions = sparse.csc_array(
            (weights, (model.next_state, model.pair // ACTION_COUNT)), shape
        )
        matrix = sparse.eye_array(shape[0], format="csc") - transitions
        splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})

    return measure_min_seconds(factorize)
