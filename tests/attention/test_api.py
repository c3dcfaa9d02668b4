from math import nan
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import reelwright
from shared.attention.api import pay_attention, pay_attention_packed
from shared.attention.backends import sdpa
from shared.attention.router import Attention
from shared.errors import UserError
from tests.attention.conftest import Subject
from tests.attention.reference import assert_near, reference

X = torch.zeros(2, 5, 4, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": X[0]}, r"q must be a tensor of \(batch, tokens, heads, width\)"),
        ({"v": None}, "v must be a tensor"),
        ({"v": X[:, :3]}, "k and v must have one shape"),
        ({"q": X[..., :4]}, "one width"),
        ({"q": X[:, :, :3]}, "must divide"),
        ({"q": X[:1]}, "q's batch of 1"),
        ({"q": X.half()}, "share a float type"),
        ({"q": X.to("meta")}, "one device"),
        ({"mask": torch.ones(5, 5)}, "Pass numbers to add as bias"),
        ({"bias": torch.ones(5, 5).bool()}, "Pass booleans as mask"),
        ({"mask": torch.ones(2, 5).bool()}, r"must broadcast .* \[2, 4, 5, 5\]"),
        ({"window": (-1, 0)}, "None for no limit"),
        ({"window": 3}, r"window must be \(left, right\)"),
        ({"k_lens": [5, 6]}, "2 lengths from 0 to 5"),
        ({"q_lens": [5]}, "2 lengths from 0 to 5"),
        ({"q_lens": torch.tensor([1.0, 2.0])}, "whole numbers"),
        ({"scale": nan}, "scale must be a finite"),
        ({"dropout": 1}, "below 1"),
        ({"mode": "quick"}, '"quick" is unknown. Choose one of: auto, sdpa'),
        ({"mode": "sage"}, "not installed. Run .* -m pip install sageattention"),
    ],
)
def test_a_bad_argument_is_named(fake, change, message):
    with pytest.raises(UserError, match=message):
        reelwright.pay_attention(**{"q": X, "k": X, "v": X} | change)


@pytest.mark.parametrize("offsets", [[], [1, 3, 5], [0, 4, 3], [0, 3, 6], [0, 5]])
def test_bad_offsets_are_named(offsets):
    with pytest.raises(UserError, match="cu_seqlens_q"):
        reelwright.pay_attention_packed(X[0], X[0], X[0], offsets, [0, 2, 5])


def test_empty_tensors_give_zeros():
    assert torch.equal(pay_attention(X + 1, X[:, :0], X[:, :0]), X)
    assert pay_attention(X[:, :0], X, X, causal=True).shape == (2, 0, 4, 8)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.sizes.append(result.numel())
        return result


def test_lengths_packing_and_windows_build_nothing_of_tokens_by_tokens():
    x = torch.randn(2, 4096, 1, 8)
    with Allocations() as made:
        pay_attention(x, x, x, q_lens=[4000, 7], k_lens=[3000, 4096], causal=True)
        pay_attention_packed(x[0], x[0], x[0], [0, 96, 4096], [0, 1000, 4096])
        assert max(made.sizes) <= x.numel()
        pay_attention(x, x, x, window=(8, 8))
    assert max(made.sizes) < 4096**2 / 10


def test_sdpa_prepares_without_copying():
    with Allocations() as made:
        Attention("sdpa").prepare(X, X)
    assert made.sizes == []


@pytest.mark.parametrize("mode", ["sdpa", "int8"])
def test_groups_of_several_heads_meet_their_own_keys_and_masks(mode):
    q, k, v = torch.randn(2, 40, 6, 64), *torch.randn(2, 2, 50, 2, 64)
    assert not Subject(mode, "cpu").check(q, k, v, mask=torch.rand(6, 1, 50) < 0.3)


def test_a_bias_beyond_16_bits_keeps_its_meaning():
    subject = Subject("sdpa", "cpu")
    subject.check(*subject.normal(9, 9, dtype=torch.float16), bias=torch.randn(9, 9) - 1e5)


@pytest.mark.parametrize("arguments", [{"causal": True}, {"window": (2, 0), "bias": torch.ones(9).cumsum(0)}])
def test_the_lse_has_a_gradient(arguments, monkeypatch):
    monkeypatch.setattr(sdpa, "_LOGITS_AT_ONCE", 72)
    inputs = [x.requires_grad_() for x in Subject("sdpa", "cpu").normal(9, 9, dtype=torch.float64)]
    ours, theirs = pay_attention(*inputs, return_lse=True, **arguments), reference(*inputs, **arguments)
    assert_near(ours[0], theirs[0], 1e-12)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum() + lse.sum(), inputs) for out, lse in (ours, theirs)))


@pytest.mark.parametrize(
    ("chip", "width", "wrong"),
    [("gfx1100", 512, True), ("gfx1151", 512, True), ("gfx1100", 128, False), ("gfx942", 512, False)],
)
def test_wide_masked_heads_avoid_the_fused_kernels_of_two_amd_chips(monkeypatch, chip, width, wrong):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=chip))
    assert sdpa.fused_masks_are_wrong(SimpleNamespace(is_cuda=True, shape=(1, 1, 1, width), device=0)) == wrong


def test_flash_says_which_it_is_and_prefers_the_newest(fake):
    assert Subject("flash", "cpu").backend.name == "flash (torch)"
    for version in "234":
        assert fake(f"flash{version}").backend.name == f"flash (flash-attn {version})"


def test_flash_4_gets_no_width_that_one_of_its_cards_refuses(fake):
    subject = fake("flash4")
    assert [len(subject.check(*subject.normal(9, 9, width=width))) for width in (128, 160, 256)] == [0, 1, 0]


def test_flash_3_gives_one_result_whether_it_returns_a_tensor_or_a_tuple(fake):
    inputs = Subject("flash", "cpu").normal(9, 9, batch=2)
    results = [pay_attention(*inputs, mode=fake(name).mode) for name in ("flash3-tensor", "flash3-tuple")]
    assert torch.equal(*results) and results[0].shape == inputs[0].shape


@pytest.mark.parametrize(("installed", "chosen"), [("sage", "sage2"), ("sage2", "sage")])
def test_the_other_sageattention_is_pointed_out(fake, installed, chosen):
    fake(installed)
    with pytest.raises(UserError, match=f'which is mode "{installed}"'):
        pay_attention(X, X, X, mode=chosen)


def test_a_fallback_is_told_once_however_many_sequences_need_it(fake):
    x, notices = torch.randn(30, 2, 64).bfloat16(), []
    pay_attention_packed(
        x, x, x, *[[0, 9, 20, 30]] * 2, mode=fake("sage2").mode, causal=True, on_fallback=notices.append
    )
    assert notices == ['Attention "sage2" cannot take a causal call, so "sdpa" ran.']
