"""Spaces, policies, transitions and sampler state."""

from occupax.serialization.schema.record_type import RecordType

RECORD_TYPES = (
    RecordType("env_spaces", "occupax.core.env_spaces:EnvSpaces"),
    RecordType("space", "occupax.core.spaces:Space"),
    RecordType(
        "policy", "occupax.policies.policy:Policy", states="state_labels", actions="action_labels"
    ),
    RecordType("policy_spec", "occupax.policies.base:PolicySpec"),
    RecordType("table_architecture", "occupax.policies.table:Table"),
    RecordType("network_architecture", "occupax.policies.network:Network", hidden="hidden_sizes"),
    RecordType(
        "accumulated_return_table_architecture",
        "occupax.policies.return_table:AccumulatedReturnTable",
    ),
    RecordType("custom_architecture", "occupax.policies.custom:Custom"),
    RecordType("traced_function", "occupax._support.tracing:TracedFunction"),
    RecordType("sampler_state", "occupax.sampling.jax.state:SamplerState"),
    RecordType("request", "occupax.core.request:Request"),
    RecordType(
        "transition",
        "occupax.core.trajectory:Step",
        earned="accumulated_return",
        mask="action_mask",
        next_mask="next_action_mask",
        after_end="is_absorbing",
    ),
    RecordType(
        "trajectory",
        "occupax.core.trajectory:Trajectory",
        steps="transitions",
        episodes="episode_count",
        env_step_count="budget_step_count",
    ),
)
