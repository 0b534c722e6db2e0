"""The training loop's state."""

from occupax.serialization.schema.record_type import RecordType

RECORD_TYPES = (
    RecordType("budget", "occupax.task:Budget"),
    RecordType("task", "occupax.task:Task", goal="objective"),
    RecordType("train_state", "occupax.training.trainer:TrainState"),
    RecordType("iteration_statistics", "occupax.training.iteration_statistics:IterationStatistics"),
    RecordType(
        "multiplier_controller", "occupax.training.constraints.multipliers:MultiplierController"
    ),
    RecordType("constraint_history", "occupax.training.constraints.history:ConstraintHistory"),
    RecordType("best_policy_tracker", "occupax.training.policy_selection:BestPolicyTracker"),
    RecordType("iterate_history", "occupax.training.constraints.mixtures:IterateHistory"),
)
