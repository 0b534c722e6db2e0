"""Features of the distribution of an outcome: the per-step reward or the episode return.

A function h of the return is a telescoping sum of the changes in h(accumulated return) at each
step, so its expectation is a discounted total like any other feature expectation.
"""

import jax.numpy as jnp
import numpy as np

from occupax.core.criterion import Criterion
from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree, static
from occupax.utilities.features import DenseFeatures, SparseFeatures

# If outcomes are not enumerable, bin widths grow by 0.6% per bin, out to `_MAX_STANDARD_DEVIATIONS`
# from the median.
_BIN_COUNT = 4_097
_MAX_STANDARD_DEVIATIONS = 1e4


def compute_next_accumulated_return(steps: Step, criterion: Criterion) -> Array:
    """Return the discounted return accumulated up to and including each step."""
    return steps.earned + criterion.compute_step_weight(steps.time) * steps.reward


def extract_outcomes(steps: Step | None, criterion: Criterion | None) -> Array:
    """Return the episode returns in `steps`, or the per-step rewards if `criterion` is None."""
    if steps is None:
        return np.zeros(1)
    if criterion is None:
        return np.asarray(steps.reward, float)
    is_final = steps.terminated | (steps.time == steps.time.max())
    return np.asarray(compute_next_accumulated_return(steps, criterion), float)[is_final]


@pytree
class MomentFeatures(DenseFeatures):
    """z = (Σ x, Σ x², the discounted step count), where x is the outcome minus `offset`."""

    offset: float
    criterion: Criterion | None = static()
    """The discounting of the return; None if the outcome is the per-step reward."""

    includes_absorbing_mass = False
    size = 3

    def compute_values(self, steps: Step) -> Array:
        if self.criterion is None:
            first = steps.reward - self.offset
            return jnp.stack([first, first**2, jnp.ones_like(first)], axis=1)
        endpoint_sum = steps.earned + compute_next_accumulated_return(steps, self.criterion)
        second = steps.reward * (endpoint_sum - 2 * self.offset)
        return jnp.stack([steps.reward, second, jnp.ones_like(second)], axis=1)

    @property
    def initial_expectations(self) -> Array:
        """The constant that z omits: the moments of the initial accumulated return, 0."""
        if self.criterion is None:
            return jnp.zeros(3)
        return jnp.stack([-self.offset, self.offset**2, 0.0])


@pytree
class HistogramFeatures(SparseFeatures):
    """z holds the mass of the outcomes nearest to each knot, then their total offset from it.

    The offsets make a bin exact whenever it contains a single value, wherever its knot is.
    """

    knots: Array
    criterion: Criterion | None = static()
    """The discounting of the return; None if the outcome is the per-step reward."""

    includes_absorbing_mass = False

    @classmethod
    def from_model_steps(cls, steps: Step, criterion: Criterion | None) -> "HistogramFeatures":
        """Place a knot at every distinct outcome in `steps`."""
        knots = np.unique(extract_outcomes(steps, criterion))
        # Merge returns that differ only by floating-point summation order.
        return cls(knots[np.append(True, np.diff(knots) > 1e-13 * np.abs(knots).max())], criterion)

    @classmethod
    def from_sample(cls, steps: Step | None, criterion: Criterion | None) -> "HistogramFeatures":
        """Place sinh-spaced knots: dense near the outcomes in `steps`, and sparse far from them."""
        outcomes = extract_outcomes(steps, criterion)
        limit = np.arcsinh(10 * _MAX_STANDARD_DEVIATIONS)
        median = np.median(outcomes)
        scale = outcomes.std() if np.ptp(outcomes) else abs(median) or 1.0
        return cls(median + scale / 10 * np.sinh(np.linspace(-limit, limit, _BIN_COUNT)), criterion)

    @property
    def size(self) -> int:
        return 2 * len(self.knots)

    def find_bins(self, outcomes: Array) -> tuple[Array, Array]:
        """Return the bin index of each outcome, and its offset from that bin's knot."""
        knots = jnp.asarray(self.knots)
        bins = jnp.searchsorted((knots[1:] + knots[:-1]) / 2, outcomes)
        return bins, outcomes - knots[bins]

    def compute_entries(self, steps: Step) -> tuple[Array, Array]:
        bin_count = len(self.knots)
        if self.criterion is None:
            bins, offset = self.find_bins(steps.reward)
            return jnp.stack([bins, bins + bin_count], 1), jnp.stack(
                [jnp.ones_like(offset), offset], 1
            )
        old_bins, old_offset = self.find_bins(steps.earned)
        new_bins, new_offset = self.find_bins(
            compute_next_accumulated_return(steps, self.criterion)
        )
        # Late steps have tiny weights, so avoid cancellation for a change within one bin.
        has_moved = new_bins != old_bins
        unit_mass = has_moved / jnp.where(
            has_moved, self.criterion.compute_step_weight(steps.time), 1
        )
        added_offset = jnp.where(has_moved, unit_mass * new_offset, steps.reward)
        return (
            jnp.stack([new_bins, old_bins, new_bins + bin_count, old_bins + bin_count], 1),
            jnp.stack([unit_mass, -unit_mass, added_offset, -unit_mass * old_offset], 1),
        )

    @property
    def initial_expectations(self) -> Array:
        """The constant that z omits: the histogram of the initial accumulated return, 0."""
        z = jnp.zeros(self.size)
        if self.criterion is None:
            return z
        zero_bin, offset = self.find_bins(jnp.zeros(()))
        return z.at[zero_bin].set(1).at[zero_bin + len(self.knots)].set(offset)
