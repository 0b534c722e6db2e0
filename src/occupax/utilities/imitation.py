"""Imitation by occupancy matching, against demonstrations or a target distribution."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr, xlogy

from occupax._support.errors import InputError, make_unknown_name_error, validate_bool
from occupax.core.alignment import align_by_label, extract_labels
from occupax.core.env_spaces import Labels
from occupax.datasets.demonstrations import Demonstrations
from occupax.pytrees import Array, pytree
from occupax.utilities.base import BaseUtility, format_call
from occupax.utilities.bins import Dimensions
from occupax.utilities.context import BindingContext
from occupax.utilities.demonstration_steps import DemonstrationSteps
from occupax.utilities.groups import build_bins, get_bin_labels
from occupax.utilities.lookup import (
    build_dense_features,
    build_table,
    get_action_labels,
    parse_finite_array,
)
from occupax.utilities.terms import Curvature, SeparableTerm, Term


@pytree
class DivergenceTerm(SeparableTerm):
    """The negative divergence between the normalised occupancy and `target`."""

    target: Array

    curvature = Curvature.CONCAVE

    def _get_probabilities(self, z: Array, bins: Array) -> tuple[Array, Array, Array]:
        """Return the policy's probabilities, the target's, and a differentiable copy of the first.

        The copy is 1 wherever the target is 0, so derivatives are finite in bins where both are 0.
        """
        probabilities = z / self.mass
        target = jnp.asarray(self.target)[bins]
        return probabilities, target, jnp.where(target > 0, jnp.maximum(probabilities, 0), 1)


@pytree
class JensenShannonTerm(DivergenceTerm):
    """The negative Jensen-Shannon divergence."""

    def evaluate_pointwise(self, z: Array, bins: Array) -> Array:
        probabilities, target, safe_probabilities = self._get_probabilities(z, bins)
        summands = (entr(safe_probabilities) + entr(target)) / 2 - entr(
            (safe_probabilities + target) / 2
        )
        return jnp.where(target > 0, summands, -probabilities * np.log(2) / 2)


@pytree
class KullbackLeiblerTerm(DivergenceTerm):
    """−KL(target ‖ policy)."""

    def evaluate_pointwise(self, z: Array, bins: Array) -> Array:
        _, target, safe_probabilities = self._get_probabilities(z, bins)
        return target * jnp.log(safe_probabilities) - xlogy(target, target)


@pytree
class SquaredDistanceTerm(DivergenceTerm):
    """The negative squared Euclidean distance between the distributions."""

    def evaluate_pointwise(self, z: Array, bins: Array) -> Array:
        probabilities, target, _ = self._get_probabilities(z, bins)
        return -((probabilities - target) ** 2)


@pytree
class FeatureDistanceTerm(Term):
    """The negative squared Euclidean distance between the feature means and `target`."""

    mass: float
    target: Array

    curvature = Curvature.CONCAVE

    def evaluate(self, z: Array) -> Array:
        return -((z / self.mass - self.target) ** 2).sum()


_DIVERGENCE_TERMS: dict[str, type[DivergenceTerm]] = {
    "js": JensenShannonTerm,
    "kl": KullbackLeiblerTerm,
    "squared": SquaredDistanceTerm,
}
_MAX_SAMPLE_ELEMENTS = 10_000_000
DIVERGENCES = (*_DIVERGENCE_TERMS, "features")


@dataclass(frozen=True, eq=False)
class Imitation(BaseUtility):
    """The negative divergence between the policy's normalised occupancy and a demonstrated one.

    Attributes:
        demonstrations: `Demonstrations`, or a list of `Episode`s.
        divergence: "js" (Jensen-Shannon), "kl" (demonstrations ‖ policy), "squared", or "features"
            for the squared distance between the means of `features`. The default is "features" if
            `features` is given, else "js".
        target: An alternative to `demonstrations`: the unnormalised target distribution over
            states, groups or state-action pairs, as an array or a mapping by label; or the target
            mean of `features`.
        actions: Whether to match state-action pairs instead of states. By default, True if the
            demonstrations or the target have actions.
        features: A (states, d) or (states, actions, d) array, a mapping by label, or a JAX function
            of a step.
        groups: A state aggregation, as for `Entropy`.
        dimensions: The observation coordinates to match, as for `Entropy`.

    Raises:
        InputError: Unless exactly one of `demonstrations` and `target` is given, or if `divergence`
            is unknown or the arguments conflict.

    Example:
        >>> import occupax as ox
        >>> utility = ox.Imitation([ox.Episode([0], actions=[2])], divergence="kl")
        >>> problem = ox.Problem("FrozenLake-v1", utility, horizon=1)
        >>> round(ox.evaluate(problem, "uniform").value, 3)  # -log 4
        -1.386
    """

    demonstrations: Any = None
    divergence: str | None = None
    _: KW_ONLY
    target: Any = None
    actions: bool | None = None
    features: Any = None
    groups: Any = None
    dimensions: Dimensions = None

    def __post_init__(self) -> None:
        if (self.demonstrations is None) == (self.target is None):
            raise InputError("Imitation requires exactly one of demonstrations and target.")
        if self.target is None:
            object.__setattr__(self, "demonstrations", Demonstrations.of(self.demonstrations))
        default = "js" if self.features is None else "features"
        divergence = default if self.divergence is None else str(self.divergence).lower()
        object.__setattr__(self, "divergence", divergence)
        if self.actions is not None:
            object.__setattr__(self, "actions", validate_bool("actions", self.actions))
        if self.divergence not in DIVERGENCES:
            raise make_unknown_name_error("divergence", self.divergence, DIVERGENCES)
        if (self.divergence == "features") != (self.features is not None):
            raise InputError(
                "features= must be given if and only if divergence='features'; got "
                f"divergence={self.divergence!r}."
            )
        bin_settings = (self.actions, self.groups, self.dimensions)
        if self.features is not None and any(setting is not None for setting in bin_settings):
            raise InputError("features= cannot be combined with actions=, groups= or dimensions=.")
        if self.actions and self.target is None and self.demonstrations.actions is None:
            raise InputError("The demonstrations have no actions to match. Use actions=False.")

    @property
    def reads_signals(self) -> bool:
        return callable(self.features)

    def bind(self, context: BindingContext) -> Term:
        context.require_fixed_mass(self)
        if self.features is not None:
            return self._build_feature_matching_term(context)
        if self.target is None:
            demonstration_steps = DemonstrationSteps.from_demonstrations(
                self.demonstrations, context
            )
            actions = demonstration_steps.has_actions if self.actions is None else self.actions
            context = _extend_observation_sample(context, demonstration_steps)
        else:
            target = self._build_target_distribution(context)
            actions = target.ndim == 2
        bins = build_bins(context, self, actions, self.groups, self.dimensions)
        if self.target is None:
            bins = bins.register_steps(demonstration_steps.steps)
        distribution = (
            demonstration_steps.compute_feature_mean(bins)
            if self.target is None
            else target.ravel()
        )
        return _DIVERGENCE_TERMS[str(self.divergence)](bins, context.criterion.mass, distribution)

    def _build_target_distribution(self, context: BindingContext) -> Array:
        row_labels = get_bin_labels(context, self, self.groups, self.dimensions)
        actions = get_action_labels(context) if context.env_spaces.action_count else None
        target = build_table(self.target, row_labels, actions, "target")
        if (target < 0).any() or not target.any():
            raise InputError(
                "target must be at least 0 everywhere, and not all 0; got the range "
                f"{target.min():g} to {target.max():g}."
            )
        if self.actions and target.ndim == 1:
            raise InputError("The target has no actions to match. Use actions=False.")
        if self.actions is False and target.ndim == 2:
            target = target.sum(axis=1)
        return target / target.sum()

    def _build_feature_matching_term(self, context: BindingContext) -> Term:
        features = build_dense_features(self.features, context, self)
        if self.target is None:
            demonstration_steps = DemonstrationSteps.from_demonstrations(
                self.demonstrations, context
            )
            target = demonstration_steps.compute_feature_mean(features)
            perturbed_steps = demonstration_steps.perturb_imputed_values()
            if not np.array_equal(target, perturbed_steps.compute_feature_mean(features)):
                raise InputError(
                    f"The features of {self} read a value that the demonstrations do not contain: "
                    "a reward, a signal, an action, or the final observation of an episode."
                )
        else:
            target = self.target
            frame = extract_labels(self.features)
            if frame is not None and frame.column_keys is not None:
                target = align_by_label(target, Labels(frame.column_keys, "feature"), "target")
            target = parse_finite_array(target, "target").ravel()
            if target.size != features.size:
                raise InputError(
                    f"target must have one mean for each of {features.size} features; got "
                    f"{target.size} values."
                )
        return FeatureDistanceTerm(features, context.criterion.mass, target)

    def __str__(self) -> str:
        return format_call("imitation", str(self.divergence))


def _extend_observation_sample(
    context: BindingContext, demonstration_steps: DemonstrationSteps
) -> BindingContext:
    """Add the demonstrated observations to the sample that determines the grid's cell widths."""
    if context.observation_sample is None:
        return context
    observations = demonstration_steps.steps.observation
    visited = context.env_spaces.observation_space.to_coordinates(
        observations[:: 1 + observations.size // _MAX_SAMPLE_ELEMENTS]
    )
    return dataclasses.replace(
        context, observation_sample=np.concatenate([context.observation_sample, visited])
    )
