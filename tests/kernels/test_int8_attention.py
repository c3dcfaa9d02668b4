from dataclasses import replace
from math import hypot

import pytest
import torch

from shared.kernels.int8_attention import launch, twin
from shared.kernels.int8_attention.scheme import HOPPER, variant_for
from shared.kernels.plain import FP8, Kernels
from shared.kernels.target import RTX_30, attention_shapes
from tests.measures import relative_error

FP8_ROUNDING = 0.027
RTX_BUILDS = [variant_for(RTX_30, shape) for shape in attention_shapes(RTX_30)]


def limit(variant):
    return 0.045 if variant.fp8 else 0.022


@pytest.fixture(params=[HOPPER, *RTX_BUILDS], ids=["hopper", "rtx", *(f"other{i}" for i in range(1, len(RTX_BUILDS)))])
def variant(request, device):
    if not request.param.fp8:
        return request.param
    if device == "cpu":
        pytest.skip("the interpreter rounds FP8 wrongly")
    own = variant_for(torch.cuda.get_device_capability())
    return own if own.fp8 else pytest.skip("this card cannot run that build")


@pytest.fixture(params=["short", pytest.param("long", marks=pytest.mark.gpu)])
def more(request):
    """Keys to add, so that Hopper's own kernel takes the call."""
    return 1024 * (request.param == "long")


def normal(device, queries, keys, heads=2, kv_heads=2, width=128, batch=1):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(batch, *shape, width, device=device).to(dtype) for shape in shapes]


def exact(q, k, v, mask=None):
    q, k, v = (x.double().transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    logits = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf)
    return (logits.softmax(-1).nan_to_num() @ v).transpose(1, 2), logits.logsumexp(-1)


def run(q, k, v, variant, lengths=None, mask=None, kernels=launch, lse=False):
    return kernels.attend(q, kernels.prepare(k, v, variant, lengths), q.shape[-1] ** -0.5, mask, lse)


@pytest.mark.parametrize(("queries", "keys", "width"), [(9, 9, 128), (130, 503, 128), (70, 256, 64), (5, 200, 80)])
def test_matches_its_twin_and_exact_attention(device, variant, queries, keys, width, more):
    q, k, v = normal(device, queries, keys + more, heads=4, width=width, batch=2)
    k += 20 * torch.randn(width, device=device).to(k.dtype)
    (out, lse), (expected, expected_lse) = run(q, k, v, variant, lse=True), exact(q, k, v)
    assert relative_error(out, expected) < limit(variant)
    assert relative_error(out, run(q, k, v, variant, kernels=twin)[0]) < 0.015
    assert (lse - expected_lse).abs().max() < 0.05


