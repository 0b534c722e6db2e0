"""Sparse linear algebra for the exact solvers."""
