"""The JAX environment protocol, and its implementation for a `TabularMDP`."""

from typing import Any, Protocol, TypeGuard

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from occupax.envs.tabular.model import TabularMDP
from occupax.pytrees import Array, PyTree, pytree, static, take_rows


class JaxEnvironment(Protocol):
    """An environment as two pure functions, with Gymnasium spaces.

    Each number in `info` is a signal. An optional method `action_mask(state)`, or an `action_mask`
    key of a `Dict` observation, forbids actions. Keys are of JAX's default implementation.
    There is no time limit and no automatic reset: the sampler does both.
    """

    @property
    def observation_space(self) -> gymnasium.Space[Any]: ...

    @property
    def action_space(self) -> gymnasium.Space[Any]: ...

    def reset(self, key: Array) -> tuple[PyTree, Any]:
        """Returns (state, observation)."""

    def step(
        self, key: Array, state: PyTree, action: Any
    ) -> tuple[PyTree, Any, Array, Array, dict[str, Array]]:
        """Returns (state, observation, reward, terminated, info)."""


def is_jax_environment(env: Any) -> TypeGuard[JaxEnvironment]:
    if isinstance(env, type | gymnasium.Env | gymnasium.vector.VectorEnv):
        return False
    return all(
        hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step")
    )


def _search_sorted(cumulative: Array, low: Array, high: Array, noise: Array, depth: int) -> Array:
    """Return the first index in [low, high] whose cumulative probability exceeds `noise`."""
    for _ in range(depth):
        middle = (low + high) >> 1
        is_after_middle = take_rows(cumulative, middle) <= noise
        low = jnp.where(is_after_middle, middle + 1, low)
        high = jnp.where(is_after_middle, high, middle)
    return low


@pytree
class TabularEnvironment:
    """Samples a model's transitions. The arrays are traced, so equal sizes share compiled code."""

    first_row: Array
    cumulative: Array
    next_state: Array
    terminated: Array
    signals: dict[str, Array]
    mask_table: Array
    start_states: Array
    cumulative_start: Array
    first_labels: tuple[int, int] = static()
    search_depth: int = static()

    @classmethod
    def from_model(cls, model: TabularMDP) -> "TabularEnvironment":
        pair = model.pair
        first_row = np.searchsorted(pair, np.arange(model.has_outcomes.size + 1))
        running_total = np.cumsum(model.probability)
        cumulative = running_total - (running_total - model.probability)[first_row[pair]]
        # A sentinel above 1 keeps the search within a pair's rows despite rounding.
        cumulative[first_row[pair + 1] - 1] = 2
        start_states = np.flatnonzero(model.start)
        env_spaces = model.env_spaces
        table: TabularEnvironment = jax.device_put(
            cls(
                first_row=first_row.astype(np.int32),
                cumulative=cumulative,
                next_state=model.next_state,
                terminated=model.terminated,
                signals=model.signals,
                mask_table=model.action_mask,
                start_states=start_states.astype(np.int32),
                cumulative_start=np.append(np.cumsum(model.start[start_states])[:-1], 2),
                first_labels=(
                    env_spaces.observation_space.discrete_start or 0,
                    env_spaces.action_space.discrete_start or 0,
                ),
                search_depth=int(np.diff(first_row).max() - 1).bit_length(),
            )
        )
        return table

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        return gymnasium.spaces.Discrete(self.mask_table.shape[0], start=self.first_labels[0])

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return gymnasium.spaces.Discrete(self.mask_table.shape[1], start=self.first_labels[1])

    def action_mask(self, state: Array, observation_code: Array = None) -> Array:
        return take_rows(self.mask_table, state)

    def reset(self, key: Array) -> tuple[Array, Array]:
        last_index = len(self.start_states) - 1
        noise = jax.random.uniform(key)
        index = _search_sorted(
            self.cumulative_start, jnp.int32(0), last_index, noise, last_index.bit_length()
        )
        state = take_rows(self.start_states, index)
        return state, state + self.first_labels[0]

    def step(
        self, key: Array, state: Array, action: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        pair = state * self.mask_table.shape[1] + action - self.first_labels[1]
        low = take_rows(self.first_row, pair)
        high = take_rows(self.first_row, pair + 1) - 1
        row = _search_sorted(self.cumulative, low, high, jax.random.uniform(key), self.search_depth)
        signals = {name: take_rows(column, row) for name, column in self.signals.items()}
        state = take_rows(self.next_state, row)
        reward = signals.pop("reward", jnp.zeros(()))
        return state, state + self.first_labels[0], reward, take_rows(self.terminated, row), signals
