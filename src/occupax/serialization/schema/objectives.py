"""Constrained objectives, and the reward, risk, design and custom utilities."""

from occupax.serialization.schema.record_type import RecordType

RECORD_TYPES = (
    RecordType("constrained_objective", "occupax.utilities.objective:ConstrainedObjective"),
    RecordType("weighted_sum", "occupax.utilities.objective:Objective"),
    RecordType("bound_constraint", "occupax.utilities.objective:BoundConstraint"),
    RecordType("linear_term", "occupax.utilities.terms:LinearTerm"),
    RecordType("ratio_term", "occupax.utilities.terms:RatioTerm"),
    RecordType(
        "mean_variance_term",
        "occupax.utilities.risk_terms:MeanVarianceTerm",
        is_per_step="per_step",
        has_fixed_step_count="fixed_steps",
    ),
    RecordType(
        "cvar_term",
        "occupax.utilities.risk_terms:CVaRTerm",
        is_per_step="per_step",
        has_fixed_step_count="fixed_steps",
    ),
    RecordType("moment_features", "occupax.utilities.outcomes:MomentFeatures"),
    RecordType("histogram_features", "occupax.utilities.outcomes:HistogramFeatures"),
    RecordType("design_term", "occupax.utilities.design:DesignTerm"),
    RecordType("outer_product_features", "occupax.utilities.design:OuterProductFeatures"),
    RecordType("custom_term", "occupax.utilities.custom:CustomTerm", is_concave="concave"),
    RecordType("custom_features", "occupax.utilities.custom:CustomFeatures"),
    RecordType("sum_utility", "occupax.utilities.base:SumUtility", summands="parts"),
    RecordType("constraint", "occupax.utilities.base:Constraint"),
    RecordType("reward_utility", "occupax.utilities.reward:Reward"),
    RecordType("total_utility", "occupax.utilities.reward:Total"),
    RecordType("mean_utility", "occupax.utilities.reward:Mean"),
    RecordType("mean_variance_utility", "occupax.utilities.risk:MeanVariance"),
    RecordType("cvar_utility", "occupax.utilities.risk:CVaR"),
    RecordType("design_utility", "occupax.utilities.design:Design"),
    RecordType("custom_utility", "occupax.utilities.base:Utility"),
)
