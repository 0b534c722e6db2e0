"""Derivatives and structure of JAX functions, in float64."""
