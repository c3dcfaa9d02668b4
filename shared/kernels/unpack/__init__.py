"""Packed weights to real numbers: GGUF's blocks, and ComfyUI's 4-, 6- and 8-bit formats."""
