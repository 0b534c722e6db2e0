"""The public specifications of an occupancy model's feature map."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError, make_unknown_name_error, validate_int
from occupax._support.tracing import TracedFunction, explain_tracing_errors
from occupax.estimators.occupancy_models.domain import Domain
from occupax.estimators.occupancy_models.feature_maps import (
    DenseMap,
    FeatureMap,
    OneHotMap,
    TileMap,
)
from occupax.pytrees import Array, pytree, static
from occupax.utilities.bins import GridBins
from occupax.utilities.features import Bins

MAX_DENSE_FEATURES = 4_096
_MAX_TILINGS = 64
_MAX_SLOTS = 2**14
# Up to this many bins, samples suffice for a table, which has no approximation error.
_MAX_TABULAR_BINS = 4_096
# In more dimensions, a tile or a Gaussian spreads its mass over cells that never occur.
_MAX_SMOOTHED_DIMENSIONS = 6


@dataclass(frozen=True, repr=False)
class OccupancyModelSpec:
    """The base class of model settings. `grid` reshapes a `Discrete` state in row-major order."""

    _: KW_ONLY
    grid: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.grid is not None:
            requested = np.ravel(np.array(self.grid, object))
            sides = tuple(validate_int("Each entry of grid", side) for side in requested)
            object.__setattr__(self, "grid", sides)

    def _validate_count(self, field: str, maximum: int) -> None:
        count = validate_int(field, getattr(self, field))
        if count > maximum:
            raise InputError(
                f"{field} of {type(self).__name__} must be at most {maximum:,}; got {count:,}."
            )
        object.__setattr__(self, field, count)

    def __repr__(self) -> str:
        arguments = [f"{name}={value}" for name, value in vars(self).items() if value is not None]
        return f"{type(self).__name__}({', '.join(arguments)})"


class FeatureMapSpec(OccupancyModelSpec, ABC):
    """The settings of a feature map, not yet bound to a domain."""

    @abstractmethod
    def bind(self, domain: Domain) -> FeatureMap:
        """Return the feature map over `domain`."""


class OneHot(FeatureMapSpec):
    """One indicator feature for each bin of the utility: exact, but with no generalisation.

    Attributes:
        grid: The shape of a row-major grid, such as `(rows, columns)`, whose cells are the states
            of a `Discrete` space. By default such states lie on a line.

    Raises:
        InputError: If an entry of `grid` is not a positive integer.

    Example:
        >>> import occupax as ox
        >>> ox.LinearPG(features=ox.OneHot()).features
        OneHot()
    """

    def bind(self, domain: Domain) -> FeatureMap:
        return OneHotMap(domain)


@dataclass(frozen=True, repr=False)
class Tiles(FeatureMapSpec):
    """Tile coding: offset, hashed tilings with tile widths from one cell to `widest` cells.

    Tiles cover the whole space, even if it is unbounded.

    Attributes:
        tilings: The number of tilings, at most 64.
        widest: The maximum tile width, in cells. By default, one eighth of the window: the range of
            each coordinate, limited to 16 standard deviations around a uniform policy's mean.
        grid: The shape of a row-major grid, such as `(rows, columns)`, whose cells are the states
            of a `Discrete` space. By default such states lie on a line.

    Raises:
        InputError: If an argument is not a positive integer, or exceeds its maximum.

    Example:
        >>> import occupax as ox
        >>> ox.LinearPG(features=ox.Tiles(4, widest=8)).features
        Tiles(tilings=4, widest=8)
    """

    tilings: int = 6
    widest: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_count("tilings", _MAX_TILINGS)
        if self.widest is not None:
            self._validate_count("widest", 2**30)

    def bind(self, domain: Domain) -> FeatureMap:
        max_width = self.widest or np.maximum((domain.high - domain.low) / 8, 1)
        exponents = np.linspace(1, 0, self.tilings)[:, None]
        widths = np.round(np.minimum(max_width, domain.cell_counts) ** exponents).astype(np.int32)
        widths = np.pad(widths, ((0, 0), (0, 1)), constant_values=1)
        offsets = np.random.default_rng(0).integers(widths, dtype=np.int32)
        slot_count = min(_MAX_SLOTS, 8 << (domain.size - 1).bit_length())
        return TileMap(domain, widths, offsets, slot_count)


@pytree
class _RadialBasis:
    centers: Array
    sharpness: float

    def __call__(self, domain: Domain, cell: Array) -> Array:
        squared_distances = ((domain.normalize_cells(cell) - self.centers) ** 2).sum(axis=1)
        return jax.nn.softmax(-self.sharpness * squared_distances)


@dataclass(frozen=True, repr=False)
class _DenseBasisSpec(FeatureMapSpec):
    count: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_count("count", MAX_DENSE_FEATURES)


class Radial(_DenseBasisSpec):
    """Normalised Gaussian radial basis functions.

    The centres form a lattice if `count` is a perfect d-th power in d dimensions, and a Halton
    sequence otherwise.

    Attributes:
        count: The number of basis functions, at most 4,096.
        grid: The shape of a row-major grid, such as `(rows, columns)`, whose cells are the states
            of a `Discrete` space. By default such states lie on a line.

    Raises:
        InputError: If an argument is not a positive integer, or `count` exceeds its maximum.

    Example:
        >>> import occupax as ox
        >>> ox.LinearPG(features=ox.Radial(36, grid=(8, 8))).features
        Radial(grid=(8, 8), count=36)
    """

    def bind(self, domain: Domain) -> FeatureMap:
        dimensions = len(domain.cell_counts)
        centers_per_axis = self.count ** (1 / dimensions)
        if round(centers_per_axis) ** dimensions == self.count:
            lattice = np.unravel_index(
                np.arange(self.count), (round(centers_per_axis),) * dimensions
            )
            centers = (np.stack(lattice, axis=1) + 0.5) / centers_per_axis
        else:
            from scipy.stats import qmc  # Slow to import.

            centers = qmc.Halton(dimensions, rng=0).random(self.count)
        # The standard deviation is half the distance between neighbouring centres.
        return DenseMap.from_basis(domain, _RadialBasis(centers, 2 * centers_per_axis**2))


@pytree
class _FourierBasis:
    frequencies: Array
    phases: Array

    def __call__(self, domain: Domain, cell: Array) -> Array:
        return jnp.cos(self.frequencies @ domain.normalize_cells(cell) + self.phases)


class Fourier(_DenseBasisSpec):
    """Random Fourier features and a constant, with a bandwidth that grows with `count`.

    Attributes:
        count: The number of features, at most 4,096.
        grid: The shape of a row-major grid, such as `(rows, columns)`, whose cells are the states
            of a `Discrete` space. By default such states lie on a line.

    Raises:
        InputError: If an argument is not a positive integer, or `count` exceeds its maximum.

    Example:
        >>> import occupax as ox
        >>> ox.LinearPG(features=ox.Fourier(32)).features
        Fourier(count=32)
    """

    def bind(self, domain: Domain) -> FeatureMap:
        rng = np.random.default_rng(0)
        dimensions = len(domain.cell_counts)
        std = math.pi / 2 * self.count ** (1 / dimensions) / math.sqrt(dimensions)
        frequencies = rng.normal(0, std, (self.count, dimensions))
        phases = rng.uniform(0, math.tau, self.count)
        frequencies[0] = phases[0] = 0
        return DenseMap.from_basis(domain, _FourierBasis(frequencies, phases))


@pytree
class _FunctionBasis:
    function: TracedFunction = static()

    def __call__(self, domain: Domain, cell: Array) -> Array:
        return jnp.asarray(self.function(domain.decode_cell(cell)), float).ravel()


@dataclass(frozen=True, repr=False)
class CustomBasis(FeatureMapSpec):
    """A user-defined JAX function from the midpoint of a cell to a feature vector."""

    function: Callable[[Any], Any]

    def bind(self, domain: Domain) -> FeatureMap:
        description = "The occupancy model's features function"
        cell = np.zeros(len(domain.cell_counts), np.int32)
        basis = _FunctionBasis(
            TracedFunction(description, self.function, jax.eval_shape(domain.decode_cell, cell))
        )
        with explain_tracing_errors(description):
            size = jax.eval_shape(basis, domain, cell).size
            if not 0 < size <= MAX_DENSE_FEATURES:
                raise InputError(
                    f"The features function must return 1 to {MAX_DENSE_FEATURES:,} numbers; got "
                    f"{size:,}."
                )
            return DenseMap.from_basis(domain, basis)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


FEATURE_MAP_SPECS: dict[str, OccupancyModelSpec] = {
    "one-hot": OneHot(),
    "tiles": Tiles(),
    "radial": Radial(),
    "fourier": Fourier(),
}


def as_feature_map_spec(features: Any) -> FeatureMapSpec:
    """Return the specification for a name, a specification or a JAX function."""
    if isinstance(features, type):
        raise InputError(
            f"Expected an instance, not a class: add brackets, as in {features.__name__}()."
        )
    spec = FEATURE_MAP_SPECS.get(features) if isinstance(features, str) else features
    if isinstance(spec, FeatureMapSpec):
        return spec
    if callable(spec):
        return CustomBasis(spec)
    raise make_unknown_name_error("feature map", features, FEATURE_MAP_SPECS)


def is_tabular_domain(domain: Domain) -> bool:
    """Return whether the bins are few or have no metric: `Discrete` states, or an integer array."""
    is_discrete = (
        domain.env_spaces.observation_space.discrete_start is not None
        and len(domain.cell_counts) == 1
    )
    return (
        is_discrete
        or domain.state_bins.size <= _MAX_TABULAR_BINS
        or _is_integer_array(domain.state_bins)
    )


def _is_integer_array(bins: Bins) -> bool:
    """Whether the cells are those of a high-dimensional integer `Box`, such as a symbolic image."""
    if not isinstance(bins, GridBins) or len(bins.dimensions) <= _MAX_SMOOTHED_DIMENSIONS:
        return False
    space = bins.env_spaces.observation_space
    is_box = space.value_count is None and not space.coordinates.is_categorical.all()
    return is_box and bins.has_integer_observations
