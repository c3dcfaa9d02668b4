"""The ways in which attention has been reported to break elsewhere, tried on every mode."""

from math import nan

import pytest
import torch
from torch.nn import functional as F

from models.wan.config import TransformerConfig
from models.wan.transformer import WanTransformer
from shared.attention.api import pay_attention
from shared.attention.router import Attention
from shared.execution import Execution
from tests.attention.reference import LIMITS, assert_near, reference
from tests.measures import relative_error


@pytest.mark.parametrize(("value", "dtype"), [(3e4, torch.float16), (1e5, torch.bfloat16)])
@pytest.mark.slow
def test_large_values_overflow_no_sum(subject, value, dtype):
    q, k, v = subject.normal(128, 4096, dtype=dtype)
    out = pay_attention(q * 0, k, v.fill_(value), mode=subject.mode)
    assert_near(out, v[:, :128], LIMITS[dtype])
    subject.check(q, k, v.uniform_(0.5, 1) * value)


@pytest.mark.parametrize("value", [0, 1e-8, 3])
def test_flat_keys_and_values_make_no_scale_zero(subject, value):
    q, k, v = subject.normal(128, 128)
    out = pay_attention(q, k.fill_(value), v.fill_(value), mode=subject.mode)
    assert_near(out, v, LIMITS[q.dtype])


def test_an_offset_in_k_and_a_dead_channel_in_v_cost_nothing(subject):
    q, k, v = subject.normal(128, 128)
    v[..., 5] = 0
    assert not subject.check(q, k + 20 * torch.randn(128).to(k), v)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (1001, 503), (9, 1023)])
def test_partial_tiles_read_no_stale_memory(subject, queries, keys):
    inputs = subject.normal(queries, keys)
    stale = [torch.full((2**size,), nan, device=subject.device) for size in range(7, 21) for _ in range(3)]
    del stale
    subject.check(*inputs)


def test_views_of_one_projection(subject):
    q, k, v = torch.randn(1, 128, 3, 2, 128).to(subject.device, torch.bfloat16).unbind(2)
    assert not subject.check(q, k, v)
    assert not subject.check(*(x.mT.contiguous().mT for x in (q, k, v)))


def test_views_whose_offsets_pass_32_bits(subject):
    if subject.device == "cpu" or torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs a card with 6 GiB free")
    rows = torch.empty(1, 1024, 2**21 + 2**16, dtype=torch.bfloat16, device="cuda")
    q, k, v = rows[..., : 3 * 256].normal_().unflatten(2, (3, 2, 128)).unbind(2)
    assert q.stride(1) * 1023 > 2**31
    out = pay_attention(q, k, v, mode=subject.mode)
    assert_near(out[:, -16:], reference(q[:, -16:], k, v)[0], subject.limit())


def test_inside_a_wan_block_every_mode_stays_close_to_sdpa(subject, block_model):
    model = WanTransformer.from_state_dict({n: t.to(subject.device, torch.bfloat16) for n, t in block_model.items()})
    latents, text = torch.randn(1, 16, 2, 16, 16), model.embed_text(torch.randn(1, 7, 16))
    time = model.embed_time(torch.tensor([[500.0]]))

    def velocity(attention):
        return model.predict(latents, time, text, Execution(attention=attention, chunk=64))

    class Blind(Attention):
        def prepare(self, k, v):
            return super().prepare(k * 0, v)

    exact = velocity(Attention("sdpa"))
    at_stake = relative_error(velocity(Blind()), exact)
    assert at_stake > 0.05
    assert relative_error(velocity(Attention(subject.mode, pytest.fail)), exact) < at_stake * (subject.limit() + 0.04)


@pytest.fixture(scope="module")
def block_model():
    """One block whose output depends mostly on its self-attention."""
    torch.manual_seed(0)
    config = TransformerConfig(dim=256, ffn_dim=64, heads=2, layers=1, text_dim=16)
    shapes = config.shapes()
    weights = {name: torch.randn(shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    weights["patch_embedding.weight"] /= 32**0.5
    weights["blocks.0.self_attn.o.weight"] *= 10
    return {name: torch.ones_like(t) if "norm" in name and "weight" in name else t for name, t in weights.items()}


@pytest.mark.parametrize("junk", [100, nan])
def test_masked_keys_have_no_effect(subject, junk):
    q, k, v = subject.normal(16, 16)
    expected = reference(q, k[:, :10], v[:, :10])[0]
    k[:, 10:] = v[:, 10:] = junk
    notices = []
    out = pay_attention(q, k, v, mode=subject.mode, mask=torch.arange(16) < 10, on_fallback=notices.append)
    assert_near(out, expected, subject.limit())
    assert len(notices) == ("mask" not in subject.backend.features)


def test_rows_that_see_nothing_are_zero(subject):
    mask = torch.ones(8, 8, dtype=torch.bool, device=subject.device)
    mask[4:] = False
    subject.check(*subject.normal(8, 8), mask=mask)


def test_an_unsupported_width_goes_to_sdpa_with_one_notice(subject):
    untouched = F.scaled_dot_product_attention
    for width in (384, 80) if subject.device == "cpu" or subject.mode != "int8" else (384,):
        notices = subject.check(*subject.normal(64, 64, width=width))
        wanted = f'Attention "{subject.backend.name}" cannot take heads of width {width}, so "sdpa" ran.'
        assert notices == ([] if width in subject.backend.widths and "sage" not in subject.mode else [wanted])
    assert F.scaled_dot_product_attention is untouched is torch._C._nn.scaled_dot_product_attention


def test_a_side_stream_and_a_replayed_graph_see_the_new_inputs(subject):
    if subject.device == "cpu":
        pytest.skip("needs a card")
    inputs, side, notices = subject.normal(128, 128), torch.cuda.Stream(), []
    pay_attention(*inputs, mode=subject.mode)  # compiling would outlast the delay below
    fresh = subject.normal(128, 128)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        pay_attention(*inputs, mode=subject.mode)
        pay_attention(*inputs)
        torch.cuda._sleep(10**8)
        torch._foreach_copy_(inputs, fresh)
        out = pay_attention(*inputs, mode=subject.mode).clone()
    torch.cuda.synchronize()
    assert_near(out, reference(*fresh)[0], subject.limit())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        out = pay_attention(*inputs, mode=subject.mode, on_fallback=notices.append)
    torch._foreach_copy_(inputs, subject.normal(128, 128))
    graph.replay()
    assert_near(out, reference(*inputs)[0], subject.limit())
    assert len(notices) == (not Attention(subject.mode).graph_safe(out.device)) == (subject.mode == "sage2")
