"""A tabular policy indexed by time, state and accumulated return."""

from dataclasses import dataclass

import jax
import numpy as np

from occupax.core.trajectory import Step
from occupax.policies.base import PolicyArchitecture, PolicySpec
from occupax.pytrees import Array, PyTree, get_namespace, take_rows


@dataclass(frozen=True)
class AccumulatedReturnTable(PolicyArchitecture):
    """Selects the row for the time and state whose accumulated return is nearest.

    After the last tabulated time it uses that time's rows. In a state without rows it is uniform.
    """

    @staticmethod
    def build_params(time: Array, state: Array, accumulated_return: Array, table: Array) -> PyTree:
        """Build parameters from rows sorted by time, state and accumulated return."""
        is_same_group = (np.diff(time) == 0) & (np.diff(state) == 0)
        # Finite in float32 too, and above any return.
        sentinel = 1e38
        with np.errstate(divide="ignore"):
            return {
                "time": time.astype(np.int32),
                "state": state.astype(np.int32),
                "up_to": np.append(
                    np.where(
                        is_same_group,
                        (accumulated_return[1:] + accumulated_return[:-1]) / 2,
                        sentinel,
                    ),
                    [sentinel],
                ),
                "logits": np.log(table),
            }

    def init(self, spec: PolicySpec, seed: int, sample: Step | None) -> PyTree:
        """Return the parameters of the uniform policy."""
        zero = np.zeros(1)
        action_count = spec.env_spaces.action_count or 1
        return self.build_params(zero, zero, zero, np.full((1, action_count), 1 / action_count))

    def apply(
        self,
        spec: PolicySpec,
        params: PyTree,
        observation: Array,
        time: Array,
        accumulated_return: Array,
    ) -> Array:
        xp = get_namespace(params["time"], observation, time, accumulated_return)

        def get_entry(name: str, row: Array) -> Array:
            return params[name][row] if xp is np else take_rows(params[name], row)

        last_row = len(params["time"]) - 1
        time = xp.minimum(time, params["time"][last_row])

        def bisect_range(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            row = (low + high) >> 1
            is_after_row = (get_entry("state", row) < observation) | (
                (get_entry("state", row) == observation)
                & (get_entry("up_to", row) < accumulated_return)
            )
            is_after_row = (get_entry("time", row) < time) | (
                (get_entry("time", row) == time) & is_after_row
            )
            return xp.where(is_after_row, xp.minimum(row + 1, high), low), xp.where(
                is_after_row, high, row
            )

        bounds = np.int32(0), np.int32(last_row)
        if xp is np:
            for iteration in range(last_row.bit_length()):
                bounds = bisect_range(iteration, bounds)
        else:
            bounds = jax.lax.fori_loop(0, last_row.bit_length(), bisect_range, bounds)
        low = bounds[0]
        is_found = (get_entry("time", low) == time) & (get_entry("state", low) == observation)
        return xp.where(is_found[..., None], get_entry("logits", low), 0)
