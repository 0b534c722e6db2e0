"""REINFORCE: Monte Carlo policy gradient for linear utilities."""

from dataclasses import replace
from typing import ClassVar, Self

from occupax import estimators
from occupax._support.errors import validate_int
from occupax.algorithms.policy_gradient.baseline import ReturnBaseline
from occupax.algorithms.policy_gradient.gradient_ascent import GradientAscentBase, GradientNormRMS
from occupax.core.request import Request
from occupax.core.trajectory import Trajectory
from occupax.pytrees import Array, PyTree, pytree, static
from occupax.task import Budget, Task
from occupax.utilities.objective import FeatureExpectations
from occupax.utilities.terms import Curvature


@pytree
class ReinforceState:
    params: PyTree
    gradient_norm_rms: GradientNormRMS
    baseline: ReturnBaseline


@pytree
class Reinforce(GradientAscentBase[ReinforceState]):
    """REINFORCE, for a utility that is a sum of rewards r.

    With N rollouts τᵢ sampled under θₜ, and g(τ, θ, r) a rollout's policy gradient:

        θₜ₊₁ = θₜ + η · (1/N) Σᵢ g(τᵢ, θₜ, r)

    The name "reinforce" selects `baseline=True`.

    Attributes:
        step_size: The norm of a typical update. None scales it with 1 / √(number of updates).
        learning_rate: A fixed multiple of the gradient, as in the papers, instead of `step_size`.
        rollout_length: H, the truncation length. None is the horizon, or the length that
            truncates 0.1% of the discounted mass.
        baseline: Whether to subtract each signal's offset and the mean return at each time step.
        batch_size: N, the number of rollouts per update.

    Example:
        >>> import occupax as ox
        >>> algorithm = ox.Reinforce(batch_size=16)
        >>> algorithm.name, algorithm.settings["batch_size"]
        ('reinforce', 16)
    """

    name: ClassVar[str] = "reinforce"
    needs: ClassVar[Curvature] = Curvature.LINEAR

    batch_size: int = static(default=4)

    def init(self, task: Task, params: PyTree, key: Array) -> ReinforceState:
        return ReinforceState(params, GradientNormRMS.init(), self.init_baseline(task))

    def request(self, task: Task, state: ReinforceState) -> Request:
        return Request(state.params, self.batch_size, max_length=self.rollout_length)

    def step(self, task: Task, state: ReinforceState, trajectory: Trajectory) -> ReinforceState:
        # A linear utility has the same gradient at every occupancy.
        return self.update_policy(task, state, trajectory, task.slope(task.goal.zeros()))

    def update_policy(
        self, task: Task, state: ReinforceState, trajectory: Trajectory, reward: FeatureExpectations
    ) -> ReinforceState:
        """Take one policy-gradient step on the pseudo-reward `reward`."""
        baseline, centered_task = state.baseline.center_signals(task, trajectory)
        returns = estimators.returns(centered_task, trajectory, reward)
        b = baseline.get_values(trajectory)
        g = estimators.score(task, trajectory, state.params, returns - b)
        params, norm_rms = self.apply_gradient(state.params, state.gradient_norm_rms, g)
        return ReinforceState(params, norm_rms, baseline.update(trajectory, returns))

    def configure(self, task: Task, budget: Budget) -> Self:
        batch_size = validate_int("batch_size", self.batch_size)
        update_count = budget.estimate_episode_count(task.criterion) / batch_size
        return replace(self.configure_step_size(task, update_count), batch_size=batch_size)
