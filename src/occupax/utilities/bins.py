"""Histogram bins for visitation counts: enumerated states, or the cells of a grid.

The grid is unbounded wherever the space is. Samples determine only the cell width, so a policy may
move arbitrarily far outside their range. An integer coordinate has one cell for each value.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError, validate_positive_float
from occupax._support.hash_table import MAX_LOAD_FACTOR, HashTable, compute_fingerprints
from occupax.core.env_spaces import EnvSpaces
from occupax.core.trajectory import Step
from occupax.pytrees import Array, PyTree, get_namespace, pytree, static
from occupax.utilities.context import BindingContext
from occupax.utilities.features import Bins, StateActionBins, StateBins

type Dimensions = Sequence[int] | Mapping[int, float] | None

MAX_BINS = 2**16
"""A grid with more cells than this is hashed into this many bins."""

# The target cell count of a bounded box.
_BOX_CELL_COUNT = 1_024
_MAX_CELLS_PER_AXIS = 64
# Without bounds, cells are sized so that a uniform policy covers about this many.
_SAMPLED_CELL_COUNT = 40
# Bounds are treated as loose if they give cells this many times wider than the samples do.
_MAX_WIDTH_RATIO = 4
_MAX_CELL_INDEX = 2**30
_MAX_FLOAT32_INTEGER = 2**24
_MAX_CHUNK_ELEMENTS = 2**22
# The leading multipliers separate neighbouring cells; the others are random odd integers.
_HASH_MULTIPLIERS = (0xC13FA9A9, 0x91E10DA5)


def hash_cells(cells: Array, slot_count: int) -> Array:
    """Hash each row of the integer array `cells` into `slot_count` slots, a power of two."""
    random_multipliers = np.random.default_rng(0).integers(2**31, size=cells.shape[-1]) * 2 + 1
    multipliers = np.array(
        [*_HASH_MULTIPLIERS, *random_multipliers][: len(random_multipliers)], np.uint32
    )
    mixed = (cells.astype(jnp.uint32) * multipliers).sum(axis=-1, dtype=jnp.uint32)
    return (mixed >> (33 - slot_count.bit_length())).astype(jnp.int32)


@pytree
class GridBins(Bins):
    """A uniform grid over some observation coordinates, followed by the action coordinates.

    Cell 0 of each coordinate begins at `origin`. `mean` and `scale` are the mean and standard
    deviation of a uniform policy's observations, in units of cells.
    """

    origin: Array
    width: Array
    mean: Array
    scale: Array
    cell_counts: tuple[float, ...] = static()
    """The number of cells on each axis; infinite if the axis is effectively unbounded."""
    dimensions: tuple[int, ...] = static()
    includes_action: bool = static()
    env_spaces: EnvSpaces = static()
    hash_table: HashTable | None = None
    """Resolves hash collisions among the cells that `register_steps` has seen."""

    @property
    def reads_action(self) -> bool:
        return self.includes_action

    @property
    def is_hashed(self) -> bool:
        return math.prod(self.cell_counts) > MAX_BINS

    @property
    def size(self) -> int:
        return MAX_BINS if self.is_hashed else int(math.prod(self.cell_counts))

    @property
    def has_integer_observations(self) -> bool:
        is_integer = self.env_spaces.observation_space.coordinates.is_integer
        return bool(is_integer[list(self.dimensions)].all())

    def _get_observations(self, steps: Step) -> Array:
        coordinates = self.env_spaces.observation_space.to_coordinates(steps.observation)
        return coordinates[:, np.array(self.dimensions)]

    def compute_cells(self, steps: Step) -> Array:
        """Return the integer cell coordinates of `steps`, of shape (steps, coordinates)."""
        env_spaces = self.env_spaces
        xp = get_namespace(steps.observation, steps.action, self.origin)
        blocks = [self._get_observations(steps)]
        if self.includes_action and env_spaces.action_count:
            blocks.append(steps.action[:, None])
        elif self.includes_action:
            blocks.append(env_spaces.to_action_coordinates(steps.action))
        is_bounded = np.isfinite(self.cell_counts)
        min_cells = np.where(is_bounded, 0, -_MAX_CELL_INDEX).astype(np.int32)
        max_cells = np.where(is_bounded, np.minimum(self.cell_counts, 2**31) - 1, _MAX_CELL_INDEX)
        max_cells = max_cells.astype(np.int32)
        columns = (slice(len(self.dimensions)), slice(len(self.dimensions), None))
        cells = []
        for block, column in zip(blocks, columns, strict=False):
            origin = xp.asarray(self.origin)[column]
            width = xp.asarray(self.width)[column]
            if xp.issubdtype(block.dtype, np.integer):
                # float32 cannot distinguish large integers.
                indices = (block - origin.astype(int)) // width.astype(int)
            else:
                indices = xp.floor((block - origin) / width)
            cells.append(xp.clip(indices, min_cells[column], max_cells[column]).astype(np.int32))
        return xp.concatenate(cells, axis=1)

    def index_cells(self, cells: Array) -> Array:
        """Return the bin index of each row of `cells`."""
        if not self.is_hashed:
            strides = np.cumprod([1, *self.cell_counts[:0:-1]])[::-1].astype(np.int32)
            return (cells * strides).sum(axis=-1, dtype=jnp.int32)
        slots = hash_cells(cells, MAX_BINS)
        if self.hash_table is None:
            return slots
        return self.hash_table.find_slots(slots, compute_fingerprints(cells))

    def _has_cell(self, steps: Step) -> bool:
        """Absorbing transitions have no continuous action, so a grid over actions omits them."""
        return not (steps.after_end and self.includes_action and not self.env_spaces.action_count)

    def compute_indices(self, steps: Step) -> Array:
        if not self._has_cell(steps):
            return jnp.full(len(steps.terminated), -1)
        return self.index_cells(self.compute_cells(steps))

    def register_steps(self, steps: Step) -> "GridBins":
        """Validate NumPy `steps`, and assign a distinct bin to each of their integer cells."""
        hash_table = self.hash_table
        if hash_table is None and self.is_hashed and self.has_integer_observations:
            hash_table = HashTable.init(MAX_BINS)
        absorbing_steps, _ = steps[steps.terminated].build_absorbing_transitions(
            self.env_spaces, self.includes_action
        )
        row_count = max(1, _MAX_CHUNK_ELEMENTS // self.env_spaces.observation_space.dimensions)
        for batch in filter(self._has_cell, (steps, absorbing_steps)):
            for start in range(0, len(batch.terminated), row_count):
                chunk = batch[start : start + row_count]
                self.validate_observations(self._get_observations(chunk))
                if hash_table is not None:
                    cells = np.asarray(self.compute_cells(chunk))
                    hash_table = hash_table.insert_keys(
                        hash_cells(cells, MAX_BINS), compute_fingerprints(cells)
                    )
        return replace(self, hash_table=hash_table)

    def validate_observations(self, observations: Array) -> None:
        """Raise `InputError` if `compute_cells` would merge observations of different cells."""
        coordinates = self.env_spaces.observation_space.coordinates
        extremes = np.stack([observations.min(axis=0), observations.max(axis=0)], axis=1)
        grid = (self.dimensions, extremes, self.origin, self.width, self.cell_counts)
        for dimension, values, origin, width, count in zip(*grid, strict=False):
            low = coordinates.low[dimension]
            high = coordinates.high[dimension]
            is_rounded = coordinates.is_integer[dimension] and values.dtype.kind == "f"
            for value in values:
                if math.isfinite(count) and _is_outside(value, low, high, width):
                    reason = (
                        f"outside the observation space's bounds, {low:g} to {high:g}. Correct "
                        "observation_space, or give that coordinate infinite bounds."
                    )
                elif is_rounded and np.spacing(abs(value)) > width:
                    reason = (
                        f"too large for {value.dtype} to distinguish integers {width:g} apart. "
                        "Subtract an offset in a wrapper, or give wider cells with dimensions=."
                    )
                elif math.isinf(count) and abs(value - origin) > _MAX_CELL_INDEX * width:
                    reason = (
                        f"over {_MAX_CELL_INDEX:,} cells of width {width:g} from zero. Give wider "
                        "cells with dimensions=."
                    )
                else:
                    continue
                raise InputError(
                    f"Visits cannot be counted: observation coordinate {dimension} has the value "
                    f"{value:g}, which is {reason}"
                )


def _is_outside(value: float, low: float, high: float, width: float) -> bool:
    """Whether `value` is beyond the bounds by more than the half cell that an edge cell absorbs."""
    return not low - width / 2 <= value <= high + width / 2


def register_steps[T](tree: T, steps: Step) -> T:
    """Return `tree`, such as an objective, with `Bins.register_steps` applied to its bins.

    Call it before accumulating `steps`. Feature expectations of earlier steps remain valid.
    """
    registered: T = jax.tree.map(
        lambda node: node.register_steps(steps) if isinstance(node, Bins) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Bins),
    )
    return registered


def get_collision_notes(tree: PyTree) -> tuple[str, ...]:
    """Return a warning if a grid in `tree` has registered more cells than it has bins."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, HashTable))
    if not any(isinstance(node, HashTable) and node.is_full for node in nodes):
        return ()
    return (
        f"There were more than {int(MAX_LOAD_FACTOR * MAX_BINS):,} distinct observations, so "
        "some share a bin, which understates entropy, coverage and divergence. Count fewer "
        "coordinates with dimensions=, or use groups=.",
    )


