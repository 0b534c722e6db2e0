"""Exploration utilities: entropy and log-coverage of the occupancy measure."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr

from occupax._support.errors import InputError, validate_bool, validate_positive_float
from occupax.pytrees import Array, pytree, static
from occupax.utilities.base import BaseUtility, format_call
from occupax.utilities.bins import Dimensions
from occupax.utilities.context import BindingContext
from occupax.utilities.features import Bins
from occupax.utilities.groups import build_bins, get_bin_labels
from occupax.utilities.lookup import build_table, get_action_labels
from occupax.utilities.terms import Curvature, MonotoneTransformTerm, SeparableTerm, Term

# The solver optimises the sum of powers, whose dynamic range is too large at higher orders.
_MAX_ORDER = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class VisitationUtility(BaseUtility):
    """The base class of utilities of a visitation histogram. `Entropy` documents the fields."""

    actions: bool = False
    groups: Any = None
    dimensions: Dimensions = None

    reads_signals = False

    def _build_bins(self, context: BindingContext) -> Bins:
        actions = validate_bool("actions", self.actions)
        return build_bins(context, self, actions, self.groups, self.dimensions)

    def _format_call(self, name: str, *settings: str | bool) -> str:
        return format_call(
            name,
            *settings,
            self.actions and "actions",
            self.groups is not None and "groups",
            self.dimensions is not None and f"dimensions={self.dimensions}",
        )


@pytree
class EntropyTerm(SeparableTerm):
    """The Shannon entropy −Σ p log p, with p = z / mass."""

    curvature = Curvature.CONCAVE

    def evaluate_pointwise(self, z: Array, bins: Array) -> Array:
        return entr(jnp.maximum(z, 0) / self.mass)


@pytree
class PowerTerm(SeparableTerm):
    """Σ pᵒʳᵈᵉʳ / (1 − order), with p = z / mass."""

    order: float = static()

    curvature = Curvature.CONCAVE

    def evaluate_pointwise(self, z: Array, bins: Array) -> Array:
        return (jnp.maximum(z, 0) / self.mass) ** self.order / (1 - self.order)


@pytree
class RenyiTerm(MonotoneTransformTerm):
    """The Rényi entropy, as a monotone transform of `PowerTerm`."""

    features: Bins
    mass: float
    order: float = static()

    @property
    def curvature(self) -> Curvature:
        return Curvature.CONCAVE if self.order < 1 else Curvature.UNKNOWN

    @property
    def inner_term(self) -> SeparableTerm:
        return PowerTerm(self.features, self.mass, self.order)

    def apply_transform(self, inner_value: Array) -> Array:
        return jnp.log((1 - self.order) * inner_value) / (1 - self.order)

    def evaluate(self, z: Array) -> Array:
        # Normalising by the maximum prevents high powers from underflowing.
        max_occupancy = jax.lax.stop_gradient(z.max())
        relative_sum = PowerTerm(self.features, max_occupancy, self.order).evaluate(z)
        entropy = self.apply_transform(relative_sum)
        return entropy + jnp.log(max_occupancy / self.mass) * self.order / (1 - self.order)


@dataclass(frozen=True, eq=False, kw_only=True)
class Entropy(VisitationUtility):
    """The entropy of the state distribution p (the normalised occupancy measure), in nats.

    Attributes:
        order: The order α, in (0, 10]. 1 gives the Shannon entropy; any other value gives the Rényi
            entropy log(Σ pᵅ) / (1 − α). Lower orders weight rare states more. Orders above 1 are
            not concave.
        actions: Whether to count state-action pairs instead of states.
        groups: A state aggregation, whose groups are counted instead of states: a list or array of
            each state's group, a mapping by label, or a function of the state. If states are not
            enumerable, `(function, count)` with a JAX function that returns 0 to count − 1.
        dimensions: The indices of the observation coordinates to count; all by default. A mapping
            also gives the cell width of each.

    Raises:
        InputError: If `order` is not in (0, 10].

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1", ox.Entropy(actions=True), horizon=1)
        >>> round(ox.evaluate(problem, "uniform").value, 3)  # log 4
        1.386
    """

    order: float = 1.0

    def __post_init__(self) -> None:
        if validate_positive_float("order", self.order) > _MAX_ORDER:
            raise InputError(
                f"order is limited to {_MAX_ORDER}; got {self.order}. To minimise the maximum "
                "state occupancy, use Utility(lambda table: -table.sum(axis=1).max(), "
                "concave=True)."
            )

    def bind(self, context: BindingContext) -> Term:
        context.require_fixed_mass(self)
        if self.order == 1:
            return EntropyTerm(self._build_bins(context), context.criterion.mass)
        return RenyiTerm(self._build_bins(context), context.criterion.mass, float(self.order))

    def __str__(self) -> str:
        return self._format_call("entropy", self.order != 1 and f"order={self.order:g}")


@pytree
class LogCoverageTerm(SeparableTerm):
    """Σ weight · log(z + sigma)."""

    sigma: float
    weights: Array | None = None

    curvature = Curvature.CONCAVE

    def evaluate_pointwise(self, z: Array, bins: Array) -> Array:
        weights = 1.0 if self.weights is None else jnp.asarray(self.weights)[bins]
        return weights * jnp.log(z + self.sigma)


@dataclass(frozen=True, eq=False)
class LogCoverage(VisitationUtility):
    """Σₛ weight(s) · log(λ(s) + sigma). Without weights, the utility of the N-VR-PG paper.

    Attributes:
        sigma: The positive smoothing constant. λ is not normalised.
        weights: Non-negative weights of the states or groups, as an array or a mapping by label in
            which omitted labels have weight 0. By default every weight is 1.
        actions: Whether to count state-action pairs instead of states.
        groups: A state aggregation, as for `Entropy`.
        dimensions: The observation coordinates to count, as for `Entropy`.

    Raises:
        InputError: If `sigma` is not positive.

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1", ox.LogCoverage(sigma=1.0), horizon=1)
        >>> round(ox.evaluate(problem, "uniform").value, 3)  # log 2
        0.693
    """

    sigma: float = 0.125
    _: KW_ONLY
    weights: Any = None

    def __post_init__(self) -> None:
        validate_positive_float("sigma", self.sigma)

    def bind(self, context: BindingContext) -> Term:
        bins = self._build_bins(context)
        weights = None
        if self.weights is not None:
            row_labels = get_bin_labels(context, self, self.groups, self.dimensions)
            actions = get_action_labels(context) if self.actions else None
            weights = build_table(self.weights, row_labels, actions, "weights").ravel()
            if (weights < 0).any() or not weights.any():
                raise InputError(
                    "weights must all be at least 0, and not all 0; got the range "
                    f"{weights.min():g} to {weights.max():g}."
                )
            weights = np.repeat(weights, bins.size // weights.size)
        return LogCoverageTerm(bins, context.criterion.mass, float(self.sigma), weights)

    def __str__(self) -> str:
        weights_setting = self.weights is not None and "weights"
        return self._format_call("log-coverage", f"sigma={self.sigma:g}", weights_setting)
