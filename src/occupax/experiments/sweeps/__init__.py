"""Grid sweeps over settings and seeds."""
