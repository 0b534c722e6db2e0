"""Monte Carlo estimators for policy gradient methods with general utilities.

For a rollout τ, and a pseudo-reward r = ⟨∇f(z), φ⟩:

    λ(τ)        = Σₕ γʰ φ(stepₕ)                                 `occupancy`
    g(τ, θ, r)  = Σₜ (Σ_{h≥t} γʰ r(stepₕ)) ∇ log π_θ(aₜ | sₜ)    `gradient`
    w(τ | θ′, θ) = Πₕ π_θ′(aₕ | sₕ) / π_θ(aₕ | sₕ)               `importance_weights`

λ and g are averaged over the rollouts in a `Trajectory`, and include the absorbing mass after
termination in closed form.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.devices import is_on_cpu
from occupax._support.recurrences import discounted_cumsum
from occupax.core.trajectory import Step, Trajectory
from occupax.pytrees import Array, PyTree, put_row, take_rows, tree_zeros_like
from occupax.task import Task
from occupax.utilities.features import Features
from occupax.utilities.objective import FeatureExpectations

CHUNK_SIZE = 64
"""The number of steps processed at a time, which bounds the work spent on padding."""

_HOST_CHUNK_SIZE = 2_048


def _choose_chunk_size(task: Task, trajectory: Trajectory, accumulator_size: int = 0) -> int:
    # A tabular policy has no matrix products to amortise, so padding rows are pure overhead.
    min_size = CHUNK_SIZE // 2 if task.policy_spec.architecture.is_tabular else CHUNK_SIZE
    # Each chunk costs one pass over the accumulator, so large accumulators get large chunks.
    return max(min_size * min(len(trajectory.episode_ends), 8), accumulator_size // 32)


def _get_last_steps(task: Task, trajectory: Trajectory) -> tuple[Step, Array]:
    """Return each rollout's last step, and its absorbing mass relative to that step's weight."""
    last_steps = trajectory.steps.take_rows(trajectory.episode_ends)
    is_valid = jnp.arange(len(trajectory.episode_ends)) < trajectory.episodes
    terminated = is_valid & last_steps.terminated
    return last_steps, terminated * task.criterion.compute_absorbing_mass(last_steps.time)


def _includes_absorbing_mass(task: Task, features: Features) -> bool:
    return features.includes_absorbing_mass and task.criterion.after_end == "stay"


def _add_absorbing_mass(
    task: Task, features: Features, z: Array, last_steps: Step, weights: Array
) -> Array:
    if not _includes_absorbing_mass(task, features):
        return z
    absorbing_steps, action_probabilities = last_steps.build_absorbing_transitions(
        task.env_spaces, features.reads_action
    )
    return features.add_steps(
        z, absorbing_steps, (weights[:, None] * action_probabilities).ravel().astype(z.dtype)
    )


def _add_to_expectations(
    task: Task, z: FeatureExpectations, steps: Step, weights: Array
) -> FeatureExpectations:
    pairs = zip(task.goal.features, z, strict=True)
    return tuple(features.add_steps(term_z, steps, weights) for features, term_z in pairs)


def _add_absorbing_to_expectations(
    task: Task, z: FeatureExpectations, last_steps: Step, weights: Array
) -> FeatureExpectations:
    return tuple(
        _add_absorbing_mass(task, features, term_z, last_steps, weights)
        for features, term_z in zip(task.goal.features, z, strict=True)
    )


def compute_weighted_expectations(
    task: Task, trajectory: Trajectory, weights: Array
) -> FeatureExpectations:
    """Return Σ weight · φ(step), including the absorbing mass after each terminating step."""
    last_steps, absorbing_mass = _get_last_steps(task, trajectory)
    absorbing_mass *= take_rows(weights, trajectory.episode_ends)
    z = _add_absorbing_to_expectations(task, task.goal.zeros(), last_steps, absorbing_mass)
    expectations: FeatureExpectations = trajectory.fold_steps(
        partial(_add_to_expectations, task), z, weights, _choose_chunk_size(task, trajectory)
    )
    return expectations


def occupancy(
    task: Task, trajectory: Trajectory, scale: Array | None = None
) -> FeatureExpectations:
    """Estimate the feature expectations z: the mean over rollouts of λ(τ) = Σₕ γʰ φ(stepₕ).

    Args:
        task: The objective, criterion and policy specification.
        trajectory: The batch of rollouts.
        scale: A weight for each rollout, such as an importance weight, that multiplies λ(τ).

    Returns:
        One vector for each term of the objective, shaped like `task.goal.zeros()`.

    Example:
        >>> import jax.numpy as jnp
        >>> import occupax as ox
        >>> from occupax import estimators
        >>> from occupax.core.trajectory import Trajectory
        >>> from occupax.policies.base import PolicySpec
        >>> from occupax.task import Task
        >>> problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.5)
        >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
        >>> task = Task(problem.model_objective, jnp.zeros(0), spec)
        >>> steps = task.make_zero_steps(1)  # Action 0 in state 0.
        >>> trajectory = Trajectory.from_steps(steps, is_last=steps.time == 0, finished_count=1)
        >>> (z,) = estimators.occupancy(task, trajectory)
        >>> z[:3].tolist()
        [1.0, 0.0, 0.0]
    """
    if scale is not None and len(scale) == 1:
        # Factor out a single rollout's scale, so that scaled and unscaled calls share one sum.
        return tuple(scale[0] * term_z for term_z in occupancy(task, trajectory))
    weights = task.criterion.compute_step_weight(trajectory.steps.time) / trajectory.episodes
    if scale is not None:
        weights *= take_rows(scale, trajectory.episode_index)
    return compute_weighted_expectations(task, trajectory, weights)


def compute_step_rewards(task: Task, utility_gradient: FeatureExpectations, steps: Step) -> Array:
    """Return ⟨utility_gradient, φ(step)⟩ for each step."""
    pairs = zip(task.goal.features, utility_gradient, strict=True)
    return sum(features.compute_rewards(term_gradient, steps) for features, term_gradient in pairs)


def compute_absorbing_rewards(
    task: Task, utility_gradient: FeatureExpectations, steps: Step
) -> Array:
    """Return the pseudo-reward per unit of absorbing mass in the next state of each step."""
    total = jnp.zeros(len(steps.terminated))
    for features, term_gradient in zip(task.goal.features, utility_gradient, strict=True):
        if _includes_absorbing_mass(task, features):
            absorbing_steps, action_probabilities = steps.build_absorbing_transitions(
                task.env_spaces, features.reads_action
            )
            rewards = features.compute_rewards(term_gradient, absorbing_steps)
            rewards = rewards.reshape(action_probabilities.shape)
            total += (rewards * action_probabilities).sum(axis=1)
    return total


def compute_transition_rewards(
    task: Task, utility_gradient: FeatureExpectations, steps: Step
) -> Array:
    """Return r(step) for independent transitions, including any absorbing mass's reward."""
    absorbing_mass = steps.terminated * task.criterion.compute_absorbing_mass(steps.time)
    rewards = compute_step_rewards(task, utility_gradient, steps)
    return rewards + absorbing_mass * compute_absorbing_rewards(task, utility_gradient, steps)


