"""`Footprint.to_denoise` against the tensors that a prediction really keeps alive.

The models have the real widths and few blocks, and run on the meta device. The fused kernels allocate as they do on a
card, but launch nothing.
"""

from functools import cache, partial

import pytest
import torch

from models.wan.block import build_block
from models.wan.config import TransformerConfig
from models.wan.footprint import WORKSPACE, WanFootprint
from models.wan.transformer import WanTransformer
from models.wan.vae.config import VaeConfig
from shared.attention.backend import Backend
from shared.attention.backends import int8
from shared.attention.router import Attention
from shared.attention.sparse.method import load_method
from shared.execution import Execution
from shared.kernels.int8_attention.scheme import RTX
from shared.kernels.plain import Kernels
from shared.kernels.target import RTX_40
from tests.memory.test_footprint import LiveBytes, no_collector  # noqa: F401 (a fixture)

LATENT = 16, 21, 60, 104  # 81 frames of 832x480, which is 32,760 tokens
MODELS = {
    "text": TransformerConfig(5120, 13824, 40, layers=2),
    "vace": TransformerConfig(1536, 8960, 12, layers=2, control_channels=96, vace_layers=(0,)),
}
# By (fused, attention). With `int8` the footprint also counts freed memory that is too small to be used again. For the
# plain kernels it counts the fp32 temporaries of 8-bit linears, whatever the precision.
MOST_OVERESTIMATE = {(True, "sdpa"): 1.2, (True, "int8"): 1.5, (False, "sdpa"): 3.0}
meta = partial(torch.empty, device="meta")


@cache
def model_of(config, linears):
    def block(name):
        weights = {}
        for key, shape in config.block_shapes(name).items():
            weights[key] = meta(shape, dtype=torch.float32 if key == "modulation" else torch.bfloat16)
            if len(shape) == 2 and linears == torch.int8:
                weights[key] = meta(shape, dtype=linears)
                weights[key.replace("weight", "scale")] = meta(shape[0], 1)
        return build_block(weights, config.heads)

    stem = {name: meta(shape) for name, shape in config.stem_shapes().items()}
    return WanTransformer(config, stem, [block(name) for name in config.block_names()], torch.bfloat16)


@pytest.fixture(params=["fused int8", "fused bf16", "plain bf16"])
def path(request, monkeypatch):
    """The linears' type, the kernels and the attention."""
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: torch.empty_like(q))
    if request.param == "plain bf16":
        return torch.bfloat16, Kernels(), Attention("sdpa")

    jit = pytest.importorskip("triton.runtime.jit")
    from shared.kernels.fused import FusedKernels
    from shared.kernels.int8_attention import launch

    monkeypatch.setattr(jit.KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: None)
    kernels = FusedKernels(capability=RTX_40)
    if request.param == "fused bf16":
        return torch.bfloat16, kernels, Attention("sdpa")
    attention = Attention("int8")
    attention.chosen = lambda device: Backend("int8", partial(int8.prepare, launch, RTX))
    return torch.int8, kernels, attention


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("chunk", [32760, 16380], ids=["whole", "chunked"])
@pytest.mark.parametrize("name", MODELS)
def test_a_prediction_stays_just_below_its_footprint(path, name, chunk, lanes):
    config = MODELS[name]
    linears, kernels, attention = path
    model = model_of(config, linears)
    run = Execution(kernels, attention, chunk=chunk, together=lanes == 2)
    with LiveBytes() as tensors:
        text = meta(lanes, 129, config.dim, dtype=torch.bfloat16)
        control = meta(1, 96, *LATENT[1:], dtype=torch.bfloat16) if config.vace_layers else None
        model.predict(meta(1, *LATENT), meta(1, 1, 7, config.dim), text, run, None, control)

    sizes = dict.fromkeys(["compute_bytes", "text_bytes", "vae_bytes"], 2) | {"linear_bytes": linears.itemsize}
    fused = type(kernels) is not Kernels
    footprint = WanFootprint(
        config, VaeConfig(), LATENT, passes=2, steps=50, **sizes, attention=attention.mode, fused=fused
    )
    predicted = footprint.to_denoise(chunk, lanes) - WORKSPACE  # that part is for memory which no tensor owns
    assert tensors.peak < predicted < MOST_OVERESTIMATE[fused, attention.mode] * tensors.peak


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("path", ["fused int8"], indirect=True)
@pytest.mark.parametrize("chunk", [32760, 8192, 2048])
def test_so_does_one_with_sla_which_never_reads_a_value_on_the_host(path, monkeypatch, chunk):
    """A meta tensor has no values, so a host sync would fail."""
    from shared.kernels.int8_attention import launch

    monkeypatch.setattr("shared.attention.sparse.method.kernels_for", lambda device: (launch, RTX))
    config = TransformerConfig(5120, 13824, 40, layers=1, sla_width=128)
    linears, kernels, attention = path
    model = model_of(config, linears)
    method = load_method(config.trained_sparsity, (21, 30, 52), torch.device("meta"))
    with LiveBytes() as tensors:
        text = meta(1, 129, config.dim, dtype=torch.bfloat16)
        run = Execution(kernels, attention, chunk=chunk, sparse=method)
        model.predict(meta(1, *LATENT), meta(1, 1, 7, config.dim), text, run)

    sizes = dict.fromkeys(["compute_bytes", "text_bytes", "vae_bytes"], 2) | {"linear_bytes": 1}
    footprint = WanFootprint(
        config, VaeConfig(), LATENT, passes=1, steps=4, **sizes, attention="int8", fused=True, sparse="sla"
    )
    assert tensors.peak < footprint.to_denoise(chunk, 1) - WORKSPACE < MOST_OVERESTIMATE[True, "int8"] * tensors.peak