def build_observation_bins(
    context: BindingContext, utility: object, *, actions: bool, dimensions: Dimensions = None
) -> Bins:
    """Build bins of states or state-action pairs, over all or some observation coordinates.

    If `dimensions` is a mapping, its values are the cell widths.
    """
    env_spaces = context.env_spaces
    if dimensions is None and env_spaces.table_shape is not None:
        state_count, action_count = env_spaces.table_shape
        state_bins = StateBins(state_count)
        return StateActionBins(state_bins, action_count) if actions else state_bins
    widths = _parse_dimensions(dimensions, env_spaces.observation_space.dimensions, utility)
    return build_grid_bins(env_spaces, widths, actions, context.observation_sample)


def _parse_dimensions(
    dimensions: Any, dimension_count: int, utility: object
) -> dict[int, float | None]:
    """Map each selected coordinate to its cell width, or to None for the default width."""
    if dimensions is None:
        return dict.fromkeys(range(dimension_count))
    has_widths = isinstance(dimensions, Mapping)
    requested = list(dimensions) if has_widths else np.ravel(np.array(dimensions, object)).tolist()
    indices = [
        int(index) % dimension_count
        for index in requested
        if isinstance(index, numbers.Integral)
        and not isinstance(index, bool)
        and -dimension_count <= int(index) < dimension_count
    ]
    if not requested or len(set(indices)) < len(requested):
        raise InputError(
            f"dimensions of {utility} must be distinct integers from 0 to {dimension_count - 1}, "
            f"which index the flattened observation; got {dimensions!r}."
        )
    widths = [
        validate_positive_float("A cell width in dimensions", dimensions[index])
        if has_widths
        else None
        for index in requested
    ]
    return dict(zip(indices, widths, strict=True))


