"""The default algorithm, which selects a method from the spaces, the utility and the budget."""

from typing import Any, ClassVar, NoReturn

from occupax.algorithms import create_algorithm
from occupax.algorithms.base import Algorithm
from occupax.policies.base import PolicyArchitecture
from occupax.policies.return_table import AccumulatedReturnTable
from occupax.policies.table import Table
from occupax.pytrees import pytree
from occupax.task import Budget, Task

# Up to this many state-action pairs, function approximation saves few samples at any budget.
_MAX_SMALL_TABLE_PAIRS = 20_000
_MIN_SAMPLES_PER_PAIR = 10


@pytree
class Auto(Algorithm[Any]):
    """Selects `count-plan` if the budget can visit every state-action pair, else `natural-pg`.

    It never runs: `configure` returns the selected algorithm, which the result names.
    """

    name: ClassVar[str] = "auto"
    default_budget: ClassVar[Budget] = Budget()

    def default_policy(self, task: Task, budget: Budget) -> PolicyArchitecture:
        name = "count-plan" if _should_use_count_plan(task, budget) else "natural-pg"
        return create_algorithm(name).default_policy(task, budget)

    def configure(self, task: Task, budget: Budget) -> Algorithm[Any]:
        is_table = task.policy_spec.architecture in (Table(), AccumulatedReturnTable())
        use_count_plan = task.env_spaces.table_shape and is_table
        return create_algorithm("count-plan" if use_count_plan else "natural-pg").configure(
            task, budget
        )

    def init(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("Auto only selects an algorithm. Use the one that configure returns.")

    request = step = init


def _should_use_count_plan(task: Task, budget: Budget) -> bool:
    shape = task.env_spaces.table_shape
    observation_space = task.env_spaces.observation_space
    if shape is None or not (
        task.goal.observes_accumulated_return or Table.compute_shape(task.policy_spec)
    ):
        return False
    # A discrete state index has no features for a network to generalise over.
    if observation_space.discrete_start is not None:
        return True
    step_count = min(budget.steps, budget.episodes * task.criterion.compute_rollout_length(0.5))
    return shape[0] * shape[1] <= max(
        _MAX_SMALL_TABLE_PAIRS, min(step_count, 1e6) / _MIN_SAMPLES_PER_PAIR
    )
