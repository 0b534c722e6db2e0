import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv

import occupax as ox


def make_lake():
    return gymnasium.make("FrozenLake-v1")


class Tolled(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 0.1 * (observation == 4), *rest


class Windy(gymnasium.Wrapper):
    """Produces only outcomes that P lists for some action, but with other probabilities."""

    def step(self, action):
        return self.env.step(0 if self.np_random.random() < 0.5 else action)


class Negated(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """On the 8 × 8 lake, a random walk is unlikely to reach the one reward that this changes."""

    def __init__(self, env):
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, -10 * reward, *rest


class NegatedLake(FrozenLakeEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, -10 * reward, *rest


class Masker(gymnasium.Wrapper):
    def action_masks(self):
        return [True, True, True, self.unwrapped.s != 14]


class TableExposingEnv(gymnasium.Env):
    """Exposes the unwrapped environment's P, but steps the wrapped `inner`."""

    def __init__(self, inner):
        self.inner = inner
        self.P = inner.unwrapped.P
        self.observation_space = inner.observation_space
        self.action_space = inner.action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)


def make_patched_lake():
    env = FrozenLakeEnv(map_name="8x8")
    env.step = lambda action: FrozenLakeEnv.step(env, action if env.s != 62 else 0)
    return env


def make_negated_spec():
    return Negated(gymnasium.make("FrozenLake8x8-v1")).spec


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle passenger"),
        (lambda: wrappers.TransformReward(make_lake(), lambda r: 2 * r), "TransformReward"),
        (
            lambda: wrappers.TransformObservation(make_lake(), lambda s: 15 - s, None),
            "TransformObs",
        ),
        (lambda: Tolled(make_lake()), "wrapper Tolled"),
        (lambda: Windy(make_lake()), "wrapper Windy"),
        (lambda: TableExposingEnv(Tolled(make_lake())), "reward -0.1"),
        (lambda: TableExposingEnv(Windy(make_lake())), "where P gives that a probability"),
        (
            lambda: TableExposingEnv(wrappers.TransformReward(make_lake(), lambda r: r + 1e-9)),
            "reward 1e-09",
        ),
        (lambda: Negated(gymnasium.make("FrozenLake8x8-v1")), "wrapper Negated"),
        (lambda: NegatedLake(map_name="8x8"), r"NegatedLake\.step"),
        (make_patched_lake, "step assigned to this FrozenLakeEnv"),
        (lambda: Masker(make_lake()), "lists every action"),
        (make_negated_spec, "wrapper Negated"),
        (lambda: gymnasium.make("CartPole-v1"), "no transition table"),
    ],
)
def test_solve_rejects_table_that_disagrees_with_step(make_env, message):
    with pytest.raises(ox.InputError, match=message):
        ox.solve(ox.Problem(make_env()))


def test_evaluate_samples_when_table_disagrees_with_step():
    plain = ox.evaluate(ox.Problem(make_lake()), "uniform")
    tolled = ox.evaluate(ox.Problem(Tolled(make_lake())), "uniform")
    expected = plain.value - 0.1 * plain.occupancy[4].sum() / 0.99
    low, high = tolled.interval
    assert abs(tolled.value - expected) < high - low < 0.02


def test_from_gymnasium_accepts_transparent_wrapper():
    model = ox.TabularMDP.from_gymnasium(gymnasium.Wrapper(make_lake()))
    np.testing.assert_array_equal(
        model.probability, ox.TabularMDP.from_gymnasium(make_lake()).probability
    )


def test_learn_evaluates_an_unknown_wrapper_by_samples():
    policy = ox.solve(ox.Problem("FrozenLake8x8-v1")).policy
    problem = ox.Problem(Negated(gymnasium.make("FrozenLake8x8-v1", max_episode_steps=-1)))
    low, high = ox.evaluate(problem, policy).interval
    assert low < -10 * 0.41464 < high < 0
    result = ox.learn(problem, steps=500)
    assert result.interval is not None
    assert result.value <= 0


def test_solve_trusts_a_subclass_that_only_edits_the_table():
    class DoubledLake(FrozenLakeEnv):
        def __init__(self):
            super().__init__()
            for row in self.P.values():
                for action, outcomes in row.items():
                    row[action] = [(p, s, 2 * r, done) for p, s, r, done in outcomes]

    expected = ox.solve(ox.Problem(make_lake())).value
    assert ox.solve(ox.Problem(DoubledLake())).value == pytest.approx(2 * expected)
    assert ox.solve(ox.Problem(TableExposingEnv(make_lake()))).value == pytest.approx(expected)
