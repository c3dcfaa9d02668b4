"""Checkpoint files and the layers that hold their weights."""
