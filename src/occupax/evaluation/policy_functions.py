"""A user's function as a policy, where observations or actions cannot be enumerated."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError, reraise_user_code_errors
from occupax._support.tracing import explain_tracing_errors
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.evaluation.policy_choices import ChoiceParser, reads_time
from occupax.policies.base import PolicySpec
from occupax.policies.function import FunctionArchitecture
from occupax.policies.policy import Policy
from occupax.pytrees import Array
from occupax.utilities.encoders import encode_actions

_NAME = "The policy function"


def wrap_function(
    function: Callable[..., Any], env_spaces: EnvSpaces, criterion: Criterion
) -> Policy:
    """A policy that calls `function` at each step. Only a JAX environment traces it."""
    is_time_dependent = reads_time(function, criterion)
    parser = ChoiceParser(env_spaces, None)

    def compute_outputs(code: Array, time: Array) -> Array:
        observation = env_spaces.observation_space.decode(code)
        keywords = {"time": time} if is_time_dependent else {}
        if isinstance(code, jax.core.Tracer):
            with explain_tracing_errors(_NAME):
                return _encode_traced_choice(env_spaces, function(observation, **keywords))
        with reraise_user_code_errors(_NAME):
            choice = function(observation, **keywords)
        if not env_spaces.action_count:
            return encode_actions(env_spaces, None, [choice])[0]
        with np.errstate(divide="ignore"):
            return np.log(parser.parse_choice(choice))

    name = getattr(function, "__name__", type(function).__name__)
    architecture = FunctionArchitecture(compute_outputs, name, is_time_dependent)
    return Policy(PolicySpec(architecture, env_spaces, criterion), ())


def _encode_traced_choice(env_spaces: EnvSpaces, choice: Any) -> Array:
    """Values cannot be validated in a trace, so only an action is accepted, never probabilities."""
    vector = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(choice)])
    if len(vector) != env_spaces.action_space.dimensions:
        raise InputError(
            "On a JAX environment with continuous spaces, a policy function must return one "
            f"action of {env_spaces.action_space.dimensions} numbers; got {len(vector)}. For "
            "logits, use ox.Custom(function, params)."
        )
    if env_spaces.action_count:
        index = env_spaces.action_space.encode(
            vector[0] if env_spaces.action_space.discrete_start is not None else choice
        )
        return jnp.where(jnp.arange(env_spaces.action_count) == index, 0.0, -jnp.inf)
    center, scale = env_spaces.action_scale
    return (vector - center) / np.where(scale > 0, scale, 1)
