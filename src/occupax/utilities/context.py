"""The description of an environment that a utility receives when it is bound."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from occupax._support.errors import InputError, make_unknown_name_error
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces, Labels, to_signal_name
from occupax.core.trajectory import Step
from occupax.pytrees import Array


class UnseenSignalError(InputError):
    """A utility reads a signal that no sampled step has contained so far."""


@dataclass(frozen=True)
class BindingContext:
    """The spaces, labels and scales of a problem, without its dynamics."""

    env_spaces: EnvSpaces
    criterion: Criterion
    signals: Mapping[str, tuple[int, ...]]
    """The shape of each signal, including `reward`."""
    state_labels: Labels | None = None
    action_labels: Labels | None = None
    action_mask: Array | None = None
    """The (states, actions) action mask, if it is known without sampling."""
    observation_sample: Array | None = None
    """If states are not enumerable, a uniform policy's (steps, dimensions) observations."""
    steps: Step | None = None
    """Steps that give the range of rewards: a model's transitions, or a uniform policy's sample."""
    has_all_steps: bool = False
    """Whether `steps` contains every possible transition."""
    get_terminal_state_mask: Callable[[], Array | None] = field(default=lambda: None)
    """Returns the mask of states that only terminating transitions enter, if it is known."""

    def require_signal(self, name: str) -> tuple[int, ...]:
        """Return the shape of the signal `name`, or raise `UnseenSignalError`."""
        if name == "reward" and name not in self.signals:
            example = next(iter(self.signals), "cost")
            raise UnseenSignalError(
                "The model has no reward signal. Name the column to maximise 'reward', or pass a "
                f"utility such as total({example}) or -total({example}). Available signals: "
                f"{', '.join(self.signals) or 'none'}."
            )
        if name not in self.signals:
            raise UnseenSignalError(str(make_unknown_name_error("signal", name, self.signals)))
        return self.signals[name]

    def require_scalar_signal(self, name: str) -> str:
        """Return the key of the scalar signal `name`, which may be spelled as its column header."""
        name = str(name)
        key = to_signal_name(name)
        name = key if name not in self.signals and key in self.signals else name
        if shape := self.require_signal(name):
            raise InputError(
                f"The signal {name!r} is an array of shape {shape}; expected a scalar. Specify a "
                "reduction, as in Utility(jnp.min, features=lambda step: step.reward)."
            )
        return name

    def require_fixed_mass(self, utility: object) -> None:
        """Raise `InputError` unless the total occupancy mass is the same for every policy."""
        if self.criterion.after_end == "stop":
            raise InputError(
                f"{utility} requires a fixed total occupancy mass, but with after_end='stop' the "
                "mass depends on the policy. Use after_end='stay' or 'restart'."
            )

    def require_table_shape(self, utility: object) -> tuple[int, int]:
        """Return (state count, action count), or raise `InputError` if they are not enumerable."""
        if self.env_spaces.table_shape is None:
            raise InputError(
                f"{utility} requires the full (states, actions) occupancy measure, but the "
                "state-action pairs of this environment cannot be listed. Use Utility(f, "
                "features=...)."
            )
        return self.env_spaces.table_shape

    def make_zero_steps(self, count: int) -> Step:
        """Return `count` all-zero steps with the shapes and dtypes of this environment."""
        env_spaces = self.env_spaces
        observation_space = env_spaces.observation_space
        action_space = env_spaces.action_space

        def make_zero_codes(value_count: int | None, dimensions: int) -> Array:
            return (
                np.zeros(count, np.int32)
                if value_count
                else np.zeros((count, dimensions), np.float32)
            )

        signals = {name: np.zeros((count, *shape)) for name, shape in self.signals.items()}
        mask = (
            np.ones((count, env_spaces.mask_size or 0), bool)
            if env_spaces.has_action_mask
            else None
        )
        return Step(
            observation=make_zero_codes(
                observation_space.value_count, observation_space.dimensions
            ),
            action=make_zero_codes(env_spaces.action_count, action_space.dimensions),
            reward=signals.pop("reward", np.zeros(count)),
            next_observation=make_zero_codes(
                observation_space.value_count, observation_space.dimensions
            ),
            terminated=np.zeros(count, bool),
            signals=signals,
            time=np.zeros(count, np.int32),
            earned=np.zeros(count),
            mask=mask,
            next_mask=mask,
        )
