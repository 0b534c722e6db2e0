"""Results, and the parts of a checkpoint that describe its run."""

from occupax.serialization.schema.record_type import RecordType

RECORD_TYPES = (
    RecordType(
        "result",
        "occupax.results.result:Result",
        scoring_steps="evaluation_steps",
        ended_share="absorbing_mass_fraction",
        unseen_share="truncated_mass_fraction",
    ),
    RecordType(
        "constraint_report",
        "occupax.results.result:ConstraintReport",
        limit="bound",
        at_most="is_upper_bound",
        use="constraint_value",
        price="shadow_price",
    ),
    RecordType("criterion", "occupax.core.criterion:Criterion"),
    RecordType("uniform_architecture", "occupax.policies.conversion:Uniform"),
    RecordType("function_architecture", "occupax.policies.function:FunctionArchitecture"),
    RecordType("missing_architecture", "occupax.serialization.classes:MissingArchitecture"),
    RecordType("train_config", "occupax.api.checkpoints:TrainConfig"),
)
