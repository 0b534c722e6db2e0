"""Trace a user's JAX environment at the start of a run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors
from occupax._support.tracing import TracedFunction
from occupax.core.env_spaces import EnvSpaces, make_default_action
from occupax.envs.gymnasium.masks import CURRENT_MASK_METHOD, has_mask_key
from occupax.envs.jax.protocol import JaxEnvironment
from occupax.envs.mask_formats import MASK_KEY, normalize_mask
from occupax.envs.signals import convert_signal, extract_signals
from occupax.pytrees import Array, PyTree, is_key_array, pytree, static

_DESCRIPTION = "The JAX environment"
_MASK_METHODS = (MASK_KEY, CURRENT_MASK_METHOD)


def has_masks(env: JaxEnvironment) -> bool:
    """Whether `env` has a mask method of its state, or a mask in its observations."""
    return any(hasattr(env, name) for name in _MASK_METHODS) or has_mask_key(env.observation_space)


@pytree
class TracedEnvironment:
    """A user's JAX environment, with traced methods.

    If the environment is a pytree of arrays, instances with other values share compiled code.
    States hold typed PRNG keys as their key data, so samplers and checkpoints see only numbers.
    """

    arrays: list[Array]
    methods: tuple[TracedFunction, ...] = static()

    @classmethod
    def from_env(
        cls, env: JaxEnvironment, env_spaces: EnvSpaces, masks: bool
    ) -> "TracedEnvironment":
        leaves, structure = jax.tree.flatten(env)
        arrays = leaves if all(isinstance(x, jax.Array | np.ndarray) for x in leaves) else []

        def trace_method(function: Callable[..., Any], *examples: PyTree) -> TracedFunction:
            def call_method(traced_arrays: list[Array], *arguments: PyTree) -> Any:
                return function(jax.tree.unflatten(structure, traced_arrays or leaves), *arguments)

            return TracedFunction(_DESCRIPTION, call_method, arrays, *examples, needs_float64=False)

        key = jax.eval_shape(lambda: jax.random.key(0, impl="philox4x32"))
        action = make_default_action(env_spaces)
        space = env_spaces.observation_space
        call_step = partial(_call_step, rejects_info_mask=masks and not env_spaces.has_action_mask)
        reset = trace_method(_call_reset, key)
        state = _make_zeros(reset.output_shapes[0])
        step = trace_method(call_step, key, state, action)
        with reraise_conversion_errors(f"{_DESCRIPTION} must give observations of its space"):
            codes = [
                jax.eval_shape(space.encode, method.output_shapes[1]) for method in (reset, step)
            ]
        code_shape = () if space.value_count else (space.dimensions,)
        if any(code.shape != code_shape for code in codes) or step.output_shapes[3].shape:
            raise InputError(
                f"{_DESCRIPTION} must give one observation of its space, and one end flag."
            )
        # An environment may return an integer state from `reset` and a float one from `step`.
        next_state = _make_zeros(step.output_shapes[0])
        if jax.tree.map(np.result_type, next_state) != jax.tree.map(np.result_type, state):
            step = trace_method(call_step, key, next_state, action)
        methods = [reset, step]
        if env_spaces.has_action_mask:
            code = np.zeros(code_shape, np.int32 if space.value_count else float)
            methods.append(
                trace_method(partial(_compute_mask, env_spaces=env_spaces), next_state, code)
            )
        return cls(jax.device_put(arrays), tuple(methods))

    def reset(self, key: Array) -> Any:
        return self.methods[0](self.arrays, key)

    def step(self, key: Array, state: PyTree, action: Any) -> Any:
        return self.methods[1](self.arrays, key, state, action)

    def action_mask(self, state: PyTree, observation_code: Array) -> Any:
        return self.methods[2](self.arrays, state, observation_code)


def _call_reset(env: Any, key: Array) -> tuple[PyTree, Any]:
    result = env.reset(_derive_default_key(key))
    with reraise_conversion_errors(f"{_DESCRIPTION}'s reset must return (state, observation)"):
        state, observation = result
    return _unwrap_keys(state), observation


def _call_step(
    env: Any, key: Array, state: PyTree, action: Any, *, rejects_info_mask: bool
) -> tuple[Any, ...]:
    result = env.step(_derive_default_key(key), _wrap_keys(env, state), action)
    with reraise_conversion_errors(
        f"{_DESCRIPTION}'s step must return (state, observation, reward, terminated, info)"
    ):
        state, observation, reward, terminated, info = result
    if not isinstance(info, Mapping):
        raise InputError(f"{_DESCRIPTION}'s info must be a dict, not {type(info).__name__}.")
    if rejects_info_mask and MASK_KEY in info:
        raise InputError(
            f"{_DESCRIPTION} gives info[{MASK_KEY!r}], which says nothing about an episode's first "
            f"action. Define the method {MASK_KEY}(state), or use masks=False."
        )
    state = _unwrap_keys(state)
    signals = extract_signals(info)
    return state, observation, convert_signal(reward), convert_signal(terminated), signals


def _compute_mask(env: Any, state: PyTree, observation_code: Array, env_spaces: EnvSpaces) -> Array:
    """Return the conjunction of all action masks of `env`."""
    state = _wrap_keys(env, state)
    masks = [
        normalize_mask(
            getattr(env, name)(state), env_spaces, prefer_concatenated=name == CURRENT_MASK_METHOD
        )
        for name in _MASK_METHODS
        if hasattr(env, name)
    ]
    if has_mask_key(env.observation_space):
        observation = env_spaces.observation_space.decode(observation_code)
        masks.append(normalize_mask(observation[MASK_KEY], env_spaces))
    return jnp.stack(masks).all(axis=0)


def _derive_default_key(key: Array) -> Array:
    """Samplers use Philox, which some of JAX's distributions, such as `poisson`, do not support."""
    template = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
    return jax.random.wrap_key_data(jax.random.bits(key, template.shape, template.dtype))


def _unwrap_keys(state: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key_array(x) else x, state)


def _wrap_keys(env: Any, state: PyTree) -> PyTree:
    """`state` with typed keys wherever `env.reset` returns them."""
    template = jax.eval_shape(lambda: env.reset(jax.random.key(0))[0])

    def wrap_leaf(expected: Any, leaf: Array) -> Array:
        is_key = is_key_array(expected)
        return jax.random.wrap_key_data(leaf, dtype=expected.dtype) if is_key else leaf

    return jax.tree.map(wrap_leaf, template, state)


def _make_zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), tree)
