"""Measurements on a card, each beside a peer in the same run. Every script prints lines of JSON."""

import os

# Some benchmarks share their imports by forking. So a library that looks for a card must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
