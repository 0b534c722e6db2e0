"""Evaluate a policy exactly, on the problem's known model."""

from collections.abc import Callable

import numpy as np

from occupax.exact.autodiff.derivatives import evaluate_objective_and_constraints
from occupax.exact.mdp.features import compute_feature_expectations
from occupax.exact.mdp.occupancy import Occupancy, compute_occupancy
from occupax.exact.solvers.feasibility import compute_feasibility_tolerances
from occupax.exact.solvers.optimize import Optimum
from occupax.export.policy_table import find_terminal_states
from occupax.policies.policy import Policy
from occupax.problem import Problem
from occupax.pytrees import Array, combine
from occupax.results.result import Result, build_constraint_reports


def evaluate_exactly(problem: Problem, policy: Policy) -> Result:
    model = problem.model
    criterion = problem.criterion
    objective = problem.model_objective
    occupancy = compute_mixture_occupancy(
        policy,
        lambda member: compute_occupancy(model, criterion, get_masked_table(problem, member)),
    )
    z = compute_feature_expectations(model, objective, occupancy)
    value, *constraint_values = evaluate_objective_and_constraints(objective, z)
    tolerances = compute_feasibility_tolerances(model, criterion, objective.constraints, occupancy)
    return build_exact_result(problem, policy, occupancy, value, constraint_values, tolerances)


def compute_mixture_occupancy(
    policy: Policy, compute_member_occupancy: Callable[[Policy], Occupancy]
) -> Occupancy:
    weights = [1.0] if policy.weights is None else policy.weights
    occupancies = map(compute_member_occupancy, policy.members)
    masses = ((occupancy.pair_mass, occupancy.absorbing_mass) for occupancy in occupancies)
    return Occupancy(*combine(*zip(weights, masses, strict=True)))


def build_optimum_result(problem: Problem, policy: Policy, optimum: Optimum) -> Result:
    tolerances = optimum.feasibility_tolerances
    return build_exact_result(
        problem, policy, optimum.occupancy, optimum.value, optimum.constraint_values, tolerances
    )


def build_exact_result(
    problem: Problem,
    policy: Policy,
    occupancy: Occupancy,
    value: float,
    constraint_values: Array,
    tolerances: Array,
) -> Result:
    model = problem.model
    criterion = problem.criterion
    note = f"Probabilities were rescaled to add up to 1, by at most {model.correction:.2g}."
    return Result(
        policy=policy,
        problem=str(problem),
        value=float(value),
        occupancy=occupancy.to_table(model),
        constraints=build_constraint_reports(problem, constraint_values, tolerances),
        ended_share=float(occupancy.absorbing_mass.sum() / criterion.mass),
        notes=(note,) if model.correction > 1e-12 else (),
        grid=model.grid,
        terminal_states=find_terminal_states(model),
    )


def get_masked_table(problem: Problem, policy: Policy) -> Array:
    """Return the policy's table as a sampler applies it: renormalised over the allowed actions."""
    action_mask = problem.model.action_mask
    table = policy.table() * action_mask
    table = np.where(table.any(axis=-1, keepdims=True), table, action_mask)
    return table / table.sum(axis=-1, keepdims=True)
