"""Every mode against the float64 reference. On a card the shapes are few, because each new one is compiled for."""

import weakref
from math import inf, nan

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from shared.attention import pieces
from shared.attention.api import pay_attention, pay_attention_packed
from shared.attention.router import Attention
from tests.attention.reference import LIMITS, assert_near, reference

WINDOWS = [(0, 0), (5, 3), (None, 2), (70, None), (500, 500)]


def explore(subject, strategy, check, on_cpu, on_card):
    card = subject.device == "cuda"
    phases = [Phase.generate] if card else [Phase.generate, Phase.shrink]

    @settings(max_examples=on_card if card else on_cpu, phases=phases, suppress_health_check=list(HealthCheck))
    @given(strategy, st.integers(0, 2**16))
    def run(case, seed):
        torch.manual_seed(seed)
        check(**case)

    run()


def rarely(strategy):
    """Most arguments send most backends to sdpa, so each is left out of most calls."""
    return st.sampled_from([False, False, True]).flatmap(lambda present: strategy if present else st.none())


@st.composite
def calls(draw, card):
    sizes = st.sampled_from([128, 77] if card else [128, 64, 1, 9, 77, 200])
    batch, queries, keys = draw(st.sampled_from([2] if card else [2, 1, 3])), draw(sizes), draw(sizes)
    full = batch, 2, queries, keys

    def lengths(tokens):
        return rarely(st.lists(st.sampled_from([tokens, min(64, tokens), 0]), min_size=batch, max_size=batch))

    shapes = rarely(st.tuples(*(st.sampled_from([size, 1]) for size in full)) | st.sampled_from([full[2:], full[3:]]))
    return {
        "shape": {
            "queries": queries,
            "keys": keys,
            "batch": batch,
            "key_heads": draw(st.sampled_from([2, 1])),
            "width": 128 if card else draw(st.sampled_from([128, 64, 128, 80, 20])),
            "dtype": torch.bfloat16 if card else draw(st.sampled_from([torch.bfloat16, torch.float16, *LIMITS])),
        },
        "shared_keys": draw(rarely(st.just(True))),
        "mask": draw(shapes),
        "bias": draw(shapes),
        "return_lse": bool(draw(rarely(st.just(True)))),
        "causal": bool(draw(rarely(st.just(True)))),
        "window": draw(rarely(st.sampled_from(WINDOWS))),
        "q_lens": draw(lengths(queries)),
        "k_lens": draw(lengths(keys)),
        "scale": draw(rarely(st.sampled_from([0.03, 0.11, -0.05, 0]))),
    }


def poisoned(x, lengths):
    x = x.clone()
    for row, length in zip(x, [max(lengths)] if lengths and len(x) == 1 else lengths or [], strict=False):
        row[length:] = nan
    return x


def check_call(subject, shape, shared_keys=False, mask=None, bias=None, return_lse=False, **arguments):
    q, k, v = subject.normal(**shape)
    k, v = (k[:1], v[:1]) if shared_keys else (k, v)
    if mask:
        arguments["mask"] = (torch.rand(mask) < 0.7).to(q.device)
    if bias:
        arguments["bias"] = torch.randn(bias).masked_fill(torch.rand(bias) < 0.1, -inf).to(q.device)
    expected, expected_lse = reference(q, k, v, **arguments)
    inputs = [poisoned(x, arguments.get(name)) for x, name in ((q, "q_lens"), (k, "k_lens"), (v, "k_lens"))]
    inputs += [arguments[name] for name in ("mask", "bias") if arguments.get(name) is not None]
    before, notices = [x.clone() for x in inputs], []
    result = pay_attention(
        *inputs[:3], mode=subject.mode, return_lse=return_lse, on_fallback=notices.append, **arguments
    )
    out, lse = result if return_lse else (result, None)
    assert out.dtype == q.dtype and out.is_contiguous()
    assert_near(out, expected, subject.limit(q.dtype))
    if return_lse:
        torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2 * subject.limit(q.dtype))
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    assert len(notices) == len(set(notices)) and not (notices and subject.mode == "sdpa")


