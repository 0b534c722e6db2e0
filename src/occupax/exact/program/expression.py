"""The objective and the constraints, as functions of the occupancy vector x."""

from dataclasses import dataclass, field, replace

import numpy as np

from occupax.exact.autodiff.derivatives import evaluate_term
from occupax.exact.linalg.arrays import FloatArray, SparseMatrix
from occupax.exact.mdp.features import FeatureMatrix
from occupax.exact.mdp.polytope import OccupancyPolytope
from occupax.exact.mdp.stopping_criteria import Scale
from occupax.utilities.features import SignalFeatures
from occupax.utilities.objective import BoundConstraint, Objective
from occupax.utilities.terms import Curvature, LinearTerm, RatioTerm, Term


@dataclass(frozen=True, eq=False)
class NonlinearTerm:
    """weight · function(matrix @ x)."""

    matrix: SparseMatrix
    function: Term
    weight: float
    is_coupled: bool = False
    """Whether only its sum with others is known to be concave, so their tangents must share x."""

    @property
    def is_concave(self) -> bool:
        return Curvature.CONCAVE in self.function.curvature.scale_by(self.weight)

    def evaluate(self, x: FloatArray) -> float:
        return self.weight * evaluate_term(self.function, self.matrix @ x)


@dataclass(frozen=True, eq=False)
class Expression:
    """constant + linear · x + (numerator · x) / (step_weights · x) + Σ nonlinear_terms."""

    linear: FloatArray
    constant: float = 0.0
    nonlinear_terms: tuple[NonlinearTerm, ...] = ()
    numerator: FloatArray | None = None
    scale: Scale = field(default_factory=Scale)
    """Of the expression without its constant, once `normalize_expression` has measured it."""

    @property
    def is_concave(self) -> bool:
        return all(term.is_concave for term in self.nonlinear_terms)

    def evaluate(self, polytope: OccupancyPolytope, x: FloatArray) -> float:
        mean = 0.0 if self.numerator is None else (self.numerator @ x) / (polytope.step_weights @ x)
        nonlinear = sum(term.evaluate(x) for term in self.nonlinear_terms)
        return float(self.constant + self.linear @ x + mean + nonlinear)

    def add_constant(self, constant: float) -> "Expression":
        return replace(self, constant=self.constant + constant)

    def add_linear(self, coefficients: FloatArray) -> "Expression":
        return replace(self, linear=self.linear + coefficients)

    def add_mean(self, polytope: OccupancyPolytope, numerator: FloatArray) -> "Expression":
        """Add (numerator · x) / the step count, which is linear if the step count is fixed."""
        if polytope.has_fixed_step_count:
            return self.add_linear(numerator / polytope.criterion.mass)
        if self.numerator is not None:
            numerator = self.numerator + numerator
        return replace(self, numerator=numerator)

    def add_terms(self, *terms: NonlinearTerm) -> "Expression":
        return replace(self, nonlinear_terms=(*self.nonlinear_terms, *terms))

    def remove_term(self, removed: NonlinearTerm) -> "Expression":
        terms = tuple(term for term in self.nonlinear_terms if term is not removed)
        return replace(self, nonlinear_terms=terms)

    def divide(self, divisor: float) -> "Expression":
        return Expression(
            self.linear / divisor,
            self.constant / divisor,
            tuple(replace(term, weight=term.weight / divisor) for term in self.nonlinear_terms),
            None if self.numerator is None else self.numerator / divisor,
            self.scale.divide(divisor),
        )


@dataclass(frozen=True, eq=False)
class OptimizationProblem:
    """Maximise `objective` over `polytope`, subject to g(x) ≥ 0 for each g in `constraints`."""

    polytope: OccupancyPolytope
    objective: Expression
    constraints: tuple[Expression, ...] = ()

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return (self.objective, *self.constraints)

    @property
    def has_nonlinear_terms(self) -> bool:
        return any(expression.nonlinear_terms for expression in self.expressions)

    def replace_expression(self, index: int, expression: Expression) -> "OptimizationProblem":
        expressions = list(self.expressions)
        expressions[index] = expression
        return OptimizationProblem(self.polytope, expressions[0], tuple(expressions[1:]))


def build_expression(
    polytope: OccupancyPolytope, objective: Objective, sign: float = 1.0
) -> Expression:
    """Return sign · objective."""
    expression = Expression(np.zeros(polytope.size), sign * float(objective.constant))
    for term, unsigned_weight in zip(objective.terms, objective.weights, strict=True):
        weight = sign * float(unsigned_weight)
        if weight == 0:
            continue
        if isinstance(term, LinearTerm):
            coefficients = weight * np.asarray(term.coefficients, float)
            expression = expression.add_linear(_build_reward(polytope, term, coefficients))
        elif isinstance(term, RatioTerm):
            numerator = _build_reward(polytope, term, np.array([weight, 0.0]))
            expression = expression.add_mean(polytope, numerator)
        else:
            matrix = _build_feature_matrix(polytope, term)
            expression = expression.add_terms(NonlinearTerm(matrix, term, weight))
    return expression


def build_slack_expression(polytope: OccupancyPolytope, constraint: BoundConstraint) -> Expression:
    """Return the slack of `constraint`, in the user's units."""
    sign = -1.0 if constraint.is_upper_bound else 1.0
    expression = build_expression(polytope, constraint.constraint_function, sign)
    return expression.add_constant(-sign * float(constraint.bound))


def _build_reward(polytope: OccupancyPolytope, term: Term, coefficients: FloatArray) -> FloatArray:
    """Return the r with r · x = coefficients · z, where z are the term's feature expectations."""
    if isinstance(term.features, SignalFeatures):
        signal = polytope.compute_pair_means(polytope.model.signals[term.features.name])
        reward = polytope.expand_reward(coefficients[0] * signal)
        return reward + coefficients[1] * polytope.step_weights if coefficients[1] else reward
    return np.asarray(coefficients @ _build_feature_matrix(polytope, term))


def _build_feature_matrix(polytope: OccupancyPolytope, term: Term) -> SparseMatrix:
    """Return the matrix that maps x to the term's feature expectations."""
    features = FeatureMatrix.from_model(polytope.model, term.features)
    pair_features = features.pair_features[polytope.pair_indices]
    pair_features.resize((polytope.sparse_mdp.pair_count, pair_features.shape[1]))
    absorbing_features = polytope.termination_matrix @ features.absorbing_features
    matrix = polytope.expand_features(pair_features, absorbing_features).T.tocsr()
    matrix.eliminate_zeros()
    return matrix
