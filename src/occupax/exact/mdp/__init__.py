"""The occupancy polytope of each criterion, and planning over it."""
