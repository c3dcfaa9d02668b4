"""Trials: checks and timings of the kernels on this card, made before a job relies on them.

`run` starts child processes, `child` runs the checks in them, and `verdicts` looks up what they found.
Only `child` and the checks import torch.
"""
