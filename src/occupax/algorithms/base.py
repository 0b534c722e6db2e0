"""The interface between an algorithm and the training loop."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from occupax._support.errors import InputError
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.policies.base import PolicyArchitecture
from occupax.policies.network import Network
from occupax.policies.table import Table
from occupax.pytrees import Array, PyTree
from occupax.task import Budget, Task
from occupax.utilities.terms import Curvature

DEFAULT_MAX_STEPS_STATUS = (
    "it reached the default maximum of {count:,} {unit}; pass steps= or episodes= to train longer"
)


class Algorithm[State](ABC):
    """The base class of algorithms: frozen settings with `init`, `request` and `step`.

    A subclass is a `@pytree`, and its state is a pytree of arrays. The training loop samples what
    `request` returns and passes the trajectory to `step`. The three methods are compiled by JAX
    unless `on_host` is set.

    Attributes:
        name: The algorithm's name in results and messages.
        named_settings: The settings that differ from the class's defaults when the algorithm is
            selected by name.
        on_host: Whether `step` runs in Python, on unpadded NumPy trajectories. The shapes of
            requests may then vary.
        bootstraps_on_truncation: Whether the algorithm estimates the value after a truncation, so
            that the result needs no note about truncated mass.
        needs: The curvature that the utility must be known to have. Other utilities are rejected.
        default_budget: The budget of a run that sets neither `episodes` nor `steps`.

    Example:
        >>> import occupax as ox
        >>> @ox.pytree
        ... class FixedPolicy(ox.Algorithm):
        ...     name = "fixed-policy"
        ...
        ...     def init(self, task, params, key):
        ...         return params
        ...
        ...     def request(self, task, state):
        ...         return ox.Request(state, episodes=4)
        ...
        ...     def step(self, task, state, trajectory):
        ...         return state
        >>> result = ox.learn(ox.Problem("FrozenLake-v1"), FixedPolicy(), episodes=20)
        >>> result.method, result.episodes
        ('fixed-policy', 20)
    """

    name: ClassVar[str]
    named_settings: ClassVar[dict[str, Any]] = {}
    on_host: ClassVar[bool] = False
    bootstraps_on_truncation: ClassVar[bool] = False
    needs: ClassVar[Curvature] = Curvature.UNKNOWN
    default_budget: ClassVar[Budget] = Budget(episodes=10_000, steps=2_000_000)

    def default_policy(self, task: Task, budget: Budget) -> PolicyArchitecture:
        """Select the policy architecture for a run that specifies none.

        Args:
            task: The task, whose own architecture is a placeholder.
            budget: The run's maximum numbers of episodes and steps.

        Returns:
            By default, `Table()` if the spaces are finite and small enough, otherwise `Network()`.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Budget, Task
            >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> ox.Reinforce().default_policy(task, Budget(episodes=100)) == ox.Table()
            True
        """
        return Table() if Table.compute_shape(task.policy_spec) else Network()

    def configure(self, task: Task, budget: Budget) -> "Algorithm[Any]":
        """Validate the settings and fill in their defaults, once before training.

        Args:
            task: The objective, the criterion and the policy specification.
            budget: The run's maximum numbers of episodes and steps.

        Returns:
            The algorithm to run. By default, `self`.

        Raises:
            InputError: If a setting is invalid or the algorithm does not support `task`.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Budget, Task
            >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> ox.Reinforce().configure(task, Budget(episodes=100)).rollout_length
            66
        """
        return self

    @abstractmethod
    def init(self, task: Task, params: PyTree, key: Array) -> State:
        """Build the initial state.

        Args:
            task: The objective, the criterion and the policy specification.
            params: The initial policy parameters.
            key: The raw data of a PRNG key.

        Returns:
            A pytree of arrays. Unless `on_host` is set, `step` must preserve its shapes.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Budget, Task
            >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> algorithm = ox.Reinforce().configure(task, Budget(episodes=100))
            >>> state = algorithm.init(task, np.zeros((16, 4), np.float32), key=None)
            >>> state.params.shape
            (16, 4)
        """

    @abstractmethod
    def request(self, task: Task, state: State) -> Request:
        """Specify the next batch to sample.

        Args:
            task: The objective, the criterion and the policy specification.
            state: The algorithm's current state.

        Returns:
            `Request(params, episodes=n)` for whole rollouts, or `Request(params, steps=n)` for a
            fragment that continues the previous one.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Budget, Task
            >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> algorithm = ox.Reinforce().configure(task, Budget(episodes=100))
            >>> state = algorithm.init(task, np.zeros((16, 4), np.float32), key=None)
            >>> algorithm.request(task, state).episodes
            4
        """

    @abstractmethod
    def step(self, task: Task, state: State, trajectory: Trajectory) -> State:
        """Update the state from one batch.

        Args:
            task: The task, with the current Lagrange multipliers.
            state: The algorithm's current state.
            trajectory: The batch that `request` specified. The last one of a budget may be short.

        Returns:
            The next state.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.core.trajectory import Trajectory
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Budget, Task
            >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> algorithm = ox.Reinforce().configure(task, Budget(episodes=100))
            >>> state = algorithm.init(task, np.zeros((16, 4), np.float32), key=None)
            >>> steps = task.make_zero_steps(1)  # One step with no reward.
            >>> trajectory = Trajectory.from_steps(steps, np.array([True]), finished_count=1)
            >>> algorithm.step(task, state, trajectory).params[0].tolist()
            [0.0, 0.0, 0.0, 0.0]
        """

    def answer(self, task: Task, state: State) -> tuple[PyTree, Array | None]:
        """Return the policy that the run would return now.

        Args:
            task: The objective, the criterion and the policy specification.
            state: The algorithm's current state.

        Returns:
            `(params, None)` for one policy, or the stacked parameters and the weights of a
            mixture. By default, the parameters of `request`.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Budget, Task
            >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> algorithm = ox.Reinforce().configure(task, Budget(episodes=100))
            >>> state = algorithm.init(task, np.zeros((16, 4), np.float32), key=None)
            >>> params, weights = algorithm.answer(task, state)
            >>> params.shape, weights
            ((16, 4), None)
        """
        return self.request(task, state).params, None

    def samples_its_answer(self, state: State) -> bool:
        """Return whether the behaviour policy of `request` is the policy of `answer`.

        Args:
            state: The algorithm's current state.

        Returns:
            True by default. The training loop then evaluates that policy from the samples, and
            returns an earlier one if it collapses.

        Example:
            >>> import occupax as ox
            >>> ox.NVRPG().samples_its_answer(None), ox.MaxEnt().samples_its_answer(None)
            (True, False)
        """
        return True

    def centers_signals(self, state: State) -> bool:
        """Return whether the algorithm subtracts each signal's offset from the reward.

        Args:
            state: The algorithm's current state.

        Returns:
            False by default. It affects the scale of the Lagrange multipliers.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Budget, Task
            >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> algorithm = ox.Reinforce().configure(task, Budget(episodes=100))
            >>> state = algorithm.init(task, np.zeros((16, 4), np.float32), key=None)
            >>> algorithm.centers_signals(state)
            False
        """
        return False

    def report(self, state: State) -> dict[str, Array]:
        """Return the metrics that become columns of `Result.history`.

        Args:
            state: The algorithm's current state.

        Returns:
            Scalars by column name, with the same keys at every call. By default, none.

        Example:
            >>> import occupax as ox
            >>> class MyAlgorithm(ox.Reinforce):
            ...     def report(self, state):
            ...         return {"update_count": state["update_count"]}
            >>> MyAlgorithm().report({"update_count": 3})
            {'update_count': 3}
        """
        return {}

    def get_notes(self, state: State) -> tuple[str, ...]:
        """Return the algorithm's warnings for `Result.notes`.

        Args:
            state: The algorithm's current state.

        Returns:
            One message for each warning. By default, none.

        Example:
            >>> import occupax as ox
            >>> class MyAlgorithm(ox.Reinforce):
            ...     def get_notes(self, state):
            ...         return ("An update was clipped.",) if state["was_clipped"] else ()
            >>> MyAlgorithm().get_notes({"was_clipped": True})
            ('An update was clipped.',)
        """
        return ()

    def get_lagrange_multipliers(self, state: State) -> Array | None:
        """Return the Lagrange multipliers, if the algorithm computes its own.

        Args:
            state: The algorithm's current state.

        Returns:
            Each constraint's shadow price per unit of its bound. By default None, and the training
            loop updates the multipliers.

        Example:
            >>> import occupax as ox
            >>> class MyAlgorithm(ox.Reinforce):
            ...     def get_lagrange_multipliers(self, state):
            ...         return state["multipliers"]
            >>> MyAlgorithm().get_lagrange_multipliers({"multipliers": [0.5]})
            [0.5]
        """
        return None

    def get_stop_reason(self, state: State) -> str | None:
        """Return why training should stop before the budget is used.

        Args:
            state: The algorithm's current state.

        Returns:
            The text for `Result.status`. By default None, and training continues.

        Example:
            >>> import occupax as ox
            >>> class MyAlgorithm(ox.Reinforce):
            ...     def get_stop_reason(self, state):
            ...         return "the gradient vanished" if state["norm"] < 1e-8 else None
            >>> MyAlgorithm().get_stop_reason({"norm": 0.0})
            'the gradient vanished'
        """
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """The public fields that are not None, as JSON-compatible values."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        json_types = bool | int | float | str
        return {
            name: value if isinstance(value, json_types) else str(value)
            for name, value in fields.items()
            if value is not None and not name.startswith("_")
        }

    def refuse_average(self, task: Task) -> None:
        """Reject the long-run average criterion. Call it from `configure`.

        Args:
            task: The objective, the criterion and the policy specification.

        Raises:
            InputError: If the problem has `average=True`.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Task
            >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> ox.Reinforce().refuse_average(task)  # A discounted problem is accepted.
        """
        if task.criterion.average:
            raise InputError(
                f"{self.name} sums discounted returns, so it cannot learn a long-run average. Use "
                "algorithm 'auto', or a discount such as 0.99 with after_end 'restart'."
            )