def build_grid_bins(
    env_spaces: EnvSpaces,
    widths: Mapping[int, float | None],
    includes_action: bool,
    sample: Array | None,
) -> GridBins:
    """Build a grid over the observation coordinates in `widths`, and optionally the action."""
    space = env_spaces.observation_space
    dimensions = list(widths)
    low, high, is_integer, _ = (array[dimensions] for array in space.coordinates)
    observations = (
        np.zeros((1, len(dimensions))) if sample is None else np.asarray(sample)[:, dimensions]
    )
    mean = observations.mean(axis=0, dtype=float)
    std = observations.std(axis=0, dtype=float)
    # Variation at the level of rounding error does not determine a scale.
    std *= std > 1e-6 * np.maximum(np.abs(mean), 1e-3)
    if space.value_count is None:
        # Encoded observations are float32, which would round offsets from so distant a bound.
        is_wide = is_integer & (high - low > _MAX_FLOAT32_INTEGER)
        low = np.where(is_wide, -np.inf, low)
    axis_specs: list[Any] = list(zip(low, high, is_integer, std, widths.values(), strict=True))
    if includes_action and env_spaces.action_count:
        axis_specs.append((0, env_spaces.action_count - 1, True, 0, None))
    elif includes_action:
        axis_specs += [
            (*spec, 0, None) for spec in zip(*env_spaces.action_space.coordinates[:3], strict=True)
        ]
    continuous_count = max(1, sum(not spec[2] for spec in axis_specs))
    axes = [_discretize_axis(continuous_count, *spec) for spec in axis_specs]
    for index, column in enumerate(() if sample is None else observations.T):
        bounds = (low[index], high[index], axes[index][1])
        if _is_outside(column.min(), *bounds) or _is_outside(column.max(), *bounds):
            # The sample violates the declared bounds, so treat the axis as unbounded.
            axes[index] = _discretize_axis(
                continuous_count, -math.inf, math.inf, *axis_specs[index][2:]
            )
    origin, width, cell_counts = np.array(axes).T
    mean, std = (np.pad(array, (0, len(axis_specs) - len(dimensions))) for array in (mean, std))
    cell_mean = (mean - origin) / width
    cell_scale = std / width
    grid = GridBins(
        origin,
        width,
        cell_mean,
        cell_scale,
        tuple(cell_counts.tolist()),
        tuple(dimensions),
        includes_action,
        env_spaces,
    )
    if sample is not None:
        grid.validate_observations(observations)
    return grid


