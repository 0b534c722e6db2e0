"""Demonstrations as weighted steps, normalised like the occupancy measure of a problem.

Truncated episodes are right-censored, as in a Kaplan-Meier estimate: their weight passes to the
episodes still running. The mass beyond the longest episode is spread over the truncated episodes.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from occupax._support.errors import InputError
from occupax.core.criterion import Criterion
from occupax.core.trajectory import Step
from occupax.datasets.demonstrations import Demonstrations
from occupax.pytrees import Array
from occupax.utilities.context import BindingContext
from occupax.utilities.encoders import encode_actions, encode_values, reorder_dict_columns
from occupax.utilities.features import Features

_CHUNK_SIZE = 65_536
_add_steps = jax.jit(lambda features, z, steps, weights: features.add_steps(z, steps, weights))


@dataclass(frozen=True)
class DemonstrationSteps:
    """Encoded demonstrations. `weights` and `absorbing_weights` together sum to 1."""

    context: BindingContext
    steps: Step
    weights: Array
    """The normalised occupancy of each step."""
    absorbing_weights: Array
    """The normalised absorbing mass that follows each step; zero unless it terminates."""
    is_next_observation_imputed: Array
    """Whether the next observation of each step is missing from the recording."""
    has_actions: bool

    @classmethod
    def from_demonstrations(
        cls, demonstrations: Demonstrations, context: BindingContext
    ) -> "DemonstrationSteps":
        """Encode and validate `demonstrations`, and weight them by the problem's criterion."""
        states, actions = _encode_demonstrations(demonstrations, context)
        sizes = demonstrations.sizes
        terminated = demonstrations.terminated
        if (is_terminal_state := context.get_terminal_state_mask()) is not None:
            # An episode that stops in a terminal state has terminated, even if it is not marked.
            has_final_observation = sizes > (1 if actions is None else demonstrations.lengths)
            terminated = terminated | (
                has_final_observation & is_terminal_state[states[np.cumsum(sizes) - 1]]
            )
        lengths = dataclasses.replace(demonstrations, terminated=terminated).lengths
        episode_index = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        episode_starts = np.cumsum(lengths) - lengths
        time = (np.arange(len(episode_index)) - episode_starts[episode_index]).astype(np.int32)
        row = (np.cumsum(sizes) - sizes)[episode_index] + time
        is_last = time == lengths[episode_index] - 1
        is_imputed = is_last & (sizes == lengths)[episode_index]
        action_mask = context.action_mask
        observation = states[row]
        next_observation = states[row + ~is_imputed]
        zero_steps = context.make_zero_steps(len(episode_index))
        steps = dataclasses.replace(
            zero_steps,
            observation=observation,
            action=zero_steps.action if actions is None else actions,
            next_observation=next_observation,
            terminated=is_last & terminated[episode_index],
            time=time,
            mask=None if action_mask is None else action_mask[observation],
            next_mask=None if action_mask is None else action_mask[next_observation],
        )
        if action_mask is not None and demonstrations.actions is not None:
            for index in np.flatnonzero(~action_mask[observation, actions])[:1].tolist():
                name = demonstrations.names[int(episode_index[index])]
                raise InputError(
                    f"Demonstration episode {name!r}: step {time[index]} takes action "
                    f"{demonstrations.actions[index]} in state "
                    f"{demonstrations.observations[row[index]]}, which is forbidden by the action "
                    "mask."
                )
        weights, absorbing_weights = _compute_weights(
            time, steps.terminated, ~terminated[episode_index], context.criterion
        )
        if (missing := np.flatnonzero(is_imputed & (absorbing_weights > 0))).size:
            name = demonstrations.names[int(episode_index[missing[0]])]
            raise InputError(
                f"Demonstration episode {name!r} terminated, but its last state is missing, and "
                "after_end='stay' assigns the absorbing mass to that state. Add next_state or "
                "the final observation, or use after_end='restart'."
            )
        return cls(context, steps, weights, absorbing_weights, is_imputed, actions is not None)

    def compute_feature_mean(self, features: Features) -> Array:
        """Return Σ weight · φ(step) in float64, including the absorbing mass."""
        batches = [(self.steps, self.weights)]
        terminal_rows = np.flatnonzero(self.absorbing_weights)
        if terminal_rows.size and features.includes_absorbing_mass:
            terminal_steps = self.steps[terminal_rows]
            absorbing_steps, action_probabilities = terminal_steps.build_absorbing_transitions(
                self.context.env_spaces, features.reads_action
            )
            action_weights = self.absorbing_weights[terminal_rows, None] * action_probabilities
            batches.append((absorbing_steps, action_weights.ravel()))
        z = np.zeros(features.size)
        with jax.enable_x64(True):
            for steps, weights in batches:
                for start in range(0, len(weights), _CHUNK_SIZE):
                    rows = slice(start, start + _CHUNK_SIZE)
                    z = _add_steps(features, z, steps[rows], weights[rows])
        return np.asarray(z)

    def perturb_imputed_values(self) -> "DemonstrationSteps":
        """Return a copy in which every value that was not recorded is changed."""
        steps = self.steps
        env_spaces = self.context.env_spaces

        def perturb_codes(codes: Array, value_count: int | None) -> Array:
            return (codes + 1) % value_count if value_count else codes + 1

        next_observation = steps.next_observation.copy()
        next_observation[self.is_next_observation_imputed] = perturb_codes(
            next_observation[self.is_next_observation_imputed],
            env_spaces.observation_space.value_count,
        )
        action = steps.action
        if not self.has_actions:
            action = perturb_codes(action, env_spaces.action_count)
        steps = dataclasses.replace(
            steps,
            action=action,
            next_observation=next_observation,
            reward=steps.reward + np.nan,
            earned=steps.earned + np.nan,
            signals={name: column + np.nan for name, column in steps.signals.items()},
        )
        return dataclasses.replace(self, steps=steps)


