import pytest
import torch

from reelwright import pay_attention
from shared.attention.modes import REFUSED, SPARSE
from shared.attention.sparse.method import load_method
from shared.attention.sparse.radial import radial_mask
from shared.attention.sparse.sparsity import Sparsity, slots
from shared.errors import UserError
from shared.kernels.int8_attention import twin
from tests.measures import relative_error
from tests.sparse import formulas

CPU, DENSITY = torch.device("cpu"), 0.3
FOR_WAN = [mode for mode in SPARSE if mode not in REFUSED]  # tests/h3 has the others


def inputs(grid):
    """Q, K, V and a gate. Neighbours are alike, so that blocks differ in their means."""
    coarse = torch.randn(1, 4 * 2 * 64, *(-(-side // 3) for side in grid))
    smooth = torch.nn.functional.interpolate(coarse, grid).view(4, 1, 2, 64, -1).permute(0, 1, 4, 2, 3)
    return (0.7 * smooth + 0.7 * torch.randn(smooth.shape)).contiguous()


def attended(method, tensors, chunk=None):
    q, k, v, gate = tensors if method.order is None else tensors[:, :, method.order]
    attend, chunk, outs = method.prepare(k, v), chunk or q.shape[1], []
    for start in range(0, q.shape[1], chunk):
        rows = slice(start, start + chunk)
        outs.append(attend(q[:, rows], start, *[gate[:, rows]] * (method.sparsity.mode == "vsa")))
    return torch.cat(outs, 1) if method.places is None else torch.cat(outs, 1)[:, method.places]


@pytest.mark.parametrize("grid", [(7, 9, 13), (8, 8, 12), (1, 1, 1), (3, 3, 5)])
@pytest.mark.parametrize("mode", FOR_WAN)
def test_a_method_follows_its_formula_whole_and_in_chunks(mode, grid):
    tensors, method = inputs(grid), load_method(Sparsity(mode, DENSITY), grid, CPU)
    q, k, v, gate = tensors[:, 0].transpose(1, 2).double()
    expected, chosen = getattr(formulas, mode)(q, k, v, grid, DENSITY, *[gate] * (mode == "vsa"))
    out = attended(method, tensors)
    assert relative_error(out[0].transpose(0, 1), expected) < 0.045
    assert method.tally.tolist() == [chosen.sum(), chosen.numel()]
    assert relative_error(attended(method, tensors, 128), out) < 1e-3
    assert slots(mode, grid) == len(q[0] if method.order is None else method.order)
    if grid[0] > 3:  # the tolerance tells this method from dense attention
        assert relative_error(formulas.masked(q, k, v, torch.tensor(True)), expected) > 0.1


@pytest.mark.parametrize(("decay", "percent"), [(0.2, 36.93), (1, 46.83)])
def test_radial_meets_the_reference_implementations_densities(decay, percent):
    assert round(100 * radial_mask(21, 1536, decay).double().mean().item(), 2) == percent


@pytest.mark.parametrize(("frames", "tokens"), [(6, 960), (12, 257), (20, 7)])
def test_radial_takes_frames_that_are_not_whole_tiles(frames, tokens):
    mask = radial_mask(frames, tokens, 0.2)
    assert mask.equal(formulas.radial_tiles(frames, tokens, 0.2))
    assert mask.diagonal().all() and mask[:, 0].all()


def test_what_pads_a_cube_has_no_effect():
    method = load_method(Sparsity("vsa", DENSITY), (5, 6, 7), CPU)
    q, k, v, gate = padded = inputs((5, 6, 7))[:, :, method.order]
    expected = method.prepare(k, v)(q, 0, gate)[:, method.real]
    padded[:, :, ~method.real] = 1e4
    assert method.prepare(k, v)(q, 0, gate)[:, method.real].equal(expected)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"mask": torch.arange(200) < 90}, {"k_lens": [9, 70]}])
@pytest.mark.parametrize("mode", SPARSE)
def test_a_call_without_a_grid_is_dense_and_says_so(mode, options):
    (q, k, v), told = torch.randn(3, 2, 200, 2, 64), []
    out = pay_attention(q, k, v, mode=mode, on_fallback=told.append, **options)
    assert relative_error(out, pay_attention(q, k, v, **options)) < 1e-5
    assert told == [f'Attention "{mode}" cannot take a call without a token grid, so "sdpa" ran.']


@pytest.mark.parametrize("mode", [mode for mode in REFUSED if mode not in SPARSE])
def test_a_mode_that_is_not_offered_says_why(mode):
    with pytest.raises(UserError, match=REFUSED[mode]):
        pay_attention(*torch.randn(3, 1, 4, 1, 8), mode=mode)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", FOR_WAN)
def test_a_method_on_the_card_matches_its_twin(mode):
    grid = 7, 18, 26
    method = load_method(Sparsity(mode, DENSITY), grid, torch.device("cuda"))
    tensors = inputs(grid).repeat(1, 1, 1, 1, 2).to("cuda", torch.bfloat16)
    out, method.kernels = attended(method, tensors, 1024), twin
    assert relative_error(out, attended(method, tensors, 1024)) < 0.045  # each rounds to FP8 in its own way
