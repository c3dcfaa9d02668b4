"""Which NVIDIA card a torch device is."""

import torch

from shared.kernels.target import Capability, target_capability


def own_capability(device: torch.device) -> Capability | None:
    """The card's compute capability, which is what other people's kernels go by. None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)


def capability_of(device: torch.device) -> Capability | None:
    """The capability that our own kernels are chosen for."""
    own = own_capability(device)
    return own and target_capability(own)
