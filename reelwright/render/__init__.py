"""Runs a plan on the device. A `Plan` goes in, and frames come out. Start at `pipeline.py`."""
