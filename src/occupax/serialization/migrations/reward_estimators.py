"""Version 2 keeps a reward estimator's counters and its PRNG key in the estimator's own state."""

from occupax.serialization.migrations.registry import Fields, register_migration


@register_migration("natural_pg_state", from_version=1)
def copy_episode_count(fields: Fields) -> None:
    fields["feature_expectations"].fields["episode_count"] = fields["episode_count"]


@register_migration("occupancy_model_pg_state", from_version=1)
def move_key_and_copy_update_count(fields: Fields) -> None:
    fields["estimate"].fields["update_count"] = fields["update_count"]
    fields["estimate"].fields["key"] = fields.pop("key")
