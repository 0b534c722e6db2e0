"""The base class of utilities, with weighted sums, constraints and custom utilities."""

import dataclasses
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from occupax._support.errors import InputError, parse_finite_float
from occupax.core.trajectory import Step
from occupax.pytrees import Array
from occupax.utilities.context import BindingContext
from occupax.utilities.custom import build_custom_term
from occupax.utilities.objective import BoundConstraint, ConstrainedObjective, Objective
from occupax.utilities.terms import LinearTerm, RatioTerm, Term


class BaseUtility(ABC):
    """A function of the occupancy measure that is not yet bound to an environment.

    Utilities support `+`, `-`, and `*` or `/` by a scalar. `<=` and `>=` return a constraint.
    """

    # Makes NumPy scalars defer `np.float64(2) * utility` to `__rmul__`.
    __array_ufunc__ = None

    @abstractmethod
    def bind(self, context: BindingContext) -> Term | Objective:
        """Return the terms of this utility for one environment, or raise `InputError`."""

    @property
    def reads_signals(self) -> bool:
        """Whether `bind` requires the shape of the reward or the keys of `info`."""
        return True

    def build_objective(self, context: BindingContext) -> Objective:
        """Return the result of `bind` as a weighted sum of terms."""
        result = self.bind(context)
        return result if isinstance(result, Objective) else Objective((result,), (1.0,))

    def _as_sum(self) -> "SumUtility":
        return SumUtility(((1.0, self),))

    def __add__(self, other: Any) -> "SumUtility":
        this = self._as_sum()
        if isinstance(other, numbers.Real):
            return SumUtility(this.summands, this.constant + _validate_finite(other))
        other_sum = as_utility(other)._as_sum()
        return SumUtility(this.summands + other_sum.summands, this.constant + other_sum.constant)

    __radd__ = __add__

    def __mul__(self, factor: float) -> "SumUtility":
        this = self._as_sum()
        factor = _validate_finite(factor)
        summands = tuple((factor * weight, utility) for weight, utility in this.summands)
        return SumUtility(summands, factor * this.constant)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "SumUtility":
        return self * (1 / divisor if _validate_finite(divisor) else math.inf)

    def __neg__(self) -> "SumUtility":
        return self * -1

    def __sub__(self, other: Any) -> "SumUtility":
        if isinstance(other, numbers.Real):
            return self + -_validate_finite(other)
        return self + -as_utility(other)

    def __rsub__(self, other: Any) -> "SumUtility":
        return -self.__sub__(other)

    def __le__(self, bound: Any) -> "Constraint":
        return Constraint.from_comparison(self, bound, is_upper_bound=True)

    def __ge__(self, bound: Any) -> "Constraint":
        return Constraint.from_comparison(self, bound, is_upper_bound=False)


def _validate_finite(number: Any) -> float:
    if math.isnan(parse_finite_float(number)):
        raise InputError(
            f"The coefficients and bounds of a utility must be finite numbers; got {number!r}. "
            "Write other combinations as Utility(f, features=...)."
        )
    return float(number)


def format_call(name: str, *settings: str | bool) -> str:
    """Format `name(setting, ...)`, omitting the settings that are False."""
    arguments = ", ".join(setting for setting in settings if isinstance(setting, str))
    return f"{name}({arguments})" if arguments else name


@dataclass(frozen=True)
class Utility(BaseUtility):
    """A custom utility f(z), where z is the expected discounted sum of `features(step)`.

    Attributes:
        f: A differentiable JAX function from z to a scalar.
        features: A JAX function from a `Step` to an array. If None, z is the (states, actions)
            occupancy measure, which requires enumerable states and actions.
        concave: Whether `f` is concave. It is not verified. `solve` returns an optimality
            certificate only if it is True.

    Example:
        >>> import occupax as ox
        >>> utility = ox.Utility(lambda occupancy: occupancy[0].sum(), concave=True)
        >>> problem = ox.Problem("FrozenLake-v1", utility, horizon=2)
        >>> round(ox.evaluate(problem, "uniform").value, 2)
        1.5
    """

    f: Callable[[Array], Array]
    features: Callable[[Step], Any] | None = None
    concave: bool = False

    @property
    def reads_signals(self) -> bool:
        return self.features is not None

    def bind(self, context: BindingContext) -> Term:
        return build_custom_term(str(self), self.f, self.features, self.concave, context)

    def __str__(self) -> str:
        return getattr(self.f, "__name__", type(self.f).__name__).replace("<lambda>", "custom")


