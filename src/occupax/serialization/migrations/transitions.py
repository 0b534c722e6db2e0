"""Version 2 adds optional columns to transitions, and the fields that request them."""

from occupax.serialization.migrations.registry import Fields, register_migration


@register_migration("transition", from_version=1)
def add_optional_columns(fields: Fields) -> None:
    fields["truncated"] = None
    fields["log_probability"] = None


@register_migration("request", from_version=1)
def add_request_options(fields: Fields) -> None:
    fields["records_truncation"] = False
    fields["records_log_probability"] = False
    fields["num_envs"] = None
