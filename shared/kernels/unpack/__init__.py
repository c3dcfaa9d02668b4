"""GGUF blocks to real numbers."""
