"""The state of a solve: the incumbent policy and the dual bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from occupax.exact.linalg.arrays import FloatArray
from occupax.exact.mdp.average import AveragePolytope
from occupax.exact.mdp.stopping_criteria import StoppingCriteria
from occupax.exact.program.expression import Expression, OptimizationProblem

RELATIVE_FEASIBILITY_TOLERANCE = 1e-8
REPORT_TOLERANCE_FACTOR = 100
"""`met` allows this many times the solver's tolerance, since policies may be stored in float32."""


class InfeasibleProblemError(Exception):
    """It is proven that no occupancy satisfies the constraints of an `OptimizationProblem`."""


@dataclass(frozen=True)
class Candidate:
    """A policy, with its exact occupancy vector and objective value."""

    policy: FloatArray
    x: FloatArray
    value: float
    violation: float
    """The largest constraint violation, in feasibility tolerances, or 0 if none exceeds 1."""

    def is_better_than(self, other: "Candidate | None") -> bool:
        return other is None or (-self.violation, self.value) > (-other.violation, other.value)


def compute_feasibility_tolerance(constraint: Expression, x: FloatArray) -> float:
    """Return the violation of `constraint` at `x` that is attributed to rounding."""
    numerator = constraint.numerator
    coefficients = np.abs(constraint.linear if numerator is None else numerator / x.sum())
    scale = constraint.scale
    magnitude = scale.get_magnitude(-constraint.constant) + coefficients @ x + scale.unit / 10
    rounding_error = scale.rounding_error / REPORT_TOLERANCE_FACTOR
    return float(RELATIVE_FEASIBILITY_TOLERANCE * magnitude + rounding_error)


class SolverState:
    """Solvers submit policies and dual bounds to this, which alone determines the result.

    Attributes:
        incumbent: The best policy so far: the least violation first, and then the highest value.
        dual_bound: The least upper bound on the objective so far.
        is_global: Whether `dual_bound` is global. If not, it shows only local optimality.
        lagrange_multipliers: One for each constraint.
        target_occupancy: The latest x from which a policy was extracted.
        requires_nonstationary_policy: Whether the optimal long-run x was found, but at first no
            stationary policy that attains it.
    """

    def __init__(self, problem: OptimizationProblem, criteria: StoppingCriteria) -> None:
        self.problem = problem
        self.criteria = criteria
        self.incumbent: Candidate | None = None
        self.dual_bound = math.inf
        self.is_global = True
        self.lagrange_multipliers: FloatArray = np.zeros(len(problem.constraints))
        self.target_occupancy: FloatArray | None = None
        self.requires_nonstationary_policy = False

    @property
    def is_feasible(self) -> bool:
        return self.incumbent is not None and self.incumbent.violation == 0

    @property
    def feasible_incumbent(self) -> Candidate | None:
        return self.incumbent if self.is_feasible else None

    @property
    def gap(self) -> float:
        incumbent = self.feasible_incumbent
        if incumbent is None or not math.isfinite(incumbent.value):
            return math.inf
        return max(self.dual_bound - incumbent.value, 0.0)

    @property
    def gap_tolerance(self) -> float:
        value = 0.0 if self.incumbent is None else self.incumbent.value
        return self.criteria.compute_gap_tolerance(value)

    @property
    def is_solved(self) -> bool:
        return self.gap <= self.gap_tolerance

    @property
    def should_stop(self) -> bool:
        return self.is_solved or self.criteria.deadline.is_expired

    @property
    def is_target_unattained(self) -> bool:
        """Whether `target_occupancy` is optimal, but no policy so far attains it."""
        polytope = self.problem.polytope
        x = self.target_occupancy
        if self.is_solved or x is None or not polytope.criterion.average:
            return False
        is_feasible = all(
            constraint.evaluate(polytope, x) >= -100 * compute_feasibility_tolerance(constraint, x)
            for constraint in self.problem.constraints
        )
        min_value = self.dual_bound - 0.6 * self.gap_tolerance
        return is_feasible and self.problem.objective.evaluate(polytope, x) >= min_value

    @property
    def is_target_fractional(self) -> bool:
        """Whether `target_occupancy` both stays in some end component and exits it."""
        polytope = self.problem.polytope
        if not isinstance(polytope, AveragePolytope) or self.target_occupancy is None:
            return False
        return len(polytope.find_fractional_components(self.target_occupancy)[0]) > 0

    def create_branch(
        self, problem: OptimizationProblem, tolerance_factor: float = 1.0
    ) -> "SolverState":
        """Return the state of a subproblem, whose cutoff is the value of this incumbent."""
        incumbent = self.feasible_incumbent
        criteria = self.criteria.scale_tolerance(tolerance_factor)
        cutoff = max(criteria.cutoff, incumbent.value if incumbent else -math.inf)
        return SolverState(problem, replace(criteria, cutoff=cutoff))

    def merge_branch(self, branch: "SolverState") -> Candidate | None:
        """Evaluate the incumbent of a related problem on this one, and keep it if it is better."""
        self.is_global &= branch.is_global
        self.requires_nonstationary_policy |= branch.requires_nonstationary_policy
        incumbent = branch.incumbent
        return incumbent and self.update_incumbent(incumbent.policy, incumbent.x)

    def update_incumbent(self, policy: FloatArray, x: FloatArray | None = None) -> Candidate:
        """Evaluate `policy`, whose occupancy `x` may be known, and keep it if it is better."""
        polytope = self.problem.polytope
        x = polytope.compute_occupancy_vector(policy) if x is None else x
        max_violation = 0.0
        for constraint in self.problem.constraints:
            tolerance = max(compute_feasibility_tolerance(constraint, x), 1e-300)
            violation = -constraint.evaluate(polytope, x) / tolerance
            if not violation <= 1:
                max_violation = max(max_violation, math.inf if math.isnan(violation) else violation)
        value = self.problem.objective.evaluate(polytope, x)
        candidate = Candidate(policy, x, -math.inf if math.isnan(value) else value, max_violation)
        if candidate.is_better_than(self.incumbent):
            self.incumbent = candidate
        return candidate

    def update_from_occupancy(self, x: FloatArray, fallback: FloatArray | None = None) -> Candidate:
        """Submit the policies extracted from `x`, until one is feasible and attains its value."""
        polytope = self.problem.polytope
        self.target_occupancy = x
        target_value = self.problem.objective.evaluate(polytope, x)
        min_value = target_value - 0.1 * self.criteria.compute_gap_tolerance(target_value)
        fallback = polytope.uniform_policy if fallback is None else fallback
        for policy in polytope.extract_policies(x, fallback):
            candidate = self.update_incumbent(policy)
            if self.is_solved or (candidate.value >= min_value and candidate.violation == 0):
                break
        return candidate

    def update_dual_bound(self, bound: float, lagrange_multipliers: FloatArray) -> None:
        """Keep `bound` if it is tighter. In a local search, the latest bound is kept."""
        if bound < self.dual_bound or (not self.is_global and not math.isnan(bound)):
            self.dual_bound = bound
            self.lagrange_multipliers = lagrange_multipliers


type Solver = Callable[[SolverState], None]
"""Updates a state until it should stop, or no further progress is possible."""
