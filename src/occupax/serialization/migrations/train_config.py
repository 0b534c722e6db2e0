"""Version 2 adds `learn`'s `evaluation_steps`."""

from occupax.serialization.migrations.registry import Fields, register_migration


@register_migration("train_config", from_version=1)
def add_evaluation_steps(fields: Fields) -> None:
    fields["evaluation_steps"] = None
