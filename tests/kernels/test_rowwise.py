import pytest
import torch

from shared.kernels.fused import FusedKernels
from shared.kernels.plain import FP8, Context, Encoding, Kernels
from shared.kernels.target import RTX_30
from tests.measures import relative_error

# Rounding may fall either way where the two differ in the last bit of fp32.
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-4, torch.bfloat16: 2e-3, FP8: 5e-3, torch.int8: 2e-3}


@pytest.fixture(params=LIMITS, ids=str)
def dtype(request, device):
    if device == "cpu" and request.param in (torch.bfloat16, FP8):
        pytest.skip("the interpreter rounds this type differently")
    return request.param


@pytest.fixture
def fused(device):
    return FusedKernels(capability=RTX_30 if device == "cpu" else None)


@pytest.mark.parametrize(("width", "timesteps"), [(96, 3), (5120, 1)])
def test_norm_adds_the_branch_and_matches_its_twin(fused, device, dtype, width, timesteps):
    x, branch = torch.randn(7, width, device=device) * 3 + 5, torch.randn(7, width, device=device).half()
    weight, bias, gate = torch.randn(3, timesteps, width, device=device)
    groups = torch.randint(timesteps, (7,), device=device) if timesteps > 1 else None
    ours, theirs = x.clone(), x.clone()
    rows = fused.norm(ours, weight, bias, groups, Encoding(dtype), branch, gate)
    assert (
        relative_error(
            rows.float(), Kernels().norm(theirs, weight, bias, groups, Encoding(dtype), branch, gate).float()
        )
        < LIMITS[dtype]
    )
    fused.add(ours, branch, gate, groups)
    Kernels().add(theirs, branch, gate, groups)
    assert relative_error(ours, theirs) < 1e-6 < relative_error(ours, x)


@pytest.mark.parametrize("operation", ["gelu", "quantise"])
def test_activations_match_their_twins_on_zero_and_huge_rows_too(fused, device, dtype, operation):
    x = torch.randn(5, 13824, device=device) * torch.tensor([1, 0, 1e-8, 1e4, 3], device=device)[:, None]
    ours, theirs = (getattr(kernels, operation)(x, Encoding(dtype)).float() for kernels in (fused, Kernels()))
    assert not ours[1].any()
    for row in (0, 3, 4):
        assert relative_error(ours[row], theirs[row]) < LIMITS[dtype]
    assert ours.isfinite().all()


def test_quantising_does_not_hide_a_nan(fused, device, dtype):
    x = torch.randn(2, 256, device=device)
    x[1, 5] = torch.nan
    assert fused.quantise(x, Encoding(dtype)).float().isnan().any(1).tolist() == [False, True]


