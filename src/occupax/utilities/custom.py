"""Terms and features from user-defined JAX functions, and their validation."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from occupax._support.devices import prefer_cpu
from occupax._support.errors import InputError, validate_bool
from occupax._support.tracing import TracedFunction, explain_tracing_errors
from occupax.core.trajectory import Step
from occupax.pytrees import Array, pytree, static
from occupax.utilities.context import BindingContext
from occupax.utilities.features import Bins, DenseFeatures, Features, StateActionBins, StateBins
from occupax.utilities.terms import Curvature, Term, clip_min_occupancy


@pytree
class CustomFeatures(DenseFeatures):
    """Features computed by a user-defined function of one step."""

    function: TracedFunction = static()
    """Returns two feature arrays: for an ordinary step, and for an absorbing transition."""

    @classmethod
    def from_function(
        cls, function: Callable[[Step], Any], context: BindingContext
    ) -> "CustomFeatures":
        """Trace and validate `function`."""

        def compute_both_cases(step: Step) -> list[Array]:
            decoded_step = step.decode_values(context.env_spaces)
            try:
                return [
                    jnp.asarray(function(replace(decoded_step, after_end=after_end)), float)
                    for after_end in (False, True)
                ]
            except KeyError as error:
                name = str(error.args[0])
                if name == "reward":
                    raise InputError("step.signals has no key 'reward'. Use step.reward.") from None
                context.require_signal(name)
                raise

        features = cls(
            TracedFunction(
                "The features function", compute_both_cases, context.make_zero_steps(1)[0]
            )
        )
        if features.reads_history and context.criterion.average:
            raise InputError(
                "With average=True, features cannot read step.time or step.earned, which are "
                "unbounded. Give a horizon or a discount."
            )
        if features_read_return(features) and "reward" in context.signals:
            context.require_scalar_signal("reward")
        return features

    @property
    def reads_history(self) -> bool:
        return bool({"[0].time", "[0].earned"} & {*self.function.used_inputs})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.function.output_shapes[0].shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def compute_values(self, steps: Step) -> Array:
        values = jax.vmap(self.function)(steps)[steps.after_end].reshape(-1, self.size)
        # An absorbing transition has NaN as its continuous action; features that read it are 0.
        return jnp.where(jnp.isnan(values), 0, values) if steps.after_end else values


def features_read_return(features: Features) -> bool:
    """Return whether `features` is a user-defined function that reads `step.earned`."""
    return isinstance(features, CustomFeatures) and "[0].earned" in features.function.used_inputs


@pytree
class CustomTerm(Term):
    """A user-defined `function` of z, which is first reshaped to `shape`."""

    mass: float
    function: Callable[[Array], Array] = static()
    shape: tuple[int, ...] = static()
    is_concave: bool = static()

    @property
    def curvature(self) -> Curvature:
        return Curvature.CONCAVE if self.is_concave else Curvature.UNKNOWN

    @property
    def reads_accumulated_return(self) -> bool:
        return features_read_return(self.features)

    def evaluate(self, z: Array) -> Array:
        return jnp.asarray(self.function(z.reshape(self.shape)), z.dtype).reshape(())

    def clip_to_domain(self, z: Array) -> Array:
        return clip_min_occupancy(z, self.mass) if isinstance(self.features, Bins) else z


def build_custom_term(
    name: str,
    function: Callable[[Array], Array],
    step_features: Callable[[Step], Any] | None,
    concave: bool,
    context: BindingContext,
) -> Term:
    """Trace and validate a user's utility function and features."""
    features: Bins | DenseFeatures
    if step_features is None:
        shape: tuple[int, ...] = context.require_table_shape(name)
        features = StateActionBins(StateBins(shape[0]), shape[1])
    else:
        features = CustomFeatures.from_function(step_features, context)
        shape = features.shape
    description = f"The utility {name}"
    traced = TracedFunction(
        description, lambda z: jnp.asarray(function(z), float), np.zeros(shape), needs_gradient=True
    )
    if traced.output_shapes.size != 1:
        raise InputError(
            f"{description} must return one number (a scalar); got shape "
            f"{traced.output_shapes.shape}."
        )
    term = CustomTerm(
        features, context.criterion.mass, traced, shape, validate_bool("concave", concave)
    )
    _validate_term(term, description)
    return term


@partial(jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0})
def _compute_values_and_gradients(
    function: Callable[[Array], Array], shape: tuple[int, ...], points: Array
) -> Any:
    return jax.vmap(jax.value_and_grad(lambda z: function(z.reshape(shape)).sum()))(points)


def _probe_term(term: CustomTerm, points: Array) -> tuple[Array, Array]:
    """Return the values and gradients of `term` at `points`, in float64."""
    with jax.enable_x64(True), prefer_cpu():
        values, gradients = _compute_values_and_gradients(term.function, term.shape, points)
    return np.asarray(values), np.asarray(gradients)


def _validate_term(term: CustomTerm, description: str) -> None:
    """Evaluate `term` at synthetic occupancies, from nearly uniform to highly skewed."""
    samples = np.random.default_rng(0).exponential(size=(4, term.features.size))
    samples **= np.array([[0.1], [1], [3], [8]])
    points = term.mass * samples / samples.sum(axis=1, keepdims=True)
    if not isinstance(term.features, Bins):
        # The scale and sign of custom features are unknown, and z may be a matrix.
        points = np.concatenate([points * scale for scale in (1, -1, 1e-3, 1e3)])
        if len(term.shape) == 2:
            points = np.vstack([points, np.eye(*term.shape).ravel()])
    with explain_tracing_errors(description):
        values, gradients = _probe_term(term, points)
    is_finite = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
    if not is_finite.any():
        raise InputError(
            f"{description} or its gradient is NaN or infinite at every test point. Check for "
            "log(0), the square root of a negative number or a division by zero."
        )
    if not gradients[is_finite].any() and _is_flat(term, values[is_finite]):
        raise InputError(
            f"{description} has no gradient: it is piecewise constant, as argmax, rounding and "
            "comparisons are. Use a smooth approximation such as softmax or a sigmoid."
        )


def _is_flat(term: CustomTerm, values: Array) -> bool:
    """Distinguish a piecewise-constant function from a hinge inactive at the test points."""
    if np.ptp(values) > 0:
        return True
    zeros = jnp.zeros(term.features.size)
    jvp_jaxpr = jax.make_jaxpr(lambda tangent: jax.jvp(term.evaluate, (zeros,), (tangent,))[1])(
        zeros
    )
    return not any(
        variable is jvp_jaxpr.invars[0]
        for equation in jvp_jaxpr.eqns
        for variable in equation.invars
    )


def validate_defined_at_zero(term: Term) -> None:
    """Raise `InputError` if `term` is not finite when some state-action pairs are unvisited."""
    if not isinstance(term, CustomTerm) or not isinstance(term.features, Bins):
        return
    size = term.features.size
    is_visited = np.arange(size) < (size + 1) // 2
    # Use as many points as `_validate_term` does, to avoid recompilation.
    points = np.tile(is_visited * term.mass / is_visited.sum(), (4, 1))
    if not np.isfinite(_probe_term(term, points)[0][0]):
        raise InputError(
            "The utility is NaN or infinite when a state-action pair has zero occupancy, "
            "probably from log(0) or a division by zero. Add a small constant, as in "
            "jnp.log(occupancy + 1e-6), or use jax.scipy.special.entr or xlogy."
        )
