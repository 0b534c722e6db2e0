"""`Custom` policy architectures."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import occupax as ox
from occupax.policies.custom import Custom
from occupax.sampling.gymnasium import actor as host_actor


def compute_linear_logits(params, observation):
    return observation @ params["weight"] + params["bias"]


def make_zero_params():
    return {"weight": np.zeros((4, 2)), "bias": 0.0}


def test_learn_batches_and_closes_factory_environments(monkeypatch):
    calls = []
    open_env_ids = set()
    make_output_function = host_actor.make_host_output_function

    def make_counting_function(*args, **kwargs):
        return lambda *inputs: calls.append(1) or make_output_function(*args, **kwargs)(*inputs)

    monkeypatch.setattr(host_actor, "make_host_output_function", make_counting_function)

    class CloseTracker(gymnasium.Wrapper):
        def close(self):
            open_env_ids.remove(id(self))

    def make_env():
        open_env_ids.add(id(env := CloseTracker(gymnasium.make("CartPole-v1"))))
        return env

    result = ox.learn(
        ox.Problem(make_env),
        steps=8_000,
        policy=(compute_linear_logits, make_zero_params()),
        evaluate=False,
    )
    assert result.steps == 8_000
    assert len(calls) < 8_000 / 6
    assert not open_env_ids
    assert ox.evaluate(ox.Problem("CartPole-v1"), result, episodes=40).value > 60  # From 20.


class ImageClassificationEnv:
    """A one-step JAX environment: classify which half of a noisy image is bright."""

    observation_space = gymnasium.spaces.Box(0, 255, (1, 6, 6), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, key):
        first_key, second_key = jax.random.split(key)
        side = jax.random.randint(first_key, (), 0, 2)
        image = jax.random.randint(second_key, (1, 6, 6), 0, 99) + 150 * (
            jnp.arange(6) // 3 == side
        )
        return side, image.astype(jnp.uint8)

    def step(self, key, side, action):
        return side, jnp.zeros((1, 6, 6), jnp.uint8), action == side, True, {}


def test_custom_equinox_convolution_learns_and_loads(tmp_path):
    nn = pytest.importorskip("equinox").nn
    first_key, second_key = jax.random.split(jax.random.key(0))
    layers = [lambda image: image / 255, nn.Conv2d(1, 2, 3, key=first_key), jnp.tanh, jnp.ravel]
    layers = [layer if isinstance(layer, nn.Conv2d) else nn.Lambda(layer) for layer in layers]
    architecture = Custom(nn.Sequential([*layers, nn.Linear(32, 2, key=second_key)]))
    problem = ox.Problem(ImageClassificationEnv(), discount=0.5)
    result = ox.learn(problem, "linear-pg", episodes=600, policy=architecture)
    assert result.value > 0.9

    image = np.asarray(ImageClassificationEnv().reset(first_key)[1])
    trained = jax.nn.softmax(architecture.tree(result.policy.params)(image))
    result.save(tmp_path / "run")
    loaded = ox.load(tmp_path / "run", policy=architecture).policy
    np.testing.assert_allclose(loaded.probabilities(image), trained, atol=1e-6)
    with pytest.raises(ox.InputError, match="needs your own code"):
        ox.load(tmp_path / "run").policy.act(image)
    with pytest.raises(ox.InputError, match="another policy's"):
        ox.load(
            tmp_path / "run", policy=Custom(compute_linear_logits, make_zero_params())
        ).policy.act(image)


def test_custom_function_reads_time_and_returns_gaussian():
    architecture = Custom(lambda gain, observation, time: (gain * (2 * time - 1), -9.0), 9.0)
    problem = ox.Problem(gymnasium.make("MountainCarContinuous-v0"), horizon=2)
    actor = ox.evaluate(problem, architecture, episodes=2).policy.episode(0)
    assert [actor.act(np.zeros(2))[0] for _ in range(2)] == [-1, 1]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (compute_linear_logits, "no floating-point arrays"),
        ((compute_linear_logits, {"weight": np.zeros((4, 3)), "bias": 0.0}), "array of 2 numbers"),
        (
            (compute_linear_logits, {"weight": np.zeros((5, 2)), "bias": 0.0}),
            r"observation, of shape \(4,\)",
        ),
    ],
)
def test_learn_rejects_invalid_custom_policy(policy, message):
    with pytest.raises(ox.InputError, match=message):
        ox.learn(ox.Problem(gymnasium.make("CartPole-v1")), policy=policy)
