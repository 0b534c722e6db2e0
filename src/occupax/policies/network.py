"""Multilayer perceptron policies, and the normalisation of their inputs."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import jax
import numpy as np

from occupax._support.errors import reraise_conversion_errors, validate_int
from occupax.core.spaces import Space
from occupax.core.trajectory import Step
from occupax.policies.base import PolicyArchitecture, PolicySpec
from occupax.pytrees import Array, PyTree, get_namespace, take_rows

# A categorical coordinate with more values than this is encoded as a number, not one-hot.
_MAX_ONE_HOT_SIZE = 1_024
# Among several coordinates, one with more values than this is probably ordinal. It is also encoded
# as a number, so that the network generalises between neighbouring values.
_MAX_UNORDERED_SIZE = 32
_MAX_DENSE_ONE_HOT_INPUTS = 64
# Normalised inputs are clipped, so that an outlier cannot saturate every unit.
MAX_SCALED_INPUT = 10.0
# Bounds this many times wider than the sampled scale are ignored, as are categorical bounds.
_MAX_BOUND_TO_SCALE_RATIO = 64


@lru_cache(maxsize=64)
def get_input_columns(space: Space) -> tuple[Array, Array, Array]:
    """Return the numeric coordinates, and the coordinate and value of each one-hot input."""
    is_one_hot = space.coordinates.is_categorical & (space.sizes <= _MAX_ONE_HOT_SIZE)
    one_hot_inputs = [
        (i, v) for i in np.flatnonzero(is_one_hot) for v in range(int(space.sizes[i]))
    ]
    coordinate, offset = np.array(one_hot_inputs, int).reshape(-1, 2).T
    is_ordinal = (space.sizes > _MAX_UNORDERED_SIZE) & (space.dimensions > 1)
    numeric = np.flatnonzero(~is_one_hot | is_ordinal)
    return numeric, coordinate, space.coordinates.low[coordinate] + offset


def compute_raw_inputs(
    spec: PolicySpec,
    observation: Array,
    time: Array,
    accumulated_return: Array,
    one_hot: bool = True,
) -> Array:
    """Return unnormalised inputs along the last axis. `one_hot=False` omits the one-hot ones."""
    xp = get_namespace(observation, time, accumulated_return)
    space = spec.env_spaces.observation_space
    vector = space.to_coordinates(observation)
    numeric, coordinate, value = get_input_columns(space)
    parts = [vector[..., numeric] if value.size else vector]
    if value.size and one_hot:
        parts.append(vector[..., coordinate] == value)
    if spec.observes_time:
        horizon = spec.criterion.horizon
        elapsed = time / horizon if horizon else 1 - spec.criterion.compute_step_weight(time)
        parts.append(xp.asarray(elapsed)[..., None])
    if spec.observes_accumulated_return:
        parts.append(xp.asarray(accumulated_return)[..., None])
    return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1)


def find_numeric_inputs(spec: PolicySpec) -> Array:
    """Return the mask of the inputs whose normalisation is estimated from samples."""
    numeric, coordinate, _ = get_input_columns(spec.env_spaces.observation_space)
    counts = [
        len(numeric),
        len(coordinate) + spec.observes_time,
        spec.observes_accumulated_return,
    ]
    return np.repeat([True, False, True], counts)


def compute_input_scaling(spec: PolicySpec, sample: Step | None) -> dict[str, Array]:
    """Return each input's mean and scale, under the stored keys "centre" and "spread"."""
    is_numeric = find_numeric_inputs(spec)
    space = spec.env_spaces.observation_space
    mean = np.zeros(len(is_numeric))
    scale = np.ones(len(is_numeric))
    numeric = get_input_columns(space)[0]
    low = space.coordinates.low[numeric]
    high = space.coordinates.high[numeric]
    bounded_indices = np.flatnonzero(np.isfinite(high - low) & (high > low))
    if sample is not None:
        inputs = compute_raw_inputs(spec, sample.observation, sample.time, sample.earned)
        inputs = inputs.astype(float)
        std = inputs.std(axis=0)
        mean = np.where(is_numeric, inputs.mean(axis=0), 0)
        # The factor 2 allows for a trained policy covering more states than the uniform one.
        scale = np.where(is_numeric & (std > 0), 2 * std, 1)
    half_range = (high - low)[bounded_indices] / 2
    has_variance = (
        np.zeros(len(bounded_indices), bool) if sample is None else std[bounded_indices] > 0
    )
    mean[bounded_indices] = np.where(
        has_variance, mean[bounded_indices], low[bounded_indices] + half_range
    )
    ignores_bounds = space.coordinates.is_categorical[numeric][bounded_indices] | (
        half_range > _MAX_BOUND_TO_SCALE_RATIO * scale[bounded_indices]
    )
    min_scale = np.where(ignores_bounds, 0, half_range / 4)
    scale[bounded_indices] = np.where(
        has_variance, np.maximum(scale[bounded_indices], min_scale), half_range
    )
    return {"centre": mean, "spread": scale}


