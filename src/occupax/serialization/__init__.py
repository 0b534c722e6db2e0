"""Pytrees to bytes and back, under stable tags, with migrations between format versions."""
