"""Fitting a model into the memory at hand."""
