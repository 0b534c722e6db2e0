"""The base class of games in which best responses to a changing reward form a mixture."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

from occupax._support.errors import InputError, validate_int
from occupax.algorithms.base import Algorithm
from occupax.algorithms.saddle_point.gradient_player import GradientPlayer
from occupax.algorithms.saddle_point.model_player import ModelBasedPlayer
from occupax.algorithms.saddle_point.player import RoundResult
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.pytrees import Array, PyTree, pytree
from occupax.task import Budget, Task
from occupax.utilities.objective import FeatureExpectations
from occupax.utilities.terms import Curvature


@pytree
class SaddlePointGame(Algorithm[Any]):
    """A subclass is the dual (reward) player. The architecture determines the policy player.

    For a table, the best response is planned on the empirical model, and the mixture is returned
    as one table. Any other architecture is trained by REINFORCE and returned as a mixture.

    Attributes:
        rounds: The number of policies in the mixture. None is 200 for a table, otherwise up to 40.
        policy_step_size: The `step_size` of REINFORCE, for a policy that is not a table.
    """

    needs: ClassVar[Curvature] = Curvature.CONCAVE

    rounds: int | None = None
    policy_step_size: float | None = None
    _policy_player: Any = None

    def get_mixture_weight(self, round_index: Array) -> Array:
        """Return the weight with which a round's policy joins the mixture. Round 0 is initial."""
        return 2 / (round_index + 2)

    def reweight_mixture(
        self, task: Task, weights: Array, members: FeatureExpectations, standard_error: Array
    ) -> Array:
        """Return a trained mixture's final weights, given its members' feature expectations."""
        return weights

    @abstractmethod
    def init_dual(self, task: Task) -> PyTree:
        """Return the dual player's initial state, whose `reward` the next policy maximises."""

    @abstractmethod
    def update_dual(self, task: Task, dual: PyTree, result: RoundResult) -> PyTree:
        """Return the dual player's state after a round."""

    def samples_its_answer(self, state: Any) -> bool:
        return False

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return not isinstance(self._policy_player, GradientPlayer)

    @property
    def bootstraps_on_truncation(self) -> bool:  # type: ignore[override]
        return self.on_host

    def configure(self, task: Task, budget: Budget) -> Self:
        rounds = None if self.rounds is None else validate_int("rounds", self.rounds)
        if task.policy_spec.architecture.is_tabular:
            if self.policy_step_size is not None:
                raise InputError(
                    f"{self.name} computes a tabular policy by planning, so policy_step_size="
                    f"{self.policy_step_size!r} would do nothing. Omit it, or use policy='network'."
                )
            model_player = ModelBasedPlayer.from_budget(budget, rounds)
            return replace(self, rounds=model_player.rounds, _policy_player=model_player)
        self.refuse_average(task)
        gradient_player = GradientPlayer.from_budget(task, budget, rounds, self.policy_step_size)
        step_size = gradient_player.learner.step_size
        return replace(
            self,
            rounds=gradient_player.rounds,
            policy_step_size=step_size,
            _policy_player=gradient_player,
        )

    def init(self, task: Task, params: PyTree, key: Array) -> Any:
        return self._policy_player.init(self, task, params, key)

    def request(self, task: Task, state: Any) -> Request:
        request: Request = self._policy_player.request(task, state)
        return request

    def step(self, task: Task, state: Any, trajectory: Trajectory) -> Any:
        return self._policy_player.step(self, task, state, trajectory)

    def answer(self, task: Task, state: Any) -> tuple[PyTree, Array | None]:
        params, weights = self._policy_player.answer(self, task, state)
        return params, weights
