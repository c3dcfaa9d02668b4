"""Runs a plan on the device. A `Plan` goes in, and frames come out."""
