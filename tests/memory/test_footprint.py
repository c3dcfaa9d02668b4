"""The planner's sums against the tensors that the VAE really keeps alive, at the real shapes on the meta device."""

import gc
import weakref
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKLWan
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models.wan.config import TransformerConfig
from models.wan.footprint import WanFootprint
from models.wan.vae.config import WAN_2_2, VaeConfig
from models.wan.vae.decode import decode_strip
from models.wan.vae.layers import fold_doubling, fold_time
from shared.kernels.plain import Kernels


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if not operation.is_view:
            for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
                if id(storage) not in self.live:
                    self.live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


class LikeFused(Kernels):
    def sum_rms_silu(self, terms, bias, weight, keep):
        return terms[0] if not keep or weight is None else terms[1] if len(terms) > 2 else torch.empty_like(terms[0])


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("config", "rows", "columns", "strips", "fused"),
    [
        (VaeConfig(), 60, 104, 1, True),
        (VaeConfig(), 90, 160, 2, True),
        (WAN_2_2, 44, 80, 3, True),
        (WAN_2_2, 44, 80, 1, False),
    ],
)
def test_decoding_stays_just_below_its_prediction(no_collector, monkeypatch, config, rows, columns, strips, fused):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v: torch.empty_like(q))
    channels = 3 * config.patch_size**2
    with torch.device("meta"):
        model = AutoencoderKLWan(**asdict(config) | {"dim_mult": [1, 2, 4, 4]}, out_channels=channels).bfloat16()
    fold_time(model)
    fold_doubling(model)
    vae = SimpleNamespace(model=model, config=config, denormalise=torch.Tensor.contiguous)
    latent, kernels = (config.z_dim, 3, rows, columns), LikeFused() if fused else Kernels()
    with LiveBytes() as tensors:
        for strip in config.strips(rows, strips):
            for _ in decode_strip(vae, torch.empty(latent, device="meta").bfloat16(), kernels, *strip):
                pass
    peak = tensors.peak + sum(parameter.nbytes for parameter in model.decoder.parameters())
    sizes = dict.fromkeys(["linear_bytes", "compute_bytes", "text_bytes", "vae_bytes"], 2)
    needs = WanFootprint(
        TransformerConfig(1536, 8960, 12, 30),
        config,
        latent,
        passes=2,
        steps=50,
        **sizes,
        attention="int8",
        fused=fused,
    )
    assert 1.1 * peak < needs.to_decode(strips) < 1.45 * peak  # the allocator needs the difference
