"""State aggregation: user-defined groups of states as histogram bins."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.errors import InputError, reraise_conversion_errors, validate_int
from occupax._support.tracing import TracedFunction, explain_tracing_errors
from occupax.core.alignment import align_by_label
from occupax.core.env_spaces import Labels
from occupax.core.spaces import Space
from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree, static, take_rows
from occupax.utilities.bins import Dimensions, build_observation_bins
from occupax.utilities.context import BindingContext
from occupax.utilities.encoders import make_hashable
from occupax.utilities.features import Bins, ObservationBins, StateActionBins
from occupax.utilities.lookup import get_state_labels, reject_path

MAX_GROUPS = 1_000_000


@pytree
class EnumeratedGroups(ObservationBins):
    """Groups from a lookup table with one entry for each enumerated state."""

    group_indices: Array

    def compute_indices(self, steps: Step) -> Array:
        return take_rows(self.group_indices, steps.observation)


@pytree
class ComputedGroups(ObservationBins):
    """Groups that a JAX function computes from the observation."""

    function: TracedFunction = static()
    space: Space = static()

    def _compute_groups(self, observations: Array) -> Array:
        def compute_group(code: Array) -> Array:
            return jnp.asarray(self.function(self.space.decode(code))).reshape(())

        return jax.vmap(compute_group)(observations)

    def compute_indices(self, steps: Step) -> Array:
        # Compiled code cannot raise, so `register_steps` reports what is clipped here.
        groups = self._compute_groups(steps.observation)
        return jnp.clip(groups, 0, self.count - 1).astype(jnp.int32)

    def register_steps(self, steps: Step) -> "ComputedGroups":
        observations = np.concatenate([steps.observation, steps.next_observation[steps.terminated]])
        # Padding to a power of two limits the number of compilations.
        row_count = 1 << (len(observations) - 1).bit_length()
        observations = observations[np.arange(row_count) % len(observations)]
        groups = np.asarray(_compute_groups(self, observations))
        for index in np.flatnonzero(~((groups >= 0) & (groups < self.count)))[:1]:
            raise InputError(
                f"The groups function must return 0 to {self.count - 1}, but returned "
                f"{groups[index]} for the observation {self.space.decode(observations[index])}. "
                "Increase the count, or clip the result with jnp.clip."
            )
        return self


_compute_groups = jax.jit(ComputedGroups._compute_groups)


def build_bins(
    context: BindingContext, utility: object, actions: bool, groups: Any, dimensions: Dimensions
) -> Bins:
    """Build bins of states or of their groups, each split by action if `actions` is True."""
    if groups is None:
        return build_observation_bins(context, utility, actions=actions, dimensions=dimensions)
    if dimensions is not None:
        raise InputError(f"{utility} takes groups or dimensions, not both.")
    bins, _ = _build_group_bins(context, utility, groups)
    if not actions:
        return bins
    if context.env_spaces.action_count is None:
        raise InputError(
            f"{utility} with groups and actions=True requires discrete actions. Use actions=False."
        )
    return StateActionBins(bins, context.env_spaces.action_count)


def get_bin_labels(
    context: BindingContext, utility: object, groups: Any, dimensions: Dimensions
) -> Labels:
    """Return the labels of the states or groups, which key per-bin weights and targets."""
    if dimensions is not None:
        raise InputError(
            f"{utility} has per-state values, but with dimensions= the bins are grid cells. Pass "
            "groups= instead, with one value for each group."
        )
    if groups is None:
        return get_state_labels(context, utility)
    return _build_group_bins(context, utility, groups)[1]


def _build_group_bins(context: BindingContext, utility: object, groups: Any) -> tuple[Bins, Labels]:
    space = context.env_spaces.observation_space
    if isinstance(groups, tuple) and len(groups) == 2 and callable(groups[0]):
        count = validate_int("The group count", groups[1])
        if count > MAX_GROUPS:
            raise InputError(f"The group count must be at most {MAX_GROUPS:,}; got {count:,}.")
        example = space.decode(context.make_zero_steps(1).observation[0])
        computed = ComputedGroups(
            count, TracedFunction("The groups function", groups[0], example), space
        )
        with explain_tracing_errors("The groups function"):
            jax.eval_shape(computed.compute_indices, context.make_zero_steps(1))
        return computed, Labels(range(count), "group")
    if callable(groups) and context.env_spaces.table_shape is None:
        raise InputError(
            f"The states cannot be listed, so {utility} requires groups=(function, count), where "
            "the JAX function maps an observation to an integer from 0 to count − 1."
        )
    state_groups = _get_state_groups(groups, get_state_labels(context, utility))
    with reraise_conversion_errors(
        "Each group label must be a string, a number or a tuple of those"
    ):
        names = list(dict.fromkeys(state_groups))
    if all(isinstance(name, int | float) for name in names):
        names.sort()
    group_indices = {name: index for index, name in enumerate(names)}
    enumerated = EnumeratedGroups(
        len(names), np.array([group_indices[name] for name in state_groups], np.int32)
    )
    return enumerated, Labels(names, "group")


def _get_state_groups(groups: Any, states: Labels) -> list[Any]:
    """Return the group label of each state."""
    reject_path(groups, "groups")
    if callable(groups):
        with explain_tracing_errors("The groups function"):
            state_groups = [groups(state) for state in states]
    elif isinstance(groups, Mapping):
        groups_by_index = {states.position(state): group for state, group in groups.items()}
        if missing := [index for index in range(len(states)) if index not in groups_by_index]:
            raise InputError(
                f"groups omits {len(missing):,} of the states, such as {states[missing[0]]!r}. "
                "Assign every state to a group."
            )
        state_groups = [groups_by_index[index] for index in range(len(states))]
    elif isinstance(groups, Sequence):
        state_groups = list(groups)
    else:
        state_groups = np.ravel(align_by_label(groups, states, "groups")).tolist()
    if len(state_groups) != len(states):
        raise InputError(
            f"groups must have one entry for each of {len(states):,} states; got "
            f"{len(state_groups):,}."
        )
    return [make_hashable(name) for name in state_groups]
