"""A fixed policy that calls a user's function at each step, for spaces too large to tabulate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from occupax._support.errors import InputError
from occupax.core.env_spaces import EnvSpaces
from occupax.core.trajectory import Step
from occupax.policies.base import PolicyArchitecture, PolicySpec
from occupax.policies.distributions import Categorical, Distribution, Factored, make_distribution
from occupax.pytrees import Array, PyTree, get_namespace

_MASKED_ACTION_MESSAGE = "The policy function chose an action that the action mask forbids."


@dataclass(frozen=True)
class _StrictCategorical(Categorical):
    """Rejects a mask that forbids every action that the policy takes."""

    def compute_cumulative_weights(self, logits: Array, mask: Array | None) -> Array:
        on_host = mask is not None and get_namespace(logits, mask) is np
        if on_host and np.any(mask) and np.isneginf(logits[mask]).all():
            raise InputError(_MASKED_ACTION_MESSAGE)
        return super().compute_cumulative_weights(logits, mask)


@dataclass(frozen=True)
class _Deterministic(Factored):
    """The outputs are the action's code, and no noise is added."""

    def sample(self, outputs: Array, mask: Any, noise: Array) -> Array:
        if mask is not None and get_namespace(outputs, mask) is np:
            offsets = np.cumsum(self.sizes) - self.sizes
            if not mask[offsets + outputs.astype(int)].all():
                raise InputError(_MASKED_ACTION_MESSAGE)
        return outputs


@dataclass(frozen=True, eq=False)
class FunctionArchitecture(PolicyArchitecture):
    """`compute_outputs(observation_code, time)` returns logits, or the code of a vector action."""

    compute_outputs: Callable[[Array, Array], Array]
    name: str
    reads_time: bool = False

    def make_distribution(self, env_spaces: EnvSpaces) -> Distribution:
        default = make_distribution(env_spaces)
        if isinstance(default, Categorical):
            return _StrictCategorical(default.action_count)
        return _Deterministic(default.sizes)

    def init(self, spec: PolicySpec, seed: int, sample: Step | None) -> PyTree:
        return ()

    def apply(
        self,
        spec: PolicySpec,
        params: PyTree,
        observation: Array,
        time: Array,
        accumulated_return: Array,
    ) -> Array:
        return self.compute_outputs(observation, time)

    def __repr__(self) -> str:
        return f"Function({self.name})"
