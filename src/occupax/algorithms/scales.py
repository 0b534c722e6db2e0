"""The scales that learners use where the samples show no variation to measure."""

import jax.numpy as jnp
import numpy as np

from occupax.pytrees import Array, get_namespace
from occupax.utilities.features import SignalFeatures
from occupax.utilities.objective import ConstrainedObjective

NEGLIGIBLE_SCALE = 2.0**-60
"""The scale of a reward that has not varied yet.

A normalised step is the same at any scale, but running averages remember the scale. This one is
far below any real reward, which therefore replaces it at once, and far above float32's underflow.
"""

# A sum over the steps of an iteration is accurate to about this many units in the last place.
_ROUNDING_ULPS = 16


def compute_rounding_error(value: Array) -> Array:
    """Return the difference between sampled totals near `value` that rounding alone can explain."""
    return _ROUNDING_ULPS * float(np.finfo(jnp.result_type(float)).eps) * abs(value)


def compute_utility_scale(
    objective: ConstrainedObjective, variation: Array, value: Array, centers_signals: Array
) -> Array:
    """Return the unit of Lagrange multipliers times constraint values. It is always positive.

    Args:
        objective: The utility and its constraints.
        variation: How much the sampled utility has varied during the run.
        value: A sampled value of the utility.
        centers_signals: Whether the learner subtracts each signal's offset.

    Returns:
        `variation`, unless the utility has been constant and the learner's gradients contain that
        constant. The multipliers must then outweigh it, so the result is `abs(value)`.
    """
    xp = get_namespace(variation, value, centers_signals)
    is_constant = variation <= compute_rounding_error(value)
    reads_only_signals = all(
        isinstance(term.features, SignalFeatures) for term in objective.utility.terms
    )
    is_centered = xp.logical_and(centers_signals, reads_only_signals)
    scale = xp.where(is_constant & ~is_centered, abs(value), variation)
    return xp.where(scale > 0, scale, NEGLIGIBLE_SCALE)
