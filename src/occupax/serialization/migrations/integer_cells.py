"""Version 2 gives each value of an integer coordinate its own cell; version 1 merged them."""

import numpy as np

from occupax.core.spaces import Space
from occupax.serialization.migrations.registry import (
    Fields,
    ObjectiveChangedError,
    register_migration,
)


@register_migration("grid_bins", from_version=1)
def detect_merged_integer_cells(fields: Fields) -> None:
    """`width` is the stored one, and `counts` is that of the newly bound objective."""
    space = Space(fields["env_spaces"].fields["observation_space"].fields["layout"])
    dimensions = list(fields["dimensions"])
    low, high, is_integer, is_categorical = (array[dimensions] for array in space.coordinates)
    if space.value_count is not None or not (is_integer & ~is_categorical).any():
        return
    widths = np.asarray(fields["width"])[: len(dimensions)]
    counts = np.asarray(fields["counts"])[: len(dimensions)]
    stored_counts = np.ceil((high - low + is_integer) / widths - 1e-4)
    has_changed = np.where(np.isfinite(counts), stored_counts != counts, is_integer & (widths > 1))
    if has_changed.any():
        raise ObjectiveChangedError("This run counted distinct integer observations as one state.")
