import math
from itertools import pairwise
from math import log

import pytest
import torch
from safetensors.torch import load_file

from shared.errors import UserError
from shared.sampling.levels import noise_levels, rcm_levels
from shared.sampling.solver import Solver
from tests.measures import DATA

CASES = [(50, 5), (40, 3), (40, 5), (40, 12), (50, 16), (20, 8), (4, 5), (2, 5), (1, 5)]


def trajectory(levels, x, velocity):
    solver, history = Solver(levels), Solver.begin(torch.Generator().manual_seed(5))
    for index, timestep in enumerate(levels.timesteps):
        x, history = solver.step(index, x, velocity(x, timestep / 1000), history)
        yield x


def curved(x, s):
    return torch.sin(2 * x + 3 * s)


@pytest.mark.parametrize(("steps", "shift"), CASES)
def test_unipc_follows_the_official_trajectory(steps, shift):
    golden, case = load_file(DATA / "golden" / "unipc.safetensors"), f"steps{steps}_shift{shift}"
    levels, mu = noise_levels("unipc", steps, shift), golden["mu"]
    assert list(levels.timesteps) == golden[f"{case}.timesteps"].tolist()
    torch.testing.assert_close(torch.tensor(levels.sigmas), golden[f"{case}.sigmas"], atol=1e-6, rtol=0)

    def velocity(x, s):
        return (s - 0.25 * (1 - s)) / (0.25 * (1 - s) ** 2 + s**2) * (x - (1 - s) * mu) - mu

    for x, expected in zip(trajectory(levels, golden["noise"], velocity), golden[f"{case}.trajectory"], strict=True):
        torch.testing.assert_close(x, expected, atol=1e-4, rtol=0)


def test_euler_has_the_levels_that_four_step_models_were_distilled_for():
    levels, x = noise_levels("euler", 4, 5), torch.randn(1, 8)
    assert levels.sigmas == pytest.approx([1, 0.9375, 0.8333, 0.625, 0], abs=1e-4)
    assert levels.timesteps == pytest.approx([1000, 937.5, 833.333, 625], abs=1e-3)
    for ours, (now, then) in zip(trajectory(levels, x, curved), pairwise(levels.sigmas), strict=True):
        x = x + (then - now) * curved(x, now)
        torch.testing.assert_close(ours, x)


@pytest.mark.parametrize("steps", [1, 2, 6, 20])
def test_dpm_is_the_second_order_midpoint_rule_from_pure_noise(steps):
    levels, x = noise_levels("dpm++", steps, 5), torch.randn(1, 8)
    assert (levels.sigmas[0], levels.timesteps[0]) == (1, 1000)
    sigmas, estimates = levels.sigmas, []
    for i, ours in enumerate(trajectory(levels, x, curved)):
        estimates.append(clean := x - sigmas[i] * curved(x, levels.timesteps[i] / 1000))
        if 1 < i < steps - 1:  # the step from pure noise is infinitely long, so it gives no slope
            before, now, then = (log((1 - sigma) / sigma) for sigma in sigmas[i - 1 : i + 2])
            clean = clean + (then - now) / (now - before) / 2 * (clean - estimates[-2])
        x = sigmas[i + 1] / sigmas[i] * (x - (1 - sigmas[i]) * clean) + (1 - sigmas[i + 1]) * clean
        torch.testing.assert_close(ours, x, atol=1e-4, rtol=0)


def test_fastwan_takes_its_timesteps_as_they_are_and_draws_fresh_noise():
    levels, x, generator = noise_levels("renoise", 3, 3), torch.randn(1, 8), torch.Generator().manual_seed(5)
    assert levels.timesteps == (1000, 757, 522)
    assert levels.sigmas == pytest.approx([1, 8 * 0.28 / (1 + 7 * 0.28), 8 * 0.12 / (1 + 7 * 0.12), 0])
    for i, ours in enumerate(trajectory(levels, x, curved)):
        clean = x - levels.sigmas[i] * curved(x, levels.timesteps[i] / 1000)
        x = clean.lerp(torch.randn(1, 8, generator=generator), levels.sigmas[i + 1])
        torch.testing.assert_close(ours, x)


def test_a_level_on_the_boundary_between_experts_is_not_below_it():
    assert noise_levels("euler", 12, 5).timesteps[5] == 875
    assert noise_levels("dpm++", 14, 5).timesteps[5] == 900


@pytest.mark.parametrize(
    ("sampler", "field"),
    [
        *(("unipc", field) for field in ("model_outputs", "last_sample", "lower_order_nums", "this_order")),
        *(("dpm++", field) for field in ("model_outputs", "lower_order_nums")),
        ("euler", "sigmas"),
    ],
)
def test_a_field_that_diffusers_has_renamed_is_an_error(monkeypatch, sampler, field):
    levels = noise_levels(sampler, 4, 5)
    kind = type(Solver(levels)._scheduler)
    renamed = property(lambda self: vars(self)["new_name"], lambda self, value: vars(self).update(new_name=value))
    monkeypatch.setattr(kind, field, renamed, raising=False)
    with pytest.raises(UserError, match=f"has no field {field}"):
        next(trajectory(levels, torch.randn(1, 4, 2, 2), curved))


@pytest.mark.parametrize(("from_image", "ratio"), [(False, 80), (True, 200)])
@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_rcm_noises_its_clean_estimate_afresh_for_each_of_its_levels(steps, from_image, ratio):
    angles = torch.tensor([math.atan(ratio), *[1.5, 1.4, 1.0][: steps - 1], 0], dtype=torch.float64)
    sigmas = angles.sin() / (angles.sin() + angles.cos())
    levels = rcm_levels(steps, from_image)
    assert list(levels.timesteps) == (1000 * sigmas[:-1]).bfloat16().tolist()
    assert levels.first_noise == pytest.approx(sigmas[0].item())

    generator = torch.Generator().manual_seed(5)
    solver, history = Solver(levels), Solver.begin(generator)
    x = expected = torch.randn(1, 16, 2, 4, 4)
    for step in range(steps):
        x, history = solver.step(step, x, x.sin(), history)
        clean = expected - sigmas[step] * expected.sin()
        expected = (1 - sigmas[step + 1]) * clean + sigmas[step + 1] * torch.randn(x.shape, generator=generator)
    assert x.allclose(expected, atol=1e-5)
