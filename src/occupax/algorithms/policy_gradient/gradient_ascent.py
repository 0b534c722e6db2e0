"""The settings and the learning rate η shared by methods that update θ ← θ + η · gradient."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp

from occupax._support.errors import InputError, validate_int, validate_positive_float
from occupax.algorithms.base import Algorithm
from occupax.algorithms.policy_gradient.baseline import ReturnBaseline
from occupax.policies.network import Network
from occupax.pytrees import Array, PyTree, combine, pytree, static, tree_norm
from occupax.task import Task

# The effective number of gradients in the running root mean square.
_RMS_WINDOW = 100


@pytree
class GradientNormRMS:
    """The running root mean square of the gradient norm."""

    rms: Array
    count: Array

    @classmethod
    def init(cls) -> "GradientNormRMS":
        return cls(jnp.zeros(()), jnp.zeros(()))

    def update(self, gradient: PyTree) -> "GradientNormRMS":
        count = jnp.minimum(self.count + 1, _RMS_WINDOW)
        old_term = jnp.sqrt(1 - 1 / count) * self.rms
        new_term = tree_norm(gradient) / jnp.sqrt(count)
        return GradientNormRMS(jnp.hypot(old_term, new_term), count)

    def compute_learning_rate(self, step_size: Array) -> Array:
        """Return the η for which a typical update has the norm `step_size`."""
        return jnp.where(self.rms > 1e-30, step_size / self.rms, 0)


def get_or_default[T](setting: T | None, default: T) -> T:
    """Return `default` if `setting` is None. Unlike `or`, keep a zero, which validation rejects."""
    return default if setting is None else setting


def compute_default_step_size(task: Task, update_count: float) -> float:
    """Return the step size that fixes step_size · √update_count, the distance that θ diffuses."""
    # A table's logit affects one state, whereas a network's weight affects every state.
    architecture = task.policy_spec.architecture
    if architecture.is_tabular:
        distance = 12.0
        max_step_size = 1.0
    elif isinstance(architecture, Network) and not architecture.hidden:
        distance = 5.0
        max_step_size = 0.5
    else:
        distance = 0.7
        max_step_size = 0.1
    return min(distance / math.sqrt(max(update_count, 1)), max_step_size)


@pytree
class GradientAscentBase[State](Algorithm[State]):
    """The base class of methods that update θ ← θ + η · gradient.

    Unless `learning_rate` is set, η is `step_size` divided by the running root mean square of the
    gradient norm, so the updates do not depend on the utility's scale.

    Attributes:
        step_size: The norm of a typical update. None scales it with 1 / √(number of updates).
        learning_rate: A fixed multiple of the gradient, as in the papers, instead of `step_size`.
        rollout_length: H, the truncation length. None is the horizon, or the length that
            truncates 0.1% of the discounted mass.
        baseline: Whether to subtract each signal's offset and the mean return at each time step.
    """

    named_settings: ClassVar[dict[str, Any]] = {"baseline": True}

    step_size: float | None = None
    learning_rate: float | None = None
    rollout_length: int | None = static(default=None)
    baseline: bool = static(default=False)

    def compute_learning_rate(self, norm_rms: GradientNormRMS) -> Array:
        """Return η."""
        return (
            norm_rms.compute_learning_rate(self.step_size)
            if self.learning_rate is None
            else self.learning_rate
        )

    def apply_gradient(
        self, params: PyTree, norm_rms: GradientNormRMS, gradient: PyTree
    ) -> tuple[PyTree, GradientNormRMS]:
        """Return θ + η · gradient, and the updated `norm_rms` that determined η."""
        norm_rms = norm_rms.update(gradient)
        return combine((1, params), (self.compute_learning_rate(norm_rms), gradient)), norm_rms

    def init_baseline(self, task: Task) -> ReturnBaseline:
        """Return the initial baseline, which stays zero unless `baseline` is set."""
        return ReturnBaseline.init(task, self.rollout_length if self.baseline else 0)

    def centers_signals(self, state: Any) -> bool:
        return bool(state.baseline.centers_signals)

    def configure_step_size(self, task: Task, update_count: float) -> Self:
        """Return the settings validated and completed for a run of `update_count` updates."""
        self.refuse_average(task)
        criterion = task.criterion
        length = get_or_default(self.rollout_length, criterion.compute_rollout_length())
        length = validate_int("rollout_length", length)
        self = replace(self, rollout_length=min(length, criterion.horizon or length))
        if self.learning_rate is None:
            step_size = get_or_default(
                self.step_size, compute_default_step_size(task, update_count)
            )
            return replace(self, step_size=validate_positive_float("step_size", step_size))
        if self.step_size is not None:
            raise InputError(
                f"{self.name} takes step_size (the norm of a typical update) or learning_rate (a "
                f"fixed multiple of the gradient), not both; got step_size={self.step_size!r} and "
                f"learning_rate={self.learning_rate!r}."
            )
        return replace(
            self, learning_rate=validate_positive_float("learning_rate", self.learning_rate)
        )
