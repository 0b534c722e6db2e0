"""User functions compile once, and recompile whenever their jaxpr changes."""

import pickle

import cloudpickle
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from occupax._support.tracing import TracedFunction

ZEROS = np.zeros(3)


def trace_function(function):
    return TracedFunction("It", function, ZEROS, needs_gradient=True)


def make_custom_jvp(derivative):
    identity = jax.custom_jvp(lambda z: z)
    identity.defjvp(lambda primals, tangents: (primals[0], derivative * tangents[0]))
    return identity


def make_loop(rate):
    return lambda z: jax.lax.fori_loop(0, 3, lambda _, z: z * rate, z)


@pytest.mark.parametrize(
    "make_function",
    [
        lambda w: lambda z: z * w,
        lambda w: lambda z: z * (1 + w * 1e-12),
        lambda w: lambda z: z.sum() * np.where(np.arange(5_000) == 2_500, w, 0),
        lambda w: lambda z: z ** int(w),
        lambda w: lambda z: jnp.exp(z) - z if w == 1 else z - jnp.exp(z),
        lambda w: jax.jit(lambda z: z * np.full(3, w)),
        lambda w: lambda z: z * jax.random.uniform(jax.random.key(int(w))),
        make_custom_jvp,
        make_loop,
    ],
)
def test_traced_functions_are_equal_only_if_jaxprs_match(make_function):
    assert (
        trace_function(make_function(1.0))
        == trace_function(make_function(1.0))
        != trace_function(make_function(2.0))
    )


def test_traced_function_with_host_callback_is_never_equal():
    def call_numpy(z):
        return jax.pure_callback(np.sin, z, z)

    assert trace_function(call_numpy) != trace_function(call_numpy)


def test_traced_function_pickles_and_copies_constants_in_both_precisions():
    weights = np.full(3, 0.1)
    traced = trace_function(lambda z: z @ weights)
    assert pickle.loads(cloudpickle.dumps(traced)) == traced
    weights[:] = 5
    assert traced(np.eye(3)[0]) == pytest.approx(0.1)
    with jax.enable_x64(True):
        assert traced(np.eye(3)[0]) == 0.1


class BanditEnv:
    """A one-step JAX environment that rewards the second action."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, settings):
        self.settings = settings

    def reset(self, key):
        return 0, 0

    def step(self, key, state, action):
        return state + 0.5, 0, self.settings["pay"] * action, True, {}


def test_runs_recompile_only_when_a_closure_changes(caplog):
    settings = {"pay": 1.0, "feature": 1.0, "weight": 1.0, "logit": 50.0}
    utility = ox.Utility(
        lambda z: settings["weight"] * z, lambda step: settings["feature"] * step.reward
    )
    problem = ox.Problem(BanditEnv(settings), utility, discount=0.5)
    policy = ox.Custom(
        lambda params, observation: params + jnp.array([0, settings["logit"]]), np.zeros(2)
    )

    def evaluate_policy():
        return ox.evaluate(problem, policy, episodes=20).value

    def learn_values():
        return ox.learn(problem, "nvrpg", episodes=8, policy=policy, evaluate=False).history[
            "value"
        ]

    assert evaluate_policy() == learn_values()[-1] == pytest.approx(1)
    with jax.log_compiles():
        assert evaluate_policy() == learn_values()[-1]
    assert "Compiling" not in caplog.text
    for name, expected in (("pay", 2), ("feature", 4), ("weight", 8)):
        settings[name] = 2.0
        assert evaluate_policy() == pytest.approx(expected)
    settings["logit"] = -50.0
    assert evaluate_policy() == learn_values()[-1] == 0


def test_exact_evaluation_retraces_a_changed_utility():
    weight = np.ones(())
    problem = ox.Problem("FrozenLake-v1", lambda visits: weight * visits.sum(), discount=0.9)
    assert ox.evaluate(problem, "uniform").value == pytest.approx(10)
    weight += 1
    assert ox.evaluate(problem, "uniform").value == pytest.approx(20)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reset", 0, r"must return \(state, observation\)"),
        ("step", (0, 0, 1.0, False, None), "info must be a dict"),
        ("step", (0, 0.5, 1.0, False, {}), "which is not in"),
        ("step", (0, 0, 1.0, False), "expected 5, got 4"),
        ("step", (0, ZEROS, 1.0, False, {}), "one observation of its space"),
        ("step", (0, 0, 1.0, ZEROS, {}), "one end flag"),
        ("step", (0, 7, 1.0, False, {}), "observation 7, which is not in"),
        ("step", (0, 0, np.nan, False, {}), "NaN or infinity in its reward"),
    ],
)
def test_evaluate_rejects_invalid_jax_environment(method, result, message):
    env = BanditEnv({"pay": 1})
    setattr(env, method, lambda *_: result)
    with pytest.raises(ox.InputError, match=message):
        ox.evaluate(ox.Problem(env, horizon=2), "uniform", episodes=2)


def test_evaluate_recomputes_changed_group_function():
    groups = [1]
    problem = ox.Problem("FrozenLake-v1", ox.Entropy(groups=lambda state: state % groups[0]))
    assert ox.evaluate(problem, "uniform").value == pytest.approx(0)
    groups[0] = 16
    assert ox.evaluate(problem, "uniform").value > 1
