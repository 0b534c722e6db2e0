"""Adapters from other environment APIs to the JAX environment protocol."""
