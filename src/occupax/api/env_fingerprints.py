"""What identifies an environment: its table, its arguments, or short rollouts from fixed seeds."""

import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax.core.env_spaces import EnvSpaces
from occupax.envs.adapters.user_env import TracedEnvironment
from occupax.envs.gymnasium.vector import EnvListAdapter
from occupax.envs.jax.protocol import TabularEnvironment
from occupax.envs.signals import extract_signals
from occupax.problem import Problem
from occupax.pytrees import Array, PyTree, get_namespace
from occupax.sampling.base import Sampler
from occupax.sampling.gymnasium.sampler import GymnasiumSampler
from occupax.sampling.jax.state import encode_observation
from occupax.serialization.fingerprints import (
    PERTURBATION,
    are_fingerprints_close,
    compare_entries,
    compute_data_digest,
    project_values,
)

_ROLLOUT_LENGTH = 25
_JAX_ROLLOUT_COUNT = 64
_MAX_PYTHON_ROLLOUTS = 10
_MAX_PYTHON_STEPS = 100
# An environment that ignores its seed repeats a rollout by chance, but not this many times.
_CONFIRMATION_COUNT = 20
# These keywords of `gymnasium.make` and `make_vec` do not change the problem.
_IGNORED_KEYWORDS = {"render_mode", "num_envs", "vectorization_mode", "vector_kwargs"}


def compute_model_checksum(problem: Problem, sampler: Sampler) -> int | None:
    """A CRC-32 of the model that a table sampler draws from, at the precision that it uses.

    Format version 1 stored the same number, which fixes the arrays and their order.
    """
    if not isinstance(sampler.env, TabularEnvironment):
        return None
    model = problem.model
    first_row = np.searchsorted(model.pair, np.arange(model.action_mask.size + 1))
    total = np.cumsum(model.probability)
    cumulative = total - (total - model.probability)[first_row[model.pair]]
    cumulative[first_row[model.pair + 1] - 1] = 2
    starts = np.flatnonzero(model.start)
    arrays = [
        first_row.astype(np.int32),
        cumulative,
        model.next_state,
        model.terminated,
        *(model.signals[name] for name in sorted(model.signals)),
        model.action_mask,
        starts.astype(np.int32),
        np.append(np.cumsum(model.start[starts])[:-1], 2),
    ]
    checksum = 0
    for array in arrays:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        checksum = zlib.crc32(array.astype(dtype).tobytes(), checksum)
    return checksum


def _get_python_env(sampler: Sampler) -> Any:
    if not isinstance(sampler, GymnasiumSampler):
        return None
    vector_env: Any = sampler.vector_env
    return vector_env.envs[0] if isinstance(vector_env, EnvListAdapter) else vector_env.env


def digest_env_arguments(problem: Problem, sampler: Sampler) -> str | None:
    """The keywords that made a Python environment, or the arrays of a JAX one."""
    if isinstance(env := sampler.env, TracedEnvironment):
        return compute_data_digest(env.arrays)
    spec = getattr(_get_python_env(sampler), "spec", None)
    keywords = getattr(problem.env, "keywords", {}) | getattr(spec, "kwargs", {})
    return compute_data_digest(
        {name: keywords[name] for name in keywords.keys() - _IGNORED_KEYWORDS}
    )


def digest_transition_table(sampler: Sampler) -> str | None:
    """A Python environment's `P`, which also shows the states that no short rollout reaches."""
    table = getattr(getattr(_get_python_env(sampler), "unwrapped", None), "P", None)
    return None if table is None else compute_data_digest(table)


def fingerprint_dynamics(sampler: Sampler) -> dict[str, Array] | None:
    """The outcomes of fixed actions from fixed seeds, in an environment of the user's own.

    None for a built-in environment, and for one whose rollouts its seed does not determine.
    """
    if isinstance(sampler.env, TracedEnvironment):
        return {"control": _draw_jax_control(), "outcomes": _roll_out_jax_env(sampler)}
    if not isinstance(sampler, GymnasiumSampler):
        return None
    try:
        outcomes = _roll_out_python_env(sampler)
        is_repeatable = are_fingerprints_close(outcomes, _roll_out_python_env(sampler))
    except (TypeError, ValueError, LookupError):
        return None  # Training meets the same invalid output, and reports it with its context.
    return (
        {"control": _draw_numpy_control(sampler), "outcomes": outcomes} if is_repeatable else None
    )


def have_dynamics_changed(
    stored: dict[str, Array] | None, current: dict[str, Array] | None, sampler: Sampler
) -> bool:
    """True only if the outcomes differ and neither chance nor a library upgrade explains it."""
    if stored is None or current is None:
        return False
    if not are_fingerprints_close(stored["control"], current["control"]):
        return False
    if are_fingerprints_close(stored["outcomes"], current["outcomes"]):
        return False
    return not isinstance(sampler, GymnasiumSampler) or all(
        are_fingerprints_close(current["outcomes"], _roll_out_python_env(sampler))
        for _ in range(_CONFIRMATION_COUNT)
    )


def _make_key() -> Array:
    return jax.random.key(0, impl="philox4x32")


def _draw_numpy_control(sampler: GymnasiumSampler) -> Array:
    """Neither NumPy's `Generator` nor JAX promises the same random numbers after an upgrade."""
    # A vector environment also derives other seeds for its sub-environments than a list does.
    random = np.random.default_rng(int(isinstance(sampler.vector_env, EnvListAdapter)))
    samples = [random.integers(1_000), random.random(), random.normal(), random.choice(999)]
    return np.array([samples])


def _draw_jax_control() -> Array:
    return np.asarray(_draw_jax_samples())


