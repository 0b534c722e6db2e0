"""Gymnasium environments: creation, wrappers, masks and vectorisation."""
