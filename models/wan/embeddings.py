"""The embedding layers for timesteps, text and CLIP tokens.

These run once a job, so their weights may stay on disk: each layer computes on its input's device.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.wan.config import TEXT_ROWS
from models.wan.rope import frequencies
from shared.errors import UserError
from shared.weights.linear import Affine, Dense, Weights, frozen, within


class TimeEmbedding(nn.Module):
    """Sinusoids of the timestep, an MLP, and the projection to the blocks' modulation."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.first = Dense(within(weights, "time_embedding.0"))
        self.second = Dense(within(weights, "time_embedding.2"))
        self.projection = Dense(within(weights, "time_projection.1"))

    def forward(self, timesteps: Tensor, device: torch.device) -> Tensor:
        """[...] to [..., 7, dim] in fp32: six rows that modulate the blocks, and one for the head."""
        angles = timesteps.cpu().double()[..., None] * frequencies(self.first.shape[1])
        sinusoids = torch.cat((angles.cos(), angles.sin()), -1).float().to(device)
        time = self.second(F.silu(self.first(sinusoids)))
        return torch.cat((self.projection(F.silu(time)), time), -1).unflatten(-1, (7, -1))


class TextEmbedding(nn.Module):
    """An MLP on the text encoder's rows."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.first = Dense(within(weights, "0"))
        self.second = Dense(within(weights, "2"))

    def forward(self, text: Tensor) -> Tensor:
        if text.shape[1] > TEXT_ROWS:
            raise UserError(f"The text has {text.shape[1]} rows, but Wan takes at most {TEXT_ROWS}.")
        # Wan was trained with unmasked zero padding, so attention must see it.
        # All padding rows are identical, so only one is embedded, and cross-attention weights it by their count.
        padded = F.pad(text, (0, 0, 0, min(TEXT_ROWS - text.shape[1], 1)))
        out: Tensor = self.second(F.gelu(self.first(padded), approximate="tanh"))
        return out


class ImageEmbedding(nn.Module):
    """An MLP on CLIP tokens, between two layer norms. The first-and-last-frame model adds positions."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.positions = frozen(weights["emb_pos"]) if "emb_pos" in weights else None
        self.norm_in = Affine(within(weights, "proj.0"))
        self.norm_out = Affine(within(weights, "proj.4"))
        self.first = Dense(within(weights, "proj.1"))
        self.second = Dense(within(weights, "proj.3"))

    def forward(self, clip: Tensor) -> Tensor:
        x = clip.float() if self.positions is None else clip.float() + self.positions.to(clip.device)
        x = self.second(F.gelu(self.first(_layer_norm(x, self.norm_in).to(clip.dtype))))
        return _layer_norm(x.float(), self.norm_out).to(clip.dtype)


def _layer_norm(x: Tensor, norm: Affine) -> Tensor:
    assert norm.bias is not None
    return F.layer_norm(x, x.shape[-1:], norm.weight.to(x), norm.bias.to(x), eps=1e-5)
