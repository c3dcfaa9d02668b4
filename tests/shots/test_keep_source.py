"""Extending a video: what its record supplies, and that the result is the source and then the new part."""

import json
from fractions import Fraction
from math import ceil
from pathlib import Path

import numpy as np
import pytest

from reelwright import Job, UserError
from reelwright.job.settings import Settings
from reelwright.resolve.shots import storyboard_of
from reelwright.runner import checked
from shared.finishing.resizing import resize
from shared.finishing.retiming import retime, retimed_count
from shared.media.video import write_mp4
from tests.option_cases import write_inputs
from tests.shots.numbered import STEP, NumberedRenderer, frame, number_of

I2V = "wan2.2-i2v-a14b"
EXTEND = {"continue_from": "source.mp4", "keep_source": True}


def resolved(**options):
    return checked(Job.parse(options), Settings(), "cpu")


def write_source(count=9, size=(64, 32), fps=16, made_by=None, version=1):
    """A video whose frames count up at 16 a second, with the record of the job `made_by` if there is one."""
    record = ""
    if made_by:
        job = resolved(**made_by)[0].model_dump(mode="json")
        record = json.dumps({"generator": "reelwright", "version": version, "job": job})
    frames = [frame(0, size) + round(STEP * 16 * number / fps) for number in range(count)]
    write_mp4(Path("source.mp4"), frames, size, fps, record)


@pytest.fixture
def lightning(isolated):
    """A source that was made in four steps, with a LoRA of the user's too."""
    write_inputs(5120)
    job = {"preset": "lightning-i2v", "prompt": "a cat", "image": "first.png", "size": "64x32", "seed": 7}
    write_source(
        made_by=job | {"loras": "style.safetensors:0.5", "preset": None, "model": I2V, "steps": 4, "guidance": 1}
    )
    return job


def test_the_record_supplies_the_prompt_model_loras_and_their_steps(lightning):
    job, _, notices = resolved(**EXTEND)
    assert (job.prompt, job.model, job.steps, job.guidance, job.guidance_low, job.size) == (
        "a cat",
        I2V,
        4,
        1,
        1,
        "64x32",
    )
    assert [(Path(lora.path).name, lora.strength) for lora in job.loras] == [("style.safetensors", 0.5)]
    assert job.seed != 7
    assert job.image is None
    assert 'keep_source: the record of "source.mp4" supplies prompt, model, loras, steps.' in notices
    assert resolved(**job.given())[0].model_dump() == job.model_dump()


def test_what_the_job_gives_wins(lightning):
    job, _, _ = resolved(**EXTEND, prompt="a dog", model=I2V.upper(), guidance=2, preset="portrait")
    assert (job.prompt, job.steps, job.guidance, job.guidance_low, len(job.loras)) == ("a dog", 4, 2, 2, 1)
    assert job.size == "480x832"


@pytest.mark.parametrize("own", [{"loras": []}, {"model": "wan2.2-ti2v-5b"}], ids=str)
def test_the_few_steps_go_with_the_loras(lightning, own):
    job, model, notices = resolved(**EXTEND, **own)
    assert (job.prompt, job.loras, job.steps) == ("a cat", (), model.definition.defaults.steps)
    assert any("LoRAs and steps" in notice for notice in notices)


def test_without_the_key_the_record_supplies_nothing(lightning):
    with pytest.raises(UserError, match="no prompt"):
        resolved(continue_from="source.mp4")
    assert resolved(continue_from="source.mp4", prompt="a")[0].model == "demo"


def test_the_last_shot_and_its_last_window_supply_the_prompt():
    shots = ["a", {"window_prompts": ["red", "blue"], "frames": 33, "steps": 7}]
    write_source(made_by={"model": "demo", "shots": shots})
    job, _, _ = resolved(**EXTEND)
    assert (job.prompt, job.steps, job.frames, job.shots, job.window_prompts) == ("blue", 7, 17, None, ())


def test_svi_goes_on_with_the_image_that_it_kept_to():
    write_inputs(5120)
    Path("style.safetensors").rename("SVI_v2_PRO.safetensors")
    made_by = {"model": I2V, "svi": True, "loras": "SVI_v2_PRO.safetensors", "image": "first.png", "size": "64x32"}
    write_source(made_by=made_by | {"shots": ["a", {"prompt": "b", "image": "other.png"}, "c"]})
    job, model, notices = resolved(**EXTEND, shots=["d", "e"])
    assert (job.svi, job.overlap) == (True, 5)
    assert [Path(shot.job.image).name for shot in storyboard_of(job, model).shots] == ["other.png"] * 2
    assert not any("first frame of continue_from" in notice for notice in notices)

    Path("other.png").unlink()
    job, model, _ = resolved(**EXTEND, shots=["d", "e"])
    assert [shot.job.image for shot in storyboard_of(job, model).shots] == [None, job.continue_from]


