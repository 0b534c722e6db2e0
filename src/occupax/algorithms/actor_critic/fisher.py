"""Natural-gradient steps, by conjugate gradients on Fisher-vector products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from occupax.core.trajectory import Step
from occupax.policies.base import PolicySpec
from occupax.pytrees import Array, PyTree

_CG_ITERATIONS = 10
_DAMPING = 5e-5


def compute_natural_step(
    policy_spec: PolicySpec,
    unravel: Callable[[Array], PyTree],
    flat_params: Array,
    steps: Step,
    gradient: Array,
    kl: Array,
) -> Array:
    """Return the update of `flat_params` along Fisher⁻¹ gradient whose KL divergence is `kl`."""

    def compute_outputs(params: Array) -> Array:
        return policy_spec.compute_batch_outputs(unravel(params), steps)

    outputs, compute_jvp = jax.linearize(compute_outputs, flat_params)
    compute_vjp = jax.linear_transpose(compute_jvp, flat_params)

    def compute_kl(new_outputs: Array) -> Array:
        return policy_spec.distribution.kl_divergence(outputs, new_outputs, steps.mask).mean()

    compute_hvp = jax.linearize(jax.grad(compute_kl), outputs)[1]

    # `jax.scipy.sparse.linalg.cg` changes tabular results, and took about 2 s longer to compile.
    def run_cg_iteration(_: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction = carry
        product = compute_vjp(compute_hvp(compute_jvp(direction)))[0] + _DAMPING * direction
        # After convergence, further iterations would only amplify rounding errors.
        should_continue = (residual @ residual > 1e-6) & (direction @ product > 0)
        alpha = jnp.where(should_continue, residual @ residual / (direction @ product), 0)
        next_residual = residual - alpha * product
        beta = next_residual @ next_residual / (residual @ residual + 1e-30)
        return x + alpha * direction, next_residual, next_residual + beta * direction

    gradient /= jnp.linalg.norm(gradient) + 1e-30
    initial_carry = (0 * gradient, gradient, gradient)
    x = jax.lax.fori_loop(0, _CG_ITERATIONS, run_cg_iteration, initial_carry)[0]
    # A conjugate-gradient iterate satisfies x · Fisher x = x · gradient.
    x *= jnp.sqrt(2 * kl / (x @ gradient + 1e-30))
    # Far from the uniform policy, the quadratic model can underestimate the divergence.
    actual_kl = compute_kl(compute_outputs(flat_params + x))
    x *= jnp.where(actual_kl > 1.5 * kl, jnp.sqrt(1.5 * kl / actual_kl), 1)
    return jnp.where(jnp.isfinite(x).all(), x, 0)
