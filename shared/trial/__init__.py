"""Trials: checks and timings of the kernels on this card, made before a job relies on them.

`run` starts child processes, `child` runs the checks in them, and `verdicts` looks up what they found.
Only `child` and the checks import torch.

The terms used here:
- subject: the name of what a trial tests, such as an attention mode or "fp8 matmul".
- verdict: a trial's saved result. Its `fault` is the error message if the subject failed.
- follow-up: a further trial of a subject, such as in a CUDA graph.
- twin: a kernel's reference implementation in plain PyTorch.
- launch shape: a kernel's launch configuration, such as its tile sizes.
- recorded: captured in a CUDA graph.
"""
