"""Trying kernels on this card before trusting them. Only `child` and the checks that it runs import torch."""
