"""When a solver stops: at the gap tolerance, at the deadline, or on an interrupt."""

import math
import operator
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace

ROUNDOFF = 4e-15
"""The relative rounding error that is added to every dual bound."""


@dataclass
class Deadline:
    expiry_time: float = math.inf
    """In the seconds of `time.monotonic`."""
    is_interrupted: bool = False
    report_progress: Callable[[float], None] = lambda gap_ratio: None
    """Called periodically with the gap divided by the gap tolerance."""

    @property
    def is_expired(self) -> bool:
        return self.is_interrupted or time.monotonic() >= self.expiry_time


@dataclass(frozen=True)
class Scale:
    """The magnitude of a function of the occupancy, in the function's own units."""

    unit: float = 1.0
    """The magnitude that is assigned to a value near zero."""
    spread: float = math.inf
    """The approximate range of the function over all policies."""
    baseline: float = 0.0
    """A reference value that moves with any offset of the function."""
    rounding_error: float = 0.0
    """The rounding error that such an offset causes."""

    def __add__(self, other: "Scale") -> "Scale":
        return Scale(*map(operator.add, astuple(self), astuple(other)))

    def divide(self, divisor: float) -> "Scale":
        return Scale(*(value / divisor for value in astuple(self)))

    def get_magnitude(self, value: float) -> float:
        """Return |value|, unless most of that is an offset common to all policies."""
        return min(abs(value), abs(value - self.baseline) + self.spread)


@dataclass(frozen=True)
class StoppingCriteria:
    """Stop at a gap of `tolerance` × the magnitude of value + `offset`, or below `cutoff`."""

    tolerance: float = 1e-6
    deadline: Deadline = field(default_factory=Deadline)
    offset: float = 0.0
    scale: Scale = field(default_factory=Scale)
    cutoff: float = -math.inf
    """The value of another branch's incumbent. A dual bound below it needs no refinement."""

    def compute_gap_tolerance(self, value: float) -> float:
        value = value + self.offset
        if not math.isfinite(value):
            return self.tolerance * self.scale.unit
        magnitude = max(self.scale.unit, self.scale.get_magnitude(value))
        rounding_error = min(self.scale.rounding_error, self.tolerance * abs(value))
        return max(self.tolerance * magnitude, rounding_error, self.cutoff - value)

    def scale_tolerance(self, factor: float) -> "StoppingCriteria":
        scale = replace(self.scale, rounding_error=self.scale.rounding_error * factor)
        return replace(self, tolerance=self.tolerance * factor, scale=scale)

    def add_offset(self, offset: float) -> "StoppingCriteria":
        return replace(self, offset=self.offset + offset)

    def with_absolute_tolerance(self, gap_tolerance: float) -> "StoppingCriteria":
        """Return criteria with the same deadline that accept `gap_tolerance` at any value."""
        return StoppingCriteria(1e-15, self.deadline, scale=Scale(gap_tolerance / 1e-15))
