"""Optimisation problems over the occupancy polytope, and the state of a solve."""
