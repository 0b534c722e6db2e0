"""MaxEnt: the Frank-Wolfe method on the occupancy measure."""

from typing import ClassVar, Self

from occupax._support.errors import InputError, validate_positive_float
from occupax.algorithms.saddle_point.game import SaddlePointGame
from occupax.algorithms.saddle_point.player import RoundResult
from occupax.pytrees import Array, pytree
from occupax.task import Budget, Task
from occupax.utilities.objective import FeatureExpectations


@pytree
class MaxEntDualState:
    reward: FeatureExpectations


@pytree
class MaxEnt(SaddlePointGame):
    """MaxEnt: the Frank-Wolfe method on the occupancy measure, for a concave utility.

    After Hazan, Kakade, Singh and Van Soest, "Provably Efficient Maximum Entropy Exploration",
    ICML 2019. With λ̄ₖ the occupancy of the mixture after round k:

        rₖ   = ∇F(λ̄ₖ)
        πₖ₊₁ = the best response to the reward rₖ
        λ̄ₖ₊₁ = (1 − η) λ̄ₖ + η λ(πₖ₊₁)

    For a table, the best response is planned on the empirical model, and the mixture is returned
    as one table. Any other architecture is trained by REINFORCE and returned as a mixture.

    Attributes:
        rounds: The number of policies in the mixture. None is 200 for a table, otherwise up to 40.
        policy_step_size: The `step_size` of REINFORCE, for a policy that is not a table.
        step_size: A constant Frank-Wolfe step η, at most 1. None is 2 / (k + 2) for policy k.

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.MaxEnt(rounds=50)
        >>> algorithm.name, algorithm.settings["rounds"]
        ('maxent', 50)
    """

    name: ClassVar[str] = "maxent"

    step_size: float | None = None

    def get_mixture_weight(self, round_index: Array) -> Array:
        if self.step_size is None:
            return super().get_mixture_weight(round_index)
        return self.step_size ** (round_index > 0)

    def init_dual(self, task: Task) -> MaxEntDualState:
        return MaxEntDualState(task.goal.zeros())

    def update_dual(
        self, task: Task, dual: MaxEntDualState, result: RoundResult
    ) -> MaxEntDualState:
        return MaxEntDualState(task.slope(result.mixture))

    def configure(self, task: Task, budget: Budget) -> Self:
        if task.goal.constraints:
            raise InputError("maxent takes no constraints. Use primal-dual, which supports them.")
        if self.step_size is not None and validate_positive_float("step_size", self.step_size) > 1:
            raise InputError(f"maxent's step_size must be at most 1; got {self.step_size!r}.")
        return super().configure(task, budget)
