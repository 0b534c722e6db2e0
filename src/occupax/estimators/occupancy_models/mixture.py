"""A Gaussian mixture over the cells, fitted by stepwise expectation-maximisation."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc

from occupax.estimators.occupancy_models.domain import Domain
from occupax.estimators.occupancy_models.features import OccupancyModelSpec
from occupax.estimators.occupancy_models.models import OccupancyModel, update_moving_average
from occupax.pytrees import Array, PyTree, pytree

_MAX_COMPONENTS = 1_024
# In squared cells. A component with this variance has 99.9% of its mass in one cell.
_MIN_VARIANCE = 0.02
# A component below this fraction of the uniform weight receives mass at its anchor point, which
# revives components that have lost all their samples.
_MIN_RELATIVE_WEIGHT = 0.02


@dataclass(frozen=True, repr=False)
class GaussianMixture(OccupancyModelSpec):
    """An occupancy model for `PGOMA`: a mixture of Gaussians with diagonal covariances.

    The components follow the samples, so the space may be unbounded.

    Attributes:
        components: The number of mixture components, at most 1,024.
        grid: The shape of a row-major grid, such as `(rows, columns)`, whose cells are the states
            of a `Discrete` space. By default such states lie on a line.

    Raises:
        InputError: If an argument is not a positive integer, or `components` exceeds its maximum.

    Example:
        >>> import occupax as ox
        >>> ox.PGOMA(model=ox.GaussianMixture(8)).model
        GaussianMixture(components=8)
    """

    components: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_count("components", _MAX_COMPONENTS)

    def bind(self, domain: Domain) -> "MixtureModel":
        """Return the mixture model over `domain`."""
        shape = (self.components, len(domain.cell_counts) + (domain.action_count > 1))
        return MixtureModel(domain, np.random.default_rng(0).normal(size=shape))


@pytree
class MixtureModel(OccupancyModel):
    """A cell's occupancy is the density's integral over it; edge cells extend to infinity."""

    _domain: Domain
    anchors: Array
    """Of shape (components, coordinates), in standard deviations from the global mean."""

    @property
    def domain(self) -> Domain:
        return self._domain

    @property
    def size(self) -> int:
        return len(self.anchors) + 2 * int(self.anchors.size)

    @property
    def support_size(self) -> Array:
        return self._domain.window_cell_count * self._domain.action_count

    def init(self) -> PyTree:
        component_count, coordinate_count = self.anchors.shape
        low = jnp.append(self._domain.low, 0)[:coordinate_count]
        high = jnp.append(self._domain.high, self._domain.action_count)[:coordinate_count]
        return {
            "share": jnp.full(component_count, 1 / component_count),
            "mean": (low + high - 1) / 2 + (high - low) / 8 * self.anchors,
            "variance": jnp.broadcast_to(((high - low) / 4) ** 2, self.anchors.shape),
            "mass": jnp.zeros(()),
        }

    def _get_coordinates(self, points: Array) -> Array:
        return points[:, None, : self.anchors.shape[1]]

    def add_statistics(
        self, weights: PyTree, statistics: Array, points: Array, masses: Array
    ) -> Array:
        # Central moments avoid cancellation far from the origin.
        deviations = self._get_coordinates(points) - weights["mean"]
        variance = weights["variance"]
        energy = (deviations**2 / variance + jnp.log(variance)).sum(-1) / 2
        log_odds = jnp.log(weights["share"]) - energy
        responsibilities = (masses[:, None] * jax.nn.softmax(log_odds, axis=1))[..., None]
        moments = [
            (responsibilities * power).sum(axis=0) for power in (1, deviations, deviations**2)
        ]
        return statistics + jnp.concatenate(moments, axis=1).ravel()

    def update(self, weights: PyTree, statistics: Array, mass: Array, rate: Array) -> PyTree:
        mean = weights["mean"]
        coordinate_count = self.anchors.shape[1]
        batch = statistics.reshape(len(mean), -1) / mass
        count, first, second = jnp.split(batch, [1, 1 + coordinate_count], axis=1)
        mixing_weights = weights["share"][:, None]
        count = update_moving_average(mixing_weights, count, rate)
        first = rate * first
        second = update_moving_average(mixing_weights * weights["variance"], second, rate)

        global_mean = (count * mean + first).sum(axis=0)
        mean_offsets = mean - global_mean
        global_variance = (second + 2 * first * mean_offsets + count * mean_offsets**2).sum(axis=0)
        global_variance = jnp.maximum(global_variance, _MIN_VARIANCE)
        anchor_offsets = self.anchors * jnp.sqrt(global_variance) - mean_offsets
        added_mass = jnp.maximum(_MIN_RELATIVE_WEIGHT / len(mean) - count, 0)
        count = count + added_mass
        first = first + added_mass * anchor_offsets
        second += added_mass * (anchor_offsets**2 + global_variance)

        shift = first / count
        return {
            "share": count[:, 0] / count.sum(),
            "mean": mean + shift,
            "variance": jnp.maximum(second / count - shift**2, _MIN_VARIANCE),
            "mass": update_moving_average(weights["mass"], mass, rate),
        }

    def predict_occupancy(self, weights: PyTree, points: Array) -> Array:
        coordinates = self._get_coordinates(points)
        axis_sizes = np.array([*self._domain.cell_counts, self._domain.action_count])
        axis_sizes = axis_sizes[: coordinates.shape[-1]]
        deviations = coordinates - weights["mean"]
        lower_edges = jnp.where(
            (coordinates == 0) & np.isfinite(axis_sizes), -np.inf, deviations - 0.5
        )
        upper_edges = jnp.where(coordinates == axis_sizes - 1, np.inf, deviations + 0.5)
        # Reflect into the upper tail, where the difference of erfc values avoids cancellation.
        near_edges = jnp.where(deviations > 0, lower_edges, -upper_edges)
        far_edges = jnp.where(deviations > 0, upper_edges, -lower_edges)
        scale = jax.lax.rsqrt(2 * weights["variance"])
        axis_probabilities = (erfc(near_edges * scale) - erfc(far_edges * scale)) / 2
        return weights["mass"] * (axis_probabilities.prod(axis=-1) @ weights["share"])
