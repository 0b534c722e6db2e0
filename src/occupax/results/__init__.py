"""`Result`, and the run directory that stores it."""
