"""Read models and datasets from data files."""
