"""The part of a problem that an algorithm may access, and its sample budget."""

import math
from dataclasses import dataclass, replace

import numpy as np

from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.core.request import Request
from occupax.core.trajectory import Step
from occupax.policies.base import PolicySpec
from occupax.pytrees import Array, pytree, static
from occupax.utilities.context import BindingContext
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations


@pytree
class Task:
    """The objective and the policy class of a problem, without its dynamics.

    The training loop builds it and passes it to the methods of an `Algorithm`.

    Attributes:
        goal: The objective with its constraints. `goal.zeros()` gives zero feature expectations.
        lagrange_multipliers: One multiplier for each constraint, set by the training loop.
        policy_spec: The policy architecture, bound to the environment's spaces and the criterion.
        signals: The name and shape of each signal that the sampler records.

    Example:
        >>> import numpy as np
        >>> import occupax as ox
        >>> from occupax.policies.base import PolicySpec
        >>> from occupax.task import Task
        >>> problem = ox.Problem("FrozenLake-v1", discount=0.9)
        >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
        >>> task = Task(problem.model_objective, np.zeros(0), spec)
        >>> task.env_spaces.action_count, task.criterion.discount
        (4, 0.9)
    """

    goal: ConstrainedObjective
    lagrange_multipliers: Array
    policy_spec: PolicySpec = static()
    signals: tuple[tuple[str, tuple[int, ...]], ...] = static(default=())

    @property
    def env_spaces(self) -> EnvSpaces:
        """The observation and action spaces."""
        return self.policy_spec.env_spaces

    @property
    def criterion(self) -> Criterion:
        """The discount, horizon and `after_end` rule."""
        return self.policy_spec.criterion

    def make_zero_steps(self, count: int, request: Request | None = None) -> Step:
        """Return `count` zero transitions with the shapes and dtypes that `request` samples.

        Args:
            count: The number of transitions, such as the capacity of a replay buffer.
            request: The request whose optional columns to include. By default, none are.

        Returns:
            A `Step` of NumPy arrays with `count` rows.

        Example:
            >>> import occupax as ox
            >>> import numpy as np
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Task
            >>> problem = ox.Problem("FrozenLake-v1")
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> request = ox.Request(None, steps=8, records_truncation=True)
            >>> task.make_zero_steps(100, request).truncated.shape
            (100,)
        """
        context = BindingContext(self.env_spaces, self.criterion, dict(self.signals))
        steps = context.make_zero_steps(count)
        if request is not None and request.records_truncation:
            steps = replace(steps, truncated=np.zeros(count, bool))
        if request is not None and request.records_log_probability:
            steps = replace(steps, log_probability=np.zeros(count))
        return steps.cast_observations(self.env_spaces.observation_space.compact_dtype)

    def slope(self, z: FeatureExpectations) -> FeatureExpectations:
        """Compute the gradient of the Lagrangian f(z) − Σ μᵢ gᵢ(z), which is the pseudo-reward.

        Args:
            z: An estimate of the feature expectations, such as `estimators.occupancy` returns.

        Returns:
            The gradient at the current `lagrange_multipliers`, shaped like `z`. It is finite for
            any `z`.

        Example:
            >>> import numpy as np
            >>> import occupax as ox
            >>> from occupax.policies.base import PolicySpec
            >>> from occupax.task import Task
            >>> problem = ox.Problem("FrozenLake-v1", ox.Entropy())
            >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
            >>> task = Task(problem.model_objective, np.zeros(0), spec)
            >>> (gradient,) = task.slope(task.goal.zeros())
            >>> bool(np.isfinite(gradient).all())
            True
        """
        return self.goal.compute_gradient(z, self.lagrange_multipliers)


@dataclass(frozen=True)
class Budget:
    """The maximum number of samples. Training stops when either maximum is reached.

    Attributes:
        episodes: The maximum number of episodes, or infinity.
        steps: The maximum number of environment steps, or infinity.

    Example:
        >>> from occupax.task import Budget
        >>> Budget(episodes=100)
        Budget(episodes=100, steps=inf)
    """

    episodes: float = math.inf
    steps: float = math.inf

    @property
    def is_unbounded(self) -> bool:
        """Whether both `episodes` and `steps` are infinite."""
        return math.isinf(self.episodes) and math.isinf(self.steps)

    def compute_used_fraction(self, episodes: int, steps: int) -> float:
        """Compute the fraction of the budget that some samples consume.

        Args:
            episodes: The number of episodes sampled.
            steps: The number of steps sampled.

        Returns:
            The larger of the episode fraction and the step fraction.

        Example:
            >>> from occupax.task import Budget
            >>> Budget(episodes=100).compute_used_fraction(25, 4_000)
            0.25
        """
        return max(episodes / self.episodes, steps / self.steps)

    def subtract_samples(self, episodes: int, steps: int) -> "Budget":
        """Compute the budget that remains after some samples.

        Args:
            episodes: The number of episodes sampled.
            steps: The number of steps sampled.

        Returns:
            The remaining budget.

        Example:
            >>> from occupax.task import Budget
            >>> Budget(episodes=100).subtract_samples(25, 4_000)
            Budget(episodes=75, steps=inf)
        """
        return Budget(self.episodes - episodes, self.steps - steps)

    def estimate_episode_count(self, criterion: Criterion) -> float:
        """Estimate how many episodes the budget allows, for setting schedules.

        Args:
            criterion: Determines the assumed episode length: the horizon, or about 1 / (1 − γ).

        Returns:
            The estimate, which is at least 1.

        Example:
            >>> import occupax as ox
            >>> from occupax.task import Budget
            >>> criterion = ox.Problem("FrozenLake-v1", horizon=20).criterion
            >>> Budget(steps=1_000).estimate_episode_count(criterion)
            50.0
        """
        typical_length = criterion.horizon or criterion.compute_rollout_length(1 / math.e)
        return max(1.0, min(self.episodes, self.steps / typical_length))
