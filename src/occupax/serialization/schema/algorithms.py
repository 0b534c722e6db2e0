"""Policy-gradient, actor-critic and saddle-point learners: their settings and state."""

from occupax.serialization.schema.record_type import RecordType

RECORD_TYPES = (
    RecordType(
        "gradient_norm_rms", "occupax.algorithms.policy_gradient.gradient_ascent:GradientNormRMS"
    ),
    RecordType("return_baseline", "occupax.algorithms.policy_gradient.baseline:ReturnBaseline"),
    RecordType("signal_offsets", "occupax.algorithms.offsets:SignalOffsets"),
    RecordType("centered_signal", "occupax.algorithms.offsets:_CenteredSignal"),
    RecordType(
        "nvrpg",
        "occupax.algorithms.policy_gradient.nvrpg:NVRPG",
        _max_rollout_length="max_rollout_length",
    ),
    RecordType(
        "nvrpg_state",
        "occupax.algorithms.policy_gradient.nvrpg:NVRPGState",
        saturated_update_count="saturated",
    ),
    RecordType(
        "tsivr_pg",
        "occupax.algorithms.policy_gradient.tsivr_pg:TSIVRPG",
        _max_batch_size="max_batch_size",
    ),
    RecordType("tsivr_pg_state", "occupax.algorithms.policy_gradient.tsivr_pg:TSIVRPGState"),
    RecordType("reinforce", "occupax.algorithms.policy_gradient.reinforce:Reinforce"),
    RecordType("reinforce_state", "occupax.algorithms.policy_gradient.reinforce:ReinforceState"),
    RecordType("variational_pg", "occupax.algorithms.policy_gradient.variational_pg:VariationalPG"),
    RecordType(
        "variational_pg_state",
        "occupax.algorithms.policy_gradient.variational_pg:VariationalPGState",
    ),
    RecordType(
        "linear_pg",
        "occupax.algorithms.policy_gradient.linear_pg:LinearPG",
        _occupancy_models="occupancy_models",
    ),
    RecordType(
        "pg_oma",
        "occupax.algorithms.policy_gradient.pg_oma:PGOMA",
        _occupancy_models="occupancy_models",
    ),
    RecordType(
        "occupancy_model_pg_state",
        "occupax.algorithms.policy_gradient.occupancy_model_pg:OccupancyModelPGState",
    ),
    RecordType(
        "natural_pg",
        "occupax.algorithms.actor_critic.natural_pg:NaturalPG",
        _episode_budget="budget_episodes",
        _step_budget="budget_steps",
    ),
    RecordType("natural_pg_state", "occupax.algorithms.actor_critic.natural_pg:NaturalPGState"),
    RecordType("fourier_critic", "occupax.algorithms.actor_critic.critic:FourierCritic"),
    RecordType("transition_buffer", "occupax.algorithms.buffers:TransitionBuffer"),
    RecordType(
        "feature_expectation_ema", "occupax.estimators.feature_expectations:FeatureExpectationEMA"
    ),
    RecordType("plateau_detector", "occupax.algorithms.actor_critic.plateau:PlateauDetector"),
    RecordType(
        "maxent", "occupax.algorithms.saddle_point.maxent:MaxEnt", _policy_player="policy_player"
    ),
    RecordType("maxent_dual_state", "occupax.algorithms.saddle_point.maxent:MaxEntDualState"),
    RecordType(
        "primal_dual",
        "occupax.algorithms.saddle_point.primal_dual:PrimalDual",
        _policy_player="policy_player",
    ),
    RecordType("primal_dual_state", "occupax.algorithms.saddle_point.primal_dual:PrimalDualState"),
    RecordType("gradient_player", "occupax.algorithms.saddle_point.gradient_player:GradientPlayer"),
    RecordType(
        "gradient_player_state",
        "occupax.algorithms.saddle_point.gradient_player:GradientPlayerState",
    ),
    RecordType("constraint_variance", "occupax.algorithms.saddle_point.player:ConstraintVariance"),
)
