"""PG-OMA: policy gradient with an occupancy model fitted by maximum likelihood."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from occupax._support.errors import make_unknown_name_error
from occupax.algorithms.policy_gradient.occupancy_model_pg import OccupancyModelPG
from occupax.estimators.occupancy_models.domain import Domain
from occupax.estimators.occupancy_models.features import (
    FEATURE_MAP_SPECS,
    FeatureMapSpec,
    OneHot,
    as_feature_map_spec,
    is_tabular_domain,
)
from occupax.estimators.occupancy_models.mixture import GaussianMixture
from occupax.estimators.occupancy_models.models import LinearModel, OccupancyModel, SoftmaxModel
from occupax.pytrees import pytree, static
from occupax.task import Budget, Task
from occupax.utilities.features import Bins

_MODEL_SPECS = FEATURE_MAP_SPECS | {"mixture": GaussianMixture()}


@pytree
class PGOMA(OccupancyModelPG):
    """PG-OMA: policy gradient with an occupancy model fitted by maximum likelihood.

    After Barakat, Chakraborty, Yu, Tokekar and Bedi, "On the Global Optimality of Policy Gradient
    Methods in General Utility Reinforcement Learning", arXiv:2410.04108. With N rollouts τᵢ
    sampled under θₜ, and g(τ, θ, r) a rollout's policy gradient for the reward r:

        θₜ₊₁ = θₜ + α · (1/N) Σᵢ g(τᵢ, θₜ, ∇F(λ̂ₜ₋₁))
        λ̂ₜ ≈ argmax Σ γʰ log λ̂(xₕ), with weight β on these rollouts and 1 − β on all earlier ones

    Attributes:
        step_size: The norm of a typical update. None scales it with 1 / √(number of updates).
        learning_rate: A fixed multiple of the gradient, as in the papers, instead of `step_size`.
        rollout_length: H, the truncation length. None is the horizon, or the length that
            truncates 0.1% of the discounted mass.
        baseline: Whether to subtract each signal's offset and the mean return at each time step.
        batch_size: N, the number of rollouts per gradient.
        fit_rate: β, at most 1. None is 0.1.
        model: A `GaussianMixture` ("mixture"), or any `features` of `LinearPG` for a softmax over
            them. None is a softmax over one-hot features for a small table, otherwise a mixture.

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.PGOMA(model="mixture")
        >>> algorithm.name, algorithm.settings["model"]
        ('pg-oma', 'mixture')
    """

    name: ClassVar[str] = "pg-oma"

    model: Any = static(default=None)

    def _select_model_spec(self, domain: Domain) -> FeatureMapSpec | GaussianMixture:
        if self.model is None:
            return OneHot() if is_tabular_domain(domain) else GaussianMixture()
        if isinstance(self.model, str) and self.model not in _MODEL_SPECS:
            raise make_unknown_name_error("occupancy model", self.model, _MODEL_SPECS)
        model = _MODEL_SPECS[self.model] if isinstance(self.model, str) else self.model
        return model if isinstance(model, GaussianMixture) else as_feature_map_spec(model)

    def build_occupancy_model(self, task: Task, bins: Bins) -> OccupancyModel:
        spec = self._select_model_spec(Domain.from_bins(bins, task.env_spaces))
        domain = Domain.from_bins(bins, task.env_spaces, spec.grid)
        if isinstance(spec, GaussianMixture):
            return spec.bind(domain)
        # With one-hot features, maximum likelihood and least squares both give the histogram.
        if isinstance(spec, OneHot):
            return LinearModel(spec.bind(domain))
        return SoftmaxModel.from_feature_map(spec.bind(domain))

    def configure(self, task: Task, budget: Budget) -> Self:
        self = self.configure_occupancy_models(task, budget, self.model)
        specs = {self._select_model_spec(model.domain) for model in self._occupancy_models if model}
        return replace(self, model=specs.pop()) if len(specs) == 1 else self
