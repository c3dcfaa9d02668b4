import pytest
import torch
from safetensors.torch import load_file

from shared.sampling.schedule import make_solver
from tests.measures import DATA

CASES = [(50, 5), (40, 3), (40, 5), (40, 12), (50, 16), (20, 8), (4, 5), (2, 5), (1, 5)]


@pytest.mark.parametrize(("steps", "shift"), CASES)
def test_unipc_follows_the_official_trajectory(steps, shift):
    golden, case = load_file(DATA / "golden" / "unipc.safetensors"), f"steps{steps}_shift{shift}"
    solver = make_solver("unipc", steps, shift, torch.device("cpu"))
    assert solver.timesteps.tolist() == golden[f"{case}.timesteps"].tolist()
    torch.testing.assert_close(solver.sigmas, golden[f"{case}.sigmas"], atol=1e-6, rtol=0)
    x, mu = golden["noise"], golden["mu"]
    for timestep, expected in zip(solver.timesteps, golden[f"{case}.trajectory"], strict=True):
        s = timestep / 1000
        velocity = (s - 0.25 * (1 - s)) / (0.25 * (1 - s) ** 2 + s**2) * (x - (1 - s) * mu) - mu
        x = solver.step(velocity, timestep, x).prev_sample
        torch.testing.assert_close(x, expected, atol=1e-4, rtol=0)


def test_euler_has_the_levels_that_four_step_models_were_distilled_for():
    solver = make_solver("euler", 4, 5, torch.device("cpu"))
    assert solver.sigmas.tolist() == pytest.approx([1, 0.9375, 0.8333, 0.625, 0], abs=1e-4)
