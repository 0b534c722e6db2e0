"""The user-facing policy, which takes and returns the environment's own values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors, validate_int
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces, Labels
from occupax.envs.mask_formats import MASK_KEY, allows_any_action, normalize_mask
from occupax.policies.base import PolicySpec
from occupax.policies.distributions import Categorical
from occupax.policies.host_outputs import make_host_output_function
from occupax.policies.table import Table
from occupax.pytrees import Array, PyTree


def compute_state_outputs(
    spec: PolicySpec, params: PyTree, observations: Array, times: Array
) -> Array:
    """Return the outputs for a batch of encoded observations, at zero accumulated return."""
    compute_outputs = make_host_output_function(spec, is_batched=True)
    return compute_outputs(params, observations, times, np.zeros(len(times)))


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A stochastic policy, or a mixture that samples one member policy for each episode.

    `learn`, `solve` and `evaluate` return one as `result.policy`.

    Attributes:
        spec: The architecture, bound to the environment's spaces and the criterion.
        params: A pytree of NumPy arrays. In a mixture, each has a leading axis over the members.
        weights: The probability of each member of a mixture, or None.
        action_mask: The (states, actions) mask that applies if `act` is given none, or None.
        states: The state labels of the model, or None.
        actions: The action labels of the model, or None.

    Example:
        >>> import occupax as ox
        >>> policy = ox.solve(ox.Problem("FrozenLake-v1")).policy
        >>> int(policy.probabilities(0).argmax())
        0
    """

    spec: PolicySpec
    params: PyTree
    weights: Array | None = None
    action_mask: Array | None = None
    states: Labels | None = None
    actions: Labels | None = None
    _rng: np.random.Generator = field(
        default_factory=np.random.default_rng, metadata={"saved": False}
    )

    @classmethod
    def from_table(
        cls, table: Array, env_spaces: EnvSpaces, criterion: Criterion, **fields: Any
    ) -> "Policy":
        """Build a tabular policy from (states, actions) or (horizon, states, actions) arrays."""
        with np.errstate(divide="ignore"):
            return cls(PolicySpec(Table(), env_spaces, criterion), np.log(table), **fields)

    @property
    def members(self) -> list["Policy"]:
        """The member policies of a mixture, or a list of this policy alone."""
        if self.weights is None:
            return [self]
        return [self._get_member(index) for index in range(len(self.weights))]

    def _get_member(self, index: int) -> "Policy":
        params = jax.tree.map(lambda leaf: leaf[index], self.params)
        return replace(self, params=params, weights=None)

    def get_trainable_params(self) -> PyTree:
        """Return parameters for a warm start. A table's probabilities are floored at 1e-6."""
        if self.spec.architecture.is_tabular:
            return np.log(np.maximum(self.table(), 1e-6))
        return self.params

    def act(
        self, observation: Any, *, time: int | None = None, mask: Any = None, rng: Any = None
    ) -> Any:
        """Sample an action.

        Args:
            observation: One observation of the environment, or a state label of the model.
            time: The time index. Required if the policy is time-dependent.
            mask: The action mask. Required if the environment has masks that are neither in the
                observation nor in `action_mask`.
            rng: A NumPy generator or a seed. By default, the policy's own unseeded generator.

        Returns:
            An action for `env.step`, or an action label of the model.

        Raises:
            InputError: If an argument is invalid or missing, or if the policy is a mixture or
                depends on the accumulated return. Use `episode` for such a policy.

        Example:
            >>> import occupax as ox
            >>> policy = ox.solve(ox.Problem("FrozenLake-v1")).policy
            >>> int(policy.act(0, rng=0))
            0
        """
        self._require_memoryless("act")
        rng = self._rng if rng is None else _make_generator(rng)
        return self._sample_action(observation, self._validate_time(time), 0.0, mask, rng)

    def probabilities(
        self, observation: Any, *, time: int | None = None, mask: Any = None
    ) -> Array:
        """Compute the action probabilities for one observation.

        Args:
            observation: One observation of the environment, or a state label of the model.
            time: The time index. Required if the policy is time-dependent.
            mask: The action mask, as for `act`.

        Returns:
            The probability of each action, in the order of the action space.

        Raises:
            InputError: As for `act`, or if the actions are not enumerable.

        Example:
            >>> import occupax as ox
            >>> policy = ox.evaluate(ox.Problem("FrozenLake-v1"), "uniform").policy
            >>> policy.probabilities(0).tolist()
            [0.25, 0.25, 0.25, 0.25]
        """
        self._require_memoryless("probabilities")
        return self._categorical.compute_probabilities(
            *self._compute_outputs_and_mask(observation, self._validate_time(time), 0.0, mask)
        )

    def table(self) -> Array:
        """Compute the action probabilities of all states.

        Returns:
            An array of shape (states, actions), or (horizon, states, actions) under a horizon.

        Raises:
            InputError: If the states or actions are not enumerable, or if the policy is a mixture
                or depends on the accumulated return.

        Example:
            >>> import occupax as ox
            >>> ox.solve(ox.Problem("FrozenLake-v1")).policy.table().shape
            (16, 4)
        """
        self._require_memoryless("table")
        shape = Table.compute_shape(self.spec)
        horizon = self.spec.criterion.horizon
        if shape is None:
            raise InputError("The states or actions cannot be listed. Use .probabilities or .act.")
        logits = self.params
        if not self.spec.architecture.is_tabular:
            times, states = np.divmod(np.arange((horizon or 1) * shape[-2]), shape[-2])
            logits = compute_state_outputs(self.spec, self.params, states, times).reshape(shape)
        table = self._categorical.compute_probabilities(np.asarray(logits, float), self.action_mask)
        return table if table.shape == shape else np.broadcast_to(table, shape)

    def episode(self, seed: Any = None) -> "Actor":
        """Create a stateful actor for one episode. This works for every policy.

        Args:
            seed: A seed or a NumPy generator, for the actions and a mixture's member.

        Returns:
            An actor that tracks the time index and the accumulated return. Call
            `actor.act(observation, reward=previous_reward)` at each step.

        Raises:
            InputError: If `seed` is invalid.

        Example:
            >>> import occupax as ox
            >>> actor = ox.solve(ox.Problem("FrozenLake-v1")).policy.episode(seed=0)
            >>> int(actor.act(0)), actor.time
            (0, 1)
        """
        rng = _make_generator(seed)
        if self.weights is None:
            return Actor(self, rng)
        return Actor(self._get_member(rng.choice(len(self.weights), p=self.weights)), rng)

    @property
    def _categorical(self) -> Categorical:
        if not isinstance(self.spec.distribution, Categorical):
            raise InputError("The actions cannot be listed, so they have no table. Use .act.")
        return self.spec.distribution

    def _require_memoryless(self, method: str) -> None:
        if self.weights is not None or self.spec.observes_accumulated_return:
            reason = "is a mixture that follows one member for a whole episode"
            if self.spec.observes_accumulated_return:
                reason = "depends on the accumulated return (the reward so far)"
            raise InputError(
                f"This policy {reason}, so .{method} is undefined for an observation alone. Use "
                "actor = policy.episode(seed), then actor.act(observation, reward=last_reward)."
            )

    @property
    def is_time_dependent(self) -> bool:
        """Whether the policy depends on the time index of a finite horizon."""
        if self.spec.architecture.is_tabular:
            return bool(self.params.ndim - (self.weights is not None) == 3)
        return self.spec.criterion.horizon is not None and self.spec.architecture.reads_time

    def _validate_time(self, time: int | None) -> int:
        horizon = self.spec.criterion.horizon or 0
        time = None if time is None else validate_int("time", time, minimum=0)
        if self.is_time_dependent and (time is None or time >= horizon):
            raise InputError(
                f"This policy depends on the time, from 0 to {horizon - 1}, and got {time}. "
                "Pass time=, or use policy.episode(seed), which counts the steps."
            )
        return time or 0

    def _encode_observation(self, observation: Any) -> Array:
        if self.states is not None:
            return self.states.position(observation)
        space = self.spec.env_spaces.observation_space
        try:
            code = np.asarray(space.encode(observation))
            if space.value_count:
                is_valid = code.shape == () and code == int(code) and 0 <= code < space.value_count
            else:
                is_valid = code.shape == (space.dimensions,) and np.isfinite(code).all()
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{observation!r} is not one observation of the environment that this policy was "
                "made for. Note that env.reset() returns (observation, info)."
            )
        return int(code) if space.value_count else code

    def _compute_outputs_and_mask(
        self, observation: Any, time: int, accumulated_return: float, mask: Any
    ) -> tuple[Array, Any]:
        code = self._encode_observation(observation)
        env_spaces = self.spec.env_spaces
        if mask is None and env_spaces.has_action_mask and isinstance(observation, Mapping):
            mask = observation.get(MASK_KEY)
        if mask is not None:
            with reraise_conversion_errors("mask needs one flag for each action"):
                mask = np.asarray(normalize_mask(mask, env_spaces))
            if not allows_any_action(mask, env_spaces):
                raise InputError(f"mask must allow at least one action; got {mask}.")
        elif self.action_mask is not None and self.action_mask[code].any():
            mask = self.action_mask[code]
        elif env_spaces.has_action_mask:
            raise InputError(
                "This policy obeys action masks: pass mask=info['action_mask'], or the result of "
                "the environment's mask method."
            )
        outputs = make_host_output_function(self.spec)(self.params, code, time, accumulated_return)
        return outputs.astype(float), mask

    def _sample_action(
        self,
        observation: Any,
        time: int,
        accumulated_return: float,
        mask: Any,
        rng: np.random.Generator,
    ) -> Any:
        distribution = self.spec.distribution
        outputs, mask = self._compute_outputs_and_mask(observation, time, accumulated_return, mask)
        code = distribution.sample(outputs, mask, distribution.sample_noise(rng))
        if self.actions is not None:
            return self.actions[code]
        return self.spec.env_spaces.decode_action(
            int(code) if self.spec.env_spaces.action_count else code
        )

    def __repr__(self) -> str:
        mixture = "" if self.weights is None else f"mixture of {len(self.weights)} × "
        return f"<Policy: {mixture}{self.spec.architecture}>"


