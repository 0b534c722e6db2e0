"""Pseudo-rewards ∇F(λ̂) from fitted occupancy models.

Each separable term has a model, and is differentiated only at the sampled steps. Any other term,
such as a reward, has low-dimensional feature expectations z, which are tracked by a moving average.
"""

import jax
import jax.numpy as jnp

from occupax import estimators
from occupax.core.trajectory import Step, Trajectory
from occupax.estimators.occupancy_models.models import OccupancyModel, update_moving_average
from occupax.estimators.reward_estimator import Linearization, RewardEstimator, replace_features
from occupax.pytrees import Array, PyTree, pytree, static
from occupax.task import Task
from occupax.utilities.features import DenseFeatures, Features
from occupax.utilities.terms import MonotoneTransformTerm, SeparableTerm, Term


def get_separable_term(term: Term) -> SeparableTerm | None:
    """Return the separable term that `term` is or is a monotone transform of, if any."""
    inner = term.inner_term if isinstance(term, MonotoneTransformTerm) else term
    return inner if isinstance(inner, SeparableTerm) else None


@pytree
class FittedModel:
    """A term with its occupancy model and that model's current weights."""

    term: SeparableTerm
    model: OccupancyModel
    weights: PyTree

    @property
    def min_occupancy(self) -> Array:
        """0.001 times the uniform occupancy, as in `clip_min_occupancy`."""
        return 1e-3 * self.term.mass / self.model.support_size

    def predict_occupancy(self, steps: Step) -> Array:
        """Return λ̂ in the bin of each step, clipped from below at `min_occupancy`."""
        domain = self.model.domain
        points = domain.compute_points(steps)
        if domain.reads_action and not self.term.features.reads_action:
            # The model is over state-action pairs and the utility over states: marginalise.
            actions = jnp.arange(domain.action_count, dtype=points.dtype)[:, None]
            pairs = jnp.stack([points] * domain.action_count).at[..., -1].set(actions)
            predict_per_action = jax.vmap(self.model.predict_occupancy, (None, 0))
            predicted = predict_per_action(self.weights, pairs).sum(axis=0)
        else:
            predicted = self.model.predict_occupancy(self.weights, points)
        return jnp.maximum(predicted, self.min_occupancy)

    def has_bin(self, steps: Step) -> Array:
        return self.term.features.compute_indices(steps) >= 0


@pytree
class _SufficientStatistics(Features):
    """Features whose sum is the batch statistics from which a model is updated."""

    fitted: FittedModel

    @property
    def reads_action(self) -> bool:
        return self.fitted.model.domain.reads_action

    @property
    def size(self) -> int:
        return self.fitted.model.size

    def add_steps(self, z: Array, steps: Step, weights: Array) -> Array:
        model = self.fitted.model
        masses = weights * self.fitted.has_bin(steps)
        return model.add_statistics(
            self.fitted.weights, z, model.domain.compute_points(steps), masses.astype(z.dtype)
        )


@pytree
class _PredictionFeatures(DenseFeatures):
    """The pseudo-reward f′(λ̂); or, if `is_diagnostic`, (1, log of normalised λ̂, f(λ̂) / λ̂)."""

    fitted: FittedModel
    is_diagnostic: bool = static()

    @property
    def reads_action(self) -> bool:
        return self.fitted.term.features.reads_action

    @property
    def size(self) -> int:
        return 3 if self.is_diagnostic else 1

    def compute_values(self, steps: Step) -> Array:
        fitted = self.fitted
        term = fitted.term
        z = fitted.predict_occupancy(steps)
        bins = jnp.maximum(term.features.compute_indices(steps), 0)
        value, derivative = jax.jvp(
            lambda occupancy: term.evaluate_pointwise(occupancy, bins), (z,), (jnp.ones_like(z),)
        )
        # Before its first update, a model predicts `min_occupancy` everywhere.
        total_mass = jnp.maximum(
            fitted.model.compute_total_mass(fitted.weights),
            fitted.min_occupancy * fitted.model.support_size,
        )
        log_probability = jnp.log(jnp.minimum(z / total_mass, 1))
        columns = jnp.stack(
            [jnp.ones_like(z), log_probability, value / z] if self.is_diagnostic else [derivative],
            1,
        )
        return jnp.where(fitted.has_bin(steps)[:, None] & jnp.isfinite(columns), columns, 0)


@pytree
class OccupancyEstimate:
    """For each term: its model's weights and Σ f(λ̂); or, without a model, None and its z."""

    weights: tuple[PyTree, ...]
    feature_expectations: tuple[Array, ...]
    held_out_fit: Array
    """The mean held-out log-likelihood of the first model."""
    update_count: Array
    key: Array


