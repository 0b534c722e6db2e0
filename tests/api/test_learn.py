import subprocess
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from occupax._support.xla_fusion import fuse_call


class StepCounter(gymnasium.Wrapper):
    step_count = 0

    def step(self, action):
        self.step_count += 1
        return super().step(action)


def make_lake_with_spaces(**spaces):
    env = StepCounter(gymnasium.make("FrozenLake-v1"))
    for name, space in spaces.items():
        setattr(env, name, space)
    return env


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ox.Problem("FrozenLake8x9-v1"), "Did you mean.*FrozenLake8x8"),
        (lambda: ox.Problem(7), "not an environment"),
        (lambda: ox.Problem("CartPole-v1", discount=1.5), "discount must be"),
        (lambda: ox.Problem("CartPole-v1", discount=float("nan")), "discount must be"),
        (lambda: ox.Problem("Taxi", discount=1), "Give a horizon"),
        (lambda: ox.Problem("CartPole-v1", horizon=2.5), "whole number"),
        (lambda: ox.Problem("CartPole-v1", after_end="stya"), "Did you mean 'stay'"),
        (lambda: ox.Problem("CartPole-v1", ox.Entropy), "brackets"),
        (lambda: ox.Problem("CartPole-v1", constraints=[0 <= ox.Reward() <= 1]), "two constraints"),
        (lambda: ox.learn("CartPole-v1"), "Problem"),
        (lambda: ox.learn(ox.Problem("CartPole-v1"), "nvprg"), "Did you mean 'nvrpg'"),
        (lambda: ox.learn(ox.Problem("CartPole-v1"), episodes=0), "episodes must be"),
        (lambda: ox.learn(ox.Problem("CartPole-v1"), ox.NVRPG(step_size=-1)), "step_size must be"),
        (lambda: ox.learn(ox.Problem("CartPole-v1"), policy="table"), "policy='network'"),
        (lambda: ox.learn(ox.Problem("CartPole-v1", jnp.sum)), "cannot be listed"),
        (lambda: ox.learn(ox.Problem("Taxi", average=True), "nvrpg"), "Use algorithm 'auto'"),
        (
            lambda: ox.learn(ox.Problem("Taxi", ox.Entropy(), after_end="stop")),
            "'stay' or 'restart'",
        ),
    ],
)
def test_invalid_argument_raises_input_error(call, message):
    with pytest.raises(ox.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("spaces", "utility", "message"),
    [
        ({"observation_space": gymnasium.spaces.Text(5)}, ox.Reward(), "Text.*not supported"),
        ({}, lambda z: jnp.argmax(z) * 1.0, "no gradient"),
        ({}, lambda z: jnp.round(z).sum(), "no gradient"),
        ({}, lambda z: np.linalg.norm(z), "NumPy"),
        ({}, lambda z: jnp.log(0 * z).sum(), "NaN or infinite"),
        ({}, lambda z: -(z * jnp.log(z)).sum(), r"log\(0\)"),
        ({}, lambda z: z.sum(axis=0), "one number"),
    ],
)
def test_learn_rejects_an_unsupported_problem_before_any_step(spaces, utility, message):
    env = make_lake_with_spaces(**spaces)
    with pytest.raises(ox.InputError, match=message):
        ox.learn(ox.Problem(env, utility), "nvrpg")
    assert env.step_count == 0


@pytest.mark.parametrize("algorithm", ["nvrpg", "auto"])
@pytest.mark.parametrize("name", ["FrozenLake-v1", "CartPole-v1"])
def test_learn_respects_the_budget_and_counts_every_step(name, algorithm):
    env = StepCounter(gymnasium.make(name))
    for steps in (1, 777):
        env.step_count = 0
        result = ox.learn(ox.Problem(env), algorithm, steps=steps, evaluate=False)
        assert (env.step_count, result.steps, result.value) == (steps, steps, None)
    env.step_count = 0
    result = ox.learn(ox.Problem(env), algorithm, episodes=23)
    assert result.episodes == 23
    assert env.step_count == result.steps + result.scoring_steps


@pytest.mark.parametrize(
    ("env", "algorithm"), [("FrozenLake-v1", "nvrpg"), ("CartPole-v1", "auto")]
)
def test_learn_does_not_recompile_for_another_seed_step_size_or_budget(env, algorithm):
    def run_learn(size, **keywords):
        settings = ox.NVRPG(step_size=size) if algorithm == "nvrpg" else ox.NaturalPG(kl=size)
        return ox.learn(ox.Problem(env), settings, evaluate=False, **keywords)

    run_learn(0.01, episodes=30)
    compilations = []

    def record_compilation(event, seconds, **_):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        run_learn(0.02, episodes=45, seed=1)
        run_learn(1, steps=900, seed=2)
        assert not compilations
        jax.jit(lambda x: x + 1)(1)
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


def test_learn_retraces_a_utility_for_each_problem():
    def utility(occupancy):
        return occupancy[:, expected_action].sum()

    for expected_action in (0, 3):
        result = ox.learn(ox.Problem("FrozenLake-v1", utility, discount=0.9), episodes=100)
        assert result.policy.probabilities(0).argmax() == expected_action


_PROGRAM = """
import jax
before = dict(jax.config.values)
import occupax as ox
for env, algorithm in [("FrozenLake-v1", "nvrpg"), ("CartPole-v1", "auto")]:
    print(repr(ox.learn(ox.Problem(env), algorithm, episodes=40, seed=5).value))
assert all(jax.config.values[name] == value for name, value in before.items())
"""


def test_learn_is_deterministic_across_processes_and_supports_x64(monkeypatch):
    def run_in_subprocess(x64):
        monkeypatch.setenv("JAX_ENABLE_X64", x64)
        command = [sys.executable, "-W", "error", "-c", _PROGRAM]
        return list(map(float, subprocess.check_output(command, text=True).split()))

    assert np.isfinite(run_in_subprocess("1")).all()
    cases = [("FrozenLake-v1", "nvrpg"), ("CartPole-v1", "auto")]
    with jax.enable_x64(False):
        assert run_in_subprocess("0") == [
            ox.learn(ox.Problem(env), algorithm, episodes=40, seed=5).value
            for env, algorithm in cases
        ]


@pytest.mark.parametrize(
    "body",
    [
        lambda x, m: jax.lax.cond(x[0] > 0, lambda: jnp.sin(x), lambda: jnp.ones(3)),
        lambda x, m: x + 1,  # The matrix goes unused.
        lambda x, m: x + jnp.tanh(m[0] * x[0] @ m)[:3],
        lambda x, m: x + ((m * x[0]) @ m)[0, :3],
        lambda x, m: x + (m * x[0]).sum(),
        lambda x, m: jnp.sort(x).at[1].add(1),
    ],
)
@pytest.mark.parametrize("size", [63, 200])
def test_fuse_call_matches_the_unfused_loop(body, size):
    def run_loop(x, matrix, empty):
        return jax.lax.fori_loop(0, 4, lambda _, x: body(x, matrix) + empty.sum(), x)

    arguments = np.ones(3), np.full((size, size), 1e-4), np.zeros(0)
    actual = jax.jit(lambda *inputs: fuse_call(run_loop, *inputs))(*arguments)
    np.testing.assert_allclose(actual, jax.jit(run_loop)(*arguments), rtol=1e-3)
