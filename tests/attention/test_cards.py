"""What a mode declares follows the card and the call. The cards are faked."""

import pytest
import torch
from torch.nn import functional as F

from shared.attention.api import pay_attention
from shared.attention.backends import cudnn, int8, xformers
from shared.attention.card import capability_of, own_capability
from shared.attention.router import Attention
from shared.errors import UserError
from shared.kernels.target import AttentionShape
from tests.attention.conftest import Subject
from tests.attention.reference import LIMITS, assert_near, reference


@pytest.mark.parametrize(("keys", "falls_back"), [(16, True), (80, True), (784, True), (64, False), (816, False)])
def test_sage3_hands_over_short_calls_in_which_it_would_lose_keys(fake, keys, falls_back):
    subject = fake("sage3")
    assert len(subject.check(*subject.normal(64, keys))) == falls_back


@pytest.mark.parametrize(
    ("capability", "handed_over"),
    [((7, 5), ["bf16"]), ((8, 9), []), ((9, 0), []), ((12, 0), ["fp32", "mask", "bias"])],
)
def test_xformers_takes_only_what_it_has_a_kernel_for_on_the_card(fake, monkeypatch, capability, handed_over):
    subject = fake("xformers")
    monkeypatch.setattr(xformers, "own_capability", lambda device: capability)
    half = subject.normal(16, 16, dtype=torch.float16)
    notices = {
        "fp16": subject.check(*half),
        "causal": subject.check(*half, causal=True),
        "bf16": subject.check(*subject.normal(16, 16)),
        "fp32": subject.check(*subject.normal(16, 16, dtype=torch.float32)),
        "mask": subject.check(*half, mask=torch.arange(16) < 10),
        "bias": subject.check(*half, bias=torch.randn(16, 16).half()),
    }
    assert [call for call, said in notices.items() if said] == handed_over


def test_cudnn_calls_its_operator_as_torch_declares_it(monkeypatch):
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention
    with pytest.raises(UserError, match="no cuDNN attention for the device"):
        pay_attention(*torch.zeros(3, 1, 8, 1, 64), mode="cudnn")

    def on_the_cpu(q, k, v, *arguments, is_causal, scale):
        operator(*(x.to("meta") for x in (q, k, v)), *arguments, is_causal=is_causal, scale=scale)
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale), None

    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_cudnn_attention", on_the_cpu)
    monkeypatch.setattr(cudnn, "can_use_cudnn_attention", lambda parameters: True)
    subject = Subject("cudnn", "cpu")
    assert not subject.check(*subject.normal(20, 30, key_heads=1), scale=0.2)
    assert not subject.check(*subject.normal(20, 20), causal=True)
    assert "a single key" in subject.check(*subject.normal(20, 1))[0]


def test_a_launch_shape_reaches_int8_and_no_other_mode(spy):
    shape, calls = AttentionShape(64, 64, 4, 2), spy(int8, "kernels_for")
    q, k, v = Subject("int8", "cpu").normal(16, 16)
    Attention("int8", shape=shape).prepare(k, v)
    assert_near(Attention("sdpa", shape=shape).prepare(k, v)(q, 0), reference(q, k, v)[0], LIMITS[q.dtype])
    assert calls == [(q.device, shape)]


def test_a_hopper_card_stands_in_for_an_rtx_30_only_to_our_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    card = torch.device("cuda:0")
    assert (own_capability(card), capability_of(card), capability_of(torch.device("cpu"))) == ((9, 0), (8, 6), None)
