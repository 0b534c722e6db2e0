"""Environments: known models, Gymnasium environments and JAX environments."""
