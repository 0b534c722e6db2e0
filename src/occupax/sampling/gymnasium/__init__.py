"""Sample environments that are stepped in Python."""
