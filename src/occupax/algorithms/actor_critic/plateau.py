"""Detect when a noisy running value has stopped increasing."""

import jax.numpy as jnp

from occupax.pytrees import Array, pytree

# An improvement must exceed this fraction of the total improvement so far.
_MIN_RELATIVE_IMPROVEMENT = 0.02
# The first values are estimated from too few episodes to serve as the initial value.
_WARMUP_UPDATES = 5


@pytree
class PlateauDetector:
    initial_value: Array
    best_value: Array
    last_improvement_update: Array
    """The index of the last update that improved on `best_value`."""

    @classmethod
    def init(cls) -> "PlateauDetector":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros((), jnp.int32))

    def update(
        self, update_index: Array, value: Array, has_reward_varied: Array
    ) -> "PlateauDetector":
        """Record `value`. A constant reward is no evidence of convergence, so starts no plateau."""
        is_warmup = (update_index < _WARMUP_UPDATES) | ~has_reward_varied
        initial_value = jnp.where(is_warmup, value, self.initial_value)
        threshold = self.best_value + _MIN_RELATIVE_IMPROVEMENT * (self.best_value - initial_value)
        has_improved = is_warmup | (value > threshold)
        return PlateauDetector(
            initial_value,
            jnp.where(has_improved, value, self.best_value),
            jnp.where(has_improved, update_index, self.last_improvement_update),
        )
