"""Fitting a model into the available VRAM and RAM.

`plan` decides how many blocks stay on the GPU, `store` puts each block in its place, and `stream` brings the others
to the GPU as they are needed.
"""
