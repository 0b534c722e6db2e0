"""Version 2 adds signal offsets to the learners, and a zero point to each constraint's history."""

import numpy as np

from occupax.serialization.migrations.registry import Fields, register_migration


@register_migration("return_baseline", from_version=1)
def add_baseline_offsets(fields: Fields) -> None:
    # The stored means are of uncentred returns, so the run continues without offsets.
    fields["offsets"] = None


@register_migration("natural_pg_state", from_version=1)
def add_natural_pg_offsets(fields: Fields) -> None:
    fields["offsets"] = None
    fields["has_reward_varied"] = np.array(True)


@register_migration("constraint_history", from_version=1)
def add_zero_cost_violations(fields: Fields) -> None:
    # Zero marks a constraint as not a bound on a cost, so it keeps the margin that it had.
    fields["zero_cost_violations"] = np.zeros_like(fields["estimates"][:, 1:])
