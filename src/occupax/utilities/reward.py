"""Totals and means of the reward and of other signals."""

from dataclasses import dataclass

import numpy as np

from occupax.utilities.base import BaseUtility
from occupax.utilities.context import BindingContext
from occupax.utilities.features import SignalFeatures
from occupax.utilities.terms import LinearTerm, RatioTerm, Term


@dataclass(frozen=True)
class Total(BaseUtility):
    """The expected discounted sum of a scalar signal.

    Attributes:
        name: The signal: a column of the model, a key of `info`, or "reward".

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("CliffWalking-v1", -ox.Total("reward"), horizon=1)
        >>> round(ox.evaluate(problem, "uniform").value, 2)
        25.75
        >>> print(ox.Total("cost") <= 2)
        total(cost) <= 2
    """

    name: str

    def bind(self, context: BindingContext) -> Term:
        features = SignalFeatures(context.require_scalar_signal(self.name))
        return LinearTerm(features, np.array([1.0, 0.0]))

    def __str__(self) -> str:
        return f"total({self.name})"


@dataclass(frozen=True)
class Reward(BaseUtility):
    """The expected discounted return. This is the default utility of a `Problem`.

    Example:
        >>> import occupax as ox
        >>> round(ox.solve(ox.Problem("FrozenLake-v1", ox.Reward())).value, 3)
        0.542
    """

    def bind(self, context: BindingContext) -> Term:
        return Total("reward").bind(context)

    def __str__(self) -> str:
        return "reward"


@dataclass(frozen=True)
class Mean(BaseUtility):
    """The discounted total of a scalar signal, divided by the discounted number of steps taken.

    Time after termination is not counted.

    Attributes:
        name: The signal: a column of the model, a key of `info`, or "reward".

    Example:
        >>> import occupax as ox
        >>> model = ox.TabularMDP.from_rows([("s", "work", "s", 1, 3)], start="s")
        >>> round(ox.evaluate(ox.Problem(model, ox.Mean("reward")), "uniform").value, 2)
        3.0
    """

    name: str

    def bind(self, context: BindingContext) -> Term:
        signal = SignalFeatures(context.require_scalar_signal(self.name))
        if context.criterion.after_end == "restart":
            return LinearTerm(signal, np.array([1 / context.criterion.mass, 0.0]))
        return RatioTerm(signal)

    def __str__(self) -> str:
        return f"mean({self.name})"
