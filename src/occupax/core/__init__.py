"""Data types that all layers share."""
