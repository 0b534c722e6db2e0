"""The optimality criterion: the weight of each time step in the occupancy measure λ."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from occupax._support.errors import (
    InputError,
    make_unknown_name_error,
    parse_finite_float,
    validate_bool,
    validate_int,
)
from occupax.pytrees import Array, get_namespace

type AfterEnd = Literal["stay", "stop", "restart"]

DEFAULT_DISCOUNT = 0.99
MAX_ROLLOUT_LENGTH = 1_000_000
# A long-run average is estimated from rollouts of this length, after discarding the burn-in.
AVERAGE_ROLLOUT_LENGTH = 1_000
AVERAGE_BURN_IN = 200


@dataclass(frozen=True)
class Criterion:
    """A discounted, finite-horizon or long-run average criterion. See `Problem`."""

    discount: float
    horizon: int | None = None
    average: bool = False
    after_end: AfterEnd = "stay"

    @classmethod
    def from_arguments(
        cls, discount: float | None, horizon: int | None, average: bool, after_end: AfterEnd | None
    ) -> "Criterion":
        """Validate the arguments of `Problem`, and fill in their defaults."""
        if after_end is not None and str(after_end) not in get_args(AfterEnd.__value__):
            raise make_unknown_name_error("after_end rule", after_end, get_args(AfterEnd.__value__))
        if validate_bool("average", average):
            if discount is not None or horizon is not None:
                raise InputError("average=True cannot be combined with discount or horizon.")
            if after_end not in (None, "restart"):
                raise InputError(f"average=True requires after_end='restart'; got {after_end!r}.")
            return cls(1.0, None, True, "restart")
        if horizon is not None:
            horizon = validate_int("horizon", horizon)
            if horizon > MAX_ROLLOUT_LENGTH:
                raise InputError(
                    f"horizon is limited to {MAX_ROLLOUT_LENGTH:,}; got {horizon:,}. Use a "
                    "discount or average instead."
                )
        if discount is None:
            discount = DEFAULT_DISCOUNT if horizon is None else 1.0
        if not 0 <= parse_finite_float(discount) <= 1:
            raise InputError(f"discount must be at least 0 and below 1, not {discount!r}.")
        if discount == 1 and horizon is None:
            raise InputError(
                "With discount 1 the total time is infinite. Give a horizon (such as 200), "
                "ask for the long-run average, or use a discount below 1."
            )
        return cls(float(discount), horizon, False, after_end or "stay")

    @property
    def mass(self) -> float:
        """The total mass of λ, unless `after_end="stop"` and episodes terminate."""
        return 1.0 if self.average else float(self.compute_remaining_mass(0))

    def compute_remaining_mass(self, time: Array) -> Array:
        """Return the weight of step `time` and all later steps, relative to that of step `time`."""
        if self.horizon is None:
            return 1 / (1 - self.discount)
        if self.discount == 1:
            return self.horizon - time
        return (1 - self.discount ** (self.horizon - time)) / (1 - self.discount)

    def compute_step_weight(self, time: Array) -> Array:
        """Return the weight in λ of one step at `time`: γᵗ, or a constant after the burn-in."""
        if self.average:
            return (time >= AVERAGE_BURN_IN) / (AVERAGE_ROLLOUT_LENGTH - AVERAGE_BURN_IN)
        if self.discount == 0:
            return (time == 0) * 1.0
        return get_namespace(time).exp(time * math.log(self.discount))

    def compute_mass_from(self, time: Array) -> Array:
        """Return the total weight of step `time` and all later steps."""
        if self.average:
            xp = get_namespace(time)
            averaged_step_count = AVERAGE_ROLLOUT_LENGTH - AVERAGE_BURN_IN
            return xp.clip((AVERAGE_ROLLOUT_LENGTH - time) / averaged_step_count, 0, 1)
        return self.compute_step_weight(time) * self.compute_remaining_mass(time)

    def compute_absorbing_mass(self, time: Array) -> Array:
        """Return the absorbing-state mass after termination at `time`, relative to that step."""
        if self.after_end != "stay":
            return 0.0
        return self.discount * self.compute_remaining_mass(time + 1)

    def compute_rollout_length(self, truncated_mass: float = 1e-3) -> int:
        """Return the rollout length that omits at most the fraction `truncated_mass` of λ."""
        if self.average:
            return AVERAGE_ROLLOUT_LENGTH
        if self.horizon is not None:
            return self.horizon
        length = (
            math.ceil(math.log(truncated_mass) / math.log(self.discount)) if self.discount else 1
        )
        return min(length, MAX_ROLLOUT_LENGTH)

    def __str__(self) -> str:
        if self.average:
            return "long-run average"
        parts = [f"horizon {self.horizon}"] if self.horizon else []
        parts += [f"discount {self.discount:.15g}"] if self.discount < 1 else []
        return ", ".join([*parts, f"after_end {self.after_end}"])
