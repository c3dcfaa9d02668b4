"""The name and the compute capability of a torch device."""

import torch

from shared.kernels.target import Capability, target_capability, target_name


def own_capability(device: torch.device) -> Capability | None:
    """The GPU's real compute capability, which third-party kernels go by. None unless it is an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)


def capability_of(device: torch.device) -> Capability | None:
    """The capability that our own kernels are chosen for: see `target_capability`."""
    real = own_capability(device)
    return None if real is None else target_capability(real)


def name_of(device: torch.device) -> str:
    """The name that the GPU's measurements are stored under: see `target_name`."""
    return target_name(torch.cuda.get_device_name(device), own_capability(device))
