"""Environments as users commonly write and name them."""

import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import occupax as ox
from occupax.serialization.migrations import migrate_tree
from occupax.serialization.records import Record


class Cycle(gymnasium.Env):
    """Repeats `observations`, and returns the same reward and info at every step."""

    action_space = Discrete(2)

    def __init__(self, space, observations, reward=1.0, info=None):
        self.observation_space = space
        self.observations = observations
        self.reward = reward
        self.info = info or {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observations[0], {}

    def step(self, action):
        self.time += 1
        observation = self.observations[self.time % len(self.observations)]
        return observation, self.reward, np.array([False]), False, self.info


class Arrivals:
    """A JAX environment that keeps a typed key, and draws from it and from the step's key."""

    observation_space = Discrete(1)
    action_space = Discrete(2)

    def reset(self, key):
        return {"key": key}, 0

    def step(self, key, state, action):
        assert key.dtype == jax.random.key(0).dtype
        next_key, cost_key = jax.random.split(state["key"])
        info = {"queue": {"cost": jax.random.poisson(cost_key, 2.0, (1,)), "name": "north"}}
        return {"key": next_key}, 0, jax.random.poisson(key, 3.0, (1,)), False, info


def evaluate_uniform(env, utility=None, episodes=4, horizon=5):
    return ox.evaluate(ox.Problem(env, utility, horizon=horizon), "uniform", episodes=episodes)


@pytest.mark.parametrize("convert", [np.array, list, jnp.array])
def test_reward_and_cost_of_shape_one_are_scalars(convert):
    env = Cycle(Discrete(1), [0], convert([2.0]), {"cost": convert([3.0])})
    assert evaluate_uniform(env, ox.Reward() - ox.Total("cost")).value == pytest.approx(-5)


def test_migration_flattens_stored_signals_of_shape_one():
    column = np.arange(3.0)[:, None]
    signals = {"cost": column, "position": np.ones((3, 2)), "action_mask": np.ones((3, 2))}
    record = Record("transition", {"reward": column, "signals": signals})
    migrate_tree(record, 1)
    expected = {"reward": [0, 1, 2], "signals": {"cost": [0, 1, 2], "position": [[1, 1]] * 3}}
    # Version 1 recorded neither of these.
    expected |= {"truncated": None, "log_probability": None}
    assert jax.tree.map(np.ndarray.tolist, record.fields) == expected


def test_nested_info_gives_dotted_signals():
    env = Cycle(Discrete(1), [0], info={"costs": {"fuel": 3.0, "label": "x"}})
    assert evaluate_uniform(env, ox.Total("costs.fuel")).value == pytest.approx(15)


def test_jax_environment_gets_default_keys_and_may_keep_one():
    # Five independent Poisson draws of each kind: mean 5 × (3 + 2), and the same variance.
    episodes = 2_000
    result = evaluate_uniform(Arrivals(), ox.Reward() + ox.Total("queue.cost"), episodes)
    standard_error = np.sqrt(25 / episodes)
    low, high = result.interval
    assert result.value == pytest.approx(25, abs=4 * standard_error)
    assert high - low == pytest.approx(2 * 1.96 * standard_error, rel=0.25)


def test_learn_saves_a_jax_environment_with_a_key_in_its_state(tmp_path):
    problem = ox.Problem(Arrivals(), horizon=5)
    result = ox.learn(problem, "reinforce", episodes=400, evaluate=False, out=tmp_path / "run")
    assert ox.load(tmp_path / "run").steps == result.steps == 2_000
    assert result.history["value"].mean() == pytest.approx(15, abs=1)


def test_problem_imports_the_module_of_an_id(tmp_path, monkeypatch):
    (tmp_path / "registers_lake.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Dry-v1', 'gymnasium.envs.toy_text:FrozenLakeEnv',"
        " kwargs={'is_slippery': False})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        problem = ox.Problem("registers_lake:Dry-v1", discount=0.5)
        assert ox.solve(problem).value == pytest.approx(0.5**5)
    finally:
        gymnasium.registry.pop("Dry-v1", None)
        sys.modules.pop("registers_lake", None)
    with pytest.raises(ox.InputError, match="No module named 'registers_nothing'"):
        ox.Problem("registers_nothing:Dry-v1")


def test_spec_keeps_the_time_limit_that_its_wrappers_read():
    env = wrappers.TimeAwareObservation(gymnasium.make("CartPole-v1"))
    assert evaluate_uniform(env.spec).value == evaluate_uniform(env).value == pytest.approx(5)


def test_spec_of_a_table_runs_its_wrappers():
    env = wrappers.RecordEpisodeStatistics(gymnasium.make("FrozenLake-v1"))
    expected = evaluate_uniform(env, ox.Total("episode.l"), episodes=20).value
    assert evaluate_uniform(env.spec, ox.Total("episode.l"), episodes=20).value == expected > 0


def test_minigrid_error_names_the_wrapper():
    pytest.importorskip("minigrid")
    with pytest.raises(ox.InputError, match="ImgObsWrapper"):
        ox.learn(ox.Problem("minigrid:MiniGrid-Empty-5x5-v0"), steps=10)


def make_box_cycle(values):
    return Cycle(Box(0, 1, (1,)), np.array(values, np.float32)[:, None])


def test_reward_needs_no_observation_bounds():
    assert evaluate_uniform(make_box_cycle([0, 5, 10, 15, 20])).value == pytest.approx(5)


def test_entropy_accepts_observations_that_overshoot_by_rounding():
    env = make_box_cycle([-1e-6, 0.25, 0.5, 0.75, 1 + 1e-6])
    assert evaluate_uniform(env, ox.Entropy(), 200).value == pytest.approx(np.log(5), abs=0.01)


@pytest.mark.parametrize(
    ("space", "observation"), [(Discrete(2), 0.5), (MultiDiscrete([2, 2]), np.array([1, 0.5]))]
)
def test_fractional_observation_of_a_finite_space_is_rejected(space, observation):
    with pytest.raises(ox.InputError, match="not in its observation_space"):
        evaluate_uniform(Cycle(space, [observation]))
