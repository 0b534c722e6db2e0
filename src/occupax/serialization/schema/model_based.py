"""Learners that plan on an empirical model: their settings and state."""

from occupax.serialization.schema.record_type import RecordType

RECORD_TYPES = (
    RecordType("auto", "occupax.algorithms.auto:Auto"),
    RecordType(
        "count_plan",
        "occupax.algorithms.model_based.count_plan:CountPlan",
        _fallback_algorithm="fallback_algorithm",
        _episode_budget="episode_budget",
        _step_budget="step_budget",
    ),
    RecordType(
        "count_plan_state",
        "occupax.algorithms.model_based.count_plan:CountPlanState",
        round_start_step="round_start",
    ),
    RecordType(
        "transition_counts",
        "occupax.algorithms.model_based.counts:TransitionCounts",
        is_forbidden="forbidden",
    ),
    RecordType("signal_statistics", "occupax.algorithms.model_based.counts:SignalStatistics"),
    RecordType("sparse_table", "occupax.algorithms.model_based.sparse_table:SparseTable"),
    RecordType("behavior", "occupax.algorithms.model_based.behavior:Behavior"),
    RecordType(
        "planning_result",
        "occupax.algorithms.model_based.planner:PlanningResult",
        state_occupancy="visits",
    ),
    RecordType(
        "model_based_player",
        "occupax.algorithms.saddle_point.model_player:ModelBasedPlayer",
        episode_budget="episodes",
        step_budget="steps",
    ),
    RecordType(
        "model_based_player_state",
        "occupax.algorithms.saddle_point.model_player:ModelBasedPlayerState",
    ),
)
