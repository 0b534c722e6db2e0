"""The domain of an occupancy model: grid cells as points with integer coordinates."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError
from occupax.core.env_spaces import EnvSpaces
from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree, static
from occupax.utilities.bins import GridBins
from occupax.utilities.features import Bins, StateActionBins, StateBins

# The half-width of the window, in standard deviations of a uniform policy's observations.
_WINDOW_STANDARD_DEVIATIONS = 16


@pytree
class Domain:
    """A set of points. Each is a row of cell coordinates, then a discrete action (0 if unused).

    The window [`low`, `high`) is the region that fixed basis functions cover. It is the whole
    space, unless that is far larger than the range of a uniform policy's observations.
    """

    state_bins: Bins
    low: Array
    high: Array
    cell_counts: tuple[float, ...] = static()
    action_count: int = static()
    env_spaces: EnvSpaces = static()

    @classmethod
    def from_bins(
        cls, bins: Bins, env_spaces: EnvSpaces, grid: tuple[int, ...] | None = None
    ) -> "Domain":
        """Build the domain of `bins`. `grid` reshapes enumerated states into a row-major grid."""
        state_bins, action_count = (
            (bins.state_bins, bins.action_count) if isinstance(bins, StateActionBins) else (bins, 1)
        )
        if (
            isinstance(state_bins, GridBins)
            and state_bins.includes_action
            and env_spaces.action_count
        ):
            # The last axis of the grid is the discrete action, which a point holds separately.
            state_bins = GridBins(
                origin=state_bins.origin[:-1],
                width=state_bins.width[:-1],
                mean=state_bins.mean[:-1],
                scale=state_bins.scale[:-1],
                cell_counts=state_bins.cell_counts[:-1],
                dimensions=state_bins.dimensions,
                includes_action=False,
                env_spaces=env_spaces,
            )
            action_count = env_spaces.action_count
        if isinstance(state_bins, GridBins):
            cell_counts = state_bins.cell_counts
            half_width = _WINDOW_STANDARD_DEVIATIONS * np.maximum(state_bins.scale, 0.25)
            is_bounded = np.isfinite(cell_counts)
            half_width = np.where(is_bounded & (state_bins.scale == 0), np.inf, half_width)
            low = np.maximum(
                np.floor(state_bins.mean - half_width), np.where(is_bounded, 0, -np.inf)
            )
            high = np.minimum(np.ceil(state_bins.mean + half_width), cell_counts)
        else:
            is_state_index = isinstance(state_bins, StateBins)
            cell_counts = grid or (
                tuple(env_spaces.observation_space.sizes) if is_state_index else (state_bins.size,)
            )
            low = np.zeros(len(cell_counts))
            high = np.array(cell_counts, float)
        if grid and (isinstance(state_bins, GridBins) or math.prod(grid) != state_bins.size):
            raise InputError(
                f"grid={grid} describes {math.prod(grid):,} listed states, which does not match "
                f"the {state_bins.size:,} bins of this utility. Omit grid."
            )
        return cls(state_bins, low, high, tuple(map(float, cell_counts)), action_count, env_spaces)

    def split_by_action(self) -> "Domain":
        """Return the product of the same cells and the discrete actions."""
        return replace(self, action_count=self.env_spaces.action_count or 1)

    @property
    def reads_action(self) -> bool:
        return self.action_count > 1 or self.state_bins.reads_action

    @property
    def size(self) -> int:
        """The number of bins, which is less than the number of cells if they are hashed."""
        return self.state_bins.size * self.action_count

    @property
    def is_hashed(self) -> bool:
        return math.prod(self.cell_counts) > self.state_bins.size

    @property
    def window_cell_count(self) -> Array:
        return jnp.exp(jnp.minimum(jnp.log(self.high - self.low).sum(), math.log(1e20)))

    def compute_points(self, steps: Step) -> Array:
        """Return the point of each step."""
        if isinstance(self.state_bins, GridBins):
            cells = self.state_bins.compute_cells(steps)
        else:
            cells = jnp.stack(
                jnp.unravel_index(self.state_bins.compute_indices(steps), self._shape), axis=1
            )
        action = steps.action if self.action_count > 1 else jnp.zeros(len(cells))
        return jnp.column_stack([cells.astype(jnp.int32), action.astype(jnp.int32)])

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.cell_counts))

    def compute_indices(self, points: Array) -> Array:
        """Return the bin index of each point."""
        cells = points[:, :-1]
        if isinstance(self.state_bins, GridBins):
            state_indices = self.state_bins.index_cells(cells)
        else:
            state_indices = jnp.ravel_multi_index(tuple(cells.T), self._shape, mode="clip")
        return state_indices * self.action_count + points[:, -1]

    def enumerate_points(self) -> Array:
        """Return all points, in bin order. The domain must not be hashed."""
        shape = (*self._shape, self.action_count)
        return jnp.indices(shape, jnp.int32).reshape(len(shape), -1).T

    def normalize_cells(self, cells: Array) -> Array:
        """Map the window to [0, 1] on each axis, and clip the cells outside it."""
        return jnp.clip((cells + 0.5 - self.low) / (self.high - self.low), 0, 1)

    def decode_cell(self, cell: Array) -> Array:
        """Return the midpoint of `cell`, in the environment's units."""
        space = self.env_spaces.observation_space
        state_bins = self.state_bins
        if not isinstance(state_bins, GridBins):
            code = jnp.ravel_multi_index(tuple(cell), self._shape, mode="clip")
            return space.decode(code) if isinstance(state_bins, StateBins) else code
        dimensions = state_bins.dimensions
        is_integer = np.pad(
            space.coordinates.is_integer[list(dimensions)], (0, len(cell) - len(dimensions))
        )
        midpoint = state_bins.origin + cell * state_bins.width + (state_bins.width - is_integer) / 2
        is_full_observation = len(cell) == len(dimensions) and dimensions == tuple(
            range(space.dimensions)
        )
        return space.unflatten_coordinates(midpoint) if is_full_observation else midpoint
