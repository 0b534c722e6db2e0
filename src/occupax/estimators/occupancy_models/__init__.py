"""Feature maps and fitted occupancy models."""