def _encode_demonstrations(
    demonstrations: Demonstrations, context: BindingContext
) -> tuple[Array, Array | None]:
    """Return the encoded observations and actions. An error names the first invalid episode."""
    env_spaces = context.env_spaces
    state_columns, action_columns = demonstrations.parts

    def encode_episodes(episodes: Any) -> tuple[Array, Array | None]:
        observations = reorder_dict_columns(
            env_spaces.observation_space, episodes.observations, state_columns
        )
        states = encode_values(
            env_spaces.observation_space, context.state_labels, observations, "state"
        )
        if episodes.actions is None:
            return states, None
        actions = reorder_dict_columns(env_spaces.action_space, episodes.actions, action_columns)
        return states, encode_actions(env_spaces, context.action_labels, actions)

    try:
        return encode_episodes(demonstrations)
    except InputError:
        for name, episode in zip(demonstrations.names, demonstrations, strict=True):
            try:
                encode_episodes(episode)
            except InputError as error:
                raise InputError(f"Demonstration episode {name!r}: {error}") from None
        raise


def _compute_weights(
    time: Array, terminated: Array, is_truncated: Array, criterion: Criterion
) -> tuple[Array, Array]:
    """Return the normalised weight of each step, and of the absorbing mass that follows it."""
    at_risk_counts = np.bincount(time)
    survival = np.append(1, np.cumprod(1 - np.bincount(time, terminated) / at_risk_counts))
    times = np.arange(len(at_risk_counts))
    time_weights = (
        np.ones(len(times)) if criterion.average else criterion.compute_step_weight(times)
    )
    if criterion.horizon is not None:
        time_weights = time_weights * (times < criterion.horizon)
        if criterion.after_end == "restart":
            time_weights = time_weights * _compute_restart_weights(-np.diff(survival), criterion)
    weights = (time_weights * survival[:-1] / at_risk_counts)[time]
    absorbing_weights = (
        weights
        * terminated
        * criterion.compute_absorbing_mass(np.minimum(time, (criterion.horizon or 1) - 1))
    )
    if criterion.after_end == "stay" and (censored_mass := weights[is_truncated].sum()):
        weights[is_truncated] *= (
            1 + max(criterion.mass - weights.sum() - absorbing_weights.sum(), 0) / censored_mass
        )
    total_mass = weights.sum() + absorbing_weights.sum()
    return weights / total_mass, absorbing_weights / total_mass


def _compute_restart_weights(termination_probabilities: Array, criterion: Criterion) -> Array:
    """Return, for each step index, the discounted count of episodes that reach it in time."""
    horizon = criterion.horizon or 0
    # The start probabilities have the generating function 1 / (1 − Σ pₜ xᵗ⁺¹). Evaluating it just
    # inside the unit circle suppresses the aliasing of the FFT.
    fft_size = 4 << horizon.bit_length()
    damping = 1e-13 ** (np.arange(horizon + 1) / fft_size)
    length_probabilities = np.append(0, termination_probabilities)[: horizon + 1]
    series = 1 / (
        1 - np.fft.rfft(length_probabilities * damping[: len(length_probabilities)], fft_size)
    )
    start_probabilities = np.fft.irfft(series)[:horizon] / damping[:horizon]
    cumulative_starts = np.cumsum(
        start_probabilities * criterion.compute_step_weight(np.arange(horizon))
    )
    return cumulative_starts[np.maximum(horizon - 1 - np.arange(len(termination_probabilities)), 0)]
