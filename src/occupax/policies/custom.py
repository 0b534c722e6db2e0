"""A policy architecture defined by a user's JAX function and parameter pytree."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError
from occupax._support.tracing import TracedFunction
from occupax.core.trajectory import Step
from occupax.policies.base import PolicyArchitecture, PolicySpec
from occupax.policies.distributions import Categorical
from occupax.pytrees import Array, PyTree

_EXTRA_INPUTS = ("time", "earned")


def _is_trainable(path: tuple[Any, ...], leaf: Any) -> bool:
    if isinstance(leaf, float):
        # In a module, a Python float is a hyperparameter, such as a dropout rate.
        return not any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


class Custom(PolicyArchitecture):
    """A policy architecture defined by a JAX function, or by a module such as Equinox's.

    The function receives one observation, with the environment's structure and dtypes. If it has
    parameters named `time` or `earned`, it also receives the time index or the accumulated return.
    It returns a logit for each action. For a `Box` it returns the means and then the log standard
    deviations, in units where the bounds are ±1.

    Args:
        function: `function(params, observation)`, or a callable pytree `module(observation)`.
        params: The initial parameters, or None for a callable pytree. Floating-point arrays are
            trained, and other leaves are constant.

    Raises:
        InputError: If `function` is not callable, or there is no floating-point array to train.

    Example:
        >>> import numpy as np
        >>> import occupax as ox
        >>> def compute_logits(params, observation):
        ...     return params["logits"][observation]
        >>> ox.Custom(compute_logits, {"logits": np.zeros((16, 4))})
        Custom(compute_logits)
    """

    supports_numpy = False
    traced: TracedFunction | None = None

    def __init__(self, function: Callable[..., Any], params: PyTree = None) -> None:
        if not callable(function):
            raise InputError(f"A policy needs a function or a module first, not {function!r}.")
        self._function = None if params is None else function
        tree = function if params is None else params
        paths_and_leaves, structure = jax.tree.flatten_with_path(tree)
        self._structure: Any = structure
        self._leaves = [leaf for _, leaf in paths_and_leaves]
        self._trainable_indices = [
            index
            for index, (path, leaf) in enumerate(paths_and_leaves)
            if _is_trainable(path, leaf)
        ]
        if not self._trainable_indices:
            raise InputError(
                "The policy has no floating-point arrays to train. Give Custom(function, params), "
                "where function(params, observation) returns a logit for each action."
            )
        parameters = inspect.signature(function).parameters
        self._extra_input_names = [name for name in _EXTRA_INPUTS if name in parameters]
        self.reads_time = "time" in self._extra_input_names
        self._name = getattr(function, "__name__", type(function).__name__)

    def tree(self, params: list[Array]) -> PyTree:
        """Rebuild the user's pytree or module from a policy's parameters.

        Args:
            params: The trained arrays, as in `result.policy.params`.

        Returns:
            The original pytree or module, with its trainable leaves replaced by `params`.

        Raises:
            InputError: If the shapes of `params` differ from those of the trainable leaves.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> custom = ox.Custom(lambda params, _: params["logits"], {"logits": np.zeros(2)})
            >>> custom.tree([np.ones(2)])
            {'logits': array([1., 1.])}
        """
        shapes = [np.shape(self._leaves[index]) for index in self._trainable_indices]
        if [np.shape(array) for array in params] != shapes:
            raise InputError(f"These parameters are another policy's: {self} has other shapes.")
        leaves = list(self._leaves)
        for index, array in zip(self._trainable_indices, params, strict=True):
            leaves[index] = array
        return self._structure.unflatten(leaves)

    def init(self, spec: PolicySpec, seed: int, sample: Step | None) -> PyTree:
        """Return the trainable leaves of the user's pytree."""
        return [np.asarray(self._leaves[index], float) for index in self._trainable_indices]

    def trace_function(self, spec: PolicySpec) -> "Custom":
        """Return a copy with the function traced. Copies with equal jaxprs compare equal."""
        space = spec.env_spaces.observation_space
        traced_copy = copy.copy(self)
        code = np.int32(0) if space.value_count else np.zeros(space.dimensions)
        observation_shape = jax.tree.map(np.shape, space.decode(code))
        traced_copy.traced = TracedFunction(
            f"The policy {self}, on one observation, of shape {observation_shape},",
            partial(self._call_function, spec),
            *(self.init(spec, 0, None), code, np.int32(0), np.zeros(())),
            needs_float64=False,
            needs_gradient=True,
        )
        return traced_copy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Custom) and self._get_hash_key() == other._get_hash_key()

    def __hash__(self) -> int:
        return hash(self._get_hash_key())

    def _get_hash_key(self) -> Any:
        return self.traced or id(self), self.reads_time

    def apply(
        self,
        spec: PolicySpec,
        params: PyTree,
        observation: Array,
        time: Array,
        accumulated_return: Array,
    ) -> Array:
        """Return the user's function of one encoded observation, as a flat array."""
        self.tree(params)  # Validates the shapes.
        compute_outputs = self.traced or partial(self._call_function, spec)
        return compute_outputs(params, observation, time, accumulated_return)

    def _call_function(
        self,
        spec: PolicySpec,
        params: PyTree,
        observation: Array,
        time: Array,
        accumulated_return: Array,
    ) -> Array:
        # If the policy does not observe the time, `act` passes 0, so training must too.
        available_inputs = {"time": time * spec.observes_time, "earned": accumulated_return}
        extras = {name: available_inputs[name] for name in self._extra_input_names}
        tree = self.tree(params)
        decoded = spec.env_spaces.observation_space.decode(observation)
        result = (
            self._function(tree, decoded, **extras) if self._function else tree(decoded, **extras)
        )
        flat = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(result)])
        if len(flat) != spec.distribution.param_count or isinstance(result, dict):
            expected = (
                "a logit for each action"
                if isinstance(spec.distribution, Categorical)
                else "the continuous actions' means, their log standard deviations, then any logits"
            )
            raise InputError(
                f"The policy {self} must return an array of {spec.distribution.param_count} "
                f"numbers: {expected}. It returned {jax.tree.map(np.shape, result)}."
            )
        return flat.astype(float)

    def __repr__(self) -> str:
        return f"Custom({self._name})"