def scale_inputs(scaling: dict[str, Array], inputs: Array) -> Array:
    xp = get_namespace(inputs, scaling["centre"])
    if xp is not np:
        scaling = jax.lax.stop_gradient(scaling)
    inputs = (inputs - scaling["centre"]) / scaling["spread"]
    return xp.minimum(xp.maximum(inputs, -MAX_SCALED_INPUT), MAX_SCALED_INPUT)


@dataclass(frozen=True)
class Network(PolicyArchitecture):
    """A multilayer perceptron policy architecture with tanh activations.

    The output layer is initialised to zero, so discrete actions start uniform. The observation
    normalisation is saved with the parameters, but is not trained.

    Attributes:
        hidden: The sizes of the hidden layers. `()` gives a linear policy.
        reads_time: Whether the time index is an input under a finite horizon.

    Raises:
        InputError: If `hidden` is not a sequence of positive integers.

    Example:
        >>> import occupax as ox
        >>> ox.Network(hidden=[32, 32])
        Network(hidden=(32, 32), reads_time=True)
    """

    hidden: tuple[int, ...] = (64, 64)
    reads_time: bool = True

    def __post_init__(self) -> None:
        with reraise_conversion_errors("hidden must be the layers' widths, such as (64, 64)"):
            widths = tuple(validate_int("A hidden layer's width", width) for width in self.hidden)
        object.__setattr__(self, "hidden", widths)

    def needs_sample(self, spec: PolicySpec) -> bool:
        """Return whether any input is normalised from samples."""
        return bool(find_numeric_inputs(spec).any())

    def init(self, spec: PolicySpec, seed: int, sample: Step | None) -> PyTree:
        """Return the input normalisation and the initial layers."""
        rng = np.random.default_rng(seed)
        scaling = compute_input_scaling(spec, sample)
        widths = [len(scaling["centre"]), *self.hidden]
        # Only one input of each one-hot group is nonzero, so each group adds 1 to the fan-in.
        input_fan_in = (
            spec.env_spaces.observation_space.dimensions
            + spec.observes_time
            + spec.observes_accumulated_return
        )
        fan_ins = [input_fan_in, *self.hidden]
        weights = [
            rng.normal(size=shape) / np.sqrt(fan_in)
            for shape, fan_in in zip(pairwise(widths), fan_ins, strict=False)
        ]
        weights.append(np.zeros((widths[-1], spec.distribution.param_count)))
        # Random weights on the one-hot copy of a number would dominate its numeric input.
        numeric, coordinate, _ = get_input_columns(spec.env_spaces.observation_space)
        weights[0][len(numeric) + np.flatnonzero(np.isin(coordinate, numeric))] = 0
        layers = [{"weight": weight, "bias": np.zeros(weight.shape[1])} for weight in weights]
        return {"scaling": scaling, "layers": layers}

    def apply(
        self,
        spec: PolicySpec,
        params: PyTree,
        observation: Array,
        time: Array,
        accumulated_return: Array,
    ) -> Array:
        """Return the network's outputs for one encoded observation."""
        first_layer, *later_layers = params["layers"]
        activations = (
            _apply_input_weights(spec, params, observation, time, accumulated_return)
            + first_layer["bias"]
        )
        for layer in later_layers:
            activations = (
                get_namespace(activations).tanh(activations) @ layer["weight"] + layer["bias"]
            )
        return activations


def _apply_input_weights(
    spec: PolicySpec, params: PyTree, observation: Array, time: Array, accumulated_return: Array
) -> Array:
    """Multiply normalised inputs by the first weights. Large one-hot groups use a row lookup."""
    space = spec.env_spaces.observation_space
    scaling = params["scaling"]
    weight = params["layers"][0]["weight"]
    numeric, coordinate, value = get_input_columns(space)
    if len(value) <= _MAX_DENSE_ONE_HOT_INPUTS:
        return (
            scale_inputs(scaling, compute_raw_inputs(spec, observation, time, accumulated_return))
            @ weight
        )
    xp = get_namespace(weight, observation)
    one_hot_coordinates, group_starts = np.unique(coordinate, return_index=True)
    offsets = xp.clip(
        space.to_coordinates(observation)[..., one_hot_coordinates] - value[group_starts],
        0,
        space.sizes[one_hot_coordinates] - 1,
    )
    rows = offsets.astype(np.int32) + (group_starts + len(numeric)).astype(np.int32)
    total = (weight[rows] if xp is np else take_rows(weight, rows)).sum(axis=-2)
    dense_rows = np.delete(np.arange(len(weight)), np.s_[len(numeric) : len(numeric) + len(value)])
    if not dense_rows.size:
        return total
    inputs = compute_raw_inputs(spec, observation, time, accumulated_return, one_hot=False)
    inputs = scale_inputs(
        {name: statistic[dense_rows] for name, statistic in scaling.items()}, inputs
    )
    return total + inputs @ weight[dense_rows]