def _make_generator(seed: Any) -> np.random.Generator:
    with reraise_conversion_errors("The seed must be a non-negative integer or a NumPy generator"):
        return np.random.default_rng(seed)


@dataclass
class Actor:
    """The state of a policy during one episode. `Policy.episode` creates it.

    Attributes:
        policy: The policy, or the sampled member of a mixture.
        rng: The generator for the actions.
        time: The number of actions sampled so far.
        accumulated_return: The discounted sum of the rewards so far, if the policy observes it.

    Example:
        >>> import occupax as ox
        >>> policy = ox.solve(ox.Problem("FrozenLake-v1")).policy
        >>> policy.episode(seed=0).time
        0
    """

    policy: Policy
    rng: np.random.Generator
    time: int = 0
    accumulated_return: float = 0.0

    def act(self, observation: Any, *, reward: float | None = None, mask: Any = None) -> Any:
        """Sample the next action, and advance the time index.

        Args:
            observation: One observation of the environment, or a state label of the model.
            reward: The reward of the previous action. Required after the first step if the policy
                depends on the accumulated return.
            mask: The action mask, as for `Policy.act`.

        Returns:
            An action for `env.step`, or an action label of the model.

        Raises:
            InputError: If an argument is invalid or missing, or the horizon has been reached.

        Example:
            >>> import occupax as ox
            >>> policy = ox.solve(ox.Problem("FrozenLake-v1")).policy
            >>> actor = policy.episode(seed=0)
            >>> int(actor.act(0)), actor.time
            (0, 1)
        """
        spec = self.policy.spec
        accumulated_return = self.accumulated_return
        if spec.observes_accumulated_return and self.time:
            if reward is None:
                raise InputError("This policy depends on the accumulated return: pass reward=.")
            accumulated_return += float(spec.criterion.compute_step_weight(self.time - 1)) * float(
                reward
            )
        action = self.policy._sample_action(
            observation, self.policy._validate_time(self.time), accumulated_return, mask, self.rng
        )
        self.time = self.time + 1
        self.accumulated_return = accumulated_return
        return action

    __call__ = act
