"""Stand-ins for the optional packages: each copies the real one's signature, its limits and its faults."""

from math import inf
from types import ModuleType

import torch
from torch.nn import functional as F

HALVES = torch.float16, torch.bfloat16
FP8 = torch.float8_e4m3fn


def _logits(q, k, scale):
    assert len(q) == len(k) and q.numel() and k.numel() and q.stride(-1) == k.stride(-1) == 1
    assert not (torch.is_grad_enabled() and q.requires_grad)
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    return torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * (q.shape[3] ** -0.5 if scale is None else scale)


def _mix(weights, v):
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.float().repeat_interleave(weights.shape[1] // v.shape[2], 2))


def _int8(x, axes=(1, 3)):
    step = x.float().abs().amax(axes, keepdim=True) / 127 + 1e-7
    return (x / step).round() * step


def _flash(q, k, v, scale, causal, left, right, dropout=0.0):
    """Causal calls and windows are aligned to the bottom right."""
    assert q.dtype in HALVES and q.shape[3] <= 256 and (scale is None or scale > 0)
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    logits = _logits(q, k, scale).where((ahead >= -left) & (ahead <= (0 if causal else right)), -inf)
    return _mix(F.dropout(logits.softmax(-1).nan_to_num(), dropout), v).to(q.dtype), logits.logsumexp(-1)


def _sides(window):
    return [inf if side < 0 else side for side in window]


def flash_2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), return_attn_probs=False):
    out, lse = _flash(q, k, v, softmax_scale, causal, *_sides(window_size), dropout_p)
    return (out, lse, None) if return_attn_probs else out


def flash_3_tuple(q, k, v, softmax_scale=None, causal=False, qv=None, window_size=(-1, -1)):
    return _flash(q, k, v, softmax_scale, causal, *_sides(window_size))


def flash_3_tensor(q, k, v, softmax_scale=None, causal=False, qv=None, window_size=(-1, -1)):
    return _flash(q, k, v, softmax_scale, causal, *_sides(window_size))[0]


def flash_3(q, k, v, softmax_scale=None, causal=False, qv=None, window_size=(-1, -1), return_attn_probs=False):
    out, lse = _flash(q, k, v, softmax_scale, causal, *_sides(window_size))
    return (out, lse) if return_attn_probs else out


def flash_4(q, k, v, qv=None, softmax_scale=None, causal=False, window_size=(None, None), return_lse=False):
    assert q.shape[3] <= 128 or q.shape[3] == 256
    out, lse = _flash(q, k, v, softmax_scale, causal, *(inf if side is None else side for side in window_size))
    return out, lse if return_lse else None


class LowerTriangularMask:
    pass


def xformers(query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None, output_dtype=None):
    assert query.shape[2] == key.shape[2] and query.shape[3] % 8 == 0
    logits = _logits(query, key, scale)
    if isinstance(attn_bias, LowerTriangularMask):
        logits = logits.where(torch.ones(logits.shape[2:]).tril().bool(), -inf)
    elif attn_bias is not None:
        assert attn_bias.shape == logits.shape and attn_bias.dtype == query.dtype
        assert not any(stride % 8 for stride in attn_bias.stride()[:3])
        logits += attn_bias
    return _mix(F.dropout(logits.softmax(-1), p), value).to(query.dtype)


def sage_1(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs):
    """Changes K, attends to its own padding, and sums each 64 keys in fp16."""
    assert tensor_layout == "NHD" and not is_causal and q.shape[3] in (64, 96, 128) and q.dtype == k.dtype == v.dtype
    if smooth_k:
        k -= k.mean(1, keepdim=True)
    k, v = (F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 64)) for x in (k, v.half()))
    logits = _logits(_int8(q), _int8(k), sm_scale)
    p = (logits - logits.amax(-1, keepdim=True)).exp()
    total = sum(_mix(*tile).half().float() for tile in zip(p.split(64, 3), v.split(64, 1), strict=True))
    return (total / p.sum(-1).mT[..., None]).to(q.dtype)


def sage_2(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    """Divides each channel of V by its peak, even if that is zero."""
    assert tensor_layout == "NHD" and not is_causal and q.dtype in HALVES and q.shape[3] <= 128
    logits = _logits(_int8(q, 3), _int8(k - k.mean(1, keepdim=True)), sm_scale)
    p = (logits - logits.amax(-1, keepdim=True)).exp() * 448
    step = v.float().abs().amax(1, keepdim=True) / 448
    return (_mix(p.to(FP8).float(), (v / step).to(FP8).float() * step) / p.sum(-1).mT[..., None]).to(q.dtype)


def sage_3(q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **kwargs):
    """Changes K, has one scale, holds nothing above 6 x 448, and masks by position after it reorders the keys."""
    assert q.dtype in HALVES and q.shape[1] == k.shape[1] and q.shape[3] in (64, 128)
    k -= k.mean(2, keepdim=True)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v.clamp(-2688, 2688)))
    keys, padding = k.shape[1], -k.shape[1] % 32
    order = torch.arange(keys + padding).view(-1, 4, 4, 2).transpose(1, 2).flatten()[:keys]
    k, v = (F.pad(x, (0, 0, 0, 0, 0, padding))[:, order] for x in (k, v))
    return _mix(_logits(_int8(q), _int8(k), None).softmax(-1), v).to(q.dtype).transpose(1, 2)


def kitchen(q, k, v, *, scale=None, attn_mask=None):
    """Masked keys count towards the scales, and a row that sees no key is NaN."""
    assert q.shape[3] <= 256
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    logits = _logits(_int8(q), _int8(k.float() - k[:, :1]), scale)
    logits = logits if attn_mask is None else logits.where(attn_mask, -inf)
    return _mix(logits.softmax(-1), _int8(v, 1)).to(q.dtype).transpose(1, 2)


# The name of each fake: its mode, and what its modules hold.
FAKES = {
    "flash2": ("flash", {"flash_attn": {"flash_attn_func": flash_2}}),
    "flash3": ("flash", {"flash_attn_3": {}, "flash_attn_3.flash_attn_interface": {"flash_attn_func": flash_3}}),
    "flash3-tuple": ("flash", {"flash_attn_interface": {"flash_attn_func": flash_3_tuple}}),
    "flash3-tensor": ("flash", {"flash_attn_interface": {"flash_attn_func": flash_3_tensor}}),
    "flash4": ("flash", {"flash_attn": {}, "flash_attn.cute": {"flash_attn_func": flash_4}}),
    "xformers": (
        "xformers",
        {
            "xformers": {},
            "xformers.ops": {"memory_efficient_attention": xformers, "LowerTriangularMask": LowerTriangularMask},
        },
    ),
    "sage": ("sage", {"sageattention": {"sageattn": sage_1}}),
    "sage2": ("sage2", {"sageattention": {"sageattn": sage_2, "sageattn_qk_int8_pv_fp8_cuda": sage_2}}),
    "sage3": ("sage3", {"sageattn3": {"sageattn3_blackwell": sage_3}}),
    "kitchen": (
        "kitchen",
        {
            "comfy_kitchen": {},
            "comfy_kitchen.sage_attention": {"int8_attention": kitchen, "is_available": lambda device=None: True},
        },
    ),
}


def modules_of(fake):
    modules = {name: ModuleType(name) for name in FAKES[fake][1]}
    for name, contents in FAKES[fake][1].items():
        vars(modules[name]).update(contents)
    return modules