@jax.jit
def _draw_jax_samples() -> Array:
    keys = jax.random.split(jax.random.key(jax.random.bits(_make_key(), dtype=jnp.uint16)), 4)
    samples = [
        jax.random.randint(keys[0], (), 0, 1_000),
        jax.random.uniform(keys[1]),
        jax.random.normal(keys[2]),
        jax.random.categorical(keys[3], jnp.zeros(999)),
    ]
    return jnp.array([samples], float)


def _draw_action_noise(env_spaces: EnvSpaces, *shape: int) -> Array:
    width = env_spaces.mask_size or env_spaces.action_space.dimensions
    return np.random.RandomState(0).uniform(size=(*shape, width))


def _choose_action(env_spaces: EnvSpaces, noise: Array, mask: Array) -> Any:
    scores = (1 + noise) * (True if mask is None else mask)
    if env_spaces.action_count:
        return env_spaces.decode_action(scores.argmax())
    if env_spaces.mask_size:
        xp = get_namespace(scores)
        parts = xp.split(scores, np.cumsum(env_spaces.action_space.sizes, dtype=int)[:-1])
        return env_spaces.decode_action(xp.stack([part.argmax() for part in parts]))
    sizes = np.where(env_spaces.is_discrete_coordinate, env_spaces.action_space.sizes, 2)
    return env_spaces.decode_action(
        noise * sizes - np.where(env_spaces.is_discrete_coordinate, 0.5, 1)
    )


def _roll_out_python_env(sampler: GymnasiumSampler) -> Array:
    """A row for each step: the observations, the termination flag, the reward and the signals."""
    env_spaces = sampler.env_spaces
    vector_env = sampler.vector_env
    idle_step_count = vector_env.idle_step_count
    signal_names = sorted((sampler.signal_shapes or {}).keys() - {"reward"})
    noise = _draw_action_noise(env_spaces, _MAX_PYTHON_STEPS)
    rows: list[list[float]] = []
    for seed in range(_MAX_PYTHON_ROLLOUTS):
        if not (step_count := min(_ROLLOUT_LENGTH, _MAX_PYTHON_STEPS - len(rows))):
            break
        vector_env.set_seed(seed)
        observation, info = vector_env.begin_episodes([0], False)[0]
        read_mask = vector_env.mask_readers[0]
        for _ in range(step_count):
            mask = read_mask(observation, info, False) if read_mask else None
            action = _choose_action(env_spaces, noise[len(rows)], mask)
            values = [np.array(env_spaces.observation_space.encode(observation))]
            observation, reward, terminated, truncated, info = vector_env.step({0: action})[0]
            values += [env_spaces.observation_space.encode(observation), terminated, reward]
            signals = extract_signals(info, signal_names)
            values += [signals.get(name, 0) for name in signal_names]
            rows.append([project_values(np.asarray(value, float)) for value in values])
            if terminated or truncated:
                break
    vector_env.idle_step_count = idle_step_count  # These steps are not part of the run's budget.
    return np.array(rows)


def _roll_out_jax_env(sampler: Any) -> Array:
    """For each rollout, rows as `_roll_out_python_env` has. They are zero after termination."""
    noise = _draw_action_noise(sampler.env_spaces, _JAX_ROLLOUT_COUNT, _ROLLOUT_LENGTH)
    rows, perturbed_rows = (
        np.asarray(_compute_jax_rows(sampler.env, sampler.env_spaces, noise, perturbation))
        for perturbation in (0.0, PERTURBATION)
    )
    # Chaotic dynamics amplify rounding, so a rollout counts until its perturbed copy diverges.
    is_stable = np.logical_and.accumulate(compare_entries(rows, perturbed_rows).all(axis=2), axis=1)
    return np.where(is_stable[..., None], rows, np.nan)


@partial(jax.jit, static_argnums=1, compiler_options={"xla_backend_optimization_level": 0})
def _compute_jax_rows(
    env: TracedEnvironment, env_spaces: EnvSpaces, noise: Array, perturbation: float
) -> Array:
    def perturb(leaf: Array) -> Array:
        return leaf * (1 + perturbation) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    def take_step(carry: tuple[PyTree, ...], inputs: tuple[Array, Array]) -> tuple[Any, Array]:
        state, code, has_ended = carry
        key, step_noise = inputs
        mask = env.action_mask(state, code) if env_spaces.has_action_mask else None
        action = _choose_action(env_spaces, step_noise, mask)
        state, observation, reward, terminated, info = env.step(
            key, jax.tree.map(perturb, state), action
        )
        code = encode_observation(env_spaces, observation)
        values = [code, terminated, reward, *(info[name] for name in sorted(info))]
        row = jnp.stack([project_values(jnp.asarray(value, float)) for value in values])
        carry = state, code, has_ended | jnp.asarray(terminated, bool)
        return carry, jnp.where(has_ended, 0, row)

    def roll_out(key: Array, rollout_noise: Array) -> Array:
        keys = jax.random.split(key, _ROLLOUT_LENGTH + 1)
        state, observation = env.reset(keys[0])
        carry = state, encode_observation(env_spaces, observation), jnp.bool(False)
        # `reset` may return integers where `step` returns floats, and a scan needs one dtype.
        shapes = jax.eval_shape(take_step, carry, (keys[1], rollout_noise[0]))[0]
        carry = jax.tree.map(lambda leaf, shape: jnp.asarray(leaf, shape.dtype), carry, shapes)
        return jax.lax.scan(take_step, carry, (keys[1:], rollout_noise))[1]

    keys = jax.random.split(_make_key(), len(noise))
    return jax.lax.map(lambda inputs: roll_out(*inputs), (keys, noise))
