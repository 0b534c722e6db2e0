"""Benchmarks of the occupancy models."""
