"""Vector and subprocess environments give the same results as single environments."""

import multiprocessing
import subprocess
import sys
import textwrap
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox
from occupax.core.request import Request
from occupax.policies.base import PolicySpec
from occupax.policies.conversion import Uniform
from occupax.sampling.factory import open_sampler

MODES = list(AutoresetMode)


class Counter(gymnasium.Env):
    """Counts up from `first`, and ends after `length` steps. Only one action is ever allowed."""

    observation_space = Discrete(30)
    action_space = Discrete(2)

    def __init__(self, first, length, terminates=True):
        self.first = first
        self.last = first + length
        self.terminates = terminates
        self.metadata = {}
        self.step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.first
        return self.state, {"action_mask": np.arange(2) == self.state % 2}

    def step(self, action):
        assert action == self.state % 2
        assert self.state < self.last
        self.state = self.state + 1
        self.step_count = self.step_count + 1
        is_last = self.state == self.last
        info = {"action_mask": np.arange(2) == self.state % 2} | ({"cost": 7.0} if is_last else {})
        return (
            self.state,
            float(self.state),
            is_last and self.terminates,
            is_last and not self.terminates,
            info,
        )


class SyncVectorEnvSubclass(SyncVectorEnv):
    """A subclass, which the sampler must step as a batch."""


VARIANTS = ["plain", "subclass", "wrapped"]


def make_vector_env(mode, lengths=(3, 4), variant="plain", terminates=True):
    factories = [partial(Counter, 10 * i, length, terminates) for i, length in enumerate(lengths)]
    env = (SyncVectorEnvSubclass if variant == "subclass" else SyncVectorEnv)(
        factories, autoreset_mode=mode
    )
    return VectorWrapper(env) if variant == "wrapped" else env


def test_integer_info_does_not_round_other_sub_environments():
    def make_cost_env(cost):
        env = Counter(0, 1)
        env.step = lambda action: (1, 0.0, True, False, {"cost": cost})
        return env

    env = SyncVectorEnvSubclass([partial(make_cost_env, 0), partial(make_cost_env, 0.5)])
    result = ox.evaluate(ox.Problem(env, ox.Total("cost")), "uniform", episodes=40)
    assert result.value == pytest.approx(0.25)


def count_env_steps(env):
    return sum(sub_env.step_count for sub_env in env.unwrapped.envs)


def make_uniform_policy(sampler, problem):
    spec = PolicySpec(Uniform(), sampler.env_spaces, problem.criterion)
    return spec, spec.architecture.init(spec, 0, None)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("mode", MODES)