def _discretize_axis(
    continuous_count: int,
    low: float,
    high: float,
    is_integer: bool,
    std: float,
    width: float | None,
) -> tuple[float, float, float]:
    """Return the origin, cell width and cell count of one coordinate."""
    span = high - low + is_integer
    if width is None:
        width = 1.0 if is_integer or span == 0 else _choose_cell_width(continuous_count, span, std)
    if is_integer:
        width = max(1, round(width))
    # With an origin very many cells away, float32 would merge distinct continuous values.
    if math.isfinite(span) and (is_integer or span / width <= MAX_BINS):
        return low, width, max(1, math.ceil(span / width - 1e-4))
    # Zero is often an equilibrium, so centre a cell on it.
    default_origin = 0 if is_integer else -width / 2
    return (low % width if math.isfinite(low) else default_origin), width, math.inf


def _choose_cell_width(continuous_count: int, span: float, std: float) -> float:
    """Choose a width that depends on `std` only in powers of two, so most samples give one grid."""
    # The effective support of a Gaussian is √(2πe) standard deviations on each axis.
    sample_width = (
        std * math.sqrt(math.tau * math.e) / _SAMPLED_CELL_COUNT ** (1 / continuous_count)
    )
    if not math.isfinite(span):
        return float(2 ** round(math.log2(sample_width))) if std else 1.0
    cell_count = min(max(2, round(_BOX_CELL_COUNT ** (1 / continuous_count))), _MAX_CELLS_PER_AXIS)
    width: float = span / cell_count
    halving_count = math.ceil(math.log2(width / (_MAX_WIDTH_RATIO * sample_width))) if std else 0
    return width / 2.0 ** max(0, halving_count)
