"""`resume` rejects a problem that is not the run's, and accepts one that only looks different."""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

import occupax as ox
from tests.serialization.saved.cases import Corridor, JaxWalk, UnseededWalk, make_machine
from tests.support.problems import assert_results_equal, make_lake_problem

MAP = ["SFFF", "FHFH", "FFFH", "HFFG"]
# The new hole is in a corner that a short rollout is unlikely to reach.
OTHER_MAP = ["SFFF", "FHFH", "FFFH", "HHFG"]


@ox.pytree
class FixedPolicy(ox.Algorithm):
    """Samples and learns nothing, so that little is compiled."""

    name = "fixed-policy"
    on_host = True

    def init(self, task, params, key):
        return params

    def request(self, task, state):
        return ox.Request(state, steps=20)

    def step(self, task, state, trajectory):
        return state


def save_run(problem, *, finished=True, **arguments):
    callback = None if finished else lambda result: True
    return ox.learn(
        problem, FixedPolicy(), steps=200, out="run", evaluate=False, callback=callback, **arguments
    )


def assert_rejected(problem, difference, **arguments):
    """With the saved budget and with a larger one, and without a change to the saved run."""
    before = ox.load("run").summary()
    for steps in (None, 400):
        with pytest.raises(ox.InputError, match=f"differs is the {difference}"):
            ox.resume("run", problem, steps=steps, **arguments)
    assert ox.load("run").summary() == before


def assert_accepted(problem, **arguments):
    assert ox.resume("run", problem, **arguments).steps == 200
    assert ox.resume("run", problem, steps=400, **arguments).steps == 400


def test_resume_rejects_another_environment_for_a_finished_run():
    save_run(make_lake_problem())
    assert_rejected(ox.Problem("CartPole-v1"), "problem")
    assert_rejected(make_lake_problem(ox.Reward()), "problem")
    assert_rejected(make_lake_problem(after_end="restart"), "problem")
    assert_rejected(make_lake_problem(constraints=[ox.Total("reward") >= 0.01]), "constraints")
    assert_accepted(make_lake_problem())


def test_resume_rejects_another_problem_for_a_solution():
    ox.solve(make_machine()).save("run")
    for problem in (make_machine(discount=0.5), make_machine(max_spend=3)):
        with pytest.raises(ox.InputError, match="not the problem"):
            ox.resume("run", problem)


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    "make_env",
    [
        lambda rows: gymnasium.make("FrozenLake-v1", desc=rows).spec,
        lambda rows: gymnasium.make("FrozenLake-v1", desc=rows),
        lambda rows: FrozenLakeEnv(desc=rows),
    ],
    ids=["spec", "instance", "bare instance"],
)
def test_resume_rejects_another_map(make_env, finished):
    def make_problem(rows):
        return ox.Problem(make_env(rows), ox.Entropy(), discount=0.9)

    save_run(make_problem(MAP), finished=finished)
    assert_rejected(make_problem(OTHER_MAP), "model")
    assert_accepted(make_problem(MAP))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_resume_compares_user_functions_by_their_values(scale):
    save_run(make_machine(lambda occupancy: -scale * jnp.sum(occupancy**2)))
    assert_rejected(make_machine(lambda occupancy: scale * jnp.sum(occupancy**2)), "utility")
    # Another jaxpr with the same values, as after a JAX upgrade.
    assert_accepted(make_machine(lambda x: -scale * jnp.vdot(x, x)))


def test_resume_rejects_other_features_in_a_constraint():
    def make_problem(state):
        visits = ox.Utility(jnp.sum, features=lambda step: step.observation == state)
        return make_lake_problem(constraints=[visits <= 5])

    save_run(make_problem(13))
    assert_rejected(make_problem(14), "utility")


def test_resume_rejects_other_utility_data_of_a_small_scale():
    save_run(make_machine(ox.Design(1e-9 * np.eye(3), prior=1e-21)))
    assert_rejected(make_machine(ox.Design(3e-9 * np.eye(3), prior=1e-21)), "utility")
    assert_accepted(make_machine(ox.Design((1e-9 * np.eye(3)).tolist(), prior=1e-21)))


