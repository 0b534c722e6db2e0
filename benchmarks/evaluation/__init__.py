"""Benchmarks of policy evaluation."""
