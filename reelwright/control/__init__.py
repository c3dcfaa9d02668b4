"""Prepares VACE's inputs before a job is rendered: the control video, its mask, and the reference images."""
