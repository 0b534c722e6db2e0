"""Sample JAX environments inside compiled code."""
