"""The interface between the training loop and an environment."""

from abc import ABC, abstractmethod
from typing import Any

from occupax.core.env_spaces import EnvSpaces, Labels
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.policies.base import PolicySpec
from occupax.pytrees import Array, PyTree

MAX_COUNT = 2**30
"""The maximum episode or step count of one call, since compiled counters are 32-bit."""


class Sampler(ABC):
    """Runs a policy in an environment, and returns trajectories."""

    env_spaces: EnvSpaces
    signal_shapes: dict[str, tuple[int, ...]] | None
    """The shape of each signal to record, including `reward`.

    While it is None, the sampler records every numeric value in `info`.
    """
    states: Labels | None = None
    actions: Labels | None = None
    action_mask: Array | None = None
    """The (states, actions) mask, if the environment provides it without being stepped."""
    min_step_count = 1
    """The minimum number of steps taken at a time: a vector environment's `num_envs`, or 1."""
    env: Any = None
    """The JAX environment of a compiled sampler, as a pytree. None for any other sampler."""

    @property
    def is_compiled(self) -> bool:
        """Whether sampling can be part of a compiled training loop."""
        return self.env is not None

    @abstractmethod
    def init_state(self, seed: int) -> PyTree:
        """Return the initial sampler state for `seed`, as a pytree of arrays."""

    @abstractmethod
    def collect_rollouts(
        self,
        sampler_state: PyTree,
        policy_spec: PolicySpec,
        request: Request,
        remaining_episodes: int = MAX_COUNT,
        remaining_steps: int = MAX_COUNT,
    ) -> tuple[PyTree, Trajectory]:
        """Return the next sampler state, and a NumPy trajectory without padding."""

    @property
    def idle_step_count(self) -> int:
        """The steps that sub-environments took while they had no rollout assigned."""
        return 0

    def get_known_action_mask(self) -> Array | None:
        """Return the (states, actions) mask known so far, for the policy to store."""
        return self.action_mask

    def close(self) -> None:  # noqa: B027
        """Close the environments that the sampler created."""
