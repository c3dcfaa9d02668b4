"""What each file in tests/data/wangp must give."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from reelwright import Job
from reelwright.job.options import ResolvedJob
from reelwright.plan.schedule import phases_of, windows_of
from reelwright.wangp import read_jobs
from shared.sampling.levels import noise_levels

SAMPLES = Path(__file__).parents[1] / "data" / "wangp"
START = str(SAMPLES / "start.png")


def read(name, **given):
    return read_jobs(SAMPLES / name, Job(**given))


def holds(job, **expected):
    assert {key: getattr(job, key) for key in expected} == expected


def told(item):
    return {finding.key: f"{finding.kind}: {finding.text}" for finding in item.findings if finding.kind != "applied"}


def as_run(job):
    """For the pipeline's own timeline."""
    return ResolvedJob.model_construct(**{key: value for key, value in job if value is not None})


def wangps_timesteps(solver, steps, shift):
    """From WanGP's formulas, in exact fractions. Its 0.999 for UniPC is an fp32 number."""
    levels = {
        "unipc": [Fraction(float(np.float32(0.999))) * (steps - step) / steps for step in range(steps)],
        "dpm++": [Fraction(steps - step, steps) for step in range(steps)],
        "euler": [1 - Fraction(999 * step, 1000 * max(steps - 1, 1)) for step in range(steps)],
    }[solver]
    times = [1000 * shift * level / (1 + (shift - 1) * level) for level in levels]
    return [int(time) for time in times] if solver == "unipc" else times


def high_steps(job):
    return sum(len(phase.steps) for phase in phases_of(as_run(job)) if phase.expert == 0)


def guidances(job):
    return [step.guidance for phase in phases_of(as_run(job)) for step in phase.steps]


def strengths(job, high):
    def at(lora, step):
        return lora.strength_at(step, job.steps) if lora.expert in (None, "high" if step < high else "low") else 0

    return {Path(lora.path).stem: [at(lora, step) for step in range(job.steps)] for lora in job.loras}


def test_text_to_video(cli, grey_renderer):
    [item] = read("t2v_1.3B.json")
    holds(item.job, model="wan2.1-t2v-1.3b", size="832x480", frames=49, steps=24, guidance=6, shift=8, seed=20417)
    holds(item.job, sampler="unipc", prompt="A paper boat drifts along a rain gutter.\nLow angle, late afternoon sun.")
    assert told(item).keys() == {"video_length", "seed"}
    assert "51 frames became 49" in told(item)["video_length"]
    _, [line] = cli("batch", SAMPLES / "t2v_1.3B.json", "--dry-run", "--ram", "64")
    assert (line["job"]["fps"], line["job"]["negative_prompt"][:4]) == (16, "色调艳丽")
    assert any("51 frames became 49" in notice for notice in line["notices"])
    _, [line] = cli("batch", SAMPLES / "t2v_1.3B.json", "--model", "demo", "--size", "32x32")
    assert Path(line["output"]).name == "boat_20417_24st_A_paper_boat.mp4"


def test_two_experts():
    [item] = read("i2v_2_2_two_phase.json")
    holds(item.job, model="wan2.2-i2v-a14b", image=START, size="768x512", frames=81, seed=77, steps=6)
    holds(item.job, guidance=1.5, guidance_low=1, negative_prompt="flicker, lettering")
    ours = noise_levels(item.job.sampler, item.job.steps, item.job.shift).timesteps
    assert ours == pytest.approx([1000, 952.4, 882.5, 769.7, 556.8, 5.0], abs=0.06)
    assert high_steps(item.job) == 2
    assert strengths(item.job, 2) == {
        "quick_high": [1, 1, 0, 0, 0, 0],
        "quick_low": [0, 0, 1, 1, 1, 1],
        "harbour_look": [0.9, 0.6, 0.5, 0.5, 0.3, 0.3],
    }
    holds(item.job, output_fps=32, interpolator="rife")
    assert (item.job.sampler, item.job.boundary) == ("euler-full", 900)


def test_missing_loras_are_named_before_anything_loads(cli, grey_renderer):
    status, [line] = cli("batch", SAMPLES / "i2v_2_2_two_phase.json")
    assert (status, grey_renderer.prompts, "speed/quick_high.safetensors" in line["error"]) == (1, [], True)
    assert any("temporal_upsampling" in notice for notice in line["notices"])


def test_the_samples_that_lack_nothing_can_be_planned(cli):
    _, lines = cli("batch", SAMPLES / "queue.zip", SAMPLES / "vace_1.3B_windows.json", "--dry-run", "--ram", "200")
    assert [line["status"] for line in lines] == ["planned"] * 2 + ["failed"] * 3 + ["planned"]
    assert [lines[index]["job"]["fps"] for index in (0, 1)] == [24, 16]
    _, lines = cli("batch", SAMPLES / "queue.zip", "--dry-run", "--model", "demo", "--size", "32x32")
    assert lines[2]["job"]["seed"] != lines[3]["job"]["seed"]