@pytest.mark.slow
def test_any_combination_of_arguments(subject, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_BANDED_ROWS", 48)
    monkeypatch.setattr(pieces, "MASK_ELEMENTS", 1)
    explore(subject, calls(subject.device == "cuda"), lambda **case: check_call(subject, **case), 80, 20)


def test_float64_keeps_its_precision_beside_a_narrower_bias():
    q, k, v = torch.randn(3, 1, 9, 2, 8, dtype=torch.float64)
    bias = torch.randn(9, 9)
    assert_near(pay_attention(q, k, v, bias=bias), reference(q, k, v, bias=bias)[0], LIMITS[torch.float64])


ALONE = {
    "nothing": {},
    "scale": {"scale": 0.03},
    "mask": {"mask": (2, 2, 128, 128)},
    "key-mask": {"mask": (2, 1, 1, 128), "return_lse": True},
    "bias": {"bias": (2, 128, 128), "return_lse": True},
    "causal": {"causal": True},
    "window": {"window": (9, 4), "return_lse": True},
    "lengths": {"k_lens": [128, 64]},
    "no-keys": {"k_lens": [0, 128], "return_lse": True},
    "lse": {"return_lse": True},
    "shared": {"shared_keys": True},
}


@pytest.mark.parametrize("name", ALONE)
def test_each_argument_alone_with_and_without_grouped_heads(subject, name):
    for key_heads in (2, 1):
        check_call(subject, {"queries": 128, "keys": 128, "batch": 2, "key_heads": key_heads}, **ALONE[name])


def test_packed_sequences(subject):
    def check(sizes, causal, window, scale):
        ends = torch.tensor([(0, 0), *sizes]).cumsum(0).int().to(subject.device)
        (q_end, k_end), spans = ends[-1].tolist(), list(zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True))
        q, k, v = subject.normal(q_end + 3, k_end + 3)
        q[:, q_end:] = k[:, k_end:] = v[:, k_end:] = nan
        arguments = {"causal": causal, "window": window, "scale": scale}
        out = pay_attention_packed(q[0], k[0], v[0], ends[:, 0], ends[:, 1].tolist(), mode=subject.mode, **arguments)
        parts = [reference(q[:, a:c], k[:, b:d], v[:, b:d], **arguments)[0] for (a, b), (c, d) in spans]
        assert_near(out, torch.cat([*parts, torch.zeros_like(q[:, :3])], 1)[0], subject.limit())

    size = st.sampled_from([128, 77, 0])
    cases = {
        "sizes": st.lists(st.tuples(size, size), min_size=1, max_size=3),
        "causal": st.booleans(),
        "window": rarely(st.sampled_from(WINDOWS)),
        "scale": rarely(st.just(0.03)),
    }
    explore(subject, st.fixed_dictionaries(cases), check, 15, 5)


def test_a_plain_call_runs_on_the_chosen_backend_chunk_by_chunk(subject):
    q, k, v = subject.normal(128, 128)
    attention = Attention(subject.mode, pytest.fail)
    attend = attention.prepare(k, v)
    out = torch.cat([attend(q[:, start : start + 64], start) for start in (0, 64)], 1)
    assert_near(out, reference(q, k, v)[0], subject.limit())
    assert attention.ran == {subject.backend.name}


def test_k_and_v_are_freed_by_a_backend_that_has_its_own_form(subject):
    q, k, v = subject.normal(128, 128)
    expected, storages = reference(q, k, v)[0], [weakref.ref(x.untyped_storage()) for x in (k, v)]
    attend = Attention(subject.mode).prepare(k, v)
    del k, v
    kept = {"int8": "", "sage": "", "sage3": "", "textbook": "", "sage2": "k", "kitchen": "k"}.get(subject.mode, "kv")
    assert [storage() is not None for storage in storages] == ["k" in kept, "v" in kept]
    assert_near(attend(q, 0), expected, subject.limit())


def test_dropout_drops_weights_and_rescales_the_rest(subject):
    q, k, _ = subject.normal(128, 128)
    v = torch.eye(128).to(q)[None, :, None].repeat(1, 1, 2, 1)  # so the output is the weights
    weights, out = reference(q, k, v)[0], pay_attention(q, k, v, mode=subject.mode, dropout=0.25)
    assert 0.22 < (out == 0).float().mean() < 0.28
    assert_near(out, weights * (out != 0) / 0.75, LIMITS[q.dtype])


def test_gradients_come_from_sdpa(subject):
    inputs, notices = [x.requires_grad_() for x in subject.normal(128, 128, dtype=torch.float32)], []
    arguments = {"window": (20, 5), "k_lens": [112]}
    out = pay_attention(*inputs, mode=subject.mode, on_fallback=notices.append, **arguments)
    wanted = torch.autograd.grad(reference(*inputs, **arguments)[0].square().sum(), inputs)
    for actual, expected in zip(torch.autograd.grad(out.square().sum(), inputs), wanted, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert len(notices) == (subject.backend.name != "sdpa")