def test_resume_rejects_another_policy_function_but_not_other_initial_params():
    def make_policy(sign, initial_value):
        return ox.Custom(lambda params, state: sign * params[state], np.full((3, 2), initial_value))

    save_run(make_machine(), finished=False, policy=make_policy(1, 0.0))
    assert_rejected(make_machine(), "policy", policy=make_policy(-1, 0.0))
    assert ox.resume("run", make_machine(), policy=make_policy(1, 0.5)).steps == 200


def test_resume_rejects_other_dynamics_in_a_jax_environment():
    save_run(ox.Problem(JaxWalk(0.1), discount=0.8))
    assert_rejected(ox.Problem(JaxWalk(0.11), discount=0.8), "environment")
    assert_accepted(ox.Problem(JaxWalk(0.1), discount=0.8))


class LogisticMap(JaxWalk):
    """Chaotic: a rounding error doubles at about every step."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, get_next_state):
        self.get_next_state = get_next_state

    def reset(self, key):
        state = jax.random.uniform(key, (1,))
        return state, state

    def step(self, key, state, action):
        state = self.get_next_state(state)
        return state, state, state[0] * action, jnp.bool(False), {}


def test_resume_accepts_rounding_differences_in_a_chaotic_jax_environment():
    def make_problem(get_next_state):
        return ox.Problem(LogisticMap(get_next_state), horizon=5)

    save_run(make_problem(lambda x: 3.9 * x * (1 - x)), policy="linear")
    assert_rejected(make_problem(lambda x: 3.89 * x * (1 - x)), "environment")
    assert ox.resume("run", make_problem(lambda x: 3.9 * x - 3.9 * x * x)).steps == 200


class TollCorridor(Corridor):
    def __init__(self, get_toll):
        self.get_toll = get_toll

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - self.get_toll() * action, *rest


def make_toll_problem(get_toll, env_count=None):
    def make_env():
        if env_count:
            return gymnasium.vector.SyncVectorEnv([lambda: TollCorridor(get_toll)] * env_count)
        return TollCorridor(get_toll)

    return ox.Problem(make_env, discount=0.8)


@pytest.mark.parametrize("env_count", [None, 2])
def test_resume_rejects_other_dynamics_in_a_python_environment(env_count):
    save_run(make_toll_problem(lambda: 0.1, env_count))
    assert_rejected(make_toll_problem(lambda: 0.2, env_count), "environment")
    assert_accepted(make_toll_problem(lambda: 0.1, env_count))


def test_learn_gives_the_same_result_with_an_output_directory():
    problem = make_toll_problem(lambda: 0.1)
    expected = ox.learn(problem, FixedPolicy(), steps=200, evaluate=False)
    assert_results_equal(save_run(problem), expected)


def test_resume_accepts_an_environment_whose_seed_does_not_fix_a_rare_event():
    save_run(make_toll_problem(lambda: 0.0))
    # The toll is charged in the first two replays alike, and then no longer.
    step_index = itertools.count()
    assert_accepted(make_toll_problem(lambda: float(next(step_index) < 400)))


def test_resume_accepts_other_outcomes_after_the_random_stream_changed(monkeypatch):
    save_run(make_toll_problem(lambda: 0.1))
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: np.random.Generator(np.random.MT19937(seed))
    )
    assert_accepted(make_toll_problem(lambda: 0.1))


def test_resume_checks_the_demonstrations_on_an_unseeded_environment():
    def make_problem(position):
        episode = ox.Episode(np.linspace(position, position + 1, 5)[:, None])
        return ox.Problem(UnseededWalk, ox.Imitation([episode]), horizon=5)

    save_run(make_problem(0.0), policy="linear")
    assert_rejected(make_problem(2.0), "utility")
    assert_accepted(make_problem(0.0))


def test_resume_continues_after_a_callback_whatever_the_status_text(monkeypatch):
    monkeypatch.setattr("occupax.api.learn.STOPPED_BY_CALLBACK", "reworded since")
    assert save_run(make_machine(), finished=False).steps < 200
    monkeypatch.setattr("occupax.api.learn.STOPPED_BY_CALLBACK", "stopped by a callback")
    assert ox.resume("run", make_machine()).steps == 200
