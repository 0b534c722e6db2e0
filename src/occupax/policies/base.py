"""Policy architectures, and an architecture bound to an environment's spaces."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import jax

from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.core.trajectory import Step
from occupax.policies.distributions import Distribution, make_distribution
from occupax.pytrees import Array, PyTree


class PolicyArchitecture(ABC):
    """A hashable map from parameters and inputs to the parameters of an action distribution."""

    supports_numpy = True
    """Whether `apply` accepts NumPy arrays, which avoids a JAX dispatch at each host step."""
    reads_time = True
    """Whether `apply` depends on the time index under a finite horizon."""
    is_tabular = False
    """Whether the parameters are the logits: (states, actions) or (horizon, states, actions)."""

    def make_distribution(self, env_spaces: EnvSpaces) -> Distribution:
        """Return the distribution that the outputs parameterise: categorical or Gaussian."""
        return make_distribution(env_spaces)

    def needs_sample(self, spec: "PolicySpec") -> bool:
        """Return whether `init` uses sampled observations to normalise its inputs."""
        return False

    @abstractmethod
    def init(self, spec: "PolicySpec", seed: int, sample: Step | None) -> PyTree:
        """Return initial parameters. `sample` holds a uniform policy's steps, for normalisation."""

    @abstractmethod
    def apply(
        self,
        spec: "PolicySpec",
        params: PyTree,
        observation: Array,
        time: Array,
        accumulated_return: Array,
    ) -> Array:
        """Return the parameters of the action distribution for one encoded observation."""


@dataclass(frozen=True)
class PolicySpec:
    """An architecture bound to spaces and a criterion: a policy without its parameters."""

    architecture: PolicyArchitecture
    env_spaces: EnvSpaces
    criterion: Criterion
    observes_accumulated_return: bool = False
    """Whether the policy's inputs include the accumulated return and the time index."""

    @cached_property
    def distribution(self) -> Distribution:
        return self.architecture.make_distribution(self.env_spaces)

    @property
    def observes_time(self) -> bool:
        return self.observes_accumulated_return or (
            self.criterion.horizon is not None and self.architecture.reads_time
        )

    def compute_outputs(
        self, params: PyTree, observation: Array, time: Array, accumulated_return: Array
    ) -> Array:
        return self.architecture.apply(self, params, observation, time, accumulated_return)

    def compute_batch_outputs(self, params: PyTree, steps: Step) -> Array:
        """Return the outputs for a batch of steps."""
        batched = jax.vmap(self.compute_outputs, (None, 0, 0, 0))
        return batched(params, steps.observation, steps.time, steps.earned)

    def compute_log_probabilities(self, params: PyTree, steps: Step) -> Array:
        """Return log π(action | observation) for a batch of steps."""
        return self.distribution.compute_log_probability(
            self.compute_batch_outputs(params, steps), steps.mask, steps.action
        )
