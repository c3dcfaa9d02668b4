"""The contract, written out in float64."""

from math import inf

import torch

# Relative L2 error on normal inputs. E4M3 keeps 4 significant bits (2.7 % a value, for P and for V), INT8 adds about
# 1 % for Q and K, and E2M1 keeps 2 bits in all four. A 16-bit kernel rounds P, the bias and the output.
LOW_BIT_LIMITS = {8: 0.06, 4: 0.3}
LIMITS = {torch.bfloat16: 8e-3, torch.float16: 1.5e-3, torch.float32: 2e-5, torch.float64: 1e-12}


def reference(q, k, v, mask=None, bias=None, causal=False, window=None, q_lens=None, k_lens=None, scale=None):
    batch, queries, heads, width = q.shape
    q, k, v = (x.double().transpose(1, 2).repeat_interleave(heads // x.shape[2], 1) for x in (q, k, v))
    i, j = torch.arange(queries, device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    sees = torch.ones(batch, heads, queries, len(j), dtype=torch.bool, device=q.device)
    left, right = window or (None, None)
    for limit in (
        mask,
        j <= i if causal else None,
        None if left is None else j >= i - left,
        None if right is None else j <= i + right,
        None if q_lens is None else i < torch.as_tensor(q_lens).to(q.device).view(-1, 1, 1, 1),
        None if k_lens is None else j < torch.as_tensor(k_lens).to(q.device).view(-1, 1, 1, 1),
    ):
        if limit is not None:
            sees &= limit
    logits = q @ k.mT * (width**-0.5 if scale is None else scale) + (0 if bias is None else bias.double())
    logits = logits.where(sees, -inf)
    weights = logits.softmax(-1).where((logits > -inf).any(-1, keepdim=True), 0)
    return (weights @ v).transpose(1, 2), logits.logsumexp(-1)


def assert_near(actual, expected, limit):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= limit * expected.double().norm()
    assert not actual[(expected == 0).all(-1)].any()
