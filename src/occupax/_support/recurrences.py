"""Discounted cumulative sums: a sequential scan on the CPU, a parallel one on accelerators."""

import jax
import jax.numpy as jnp

from occupax._support.devices import is_on_cpu
from occupax.pytrees import Array


def discounted_cumsum(values: Array, decay: Array, reverse: bool) -> Array:
    """Return y with y[t] = values[t] + decay[t] · y[t − 1], or y[t + 1] if `reverse`."""
    return (scan_sequential if is_on_cpu() else scan_parallel)(values, decay, reverse)


def scan_sequential(values: Array, decay: Array, reverse: bool) -> Array:
    def add_step(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        value, step_decay = row
        total = value + step_decay * total
        return total, total

    return jax.lax.scan(add_step, jnp.zeros_like(values[0]), (values, decay), reverse=reverse)[1]


def scan_parallel(values: Array, decay: Array, reverse: bool) -> Array:
    """Hillis-Steele scan: each iteration doubles the number of steps that every sum covers."""
    # Not lax.associative_scan, which unrolls: it compiles 8 times slower for 20,000 steps on CPU.
    step_count = len(values)
    decay = decay.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    decay = decay.at[-1 if reverse else 0].set(0)

    def double_span(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        totals, decays = carry
        rows = jnp.clip(
            jnp.arange(step_count) + ((1 if reverse else -1) << iteration), 0, step_count - 1
        )
        return totals + decays * totals[rows], decays * decays[rows]

    return jax.lax.fori_loop(0, (step_count - 1).bit_length(), double_span, (values, decay))[0]
