"""Values and derivatives of terms, as float64 NumPy arrays."""

import jax
import jax.numpy as jnp
import numpy as np

from occupax.exact.autodiff.host_calls import jit_on_host
from occupax.exact.linalg.arrays import FloatArray
from occupax.pytrees import Array
from occupax.utilities.objective import ConstrainedObjective, FeatureExpectations
from occupax.utilities.terms import (
    LinearTerm,
    MaxAffineTerm,
    MonotoneTransformTerm,
    RatioTerm,
    SeparableTerm,
    Term,
)

_evaluate_objective = jit_on_host(
    lambda objective, z: (objective.evaluate(z), objective.evaluate_constraints(z))
)
_evaluate_term = jit_on_host(lambda term, z: term.evaluate(z))
compute_value_and_gradient = jit_on_host(lambda term, z: jax.value_and_grad(term.evaluate)(z))


def evaluate_objective_and_constraints(
    objective: ConstrainedObjective, z: FeatureExpectations
) -> FloatArray:
    """Return the utility's value at `z`, followed by the value of each constraint function."""
    z = tuple(np.asarray(expectation, float) for expectation in z)
    value, constraint_values = _evaluate_objective(objective, z)
    return np.asarray(np.append(value, constraint_values))


def evaluate_term(term: Term, z: FloatArray) -> float:
    if isinstance(term, LinearTerm | RatioTerm):
        return float(term.evaluate(z))
    if isinstance(term, SeparableTerm):
        return float(compute_separable_derivatives(term, z)[0])
    if isinstance(term, MaxAffineTerm | MonotoneTransformTerm):
        return float(_evaluate_term(term, z))
    # The solver needs this term's gradient anyway, so one compilation serves both.
    return float(compute_value_and_gradient(term, z)[0])


@jit_on_host
def compute_separable_derivatives(term: SeparableTerm, z: Array) -> tuple[Array, ...]:
    """Return the value, the summands, the gradient and the diagonal of the Hessian."""

    def differentiate_summands(z: Array) -> tuple[Array, Array]:
        bins = jnp.arange(term.features.size)
        return jax.jvp(lambda z: term.evaluate_pointwise(z, bins), (z,), (jnp.ones_like(z),))

    (summands, gradient), (_, diagonal) = jax.jvp(differentiate_summands, (z,), (jnp.ones_like(z),))
    return summands.sum(), summands, gradient, diagonal


@jit_on_host
def compute_transform_derivatives(term: MonotoneTransformTerm, inner_value: Array) -> Array:
    """Return the transform at `inner_value`, and its first and second derivatives."""
    derivative = jax.grad(term.apply_transform)
    value = term.apply_transform(inner_value)
    return jnp.stack([value, derivative(inner_value), jax.grad(derivative)(inner_value)])


@jit_on_host
def compute_hvp(term: Term, z: Array, directions: Array) -> Array:
    """Return the Hessian-vector product at `z` for each row of `directions`."""
    return jax.vmap(jax.linearize(jax.grad(term.evaluate), z)[1])(directions)