@pytest.mark.parametrize("fp8_out", [False, True])
def test_raw_queries_are_normed_and_turned_on_the_way(device, variant, more, fp8_out):
    if fp8_out and (device == "cpu" or torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("needs FP8")
    (q, k, v), angles = normal(device, 70, 200 + more), torch.randn(70, 64, device=device)
    q, v[..., 7] = q * torch.rand_like(q[:, :, :1, :1]) * 50, v[..., 7] * 3 + 1
    gain, rope = torch.rand(2 * 128, device=device) + 0.5, torch.stack((angles.cos(), angles.sin()), -1)
    normed = Kernels().rms_rope(q.flatten(2)[0].float().clone(), gain, rope).view(q.shape)
    dtype, expected = FP8 if fp8_out else torch.int8, exact(normed, k, v)[0].flatten(2)[0]
    for kernels in (launch, twin):
        rows = kernels.attend_raw(q, kernels.prepare(k, v, variant), 128**-0.5, gain, rope, dtype)
        assert rows.data.dtype == (FP8 if fp8_out else q.dtype)
        assert relative_error(rows.float(), expected) < hypot(limit(variant), FP8_ROUNDING * fp8_out)


def test_coded_probabilities_match_their_twin(device):
    if device == "cuda":
        pytest.skip("a card checks them in every other test")
    q, k, v = normal(device, 40, 300)
    v = torch.cat((v[:, :150], -v[:, :150]), 1).sign()  # values that FP8 holds, however the interpreter rounds
    out, _ = run(q, k, v, replace(HOPPER, warpgroups=False))
    assert relative_error(out, exact(q, k, v)[0]) < limit(HOPPER)
    assert relative_error(out, run(q, k, v, HOPPER, kernels=twin)[0]) < 0.015


def test_lengths_and_masks(device, variant):
    q, k, v = normal(device, 70, 300, batch=3)
    lengths = torch.tensor([300, 131, 0], dtype=torch.int32, device=device)
    within = torch.arange(300, device=device) < lengths[:, None]
    mask = torch.rand(3, 2, 70, 300, device=device) < 0.5
    mask[:, :, 4:8] = mask[:, :, 20:, :150] = False
    dirty = [x.masked_fill(~within[..., None, None], torch.nan) for x in (k, v)]
    for given in (None, mask):
        out, _ = run(q, *dirty, variant, lengths, given)
        expected, _ = exact(q, k, v, within[:, None, None] & (True if given is None else given))
        assert relative_error(out, expected) < limit(variant)
        assert not out[expected == 0].any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 1), (1, 1, 70), (1, 2, 70)])
@pytest.mark.parametrize("with_lengths", [False, True])
def test_a_mask_may_repeat_along_any_axis(device, variant, shape, with_lengths):
    q, k, v = normal(device, 70, 150, batch=2, width=64)
    mask = (torch.rand(*shape, 153, device=device) < 0.5)[..., 3:].expand(2, 2, 70, 150)
    lengths = torch.tensor([150, 77], dtype=torch.int32, device=device) if with_lengths else None
    within = torch.arange(150, device=device) < (lengths[:, None, None, None] if with_lengths else 150)
    out, _ = run(q, k, v, variant, lengths, mask)
    assert relative_error(out, exact(q, k, v, mask & within)[0]) < limit(variant)


def test_a_query_of_zeros_still_sees_only_what_its_mask_shows(device, variant):
    q, k, v = normal(device, 5, 200)
    mask = torch.rand(1, 2, 5, 200, device=device) < 0.1
    out, _ = run(q * 0, k, v, variant, mask=mask)
    assert relative_error(out, exact(q * 0, k, v, mask)[0]) < limit(variant)


@pytest.mark.parametrize("value", [0, 1e-8, 3.0, 3e4, 1e5, 1e30])
def test_constant_keys_and_values_come_back(device, variant, value):
    q, k, v = normal(device, 5, 4096 if device == "cuda" else 200)
    out, _ = run(q * 0, k.fill_(min(value, 1e5)), v.fill_(value), variant)
    torch.testing.assert_close(out, v[:, :5], rtol=1e-5, atol=0)


def test_huge_logits_pick_the_matching_key(device, variant, more):
    _, k, v = normal(device, 1, 300 + more)
    out, _ = run(k[:, ::7] * 1e8, k * 1e8, v * 1e8, variant)
    assert relative_error(out, v[:, ::7] * 1e8) < limit(variant)


