"""Algorithms that solve an optimisation problem over the occupancy polytope."""
