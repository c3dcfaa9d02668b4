"""Benchmarks that print their results as lines of JSON.

A "peer" is the baseline, such as diffusers, that is measured in the same run.
"""

import os

# Some benchmarks fork after their imports, and CUDA does not survive a fork. So checking for a GPU must not start it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
