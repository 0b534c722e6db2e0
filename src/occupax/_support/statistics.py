"""Statistics of small samples, such as a few seeds or groups of episodes."""

import math

import numpy as np

from occupax.pytrees import Array

_RESAMPLE_COUNT = 2_000


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 0.975 quantile of Student's t distribution, to about seven digits."""
    # Not scipy.special.stdtrit, whose import adds 0.4 s to every sampled evaluation.
    # With t = √ν tan θ, the density of θ is proportional to cos θ to the power ν − 1.
    edges = np.linspace(0, min(np.pi / 2, 8 / degrees_of_freedom**0.5), 4_001)
    cumulative = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees_of_freedom - 1))
    return float(
        degrees_of_freedom**0.5 * np.tan(np.interp(0.95 * cumulative[-1], cumulative, edges[1:]))
    )


def compute_interquartile_mean(values: Array, axis: int = 0) -> Array:
    """Return the 25% trimmed mean along `axis`. The number trimmed is rounded down."""
    # Not scipy.stats.trim_mean, whose import takes 1 s and whose sum rounds differently.
    sorted_values = np.moveaxis(np.sort(np.asarray(values, float), axis), axis, 0)
    return sorted_values[
        len(sorted_values) // 4 : len(sorted_values) - len(sorted_values) // 4
    ].mean(axis=0)


def compute_bootstrap_interval(values: Array) -> tuple[Array, Array]:
    """Return a 95% bootstrap interval for the interquartile mean over the first axis.

    The percentile interval is too narrow for small samples, so it is expanded as Student's t
    expands the normal interval. Fewer than two values give NaN.
    """
    values = np.asarray(values, float)
    count = len(values)
    if count < 2:
        return (np.full(values.shape[1:], np.nan),) * 2
    resamples = np.random.default_rng(0).integers(count, size=(_RESAMPLE_COUNT, count))
    means = np.array(
        [compute_interquartile_mean(values[rows], 1) for rows in np.split(resamples, 20)]
    )
    tail_probability = (
        math.erfc(compute_t_quantile(count - 1) * np.sqrt(count / (count - 1) / 2)) / 2
    )
    low, high = np.quantile(
        np.concatenate(means), [tail_probability, 1 - tail_probability], axis=0, method="nearest"
    )
    return low, high
