"""Ways to steer away from a negative prompt."""

import torch
from torch import Tensor

# As NAG's authors set them for video.
NAG_LIMIT = 2.5  # tau
NAG_BLEND = 0.25  # alpha


def guide(wanted: Tensor, unwanted: Tensor, scale: float, rescale: bool = False) -> Tensor:
    """Classifier-free guidance. CFG-Zero* (arXiv 2503.18886) first scales `unwanted` to lie nearest to `wanted`."""
    if rescale:
        unwanted = unwanted * ((wanted * unwanted).sum() / (unwanted.square().sum() + 1e-8))
    return unwanted + scale * (wanted - unwanted)


def guide_attention(wanted: Tensor, unwanted: Tensor, scale: Tensor) -> Tensor:
    """Normalised attention guidance (arXiv 2505.21179) on outputs [..., heads, width]. It overwrites both."""

    def l1_norm(x: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(x, 1, (-2, -1), keepdim=True, dtype=torch.float32)
        return norm

    guided = unwanted.sub_(wanted).mul_(1 - scale).add_(wanted)
    shrink = (NAG_LIMIT * l1_norm(wanted) / l1_norm(guided).clamp_(min=1e-30)).clamp_(max=1)
    return wanted.lerp_(guided.mul_(shrink), NAG_BLEND)
