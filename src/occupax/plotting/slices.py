"""Plot a policy on a two-dimensional slice of a non-enumerable observation space."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from occupax.plotting.style import HEATMAP_COLORMAP, PALETTE, add_legend_below
from occupax.policies.distributions import Categorical
from occupax.policies.policy import Policy, compute_state_outputs
from occupax.pytrees import Array

_RESOLUTION = 60
# The half-range of an unbounded coordinate, in units of the policy's input scale.
_HALF_RANGE_SCALES = 2.5


def has_slice(policy: Policy) -> bool:
    return policy.spec.env_spaces.observation_space.value_count is None


def _compute_plot_ranges(policy: Policy) -> tuple[Array, Array]:
    low, high, _, is_categorical = policy.spec.env_spaces.observation_space.coordinates
    mean = np.zeros(len(low))
    scale = np.ones(len(low))
    if isinstance(policy.params, dict) and "scaling" in policy.params and not is_categorical.any():
        mean = policy.params["scaling"]["centre"][: len(low)]
        scale = policy.params["scaling"]["spread"][: len(low)]
    is_bounded = np.isfinite(low) & np.isfinite(high)
    typical_low = np.clip(mean - _HALF_RANGE_SCALES * scale, low, high)
    typical_high = np.clip(mean + _HALF_RANGE_SCALES * scale, low, high)
    return np.where(is_bounded, low, typical_low), np.where(is_bounded, high, typical_high)


def draw_policy_slice(axes: Axes, policy: Policy) -> None:
    """Vary the two coordinates to which `policy` is most sensitive; fix the rest at mid-range."""
    member = policy.members[0 if policy.weights is None else int(np.argmax(policy.weights))]
    spec = member.spec
    low, high = _compute_plot_ranges(member)
    is_integer = spec.env_spaces.observation_space.coordinates.is_integer

    def compute_outputs(unit_points: Array) -> Array:
        points = low + unit_points.reshape(-1, len(low)) * (high - low)
        points = np.where(is_integer, points.round(), points)
        outputs = compute_state_outputs(spec, member.params, points, np.zeros(len(points), int))
        return np.asarray(outputs).reshape(*unit_points.shape[:-1], -1)

    perturbations = np.eye(len(low))[:256] / 10
    above, below = compute_outputs(np.stack([0.5 + perturbations, 0.5 - perturbations]))
    sensitivity = np.abs(above - below).sum(axis=1)
    x_index, y_index = np.resize(np.sort(np.argsort(-sensitivity)[:2]), 2)
    unit_range = np.linspace(0, 1, _RESOLUTION)
    unit_grid = np.full((_RESOLUTION, _RESOLUTION, len(low)), 0.5)
    unit_grid[..., y_index] = unit_range[:, None]
    unit_grid[..., x_index] = unit_range
    outputs = compute_outputs(unit_grid)
    high_edges = np.where(high > low, high, low + 1)  # An image needs a nonzero width.
    extent = (low[x_index], high_edges[x_index], low[y_index], high_edges[y_index])
    layout: Any = {"origin": "lower", "aspect": "auto", "extent": extent}
    axes.set(xlabel=f"observation[{x_index}]", ylabel=f"observation[{y_index}]")
    if x_index == y_index:
        axes.set(yticks=[], ylabel="")
    distribution = spec.distribution
    if isinstance(distribution, Categorical):
        probabilities = distribution.compute_probabilities(outputs, None)
        modes = probabilities.argmax(axis=-1)
        distinct_modes = np.unique(modes)
        image = to_rgba_array(PALETTE)[np.searchsorted(distinct_modes, modes) % len(PALETTE)]
        image[..., 3] = probabilities.max(axis=-1).clip(0, 1) ** 2
        axes.imshow(image, **layout)
        labels = [
            f"action {spec.env_spaces.decode_action(int(mode))}"
            for mode in distinct_modes[: len(PALETTE)]
        ]
        add_legend_below(axes, [Patch(color=color) for color in PALETTE[: len(labels)]], labels)
        axes.set_title("Most probable action, on a 2-D slice")
        return
    medians = [distribution.compute_median(row, None) for row in np.concatenate(outputs)]
    first_coordinate = spec.env_spaces.to_action_coordinates(np.array(medians))[:, 0]
    heatmap = axes.imshow(
        first_coordinate.reshape(_RESOLUTION, _RESOLUTION), cmap=HEATMAP_COLORMAP, **layout
    )
    colorbar = axes.figure.colorbar(heatmap, ax=axes, label="action[0]")
    colorbar.outline.set_visible(False)
    axes.set_title("Median action, on a 2-D slice")