def test_a_source_that_cannot_serve_is_explained():
    with pytest.raises(UserError, match="Give it as continue_from"):
        resolved(prompt="a", keep_source=True)
    with pytest.raises(UserError, match=r"continue_from: .*source\.mp4"):
        resolved(**EXTEND)
    write_source()
    with pytest.raises(UserError, match="no prompt"):
        resolved(**EXTEND)
    write_source(made_by={"model": "wan2.1-t2v-1.3b", "prompt": "a"})
    with pytest.raises(UserError, match=r"takes no continue_from.* the record of .* supplies prompt, model"):
        resolved(**EXTEND)
    write_source(made_by={"model": "demo", "prompt": "a"}, version=2)
    assert any("is not used" in notice for notice in resolved(**EXTEND, prompt="a")[2])


@pytest.mark.parametrize(
    ("source", "options", "delivered"),
    [
        ({}, {}, ("64x32", (64, 32), 16)),
        ({"size": (128, 64), "fps": 32}, {}, ("64x32", (128, 64), 32)),
        ({"size": (128, 64), "fps": 32}, {"size": "64x32", "fps": 16}, ("64x32", (128, 64), 32)),
        ({"size": (128, 64), "fps": 32}, {"output_size": "64x32", "output_fps": 16}, ("64x32", (64, 32), 16)),
        ({"size": (64, 128)}, {}, ("64x128", (64, 128), 16)),
        ({"fps": Fraction(30000, 1001)}, {}, ("64x32", (64, 32), Fraction(30000, 1001))),
        ({"fps": 8}, {"size": "128x64"}, ("128x64", (128, 64), 16)),
    ],
)
def test_a_finished_source_is_sampled_as_it_was_made_and_delivered_as_it_is(source, options, delivered):
    write_source(made_by={"model": "demo", "prompt": "a", "size": "64x32"}, **source)
    job, _, notices = resolved(**EXTEND, **options)
    assert (job.size, job.delivered_size, job.output_rate) == delivered
    assert not any("no effect" in notice for notice in notices)
    assert resolved(**job.given())[0].model_dump() == job.model_dump()


def test_seconds_are_those_of_the_new_part():
    write_source(count=32)
    job, model, _ = resolved(**EXTEND, prompt="a", model=I2V, seconds=5, overlap=5)
    expected = "Length: 7 s, 112 frames at 16 fps, 1 window; the first 2 s are the source's"
    assert storyboard_of(job, model).describe() == [expected]


class Blend:
    def fill(self, gap):
        return ((gap.earlier * float(1 - time) + gap.later * float(time)).round().astype("uint8") for time in gap.times)


def finished(made):
    """The clip's frames, and the sizes of those that went through finishing."""
    job, sizes = made.board.job, []

    def finish(frames, cuts):
        noted = (sizes.append(frame.shape[1::-1]) or frame for frame in frames)
        return retime(resize(noted, job.delivered_size), Fraction(job.fps), job.output_rate, Blend(), cuts)

    return list(made.frames(finish)), sizes


@pytest.mark.parametrize("options", [{}, {"overlap": 5}, {"overlap": 13}, {"shots": ["a", "red"]}], ids=str)
def test_the_result_is_the_source_and_then_the_new_frames(options):
    write_source()
    made = NumberedRenderer().make(**EXTEND, prompt="a", seconds=0.5, **options)
    frames, _ = finished(made)
    assert [number_of(frame) for frame in frames] == list(range(9 + 8 * len(made.stored)))


@pytest.mark.parametrize(
    ("source", "options", "is_untouched"),
    [
        ({"count": 18, "fps": 32, "size": (128, 64)}, {}, True),
        ({"count": 17, "fps": Fraction(30000, 1001)}, {}, True),
        ({"count": 20, "fps": Fraction(30000, 1001)}, {}, True),
        ({"count": 10}, {"output_fps": 24}, False),
        ({}, {"output_fps": 24}, False),
        ({}, {"output_fps": 32, "output_size": "128x64"}, False),
        ({}, {"output_fps": 10}, True),
    ],
)
def test_motion_is_even_through_the_join_at_any_delivered_rate(source, options, is_untouched):
    write_source(**source)
    made = NumberedRenderer().make(**EXTEND, prompt="a", size="64x32", seconds=0.5, **options)
    job = made.board.job
    frames, sizes = finished(made)
    assert len(frames) == retimed_count(made.board.frames, Fraction(16), job.output_rate)
    assert {frame.shape[1::-1] for frame in frames} == {job.delivered_size}
    assert (len(sizes) == 9) == is_untouched  # only the new part, and the frame that it continues
    step = float(16 / job.output_rate)  # of the frames' numbers, from one delivered frame to the next
    moves = np.diff([frame.mean() / STEP for frame in frames])[: -ceil(1 / step) - 1]  # the last frame is held
    assert moves.min() > 0.2 * step
    assert moves.max() < 2 * step
