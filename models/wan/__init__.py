"""The Wan family. Start at `family.py`, which imports no torch, so that a dry run can use it."""
