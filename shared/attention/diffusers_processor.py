"""The attention processor that `use_in_diffusers` sets on a Wan transformer's self-attention layers."""

import warnings
from typing import Any

import torch
from torch import Tensor

from shared.attention.api import pay_attention
from shared.errors import UserError

Rope = tuple[Tensor, Tensor]  # cosines and sines as [1, tokens, 1, width], each repeated for both channels of its pair


class SelfAttentionProcessor:
    """Computes one of diffusers' `WanAttention` layers with `pay_attention`.

    It calls the layer's modules and never reads their weights, so LoRAs, quantised linears and offloading still apply.
    """

    _parallel_config: Any = None  # diffusers sets this when context parallelism is enabled

    def __init__(self, mode: str, replaced: Any) -> None:
        self.mode = mode
        self.replaced = replaced  # diffusers' own processor, to restore

    def __call__(
        self,
        layer: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Rope | None = None,
    ) -> Tensor:
        if self._parallel_config is not None:
            raise UserError(
                "Our attention takes no part in diffusers' context parallelism. "
                "Call use_in_diffusers(transformer, None) before enable_parallelism."
            )
        if encoder_hidden_states is not None or attention_mask is not None or rotary_emb is None:
            _warn("A Wan block's self-attention has RoPE, and no mask or context. Diffusers ran a call that differed.")
            return self.replaced(layer, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)

        if layer.fused_projections:
            q, k, v = layer.to_qkv(hidden_states).chunk(3, dim=-1)
        else:
            q, k, v = layer.to_q(hidden_states), layer.to_k(hidden_states), layer.to_v(hidden_states)
        q, k = layer.norm_q(q), layer.norm_k(k)
        q, k, v = (x.unflatten(2, (layer.heads, -1)) for x in (q, k, v))
        out = _attend(q, k, v, rotary_emb, self.mode).flatten(2)
        for module in layer.to_out:
            out = module(out)
        return out


@torch.compiler.disable  # `torch.compile` could trace neither the choice of a backend nor its kernels
def _attend(q: Tensor, k: Tensor, v: Tensor, rope: Rope, mode: str) -> Tensor:
    """Applies RoPE, then attention. Tensors are [batch, tokens, heads, width]."""
    cos, sin = rope
    rotations = torch.complex(cos[..., ::2].float(), sin[..., ::2].float())
    # Under autocast the norms may have widened Q and K, so V says which dtype attention runs in.
    q = _rotated(q, rotations).to(v.dtype)
    k = _rotated(k, rotations).to(v.dtype)
    out: Tensor = pay_attention(q, k, v, mode=mode, on_fallback=_warn)
    return out


def _rotated(x: Tensor, rotations: Tensor) -> Tensor:
    """RoPE in fp32, as one complex product. Diffusers' own form takes eight operations over strided memory."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2)


def _warn(reason: str) -> None:
    """Reports a fallback. All come from this one line, so Python shows each reason once."""
    warnings.warn(reason, stacklevel=1)
