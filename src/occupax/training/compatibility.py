"""Reject a problem whose curvature an algorithm does not support."""

from typing import Any

from occupax._support.errors import InputError
from occupax.algorithms.base import Algorithm
from occupax.problem import Problem
from occupax.utilities.objective import ConstrainedObjective
from occupax.utilities.terms import Curvature


def validate_curvature(
    algorithm: Algorithm[Any], problem: Problem, objective: ConstrainedObjective
) -> None:
    """Raise `InputError` unless the Lagrangian has the curvature `algorithm.needs`."""
    if algorithm.needs == Curvature.LINEAR:
        utility_requirement = "a linear utility"
        constraint_requirement = "linear constraints"
        hint = ", or variational-pg for a concave one."
    else:
        utility_requirement = "a concave utility"
        constraint_requirement = "convex constraints"
        hint = ". Declare a custom function concave with Utility(f, concave=True)."
    checks: list[Any] = [(utility_requirement, problem.utility, objective.utility.curvature)]
    for constraint, bound in zip(problem.constraints, objective.constraints, strict=True):
        checks.append((constraint_requirement, constraint, bound.violation.curvature.scale_by(-1)))
    for requirement, expression, curvature in checks:
        if algorithm.needs not in curvature:
            raise InputError(
                f"{algorithm.name} needs {requirement}, and {expression} is not known to be one. "
                f"Use nvrpg, which accepts any utility{hint}"
            )
