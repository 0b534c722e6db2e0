"""Version 2 records a signal of shape (1,) as a scalar, and an action mask as no signal."""

from occupax.pytrees import Array
from occupax.serialization.migrations.registry import Fields, register_migration


def _flatten_column(column: Array) -> Array:
    return column.ravel() if column.ndim > 1 and set(column.shape[1:]) == {1} else column


@register_migration("transition", from_version=1)
@register_migration("transition_counts", from_version=1)
def flatten_signals(fields: Fields) -> None:
    fields["signals"] = {
        name: _flatten_column(column)
        for name, column in fields["signals"].items()
        if name != "action_mask"
    }
    if "reward" in fields:
        fields["reward"] = _flatten_column(fields["reward"])
