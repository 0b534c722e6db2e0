"""Benchmarks of the file readers."""
