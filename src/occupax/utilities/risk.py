"""Risk-sensitive utilities: mean-variance and CVaR of the per-step reward or episode return."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from occupax._support.errors import InputError, parse_finite_float
from occupax.core.criterion import Criterion
from occupax.utilities.base import BaseUtility
from occupax.utilities.context import BindingContext
from occupax.utilities.outcomes import HistogramFeatures, MomentFeatures, extract_outcomes
from occupax.utilities.risk_terms import CVaRTerm, MeanVarianceTerm
from occupax.utilities.terms import Term

type OutcomeType = Literal["step", "return"]


def _validate_outcome_type(name: str, of: object) -> None:
    if str(of) not in ("step", "return"):
        raise InputError(
            f"{name} requires of='return' (the episode return) or of='step' (the per-step reward)"
            + ("." if of is None else f"; got {of!r}.")
        )


def _get_return_criterion(
    utility: BaseUtility, of: OutcomeType | None, context: BindingContext
) -> Criterion | None:
    """Return the discounting of the outcome, or None if the outcome is the per-step reward."""
    context.require_scalar_signal("reward")
    if of == "return" and context.criterion.average:
        raise InputError(
            f"{utility} is undefined with average=True, where episodes have no return. Give a "
            "horizon or a discount, or use of='step'."
        )
    return context.criterion if of == "return" else None


def _build_term(
    term_class: type[CVaRTerm | MeanVarianceTerm],
    features: Any,
    risk_parameter: float,
    context: BindingContext,
) -> Term:
    criterion = context.criterion
    is_per_step = features.criterion is None
    term = term_class(
        features, criterion.mass, is_per_step, criterion.after_end == "restart", risk_parameter
    )
    if context.has_all_steps and context.steps is not None:
        return term.specialize_to_model(context.steps)
    return term


@dataclass(frozen=True)
class MeanVariance(BaseUtility):
    """mean − weight × variance, of the per-step reward or of the discounted episode return.

    Attributes:
        weight: The non-negative risk-aversion coefficient.
        of: The outcome, which is required: "step" for the per-step reward, or "return" for the
            episode return. With "return", the policy also observes the time and the accumulated
            return.

    Raises:
        InputError: If `weight` is negative, or `of` is missing or unknown.

    Example:
        >>> import occupax as ox
        >>> rows = [("s", "bet", "s", 0.5, 4), ("s", "bet", "s", 0.5, 0)]
        >>> model = ox.TabularMDP.from_rows(rows, start="s")
        >>> problem = ox.Problem(model, ox.MeanVariance(0.25, of="step"))
        >>> round(ox.evaluate(problem, "uniform").value, 2)
        1.0
    """

    weight: float
    _: KW_ONLY
    of: OutcomeType | None = None

    def __post_init__(self) -> None:
        if not parse_finite_float(self.weight) >= 0:
            raise InputError(f"weight must be a number of at least 0; got {self.weight!r}.")
        _validate_outcome_type("MeanVariance", self.of)

    def bind(self, context: BindingContext) -> Term:
        criterion = _get_return_criterion(self, self.of, context)
        moments = MomentFeatures(
            float(np.median(extract_outcomes(context.steps, criterion))), criterion
        )
        return _build_term(MeanVarianceTerm, moments, float(self.weight), context)

    def __str__(self) -> str:
        return f"mean-variance({self.weight:g}, of={self.of})"


@dataclass(frozen=True)
class CVaR(BaseUtility):
    """The conditional value at risk: the mean of the lowest `tail` fraction of outcomes.

    Attributes:
        tail: The tail probability, in (0, 1].
        of: The outcome, which is required: "step" for the per-step reward, or "return" for the
            discounted episode return. With "return", the policy also observes the time and the
            accumulated return.

    Raises:
        InputError: If `tail` is not in (0, 1], or `of` is missing or unknown.

    Example:
        >>> import occupax as ox
        >>> rows = [("s", "bet", "s", 0.9, 4), ("s", "bet", "s", 0.1, 0)]
        >>> model = ox.TabularMDP.from_rows(rows, start="s")
        >>> problem = ox.Problem(model, ox.CVaR(0.2, of="step"))
        >>> round(ox.evaluate(problem, "uniform").value, 2)
        2.0
    """

    tail: float
    _: KW_ONLY
    of: OutcomeType | None = None

    def __post_init__(self) -> None:
        if not 0 < parse_finite_float(self.tail) <= 1:
            raise InputError(
                f"tail must be above 0 and at most 1; got {self.tail!r}. For the worst 5%, pass "
                "0.05."
            )
        _validate_outcome_type("CVaR", self.of)

    def bind(self, context: BindingContext) -> Term:
        histogram = HistogramFeatures.from_sample(
            context.steps, _get_return_criterion(self, self.of, context)
        )
        return _build_term(CVaRTerm, histogram, float(self.tail), context)

    def __str__(self) -> str:
        return f"cvar({self.tail:g}, of={self.of})"
