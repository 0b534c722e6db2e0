"""Feature maps φ over a domain, each with its least-squares solution under uniform weighting.

With the Gram matrix G = Σ φφᵀ over the cells, the optimal weights for an occupancy λ are G⁻¹ Σ λ(x)
φ(x). That sum is Σ γᵗ φ(xₜ) along a rollout, so no cell needs to be visited twice.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError
from occupax.estimators.occupancy_models.domain import Domain
from occupax.pytrees import Array, pytree, static, take_rows
from occupax.utilities.bins import hash_cells

# G is summed over the whole window, or estimated from this many of its cells.
_REFERENCE_CELL_COUNT = 4_096
_RIDGE = 1e-5


@pytree
class FeatureMap(ABC):
    """A feature map φ on the points of `domain`."""

    domain: Domain

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of φ."""

    @abstractmethod
    def compute_inner_products(self, weights: Array, points: Array) -> Array:
        """Return ⟨φ(point), weights⟩ for each point."""

    def compute_moments(self, points: Array, masses: Array) -> Array:
        """Return Σ mass · φ(point)."""
        _, transpose = jax.vjp(
            lambda weights: self.compute_inner_products(weights, points), jnp.zeros(self.size)
        )
        return transpose(masses)[0]

    @abstractmethod
    def add_solution(self, weights: Array, points: Array, masses: Array) -> Array:
        """Return weights + G⁻¹ Σ mass · φ(point)."""

    @property
    def support_size(self) -> Array:
        """The number of cells over which the predictions are distributed."""
        return self.domain.size

    def compute_total_mass(self, weights: Array, fitted_mass: Array) -> Array:
        """Return the sum of the positive predictions of `weights`, fitted to `fitted_mass`."""
        return fitted_mass

    def estimate_max_squared_norm(self) -> float:
        """Return approximately the maximum of ‖φ‖²."""
        return 1.0


@pytree
class OneHotMap(FeatureMap):
    """One indicator feature for each bin."""

    @property
    def size(self) -> int:
        return self.domain.size

    def compute_inner_products(self, weights: Array, points: Array) -> Array:
        return take_rows(weights, self.domain.compute_indices(points))

    def add_solution(self, weights: Array, points: Array, masses: Array) -> Array:
        return weights.at[self.domain.compute_indices(points)].add(masses)

    def compute_total_mass(self, weights: Array, fitted_mass: Array) -> Array:
        return jnp.maximum(weights, 0).sum()


@pytree
class TileMap(FeatureMap):
    """Tile coding. Each tiling is fitted independently, and the predictions are averaged.

    That keeps the predictions positive, and avoids a Gram matrix over an unbounded space.
    """

    widths: Array
    """The tile widths in cells, of shape (tilings, coordinates of a point)."""
    offsets: Array
    slot_count: int = static()

    @property
    def size(self) -> int:
        return len(self.widths) * self.slot_count

    def _compute_tiles(self, points: Array) -> Array:
        return (points[:, None] + self.offsets) // self.widths

    def _compute_slots(self, tiles: Array) -> Array:
        return hash_cells(tiles, self.slot_count) + self.slot_count * jnp.arange(len(self.widths))

    def compute_inner_products(self, weights: Array, points: Array) -> Array:
        return take_rows(weights, self._compute_slots(self._compute_tiles(points))).mean(axis=1)

    def add_solution(self, weights: Array, points: Array, masses: Array) -> Array:
        tiles = self._compute_tiles(points)
        axis_sizes = np.array([*self.domain.cell_counts, self.domain.action_count])
        tile_starts = (tiles * self.widths - self.offsets).astype(float)
        clipped_widths = jnp.minimum(tile_starts + self.widths, axis_sizes) - jnp.maximum(
            tile_starts, 0
        )
        volumes = jnp.where(np.isfinite(axis_sizes), clipped_widths, self.widths).prod(axis=-1)
        return weights.at[self._compute_slots(tiles)].add(masses[:, None] / volumes)


@pytree
class DenseMap(FeatureMap):
    """A dense basis over cells, with separate weights for each discrete action."""

    basis: Any
    """A pytree that is called with the domain and one cell."""
    reference_values: Array = None
    """The basis at a uniform sample of the window's cells."""
    inverse_gram: Array = None

    @classmethod
    def from_basis(cls, domain: Domain, basis: Any) -> "DenseMap":
        window_shape = domain.high - domain.low
        if np.log(window_shape).sum() <= np.log(_REFERENCE_CELL_COUNT + 0.5):
            cells = np.indices(window_shape.astype(int)).reshape(len(window_shape), -1).T
        else:
            cells = (
                np.random.default_rng(0).random((_REFERENCE_CELL_COUNT, len(window_shape)))
                * window_shape
            )
        feature_map = cls(domain, basis)
        basis_values = np.asarray(
            _evaluate_basis(feature_map, np.floor(cells + domain.low).astype(np.int32)), float
        )
        if not np.isfinite(basis_values).all() or not basis_values.any():
            raise InputError("The occupancy model's features must be finite, and not all zero.")
        # Normalise each feature, so that the ridge penalty is independent of units.
        scale = np.sqrt((basis_values**2).mean(axis=0))
        scale = np.outer(*[np.where(scale > 0, scale, 1)] * 2)
        gram = basis_values.T @ basis_values / len(basis_values) / scale + _RIDGE * np.eye(
            len(scale)
        )
        inverse_gram = np.linalg.inv(gram) / scale / float(domain.window_cell_count)
        return replace(feature_map, reference_values=basis_values, inverse_gram=inverse_gram)

    @property
    def size(self) -> int:
        return self.domain.action_count * len(self.inverse_gram)

    def evaluate_basis(self, cells: Array) -> Array:
        return jax.vmap(lambda cell: self.basis(self.domain, cell))(cells)

    def _split_by_action(self, weights: Array) -> Array:
        return weights.reshape(self.domain.action_count, -1)

    def compute_inner_products(self, weights: Array, points: Array) -> Array:
        action_values = self.evaluate_basis(points[:, :-1]) @ self._split_by_action(weights).T
        is_selected = points[:, -1:] == jnp.arange(self.domain.action_count)
        return jnp.where(is_selected, action_values, 0).sum(axis=1)

    def add_solution(self, weights: Array, points: Array, masses: Array) -> Array:
        moments = self._split_by_action(self.compute_moments(points, masses))
        return weights + (moments @ self.inverse_gram).ravel()

    @property
    def support_size(self) -> Array:
        return self.domain.window_cell_count * self.domain.action_count

    def compute_total_mass(self, weights: Array, fitted_mass: Array) -> Array:
        predictions = self.reference_values @ self._split_by_action(weights).T
        return jnp.maximum(predictions, 0).mean() * self.support_size

    def estimate_max_squared_norm(self) -> float:
        return float((np.asarray(self.reference_values) ** 2).sum(axis=1).max())


_evaluate_basis = jax.jit(DenseMap.evaluate_basis)
