"""Benchmarks of the command."""
