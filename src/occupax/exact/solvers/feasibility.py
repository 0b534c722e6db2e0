"""How far an exactly evaluated policy may violate each constraint and still satisfy it."""

from collections.abc import Sequence

import numpy as np

from occupax._support.errors import InputError
from occupax.core.criterion import Criterion
from occupax.envs.tabular.model import TabularMDP
from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.mdp.occupancy import Occupancy
from occupax.exact.program.expression import build_slack_expression
from occupax.exact.program.solver_state import (
    RELATIVE_FEASIBILITY_TOLERANCE,
    REPORT_TOLERANCE_FACTOR,
    compute_feasibility_tolerance,
)
from occupax.exact.solvers.optimize import build_polytope, prepare_expression
from occupax.utilities.objective import BoundConstraint


def compute_feasibility_tolerances(
    model: TabularMDP,
    criterion: Criterion,
    constraints: Sequence[BoundConstraint],
    occupancy: Occupancy,
) -> FloatArray:
    """Return each constraint's tolerance in its own units, as `optimize_policy` reports it."""
    if not constraints:
        return np.zeros(0)
    try:
        polytope = build_polytope(model, criterion)
        slacks = [
            prepare_expression(polytope, build_slack_expression(polytope, constraint))
            for constraint in constraints
        ]
    except InputError:
        # Evaluation accepts problems that are too large for the solver's matrices.
        bounds = np.abs([float(constraint.bound) for constraint in constraints])
        return REPORT_TOLERANCE_FACTOR * RELATIVE_FEASIBILITY_TOLERANCE * bounds
    # Under a horizon, `occupancy` is summed over time. Only magnitudes matter here.
    visits = polytope.pad_restart_pair(occupancy.pair_mass.ravel()[polytope.pair_indices])
    stage_count = polytope.size // len(visits)
    x = np.tile(visits / stage_count, stage_count)
    tolerances = [divisor * compute_feasibility_tolerance(slack, x) for slack, divisor in slacks]
    return REPORT_TOLERANCE_FACTOR * np.array(tolerances)
