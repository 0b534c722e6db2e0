"""An algorithm's request for samples."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from occupax._support.errors import validate_int
from occupax.core.criterion import MAX_ROLLOUT_LENGTH, Criterion
from occupax.pytrees import Array, PyTree, get_namespace, pytree, static


@pytree
class Request:
    """The samples that an algorithm needs next: complete `episodes`, or a fragment of `steps`.

    A fragment continues from the end of the previous one, and starts new episodes as needed.

    Attributes:
        params: The parameters of the behaviour policy.
        episodes: The number of complete rollouts. Static.
        steps: The number of steps in a fragment, if `episodes` is None. Static.
        max_length: The length at which a rollout is truncated. Static. The default is the horizon,
            or the length after which 0.1% of the discounted mass remains.
        truncation_length: A shorter truncation length, which can vary without recompilation.
        active_count: A smaller number of episodes or steps, which can vary without recompilation.
        policy_spec: For an `on_host` algorithm, the `PolicySpec` of `params` if it is not the
            task's.
        records_truncation: Whether the sampler fills `Step.truncated`.
        records_log_probability: Whether the sampler fills `Step.log_probability`.
        num_envs: The number of environment copies to step together. By default the sampler chooses.
            An environment instance or a vector environment keeps the number that it has, and an
            `on_host` algorithm gets one copy of a JAX environment.

    Example:
        >>> import numpy as np
        >>> import occupax as ox
        >>> request = ox.Request(np.zeros((16, 4)), episodes=8, max_length=50)
        >>> request.episodes, request.steps
        (8, None)
    """

    params: PyTree
    episodes: int | None = static(default=None)
    steps: int | None = static(default=None)
    max_length: int | None = static(default=None)
    truncation_length: Array | None = None
    active_count: Array | None = None
    policy_spec: Any = static(default=None)
    records_truncation: bool = static(default=False)
    records_log_probability: bool = static(default=False)
    num_envs: int | None = static(default=None)

    def get_num_envs(self) -> int | None:
        """Return the validated `num_envs`, reduced to the requested episodes or steps."""
        if self.num_envs is None:
            return None
        return min(validate_int("num_envs", self.num_envs), self.episodes or self.steps or 1)

    def compute_capacity(self, criterion: Criterion) -> tuple[int, int]:
        """Return the maximum numbers of steps and of rollouts in the resulting trajectory."""
        if self.episodes is None:
            assert self.steps is not None
            return self.steps, self.steps
        max_length = self.max_length or criterion.compute_rollout_length()
        return self.episodes * max_length, self.episodes

    def compute_sampling_bounds(
        self, criterion: Criterion, remaining_episodes: Array, remaining_steps: Array
    ) -> Array:
        """Return the maximum episode count, step count and rollout length within the budget."""
        steps, episodes = self.compute_capacity(criterion)
        if self.active_count is not None:
            if self.episodes:
                episodes = self.active_count
            else:
                steps = self.active_count
        max_length = min(
            self.max_length or criterion.compute_rollout_length(),
            criterion.horizon or MAX_ROLLOUT_LENGTH,
        )
        length = max_length if self.truncation_length is None else self.truncation_length
        requested = [episodes, steps, length]
        available = [remaining_episodes, remaining_steps, max_length]
        if get_namespace(self.active_count, self.truncation_length, remaining_episodes) is np:
            return [min(int(a), int(b)) for a, b in zip(requested, available, strict=True)]
        return jnp.minimum(jnp.array(requested), jnp.array(available)).astype(jnp.int32)