def compute_pseudo_rewards(
    task: Task, trajectory: Trajectory, utility_gradient: FeatureExpectations
) -> Array:
    """Like `compute_transition_rewards`, but evaluates the absorbing mass only at episode ends."""
    rewards = trajectory.map_steps(
        partial(compute_step_rewards, task, utility_gradient), _choose_chunk_size(task, trajectory)
    )
    if not any(_includes_absorbing_mass(task, features) for features in task.goal.features):
        return rewards
    last_steps, absorbing_mass = _get_last_steps(task, trajectory)
    absorbing_rewards = absorbing_mass * compute_absorbing_rewards(
        task, utility_gradient, last_steps
    )
    return rewards.at[trajectory.episode_ends].add(absorbing_rewards)


def compute_sums_to_go(trajectory: Trajectory, values: Array, decay: Array = 1.0) -> Array:
    """Return, for each step t, Σₖ decayᵏ · values[t + k] within the same rollout."""
    decays = jnp.where(trajectory.is_last, 0, decay).astype(values.dtype)
    if not is_on_cpu():
        return discounted_cumsum(jnp.where(trajectory.is_valid, values, 0), decays, reverse=True)

    # On CPU, `associative_scan` is 5 times slower than this loop and compiles 8 times longer.
    def scan_backward(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, running_sum = carry
        row = trajectory.step_count - 1 - iteration
        running_sum = take_rows(values, row) + take_rows(decays, row) * running_sum
        return put_row(sums, running_sum, row), running_sum

    initial_carry = (jnp.zeros_like(values), jnp.zeros((), values.dtype))
    return jax.lax.fori_loop(0, trajectory.step_count, scan_backward, initial_carry)[0]


def returns(task: Task, trajectory: Trajectory, slope: FeatureExpectations) -> Array:
    """Compute the discounted pseudo-reward-to-go Σ_{h≥t} γʰ r(stepₕ) for each step t.

    The discount is measured from the start of the episode, not from t.

    Args:
        task: The objective, criterion and policy specification.
        trajectory: The batch of rollouts.
        slope: The utility gradient that defines r = ⟨slope, φ⟩, as returned by `task.slope(z)`.

    Returns:
        An array with one entry for each row of `trajectory.steps`.

    Example:
        >>> import jax.numpy as jnp
        >>> import occupax as ox
        >>> from occupax import estimators
        >>> from occupax.core.trajectory import Trajectory
        >>> from occupax.policies.base import PolicySpec
        >>> from occupax.task import Task
        >>> problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.5)
        >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
        >>> task = Task(problem.model_objective, jnp.zeros(0), spec)
        >>> steps = task.make_zero_steps(1)  # Action 0 in state 0.
        >>> trajectory = Trajectory.from_steps(steps, is_last=steps.time == 0, finished_count=1)
        >>> estimators.returns(task, trajectory, (jnp.full(16, 3.0),)).tolist()
        [3.0]
    """
    weights = task.criterion.compute_step_weight(trajectory.steps.time)
    return compute_sums_to_go(trajectory, weights * compute_pseudo_rewards(task, trajectory, slope))


def compute_log_probabilities(task: Task, params: PyTree, steps: Step) -> Array:
    """Return log π(action | observation) for each step."""
    is_unmasked_table = (
        task.policy_spec.architecture.is_tabular and steps.mask is None and params.ndim == 2
    )
    if is_unmasked_table and len(params) <= len(steps.action):
        # With fewer states than steps, one softmax per state is cheaper than one per step.
        pair_indices = steps.observation * params.shape[1] + steps.action
        return take_rows(jax.nn.log_softmax(params).ravel(), pair_indices)
    return task.policy_spec.compute_log_probabilities(params, steps)


def score(task: Task, trajectory: Trajectory, params: PyTree, coefficients: Array) -> PyTree:
    """Compute the mean over rollouts of the weighted score Σₜ coefficientₜ ∇ log π_θ(aₜ | sₜ).

    Args:
        task: The objective, criterion and policy specification.
        trajectory: The batch of rollouts.
        params: The policy parameters θ.
        coefficients: One weight for each row of `trajectory.steps`, such as a return or an
            advantage.

    Returns:
        A tree with the structure of `params`.

    Example:
        >>> import jax.numpy as jnp
        >>> import occupax as ox
        >>> from occupax import estimators
        >>> from occupax.core.trajectory import Trajectory
        >>> from occupax.policies.base import PolicySpec
        >>> from occupax.task import Task
        >>> problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.5)
        >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
        >>> task = Task(problem.model_objective, jnp.zeros(0), spec)
        >>> steps = task.make_zero_steps(1)  # Action 0 in state 0.
        >>> trajectory = Trajectory.from_steps(steps, is_last=steps.time == 0, finished_count=1)
        >>> estimators.score(task, trajectory, jnp.zeros((16, 4)), jnp.ones(1))[0].tolist()
        [0.75, -0.25, -0.25, -0.25]
    """

    def compute_surrogate(params: PyTree, steps: Step, weights: Array) -> Array:
        return (weights * compute_log_probabilities(task, params, steps)).sum()

    def add_chunk(total: PyTree, steps: Step, weights: Array) -> PyTree:
        return jax.tree.map(jnp.add, total, jax.grad(compute_surrogate)(params, steps, weights))

    param_count = sum(leaf.size for leaf in jax.tree.leaves(params))
    chunk_size = _choose_chunk_size(task, trajectory, param_count // 4)
    return trajectory.fold_steps(
        add_chunk, tree_zeros_like(params), coefficients / trajectory.episodes, chunk_size
    )


def gradient(
    task: Task,
    trajectory: Trajectory,
    params: PyTree,
    slope: FeatureExpectations,
    scale: Array | None = None,
) -> PyTree:
    """Estimate the policy gradient: the mean over rollouts of g(τ, θ, r), `score` of `returns`.

    Args:
        task: The objective, criterion and policy specification.
        trajectory: The batch of rollouts.
        params: The policy parameters θ.
        slope: The utility gradient that defines r = ⟨slope, φ⟩, as returned by `task.slope(z)`.
        scale: A weight for each rollout, such as an importance weight, that multiplies g.

    Returns:
        The ascent direction, a tree with the structure of `params`.

    Example:
        >>> import jax.numpy as jnp
        >>> import occupax as ox
        >>> from occupax import estimators
        >>> from occupax.core.trajectory import Trajectory
        >>> from occupax.policies.base import PolicySpec
        >>> from occupax.task import Task
        >>> problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.5)
        >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
        >>> task = Task(problem.model_objective, jnp.zeros(0), spec)
        >>> steps = task.make_zero_steps(1)  # Action 0 in state 0.
        >>> trajectory = Trajectory.from_steps(steps, is_last=steps.time == 0, finished_count=1)
        >>> estimators.gradient(task, trajectory, jnp.zeros((16, 4)), (jnp.ones(16),))[0].tolist()
        [0.75, -0.25, -0.25, -0.25]
    """
    coefficients = returns(task, trajectory, slope)
    if scale is not None:
        coefficients *= take_rows(scale, trajectory.episode_index)
    return score(task, trajectory, params, coefficients)


def compute_log_ratios(
    task: Task, trajectory: Trajectory, target_params: PyTree, behavior_params: PyTree
) -> Array:
    """Return log π_target(aₜ | sₜ) − log π_behavior(aₜ | sₜ) for each step."""

    def compute_log_ratio(steps: Step) -> Array:
        target_log_probabilities = compute_log_probabilities(task, target_params, steps)
        return target_log_probabilities - compute_log_probabilities(task, behavior_params, steps)

    return trajectory.map_steps(compute_log_ratio, _choose_chunk_size(task, trajectory))


def importance_weights(task: Task, trajectory: Trajectory, target: PyTree, drawn: PyTree) -> Array:
    """Compute the importance weight w(τ) = Πₕ π_target(aₕ | sₕ) / π_drawn(aₕ | sₕ) of each rollout.

    Args:
        task: The objective, criterion and policy specification.
        trajectory: The batch of rollouts.
        target: The parameters of the target policy.
        drawn: The parameters of the behaviour policy, which sampled `trajectory`.

    Returns:
        An array with one weight for each rollout. The product is computed in log space.

    Example:
        >>> import jax.numpy as jnp
        >>> import occupax as ox
        >>> from occupax import estimators
        >>> from occupax.core.trajectory import Trajectory
        >>> from occupax.policies.base import PolicySpec
        >>> from occupax.task import Task
        >>> problem = ox.Problem("FrozenLake-v1", ox.Entropy(), discount=0.5)
        >>> spec = PolicySpec(ox.Table(), problem.model.env_spaces, problem.criterion)
        >>> task = Task(problem.model_objective, jnp.zeros(0), spec)
        >>> steps = task.make_zero_steps(1)  # Action 0 in state 0.
        >>> trajectory = Trajectory.from_steps(steps, is_last=steps.time == 0, finished_count=1)
        >>> target = jnp.log(jnp.tile(jnp.array([0.5, 0.3, 0.1, 0.1]), (16, 1)))
        >>> weights = estimators.importance_weights(task, trajectory, target, jnp.zeros((16, 4)))
        >>> round(float(weights[0]), 3)
        2.0
    """
    log_ratios = compute_log_ratios(task, trajectory, target, drawn)
    if len(trajectory.episode_ends) == 1:
        return jnp.exp(log_ratios.sum(keepdims=True))
    return jnp.exp(take_rows(compute_sums_to_go(trajectory, log_ratios), trajectory.episode_starts))


_add_steps = jax.jit(_add_to_expectations)
_add_absorbing_steps = jax.jit(_add_absorbing_to_expectations)


def compute_expectations_on_host(task: Task, steps: Step, weights: Array) -> FeatureExpectations:
    """Like `compute_weighted_expectations`, for any number of NumPy steps without recompiling."""
    z = tuple(np.zeros(features.size) for features in task.goal.features)
    passes = [(_add_steps, np.arange(len(weights)), weights)]
    if any(_includes_absorbing_mass(task, features) for features in task.goal.features):
        absorbing_mass = weights * task.criterion.compute_absorbing_mass(steps.time)
        passes.append((_add_absorbing_steps, np.flatnonzero(steps.terminated), absorbing_mass))
    zeros = jax.device_put(z)
    chunk_size = max(_HOST_CHUNK_SIZE, sum(map(len, z)) // 32)
    for add_chunk, rows, row_weights in passes:
        for start in range(0, len(rows), chunk_size):
            indices = start + np.arange(chunk_size)
            chunk_rows = rows[np.minimum(indices, len(rows) - 1)]
            chunk_weights = row_weights[chunk_rows] * (indices < len(rows))
            chunk_z = add_chunk(task, zeros, steps[chunk_rows], chunk_weights)
            z = tuple(
                total + np.asarray(increment) for total, increment in zip(z, chunk_z, strict=True)
            )
    return z
