"""The compute capability of a torch device."""

import torch

from shared.kernels.target import Capability, target_capability


def own_capability(device: torch.device) -> Capability | None:
    """The GPU's real compute capability, which third-party kernels go by. None unless it is an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)


def capability_of(device: torch.device) -> Capability | None:
    """The capability that our own kernels are chosen for: see `target_capability`."""
    real = own_capability(device)
    return None if real is None else target_capability(real)