def test_vector_occupancy_matches_single_environments(mode, variant):
    def evaluate_uniform(env):
        problem = ox.Problem(env, ox.Total("cost"), discount=0.5)
        return ox.evaluate(problem, "uniform", episodes=40)

    vector_result = evaluate_uniform(make_vector_env(mode, variant=variant))
    single_envs = [Counter(0, 3), Counter(10, 4)]
    np.testing.assert_allclose(
        vector_result.occupancy,
        np.mean([evaluate_uniform(env).occupancy for env in single_envs], axis=0),
        atol=1e-6,
    )
    assert vector_result.value == pytest.approx(7 * (0.5**2 + 0.5**3) / 2)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    mode=st.sampled_from(MODES),
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    variant=st.sampled_from(VARIANTS),
    terminates=st.booleans(),
    after_end=st.sampled_from(["stay", "restart"]),
    max_length=st.integers(1, 9),
    requests=st.lists(st.tuples(st.booleans(), st.integers(1, 12), st.integers(1, 40)), max_size=5),
)
def test_collect_rollouts_records_only_valid_transitions(
    mode, lengths, variant, terminates, after_end, max_length, requests
):
    env = make_vector_env(mode, lengths, variant, terminates)
    problem = ox.Problem(env, after_end=after_end)
    sampler = open_sampler(problem)
    spec, params = make_uniform_policy(sampler, problem)
    sampler_state = sampler.init_state(0)
    for is_episodic, size, budget in requests:
        request = Request(params, *((size, None) if is_episodic else (None, size)), max_length)
        budget = max(budget, sampler.min_step_count)
        previous_step_count = count_env_steps(env)
        sampler_state, trajectory = sampler.collect_rollouts(
            sampler_state, spec, request, remaining_steps=budget
        )
        steps = trajectory.steps
        step_count = count_env_steps(env) - previous_step_count
        assert (
            trajectory.budget_step_count == step_count
            or budget == trajectory.budget_step_count < step_count + sampler.min_step_count
        )
        assert step_count <= trajectory.budget_step_count <= budget
        assert 0 < trajectory.step_count <= (budget if is_episodic else min(size, budget))
        assert (
            not is_episodic
            or trajectory.budget_step_count == budget
            or trajectory.finished_count == size
        )
        np.testing.assert_array_equal(steps.next_observation, steps.observation + 1)
        np.testing.assert_array_equal(steps.reward, steps.next_observation)
        np.testing.assert_array_equal(steps.next_mask.argmax(1), steps.next_observation % 2)
        episode_length = np.array(lengths)[steps.observation // 10]
        np.testing.assert_array_equal(steps.observation % 10, steps.time % episode_length)
        is_done = steps.next_observation % 10 == episode_length
        np.testing.assert_array_equal(steps.terminated, is_done & terminates)
        np.testing.assert_array_equal(steps.signals.get("cost", 0), 7 * is_done)
        assert (np.diff(steps.time)[~trajectory.is_last[:-1]] == 1).all()
        restarts = terminates and after_end == "restart"
        finished = (is_done & (not restarts)) | (steps.time + 1 == max_length)
        np.testing.assert_array_equal(
            np.flatnonzero(finished), trajectory.episode_ends[: trajectory.finished_count]
        )


@pytest.mark.parametrize("variant", ["plain", "wrapped"])
def test_idle_sub_environments_stay_within_step_budget(variant):
    env = make_vector_env(AutoresetMode.NEXT_STEP, (3, 4, 6), variant)
    result = ox.learn(ox.Problem(env, discount=0.5), ox.NVRPG(), steps=100, evaluate=False)
    assert result.steps == 100
    assert 100 - 3 < count_env_steps(env) <= 100


@pytest.mark.parametrize("vectorization_mode", ["sync", "vector_entry_point"])
def test_sub_environment_seeds_are_distinct_and_reproducible(vectorization_mode):
    problem = ox.Problem(partial(gymnasium.make_vec, "CartPole-v1", 4, vectorization_mode))

    def sample_trajectory(seed):
        with closing(open_sampler(problem)) as sampler:
            spec, params = make_uniform_policy(sampler, problem)
            state = sampler.init_state(seed)
            return sampler.collect_rollouts(state, spec, Request(params, 10))[1]

    first = sample_trajectory(0)
    repeated = sample_trajectory(0)
    other = sample_trajectory(1)
    np.testing.assert_array_equal(first.steps.observation, repeated.steps.observation)
    starts = np.concatenate(
        [trajectory.steps.observation[trajectory.episode_starts] for trajectory in (first, other)]
    )
    assert len(np.unique(starts, axis=0)) == 20
    assert np.abs(starts).max() <= 0.05
    assert first.steps.terminated[first.episode_ends].all()


def test_learn_improves_policy_in_vector_environment():
    env = gymnasium.make_vec("FrozenLake-v1", 4, "sync", is_slippery=False)
    result = ox.learn(ox.Problem(env, ox.Entropy(), discount=0.9), "linear-pg", episodes=1_500)
    model_problem = ox.Problem(
        gymnasium.make("FrozenLake-v1", is_slippery=False), ox.Entropy(), discount=0.9
    )
    exact = ox.evaluate(model_problem, result.policy).value
    assert result.interval[0] < exact < result.interval[1]
    assert exact > ox.evaluate(model_problem, "uniform").value + 0.3
    assert result.episodes == 1_500


def test_open_sampler_rejects_next_step_mode_without_shared_memory():
    def make_env():
        return AsyncVectorEnv([partial(gymnasium.make, "CartPole-v1")], shared_memory=False)

    with pytest.raises(ox.InputError, match="shared_memory=True"):
        open_sampler(ox.Problem(make_env))
    assert not multiprocessing.active_children()


def test_async_workers_start_after_jax_without_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
        import multiprocessing, gymnasium, jax, occupax as ox

        class Counter(gymnasium.Env):
            observation_space, action_space = (gymnasium.spaces.Discrete(n) for n in (5, 2))

            def __init__(self, length):
                self.length = length

            def action_mask(self, state):
                return [False, True]

            def reset(self, seed=None, options=None):
                self.at = 0
                return 0, {}

            def step(self, action):
                assert action == 1
                self.at += 1
                return self.at, 1.0, self.at == self.length, False, {}

        jax.numpy.ones(3).sum().block_until_ready()
        for mode in gymnasium.vector.AutoresetMode:
            makers = [lambda: Counter(3), lambda: Counter(4)]
            make = lambda: gymnasium.vector.AsyncVectorEnv(makers, autoreset_mode=mode)
            print(round(ox.evaluate(ox.Problem(make, horizon=9), "uniform", episodes=40).value, 4))
        print(multiprocessing.active_children(), multiprocessing.get_start_method(allow_none=True))
        """)
    )
    process = subprocess.run(
        [sys.executable, "-W", "error", script], capture_output=True, text=True, timeout=300
    )
    assert (process.stderr, process.stdout.split()) == ("", ["3.5", "3.5", "3.5", "[]", "None"])