def test_one_dominant_key_does_not_flush_the_rest(device, variant):
    """Each other key weighs 1e-6 of the first, below anything that FP8 holds on the same scale."""
    q, k, v = (x.float() for x in normal(device, 1, 8192, heads=1, kv_heads=1))
    k *= 0.1
    k[:, 0] = q[:, 0] * 14 * 128**0.5 / q.square().sum()
    v[:, :4096], v[:, 4096:6144], v[:, 6144:] = 0, 1, -1
    k[:, 6144:] = -k[:, :1]
    assert relative_error(run(q, k, v, variant)[0], exact(q, k, v)[0]) < 0.1


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_is_not_hidden(device, variant, poisoned, more):
    inputs = normal(device, 9, 9 + more)
    inputs[poisoned][0, 3, 0, 5] = torch.nan
    assert run(*inputs, variant)[0].isnan().any()
    sizes = torch.tensor([64] * (more // 64) + [9], dtype=torch.int32, device=device)
    keys, chosen = launch.prepare(*inputs[1:], variant.sparse), sizes[None] == 9
    assert launch.attend_blocks(inputs[0], keys, 128**-0.5, chosen, sizes)[0].isnan().any()


@pytest.mark.gpu
def test_views_whose_offsets_pass_32_bits():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    variant = variant_for(torch.cuda.get_device_capability())
    q, k, v = torch.randn(1, 140_000, 3, 40, 128, device="cuda", dtype=torch.bfloat16).unbind(2)
    assert q.stride(1) * 139_999 > 2**31
    out, _ = run(q, k, v, variant)
    copied, _ = run(q[:, -96:].contiguous(), k.contiguous(), v.contiguous(), variant)
    assert torch.equal(out[:, -96:], copied)
    assert relative_error(copied[:, :, -1:], exact(q[:, -96:, -1:], k[:, :, -1:], v[:, :, -1:])[0]) < limit(variant)


@pytest.mark.parametrize("case", ["dropped", "one mask for all heads", "means", "padded blocks"])
def test_the_sparse_form_matches_its_twin_and_its_formula(device, variant, case, more):
    if variant in RTX_BUILDS[1:]:
        pytest.skip("the sparse form has one launch shape")
    blocks = (67 if case == "means" else 7) + more // 64  # over one tile of means
    q, k, v = normal(device, 100, 64 * blocks - 9)
    sizes = torch.tensor([64] * (blocks - 1) + [55], dtype=torch.int32, device=device)
    if case == "padded blocks":
        sizes[1], sizes[4] = 16, 1
    place = torch.arange(k.shape[1], device=device)
    block, real = place // 64, place % 64 < sizes[place // 64]
    k, v = (x + torch.randn_like(x[:, :blocks])[:, block] for x in (k, v))
    chosen = torch.rand(1, 2, 2, blocks, device=device) < 4 / blocks
    chosen[0, 0, 1, 2:] |= more > 0  # enough to go round the loader's ring
    chosen[..., 0, [1, -1]], chosen[0, 1, 1] = True, False  # partial blocks, and a row with none
    chosen = chosen[0, 0] if case == "one mask for all heads" else chosen
    means = [x.new_zeros(1, blocks, 2, 128).float().index_add_(1, block[real], x[:, real].float()) for x in (k, v)]
    means = [x / sizes[:, None, None] for x in means]

    def sparse(kernels):
        sums = torch.empty(2, 1, 2, blocks, 128, device=device)
        keys = kernels.prepare(k, v, variant.sparse, seen=real if case == "padded blocks" else None, sums=sums)
        torch.testing.assert_close(sums.transpose(2, 3) / sizes[:, None, None], torch.stack(means))
        keys = kernels.with_means(keys, *means) if case == "means" else keys
        out, count = kernels.attend_blocks(q, keys, 128**-0.5, chosen, sizes)
        assert count == chosen.sum()
        return out

    mask = chosen.repeat_interleave(64, -2)[..., :100, block]
    if case == "means":  # each key that is not chosen becomes its block's mean
        both = (torch.cat((x.float(), mean[:, block]), 1) for x, mean in zip((k, v), means, strict=True))
        expected = exact(q, *both, torch.cat((mask, ~mask), -1))[0]
    else:
        expected = exact(q, k, v, mask & real)[0]
    out = sparse(launch)
    assert relative_error(out, expected) < limit(variant)
    # The kernel scales the probabilities of two blocks together, so in FP8 it rounds them unlike the twin.
    assert relative_error(out, sparse(twin)) < (limit(variant) if variant.fp8 else 0.015)
