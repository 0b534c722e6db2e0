"""Evaluate a policy exactly where it, or the problem, depends on the accumulated return."""

import jax
import numpy as np

from occupax._support.devices import prefer_cpu
from occupax.evaluation.exact import build_exact_result, compute_mixture_occupancy
from occupax.exact.autodiff.derivatives import evaluate_objective_and_constraints
from occupax.exact.mdp.features import compute_feature_expectations
from occupax.exact.mdp.unrolled import UnrolledMDP
from occupax.exact.solvers.feasibility import compute_feasibility_tolerances
from occupax.policies.distributions import Categorical
from occupax.policies.host_outputs import make_host_output_function
from occupax.policies.policy import Policy
from occupax.policies.return_table import AccumulatedReturnTable
from occupax.problem import Problem
from occupax.pytrees import Array
from occupax.results.result import Result

_CHUNK_SIZE = 16_384


def evaluate_return_risk(problem: Problem, policy: Policy) -> Result:
    """Evaluate `policy`, or raise `TooManyReturnsError` if the returns cannot be enumerated."""
    unrolled = unroll_for_policy(problem, policy)
    occupancy = compute_mixture_occupancy(
        policy,
        lambda member: unrolled.compute_occupancy(compute_node_probabilities(unrolled, member)),
    )
    objective = problem.model_objective.specialize_to_model(unrolled.build_steps())
    z = compute_feature_expectations(unrolled, objective, occupancy)
    value, *constraint_values = evaluate_objective_and_constraints(objective, z)
    tolerances = compute_feasibility_tolerances(
        unrolled, unrolled.criterion, objective.constraints, occupancy
    )
    return build_exact_result(
        problem,
        policy,
        unrolled.marginalize_occupancy(occupancy),
        value,
        constraint_values,
        tolerances,
    )


def unroll_for_policy(problem: Problem, policy: Policy) -> UnrolledMDP:
    """Unroll the model over time, and over the return if the problem or the policy reads it."""
    tracks_return = problem.model_objective.reads_accumulated_return or _policy_reads_return(policy)
    return UnrolledMDP(problem.model, problem.criterion, tracks_return=tracks_return)


def _policy_reads_return(policy: Policy) -> bool:
    if not isinstance(policy.spec.architecture, AccumulatedReturnTable):
        return policy.spec.observes_accumulated_return
    # Rows that share a time and a state are adjacent, and differ only in the accumulated return.
    is_same_time, is_same_state = (np.diff(policy.params[name]) == 0 for name in ("time", "state"))
    return bool((is_same_time & is_same_state).any())


def compute_node_probabilities(unrolled: UnrolledMDP, policy: Policy) -> Array:
    """Return the policy's probabilities at each node, over the actions allowed there."""
    distribution = policy.spec.distribution
    node_inputs = (unrolled.base_state, unrolled.times, unrolled.accumulated_return)
    assert isinstance(distribution, Categorical)
    node_count = len(unrolled.times)
    if isinstance(policy.spec.architecture, AccumulatedReturnTable):
        logits = policy.spec.compute_outputs(jax.device_get(policy.params), *node_inputs)
    elif policy.spec.architecture.is_tabular:
        logits = np.asarray(policy.params)
        logits = logits[(unrolled.times, unrolled.base_state)[3 - logits.ndim :]]
    else:
        # Chunks of one size compile once, whatever the model.
        chunks = np.resize(np.arange(node_count), (-(-node_count // _CHUNK_SIZE), _CHUNK_SIZE))
        # The network keeps the precision that it was trained in.
        with prefer_cpu():
            params = jax.device_put(jax.device_get(policy.params))
            compute_outputs = make_host_output_function(policy.spec, is_batched=True)
            chunk_logits = [
                compute_outputs(params, *(column[indices] for column in node_inputs))
                for indices in chunks
            ]
        logits = np.concatenate(chunk_logits)[:node_count]
    return distribution.compute_probabilities(logits.astype(float), unrolled.action_mask)
