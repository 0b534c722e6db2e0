"""Policies as files that need no occupax: CSV tables and ONNX models."""