@pytree
class OccupancyModelEstimator(RewardEstimator[OccupancyEstimate]):
    """Differentiates the utility at the predictions of fitted models. Batches are whole episodes.

    Attributes:
        models: For each term of the objective, its occupancy model, or None.
        fit_rate: The fraction of the estimate that a batch replaces. The first batches replace
            more, so that they count equally.
    """

    models: tuple[OccupancyModel | None, ...]
    fit_rate: Array

    def init(self, task: Task, key: Array) -> OccupancyEstimate:
        pairs = zip(self.models, task.goal.zeros(), strict=True)
        expectations = tuple(z if model is None else jnp.zeros(()) for model, z in pairs)
        weights = tuple(model and model.init() for model in self.models)
        return OccupancyEstimate(
            weights, expectations, jnp.zeros(()), jnp.zeros((), jnp.int32), key
        )

    def _bind_models(self, task: Task, state: OccupancyEstimate) -> list[FittedModel | None]:
        terms = map(get_separable_term, task.goal.terms)
        return [
            FittedModel(term, model, weights) if term and model else None
            for term, model, weights in zip(terms, self.models, state.weights, strict=True)
        ]

    def update(
        self, task: Task, state: OccupancyEstimate, trajectory: Trajectory
    ) -> OccupancyEstimate:
        return self._add_batch(task, state, trajectory, refit=True)

    def _add_batch(
        self, task: Task, state: OccupancyEstimate, trajectory: Trajectory, *, refit: bool
    ) -> OccupancyEstimate:
        """Score the models on `trajectory`, then with `refit` fit them to it."""
        rate = jnp.maximum(1 / (state.update_count + 1), jnp.asarray(self.fit_rate))
        weights = list(state.weights)
        expectations = list(state.feature_expectations)
        log_likelihoods = []
        for index, fitted in enumerate(self._bind_models(task, state)):
            if fitted is None:
                (z,) = estimators.occupancy(
                    replace_features(task, task.goal.features[index]), trajectory
                )
                expectations[index] = update_moving_average(expectations[index], z, rate)
                continue
            features: list[Features] = [_PredictionFeatures(fitted, is_diagnostic=True)]
            if refit:
                features.append(_SufficientStatistics(fitted))
            (mass, log_likelihood, value), *statistics = estimators.occupancy(
                replace_features(task, *features), trajectory
            )
            expectations[index] = value
            log_likelihoods.append(log_likelihood / mass)
            if refit:
                weights[index] = fitted.model.update(fitted.weights, statistics[0], mass, rate)
        held_out_fit = state.held_out_fit
        if log_likelihoods:
            held_out_fit = update_moving_average(held_out_fit, log_likelihoods[0], rate)
        return OccupancyEstimate(
            tuple(weights), tuple(expectations), held_out_fit, state.update_count + 1, state.key
        )

    def linearize(self, task: Task, state: OccupancyEstimate) -> Linearization:
        objective = task.goal
        factors = [*objective.utility.weights]
        multipliers = task.lagrange_multipliers
        for constraint, multiplier in zip(objective.constraints, multipliers, strict=True):
            factors += [-multiplier * weight for weight in constraint.violation.weights]
        fitted_models = self._bind_models(task, state)
        features: list[Features] = []
        gradients = []
        for term, fitted, z, factor in zip(
            objective.terms, fitted_models, state.feature_expectations, factors, strict=True
        ):
            if fitted is None:
                gradient = jax.grad(term.evaluate)(term.clip_to_domain(z))
            elif isinstance(term, MonotoneTransformTerm):
                gradient = jax.grad(term.apply_transform)(z)[None]
            else:
                gradient = 1.0
            features.append(term.features if fitted is None else _PredictionFeatures(fitted, False))
            weighted_gradient = jnp.where(jnp.isfinite(gradient), factor * gradient, 0)
            gradients.append(jnp.atleast_1d(weighted_gradient))
        return Linearization(tuple(features), tuple(gradients))

    def estimate_values(self, task: Task, state: OccupancyEstimate) -> Array:
        """A modelled term sums f(λ̂) over the bins that the policy visits, from the last batch."""
        objective = task.goal
        term_values = []
        for term, model, z in zip(
            objective.terms, self.models, state.feature_expectations, strict=True
        ):
            if model is None:
                term_values.append(term.evaluate(term.clip_to_domain(z)))
            elif isinstance(term, MonotoneTransformTerm):
                term_values.append(term.apply_transform(z))
            else:
                term_values.append(z)
        violations = [constraint.violation for constraint in objective.constraints]
        value_groups = objective.split_expectations(tuple(term_values))
        return jnp.array(
            [
                function.constant + jnp.array(function.weights) @ jnp.array(values)
                for function, values in zip(
                    [objective.utility, *violations], value_groups, strict=True
                )
            ]
        )

    def get_metrics(self, state: OccupancyEstimate) -> dict[str, Array]:
        return {"held_out_fit": state.held_out_fit} if any(self.models) else {}
