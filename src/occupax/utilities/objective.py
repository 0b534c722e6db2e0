"""A utility and its constraints, bound to an environment: the input of solvers and learners."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree, static
from occupax.utilities.features import Features
from occupax.utilities.terms import Curvature, RatioTerm, Term

FeatureExpectations = tuple[Array, ...]
"""z: one vector for each term, in the order of `ConstrainedObjective.features`."""


@pytree
class Objective:
    """constant + Σ weight · term."""

    terms: tuple[Term, ...]
    weights: tuple[float, ...]
    constant: float = 0.0

    @property
    def curvature(self) -> Curvature:
        pairs = zip(self.terms, self.weights, strict=True)
        return Curvature.from_summands(term.curvature.scale_by(weight) for term, weight in pairs)

    def specialize_to_model(self, steps: Step) -> "Objective":
        return replace(self, terms=tuple(term.specialize_to_model(steps) for term in self.terms))

    def evaluate(self, z: FeatureExpectations) -> Array:
        triples = zip(self.terms, self.weights, z, strict=True)
        return self.constant + sum(
            weight * term.evaluate(term_z) for term, weight, term_z in triples
        )


@pytree
class BoundConstraint:
    """A constraint g(z) ≤ 0, where g is `violation`.

    `constraint_function` is the utility that is compared with `bound`. Both objectives have the
    same features. They differ only by a sign and a constant, except for `Mean`, whose violation is
    multiplied by the discounted step count to make it linear.
    """

    constraint_function: Objective
    violation: Objective
    bound: float
    is_upper_bound: bool = static()

    def compute_bound_sensitivity(self, z: FeatureExpectations) -> Array:
        """Return the decrease in `violation` for each unit by which `bound` is relaxed."""
        is_mean = all(isinstance(term, RatioTerm) for term in self.constraint_function.terms)
        return z[0][1] if is_mean else 1.0


@pytree
class ConstrainedObjective:
    """Maximise `utility` subject to `constraints`. This is the type of `Task.goal`."""

    utility: Objective
    constraints: tuple[BoundConstraint, ...] = ()

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms of the utility, followed by those of each constraint's violation."""
        return self.utility.terms + tuple(
            term for constraint in self.constraints for term in constraint.violation.terms
        )

    @property
    def features(self) -> tuple[Features, ...]:
        return tuple(term.features for term in self.terms)

    @property
    def observes_accumulated_return(self) -> bool:
        return any(term.observes_accumulated_return for term in self.terms)

    @property
    def reads_accumulated_return(self) -> bool:
        return any(term.reads_accumulated_return for term in self.terms)

    def specialize_to_model(self, steps: Step) -> "ConstrainedObjective":
        """Specialise each term to a model with transitions `steps`, whose outcomes are known."""
        constraints = (
            replace(
                constraint,
                constraint_function=constraint.constraint_function.specialize_to_model(steps),
                violation=constraint.violation.specialize_to_model(steps),
            )
            for constraint in self.constraints
        )
        return ConstrainedObjective(self.utility.specialize_to_model(steps), tuple(constraints))

    def zeros(self) -> FeatureExpectations:
        """Return all-zero feature expectations, with one vector for each term."""
        return tuple(jnp.zeros(features.size) for features in self.features)

    def split_expectations(self, z: FeatureExpectations) -> list[FeatureExpectations]:
        """Split `z` into one tuple for the utility and one for each constraint."""
        groups = []
        start = 0
        for objective in (self.utility, *(constraint.violation for constraint in self.constraints)):
            groups.append(tuple(z[start : start + len(objective.terms)]))
            start += len(objective.terms)
        return groups

    def evaluate(self, z: FeatureExpectations) -> Array:
        """Return the utility F(z)."""
        return self.utility.evaluate(self.split_expectations(z)[0])

    def evaluate_constraints(self, z: FeatureExpectations) -> Array:
        """Return the value of each constraint function, in the units of its bound."""
        pairs = zip(self.constraints, self.split_expectations(z)[1:], strict=True)
        return jnp.array(
            [constraint.constraint_function.evaluate(group) for constraint, group in pairs]
        )

    def compute_violations(self, z: FeatureExpectations) -> Array:
        """Return gᵢ(z) for each constraint, which is at most 0 if it is satisfied."""
        pairs = zip(self.constraints, self.split_expectations(z)[1:], strict=True)
        return jnp.array([constraint.violation.evaluate(group) for constraint, group in pairs])

    def compute_lagrangian(self, z: FeatureExpectations, lagrange_multipliers: Array) -> Array:
        """Return F(z) − Σ μᵢ gᵢ(z), with μ = `lagrange_multipliers`."""
        return self.evaluate(z) - (lagrange_multipliers * self.compute_violations(z)).sum()

    def clip_to_domain(self, z: FeatureExpectations) -> FeatureExpectations:
        """Clip a noisy estimate `z` to where the gradient of every term is finite."""
        return tuple(
            term.clip_to_domain(term_z) for term, term_z in zip(self.terms, z, strict=True)
        )

    def compute_gradient(
        self, z: FeatureExpectations, lagrange_multipliers: Array
    ) -> FeatureExpectations:
        """Return the Lagrangian's gradient at a noisy estimate `z`. It is always finite."""
        gradient = jax.grad(self.compute_lagrangian)(self.clip_to_domain(z), lagrange_multipliers)
        return tuple(jnp.where(jnp.isfinite(block), block, 0) for block in gradient)
