"""Convert user arguments to policies and policy architectures."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from occupax._support.errors import InputError, make_unknown_name_error, reraise_conversion_errors
from occupax.core.criterion import Criterion
from occupax.core.trajectory import Step
from occupax.policies.base import PolicyArchitecture, PolicySpec
from occupax.policies.custom import Custom
from occupax.policies.network import Network
from occupax.policies.policy import Policy
from occupax.policies.table import Table
from occupax.pytrees import Array, PyTree

_ARCHITECTURES_BY_NAME = {"table": Table(), "linear": Network(()), "network": Network()}


@dataclass(frozen=True)
class Uniform(PolicyArchitecture):
    """Constant outputs: equal logits, or a Gaussian whose standard deviation reaches the bounds."""

    reads_time = False

    def init(self, spec: PolicySpec, seed: int, sample: Step | None) -> PyTree:
        return np.zeros(spec.distribution.param_count)

    def apply(
        self,
        spec: PolicySpec,
        params: PyTree,
        observation: Array,
        time: Array,
        accumulated_return: Array,
    ) -> Array:
        return params


def to_architecture(policy: Any) -> PolicyArchitecture:
    """Convert the `policy` argument of `learn` to an architecture."""
    if isinstance(policy, PolicyArchitecture):
        return policy
    if isinstance(policy, str) and policy in _ARCHITECTURES_BY_NAME:
        return _ARCHITECTURES_BY_NAME[policy]
    if isinstance(policy, type):
        raise InputError(f"Pass {policy.__name__}() with its brackets, not the class itself.")
    if callable(policy):
        return Custom(policy)
    if isinstance(policy, tuple) and len(policy) == 2 and callable(policy[0]):
        return Custom(*policy)
    raise make_unknown_name_error("policy class", policy, _ARCHITECTURES_BY_NAME)


def trace_policy_spec(spec: PolicySpec) -> PolicySpec:
    """Return `spec` with the function of a `Custom` architecture traced in its current state."""
    architecture = spec.architecture
    if not isinstance(architecture, Custom):
        return spec
    return replace(spec, architecture=architecture.trace_function(spec))


def find_invalid_rows(table: Array) -> Array:
    """Return the indices at which the last axis of `table` is not a probability distribution."""
    return np.argwhere((table < 0).any(axis=-1) | ~(np.abs(table.sum(axis=-1) - 1) < 1e-4))


def to_policy(policy: Any, env: Any, criterion: Criterion) -> Policy:
    """Convert a `Policy`, an array, a `Custom` or "uniform" to a policy for a model or sampler."""
    env_spaces = env.env_spaces
    labels_and_mask = {"states": env.states, "actions": env.actions}
    labels_and_mask["action_mask"] = env.action_mask if env_spaces.has_action_mask else None
    if isinstance(policy, Policy):
        return _adapt_policy(policy, env, criterion)
    if isinstance(policy, Custom) or (isinstance(policy, str) and policy == "uniform"):
        spec = PolicySpec(Uniform() if isinstance(policy, str) else policy, env_spaces, criterion)
        return Policy(
            trace_policy_spec(spec), spec.architecture.init(spec, 0, None), **labels_and_mask
        )
    shape = env_spaces.table_shape
    shapes = [shape, (criterion.horizon, *shape)] if shape else []
    requirement = (
        "A policy is a Policy, a Custom, 'uniform', a function, a mapping or frame by state, "
    )
    requirement += "a CSV file, a vector of actions, or an array of probabilities"
    requirement += f" of shape {shape}" if shape else ""
    with reraise_conversion_errors(requirement):
        table = np.asarray(policy, float)
    if table.shape not in shapes:
        raise InputError(f"{requirement}; got {type(policy).__name__} of shape {table.shape}.")
    invalid_rows = find_invalid_rows(table)
    if len(invalid_rows):
        index = tuple(invalid_rows[0].tolist())
        raise InputError(f"Row {list(index)} of the policy is not probabilities: {table[index]}.")
    return Policy.from_table(table, env_spaces, criterion, **labels_and_mask)


def _adapt_policy(policy: Policy, env: Any, criterion: Criterion) -> Policy:
    """Validate `policy` against `env` and `criterion`, and bind it to them."""
    original = policy.spec
    env_spaces = env.env_spaces
    spaces = (env_spaces.observation_space, env_spaces.action_space)
    if (original.env_spaces.observation_space, original.env_spaces.action_space) != spaces:
        raise InputError("This policy was made for other observation or action spaces.")
    for policy_labels, labels in ((policy.states, env.states), (policy.actions, env.actions)):
        if (
            policy_labels is not None
            and labels is not None
            and policy_labels is not labels
            and policy_labels != labels
        ):
            raise InputError(
                f"This policy's {labels.axis_name}s are named or ordered differently from the "
                "model's. Export it as .csv and evaluate that file, which is aligned by label."
            )
    if policy.is_time_dependent and original.criterion.horizon != criterion.horizon:
        raise InputError(
            f"This policy was made for horizon {original.criterion.horizon}, not {criterion}."
        )
    if original.observes_accumulated_return and original.criterion.discount != criterion.discount:
        raise InputError(
            f"This policy discounts its accumulated return by {original.criterion.discount}; the "
            f"problem has discount={criterion.discount}."
        )
    architecture = original.architecture
    if isinstance(architecture, Network) and original.criterion.horizon is None:
        architecture = replace(architecture, reads_time=False)
    spec = replace(original, architecture=architecture, env_spaces=env_spaces, criterion=criterion)
    return replace(policy, spec=trace_policy_spec(spec))
