"""Helpers that contain no reinforcement learning."""