@pytest.mark.parametrize(("heads", "width"), [(40, 128), (3, 24)])
def test_rms_and_rope_match_their_twin(fused, device, heads, width):
    x, weight = torch.randn(5, heads * width, device=device), torch.randn(heads * width, device=device)
    angles = torch.randn(5, width // 2, device=device)
    for rope in (None, torch.stack((angles.cos(), angles.sin()), -1)):
        assert (
            relative_error(fused.rms_rope(x.clone(), weight, rope), Kernels().rms_rope(x.clone(), weight, rope)) < 1e-5
        )


@pytest.mark.parametrize(
    ("count", "norm", "keep"), [(1, True, False), (2, True, True), (4, True, True), (3, False, True)]
)
def test_a_sum_with_its_norm_matches_its_twin(fused, device, count, norm, keep):
    ours, (bias, weight) = torch.randn(count, 5, 7, 96, device=device), torch.randn(2, 96, device=device)
    ours[:, 0, 0] = -bias * (count == 1)
    theirs, rest = ours.clone(), (bias, weight if norm else None, keep)
    assert relative_error(fused.sum_rms_silu(list(ours), *rest), Kernels().sum_rms_silu(list(theirs), *rest)) < 1e-5
    if keep:
        assert relative_error(ours[[0, -1]], theirs[[0, -1]]) < 1e-5


@pytest.mark.parametrize(("width", "sizes"), [(128, [(70, 443)]), (24, [(1, 512), (33, 1)])])
def test_attention_to_contexts_matches_its_twin_which_repeats_the_last_row(fused, device, dtype, width, sizes):
    compute = dtype if dtype.itemsize > 1 else torch.float16
    q, weight = torch.randn(131, 2 * width, device=device).to(compute) * 5, torch.rand(2 * width, device=device) + 1
    contexts = [Context(*torch.randn(2, rows, 2, width, device=device).to(compute), repeats) for rows, repeats in sizes]
    before, exact = q.clone(), [Context(k.float(), v.float(), repeats) for k, v, repeats in contexts]
    expected = Kernels().attend_contexts(q.float(), weight, exact, Encoding(torch.float32)).data
    rows = fused.attend_contexts(q, weight, contexts, Encoding(dtype))
    assert rows.data.dtype == dtype
    assert relative_error(rows.float(), expected) < {FP8: 0.035, torch.int8: 0.015}.get(dtype, 5 * LIMITS[dtype])
    assert torch.equal(q, before)


@pytest.mark.parametrize(("width", "group"), [(5120, 256), (1536, 256), (192, 64), (48, 16), (20, 4)])
def test_rotated_rows_match_their_twins(fused, device, width, group):
    x, table = torch.randn(5, width, device=device), torch.randn(1, width, device=device)
    x[:, 3] *= 30
    encoding = Encoding(torch.int8, group)

    def results(kernels):
        return kernels.quantise(x, encoding), kernels.gelu(x, encoding), kernels.norm(x, table, table, None, encoding)

    for ours, theirs in zip(results(fused), results(Kernels()), strict=True):
        assert ours.encoding == encoding
        assert relative_error(ours.scaled(), theirs.scaled()) < LIMITS[torch.int8]


def test_an_rms_norm_and_a_swiglu_match_their_twins_on_rows_of_millions(fused, device, dtype):
    sizes = torch.tensor([1, 1e-3, 96_000, 4e6], device=device)[:, None]
    x, branch = torch.randn(2, 4, 768, device=device) * sizes
    weight, bias, gate = torch.randn(3, 3, 768, device=device)
    groups = torch.tensor([2, 0, 1, 2], device=device)
    encoding = Encoding(dtype, 256 if dtype == torch.int8 else 1)

    def results(kernels):
        normed = kernels.norm(x.clone(), weight, bias, groups, encoding, branch, gate, rms_epsilon=1e-5)
        return *normed.float(), *kernels.swiglu(x[:3] / 1e3, weight, encoding).float()[[0, 2]]

    for ours, theirs in zip(results(fused), results(Kernels()), strict=True):
        assert relative_error(ours, theirs) < 2 * LIMITS[dtype]


@pytest.mark.parametrize(("heads", "width", "pairs"), [(56, 128, 48), (3, 96, 48)])
def test_the_norm_and_rope_of_each_head_match_their_twin(fused, device, heads, width, pairs):
    x, weight = torch.randn(5, heads * width, device=device), torch.randn(width, device=device)
    angles = torch.randn(5, pairs, device=device)
    rest = weight, torch.stack((angles.cos(), angles.sin()), -1), 1e-5
    assert relative_error(fused.head_rms_rope(x.clone(), *rest), Kernels().head_rms_rope(x.clone(), *rest)) < 1e-5


@pytest.mark.parametrize(("frames", "width", "unit"), [(4, 128, True), (2, 96, False)])
def test_the_silu_of_each_head_matches_its_twin(fused, device, frames, width, unit):
    x, taps = torch.randn(frames, 19, 2, width, device=device), torch.randn(5, 2, width, device=device)
    for rest in ((), (taps, torch.rand(frames, 19, 2, device=device))):
        assert relative_error(fused.silu_heads(x, unit, *rest), Kernels().silu_heads(x, unit, *rest)) < 1e-5


def test_the_gated_norm_of_each_head_matches_its_twin(fused, device, dtype):
    x, gate = torch.randn(2, 3, 768, device=device)
    rest = torch.randn(128, device=device), gate, Encoding(dtype, 256 if dtype == torch.int8 else 1)
    ours, theirs = (kernels.gated_head_rms(x, *rest).float() for kernels in (fused, Kernels()))
    assert relative_error(ours, theirs) < 2 * LIMITS[dtype]
