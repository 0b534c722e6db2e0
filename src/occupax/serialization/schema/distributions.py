"""Utilities of the occupancy distribution, their features, and occupancy models."""

from occupax.serialization.schema.record_type import RecordType

RECORD_TYPES = (
    RecordType("state_bins", "occupax.utilities.features:StateBins"),
    RecordType("state_action_bins", "occupax.utilities.features:StateActionBins"),
    RecordType("signal_features", "occupax.utilities.features:SignalFeatures"),
    RecordType(
        "grid_bins",
        "occupax.utilities.bins:GridBins",
        cell_counts="counts",
        includes_action="actions",
        hash_table="table",
    ),
    RecordType("hash_table", "occupax._support.hash_table:HashTable"),
    RecordType(
        "enumerated_groups", "occupax.utilities.groups:EnumeratedGroups", group_indices="group"
    ),
    RecordType("computed_groups", "occupax.utilities.groups:ComputedGroups"),
    RecordType("table_features", "occupax.utilities.lookup:TableFeatures"),
    RecordType("entropy_term", "occupax.utilities.exploration:EntropyTerm"),
    RecordType("power_term", "occupax.utilities.exploration:PowerTerm"),
    RecordType("renyi_term", "occupax.utilities.exploration:RenyiTerm"),
    RecordType("log_coverage_term", "occupax.utilities.exploration:LogCoverageTerm"),
    RecordType("jensen_shannon_term", "occupax.utilities.imitation:JensenShannonTerm"),
    RecordType("kullback_leibler_term", "occupax.utilities.imitation:KullbackLeiblerTerm"),
    RecordType("squared_distance_term", "occupax.utilities.imitation:SquaredDistanceTerm"),
    RecordType("feature_distance_term", "occupax.utilities.imitation:FeatureDistanceTerm"),
    RecordType("entropy_utility", "occupax.utilities.exploration:Entropy"),
    RecordType("log_coverage_utility", "occupax.utilities.exploration:LogCoverage"),
    RecordType("imitation_utility", "occupax.utilities.imitation:Imitation"),
    RecordType("demonstrations", "occupax.datasets.demonstrations:Demonstrations"),
    RecordType("episode", "occupax.datasets.demonstrations:Episode"),
    RecordType("occupancy_estimate", "occupax.estimators.model_rewards:OccupancyEstimate"),
    RecordType("one_hot_basis", "occupax.estimators.occupancy_models.features:OneHot"),
    RecordType("tile_basis", "occupax.estimators.occupancy_models.features:Tiles"),
    RecordType("radial_basis", "occupax.estimators.occupancy_models.features:Radial"),
    RecordType("fourier_basis", "occupax.estimators.occupancy_models.features:Fourier"),
    RecordType("custom_basis", "occupax.estimators.occupancy_models.features:CustomBasis"),
    RecordType("gaussian_mixture", "occupax.estimators.occupancy_models.mixture:GaussianMixture"),
)
