"""The problem definition: an environment, a utility, a criterion and constraints."""

import os
from collections.abc import Iterable
from dataclasses import is_dataclass, replace
from functools import cached_property, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from occupax._support.errors import (
    InputError,
    NoModelError,
    reraise_conversion_errors,
    validate_bool,
)
from occupax.core.criterion import AfterEnd, Criterion
from occupax.envs.gymnasium.factory import find_spec
from occupax.envs.jax.protocol import is_jax_environment
from occupax.envs.tabular.from_gymnasium import is_unmodified_toy_text, read_environment
from occupax.envs.tabular.model import TabularMDP
from occupax.pytrees import Array
from occupax.utilities.base import Constraint, as_utility, bind_objective
from occupax.utilities.context import BindingContext
from occupax.utilities.objective import ConstrainedObjective
from occupax.utilities.reward import Reward


def _contains_function(node: Any) -> bool:
    node = tuple(vars(node).values()) if is_dataclass(node) and not callable(node) else node
    return any(map(_contains_function, node)) if isinstance(node, tuple) else callable(node)


class Problem:
    """The problem of maximising `utility` of the occupancy measure λ in `env`.

    Args:
        env: A Gymnasium id (`"Env-v1"` or `"module:Env-v1"`) or `EnvSpec`, an environment, an
            environment factory, a `TabularMDP`, or a JAX environment. An id runs compiled if it has
            a JAX equivalent; an instance or a factory is stepped in Python.
        utility: A utility such as `Entropy()`, or a JAX function of the (states, actions) array λ.
            The default is `Reward()`, the expected return.
        discount: The discount factor γ. The default is 0.99, or 1 with `horizon`.
        horizon: The number of steps of a finite-horizon problem. The policy then observes the time.
        average: Whether to use the long-run average criterion, in which λ is the stationary
            distribution.
        constraints: One or more comparisons, such as `Mean("cost") <= 2`.
        after_end: How time after termination counts: as an absorbing state ("stay", the default),
            not at all ("stop"), or as a new episode with the time index continued ("restart").
        masks: Whether to apply the environment's action masks.

    Attributes:
        env: The environment, with an id resolved to its `EnvSpec`.
        utility: The utility.
        criterion: The validated `discount`, `horizon`, `average` and `after_end`.
        constraints: The constraints, as a tuple.
        masks: Whether action masks apply.

    Raises:
        InputError: If an argument is invalid, or the criterion's arguments conflict.

    Example:
        >>> import occupax as ox
        >>> problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.9)
        >>> problem.model.shape
        (16, 4)
        >>> print(problem.criterion)
        discount 0.9, after_end stay
    """

    def __init__(
        self,
        env: Any,
        utility: Any = None,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        average: bool = False,
        constraints: Iterable[Constraint] | Constraint = (),
        after_end: AfterEnd | None = None,
        masks: bool = True,
    ) -> None:
        if isinstance(env, str | os.PathLike) and os.path.isfile(env):
            raise InputError(f"Read the model first: ox.read_model({str(env)!r}, start=...).")
        self.env = find_spec(env) if isinstance(env, str) else env
        env_types = EnvSpec | TabularMDP | gymnasium.Env | gymnasium.vector.VectorEnv
        if not (isinstance(self.env, env_types) or callable(env) or is_jax_environment(env)):
            raise InputError(
                f"{env!r} is not an environment. env must be a Gymnasium id or environment, an "
                "environment factory, a TabularMDP, or a JAX environment."
            )
        self.utility = Reward() if utility is None else as_utility(utility)
        self.criterion = Criterion.from_arguments(discount, horizon, average, after_end)
        constraint_list: Any = (
            [constraints] if isinstance(constraints, Constraint | str) else constraints
        )
        with reraise_conversion_errors("constraints must be a list of comparisons"):
            self.constraints: tuple[Constraint, ...] = (
                () if constraint_list is None else tuple(constraint_list)
            )
        for constraint in self.constraints:
            if not isinstance(constraint, Constraint):
                raise InputError(
                    f"{constraint!r} is not a constraint. Write one as ox.Mean('cost') <= 2."
                )
        self.masks = validate_bool("masks", masks)
        self._model_objective: ConstrainedObjective | None = None

    @property
    def name(self) -> str:
        """The environment's id, or the name of its model, class or factory."""
        if isinstance(self.env, TabularMDP):
            return self.env.name
        spec = self.env if isinstance(self.env, EnvSpec) else getattr(self.env, "spec", None)
        source = (
            self.env if isinstance(self.env, type) else getattr(self.env, "unwrapped", self.env)
        )
        if isinstance(source, partial):
            return next(
                (argument for argument in source.args if isinstance(argument, str)), "environment"
            )
        if isinstance(spec, EnvSpec):
            return spec.id
        return getattr(source, "__name__", type(source).__name__)

    @cached_property
    def _model_and_check_steps(self) -> tuple[TabularMDP | NoModelError, int]:
        """The model, or the error that explains its absence, and the steps spent checking it."""
        if isinstance(self.env, TabularMDP):
            return self.env, 0
        if is_jax_environment(self.env):
            return NoModelError(f"{self.name} has no transition table. Use learn."), 0
        try:
            return read_environment(TabularMDP, self.env, start=None, masks=self.masks)
        except NoModelError as error:
            return error, error.step_count

    @property
    def model(self) -> TabularMDP:
        """The transition model. If there is none, `NoModelError` is raised with the reason."""
        model = self._model_and_check_steps[0]
        if isinstance(model, NoModelError):
            raise model
        return model

    @property
    def model_check_steps(self) -> int:
        """The environment steps spent so far on checking its table `P` against its `step`."""
        return self._model_and_check_steps[1] if "_model_and_check_steps" in vars(self) else 0

    @property
    def model_context(self) -> BindingContext:
        """The spaces, labels and transitions of the model, for binding utilities."""
        model = self.model
        signal_shapes = {name: column.shape[1:] for name, column in model.signals.items()}
        action_mask = model.action_mask if model.env_spaces.has_action_mask else None
        return BindingContext(
            model.env_spaces,
            self.criterion,
            signal_shapes,
            model.states,
            model.actions,
            action_mask,
            steps=model.build_steps(),
            has_all_steps=True,
        )

    def bind_objective(self, context: BindingContext) -> ConstrainedObjective:
        """Bind the utility and the constraints to the spaces and signals of `context`."""
        return bind_objective(
            self.utility,
            self.constraints,
            replace(context, get_terminal_state_mask=self._find_terminal_states),
        )

    def _find_terminal_states(self) -> Array | None:
        """Return the mask of terminal states, if the model is available without sampling."""
        if not (isinstance(self.env, TabularMDP) or is_unmodified_toy_text(self.env)):
            return None
        if isinstance(model := self._model_and_check_steps[0], NoModelError):
            return None
        has_terminating_entry = np.zeros(len(model.states), bool)
        has_continuing_entry = np.zeros(len(model.states), bool)
        has_terminating_entry[model.next_state[model.terminated]] = True
        has_continuing_entry[model.next_state[~model.terminated]] = True
        return (
            has_terminating_entry & (~has_continuing_entry | model.is_terminal) & (model.start == 0)
        )

    @property
    def model_objective(self) -> ConstrainedObjective:
        """The utility and constraints, bound to the known model."""
        # A user's function may close over variables that have changed since it was traced.
        if self._model_objective is None or _contains_function((self.utility, self.constraints)):
            self._model_objective = self.bind_objective(self.model_context)
        return self._model_objective

    def __str__(self) -> str:
        return f"{self.utility} on {self.name} ({self.criterion})"

    def __repr__(self) -> str:
        return f"<Problem: {self}>"