def test_an_old_file():
    first, second = read("legacy_v2.1.json")
    assert (first.job.prompt, second.job.prompt[:6]) == ("A kite tugs at its line above the dunes.", "A gull")
    holds(second.job, model="wan2.1-i2v-14b-480p", frames=65, steps=20, guidance=4.5, shift=7, seed=None, overlap=1)
    [phase] = phases_of(as_run(second.job))
    assert [step.skip_layers for step in phase.steps] == [()] * 4 + [(9, 10)] * 12 + [()] * 4
    assert "A start image is needed" in first.error
    assert first.job.cache == "teacache" and told(first)["skip_steps_cache_type"].startswith("changed: TeaCache")
    given = read("legacy_v2.1.json", image=START)[0]
    assert (given.error, given.job.image, given.job.size) == (None, START, "768x512")


def test_another_family_is_never_replaced():
    [item] = read("unsupported_ltx2.json")
    assert item.job is None
    assert "'ltx2_22B_distilled' is not a Wan model" in item.error


def test_windows():
    [item] = read("vace_1.3B_windows.json")
    holds(item.job, model="wan2.1-vace-1.3b", frames=161, reference_images=(START,), size="768x512", control_scale=0.9)
    holds(item.job, overlap=5, colour_match=0)
    kept = [(window.frames - window.lead, window.prompt[:8]) for window in windows_of(as_run(item.job))]
    assert kept == [(77, "Morning "), (72, "A rowing"), (12, "A rowing")]
    assert "81 less 4 discarded" in told(item)["sliding_window_discard_last_frames"]
    assert told(item)["sliding_window_overlap_noise"].startswith("unsupported")


def test_a_queue():
    three, four, seven, again, eight = items = read("queue.zip")
    assert [item.label for item in items] == ["task 3", "task 4", "task 7", "task 7", "task 8"]
    holds(three.job, model="wan2.2-ti2v-5b", size="1152x768", frames=49, steps=20, seed=11)
    assert Path(three.job.image).read_bytes() == Path(START).read_bytes()
    assert told(three).keys() == {"seed", "resolution"}
    holds(four.job, model="wan2.1-i2v-14b-480p", image=three.job.image, end_image=three.job.image, size="768x512")
    holds(four.job, frames=33, steps=16, seed=12, shift=7)
    holds(seven.job, model=None, frames=17, steps=8, seed=None)
    assert seven == again
    assert '"my_private_merge" has no definition at hand' in seven.error
    assert (eight.job, "skipped" in eight.error) == (None, True)


def test_a_lora_preset():
    [item] = read("harbour.lset", prompt="mine", steps=6)
    assert item.job.given().keys() == {"prompt", "steps", "loras"}
    assert (item.job.prompt, item.job.loras[1].path) == ("mine", "camera/slow_push.safetensors")
    assert strengths(item.job, 6) == {
        "harbour_look": [0.8] * 6,
        "slow_push": [1, 1, 0.5, 0.5, 0, 0],
        "film_soft": [1] * 6,
    }
    assert "# trigger word: hrbr_look" in told(item)["prompt"]


def test_a_finetune_alone_and_by_its_id():
    Path("finetunes").mkdir()
    shutil.copy(SAMPLES / "finetune_harbour_i2v.json", "finetunes")
    Path("mine.json").write_text(json.dumps({"model_type": "finetune_harbour_i2v"}))
    [item], [by_id] = read("finetune_harbour_i2v.json"), read_jobs(Path("mine.json"))
    assert item == by_id
    holds(item.job, model="wan2.2-i2v-a14b", size="960x544", frames=81, guidance=1, guidance_low=1, shift=7)
    assert wangps_timesteps("unipc", 6, 7) == [999, 972, 933, 874, 777, 583]
    assert high_steps(item.job) == 3
    assert strengths(item.job, 3) == {"quick_high": [1, 1, 1, 0, 0, 0], "quick_low": [0, 0, 0, 0.9, 0.9, 0.9]}


def test_macros(cli):
    lines = [
        "A trawler leaves the harbour at dawn.",
        "Close on the bow of the trawler.",
        "A ferry leaves the harbour in sleet, at dusk.",
        "Close on the bow of the ferry.",
        "A canoe leaves the harbour at dawn.",
        "Close on the bow of the canoe.",
        "A heron stands on the breakwater.",
        "An empty pier, no wind.",
    ]
    assert [line["job"]["prompt"] for line in cli("batch", SAMPLES / "prompts_macros.txt", "--dry-run")[1]] == lines
    Path("a.json").write_text(json.dumps({"model_type": "t2v", "prompt": (SAMPLES / "prompts_macros.txt").read_text()}))
    paragraphs = ["\n".join(lines[start : start + 2]) for start in (0, 2, 4)] + lines[6:]
    assert [item.job.prompt for item in read_jobs(Path("a.json"))] == paragraphs