def as_utility(utility: Any) -> BaseUtility:
    """Return `utility`, wrapping a function of the occupancy measure in `Utility`."""
    if isinstance(utility, BaseUtility):
        return utility
    if isinstance(utility, type):
        raise InputError(
            f"Expected an instance, not a class: add brackets, as in {utility.__name__}()."
        )
    if callable(utility):
        return Utility(utility)
    raise InputError(
        f"{utility!r} is not a utility. Pass one such as ox.Reward() or ox.Entropy(), or a JAX "
        "function of the (states, actions) occupancy measure."
    )


@dataclass(frozen=True)
class SumUtility(BaseUtility):
    """constant + Σ weight · utility, over the (weight, utility) pairs in `summands`."""

    summands: tuple[tuple[float, BaseUtility], ...]
    constant: float = 0.0

    def _as_sum(self) -> "SumUtility":
        return self

    @property
    def reads_signals(self) -> bool:
        return any(utility.reads_signals for _, utility in self.summands)

    def bind(self, context: BindingContext) -> Objective:
        pairs = [(weight, utility.build_objective(context)) for weight, utility in self.summands]
        terms = [term for _, objective in pairs for term in objective.terms]
        weights = [outer * inner for outer, objective in pairs for inner in objective.weights]
        constant = sum(weight * objective.constant for weight, objective in pairs)
        return Objective(tuple(terms), tuple(weights), self.constant + constant)

    def __str__(self) -> str:
        tokens = []
        for weight, utility in self.summands:
            factor = "" if abs(weight) == 1 else f"{abs(weight):g} * "
            tokens.append(f"{'-' if weight < 0 else '+'} {factor}{utility}")
        if self.constant:
            tokens.append(f"{'-' if self.constant < 0 else '+'} {abs(self.constant):g}")
        return " ".join(tokens).removeprefix("+ ")


@dataclass(frozen=True)
class Constraint:
    """`utility <= bound` or `utility >= bound`, not yet bound to an environment."""

    utility: BaseUtility
    bound: float
    is_upper_bound: bool

    @classmethod
    def from_comparison(
        cls, utility: BaseUtility, bound: Any, is_upper_bound: bool
    ) -> "Constraint":
        """Compare `utility` with `bound`, which is a number or another utility."""
        if isinstance(bound, BaseUtility):
            return cls(utility - bound, 0.0, is_upper_bound)
        return cls(utility, _validate_finite(bound), is_upper_bound)

    def bind(self, context: BindingContext) -> BoundConstraint:
        """Return this constraint for one environment, in the form g(z) ≤ 0."""
        function = self.utility.build_objective(context)
        sign = 1.0 if self.is_upper_bound else -1.0
        shifted_bound = self.bound - function.constant
        weights = tuple(sign * weight for weight in function.weights)
        violation = dataclasses.replace(function, weights=weights, constant=-sign * shifted_bound)
        if all(isinstance(term, RatioTerm) for term in function.terms):
            # Means have a common denominator, so multiplying by it makes the violation linear.
            step_coefficient = -sign * shifted_bound / len(weights)
            pairs = zip(function.terms, weights, strict=True)
            terms = tuple(
                LinearTerm(term.features, np.array([weight, step_coefficient]))
                for term, weight in pairs
            )
            violation = Objective(terms, (1.0,) * len(terms))
        return BoundConstraint(function, violation, self.bound, self.is_upper_bound)

    def __bool__(self) -> bool:
        # Python would silently keep only the second half of `low <= utility <= high`.
        raise InputError("A constraint has no truth value. Write a range as two constraints.")

    def __str__(self) -> str:
        return f"{self.utility} {'<=' if self.is_upper_bound else '>='} {self.bound:g}"


def bind_objective(
    utility: BaseUtility, constraints: Sequence[Constraint], context: BindingContext
) -> ConstrainedObjective:
    """Bind `utility` and `constraints` to the environment that `context` describes."""
    return ConstrainedObjective(
        utility.build_objective(context),
        tuple(constraint.bind(context) for constraint in constraints),
    )
