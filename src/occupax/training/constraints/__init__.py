"""Lagrange multipliers, and policy mixtures that satisfy the constraints."""
