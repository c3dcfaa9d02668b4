import pytest

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from tests.measures import read_pngs
from tools.demo.score import PROMPTS, score


def share_right(tmp_path, every, device, fewest_skipped=0, **options):
    runner, right = Runner(Settings(device=device, output_dir=str(tmp_path))), []
    for seed, prompt in list(enumerate(PROMPTS))[::every]:
        result = runner.generate(Job(model="demo", prompt=prompt, seed=seed, format="png", **options))
        assert len(result.skipped_steps) >= fewest_skipped * result.job.steps
        right.append(score(read_pngs(result.output), prompt).passed)
    return sum(right) / len(right)


@pytest.mark.parametrize("every", [29, pytest.param(1, marks=pytest.mark.slow)])
def test_colour_and_direction_follow_the_prompt(tmp_path, every):
    assert share_right(tmp_path, every, "cpu") >= 0.9


@pytest.mark.parametrize(
    ("device", "every"),
    [pytest.param("cpu", 13, marks=pytest.mark.slow), pytest.param("cuda", 29, marks=pytest.mark.gpu)],
)
def test_so_they_do_in_8_bits(tmp_path, device, every):
    assert share_right(tmp_path, every, device, attention="int8", precision="int8" if device == "cuda" else "fp8") == 1


@pytest.mark.slow
def test_so_they_do_with_a_quarter_of_the_steps_skipped(tmp_path):
    assert share_right(tmp_path, 1, "cpu", fewest_skipped=0.25, quality="turbo") >= 0.9
