"""Resolving and planning Animate 2 jobs at their real size."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image

from models.wan.animate.footprint import AnimateFootprint
from models.wan.animate.stream import DrivingStream, in_whole_frames
from models.wan.conditioning.base import DrivingInputs
from models.wan.config import TransformerConfig
from models.wan.footprint import WORKSPACE
from models.wan.vae.config import VaeConfig
from reelwright import Job
from reelwright.job.settings import CardSettings
from reelwright.plan.describe import describe
from reelwright.plan.driving import back_and_forth
from reelwright.resolve.driving import driving_size, requested_area
from reelwright.runner import Runner, checked
from shared.errors import UserError
from shared.execution import Execution
from shared.media.video import write_mp4
from shared.memory.driving_cache import DrivingCache
from shared.memory.plan import GIB
from tests.memory.test_block_footprint import meta, model_of, path  # noqa: F401 (a fixture)
from tests.memory.test_footprint import LiveBytes, no_collector  # noqa: F401 (a fixture)

BASE = "wan2.2-animate2-14b"
DISTILLED = "wan2.2-animate2-14b-distilled"


@pytest.fixture(autouse=True)
def inputs(isolated, tmp_path):
    Image.new("RGB", (832, 480)).save("wide.png")
    Image.new("RGB", (300, 400)).save("upright.png")
    write_mp4(tmp_path / "dance.mp4", list(np.zeros((250, 32, 18, 3), np.uint8)), (18, 32), 30, "")


def job_with(**options):
    return Job.parse({"prompt": "a", "model": DISTILLED, "image": "wide.png", "driving_video": "dance.mp4"} | options)


def resolved(**options):
    job, _, notices = checked(job_with(**options), CardSettings(card="h100"), "cuda:0")
    return job, " ".join(notices)


def plan_for(card, limits=None, **options):
    runner = Runner(CardSettings(card=card, **{"system": "windows"} | (limits or {})))
    return runner.prepare(job_with(**{"size": "832x480"} | options)).plan


def test_the_defaults_are_the_official_ones():
    job, _ = resolved(model=BASE)
    assert (job.steps, job.guidance, job.shift, job.sampler, job.skip_layers) == (40, 3, 5, "dpm++", (9,))
    assert (job.window, job.overlap, job.fps, job.driving_prompt) == (81, 1, 24, "人物动作的参考视频")
    assert job.negative_prompt.startswith("色调艳丽")
    job, _ = resolved()
    assert (job.steps, job.guidance, job.shift, job.sampler) == (10, 1, 5, "dpm++")


def test_the_presets_take_the_whole_video_unless_the_job_gives_a_length():
    for preset in ("animate", "animate-lightx2v"):
        assert resolved(preset=preset, model=None)[0].frames == 197  # of 200 at 24 frames a second
        assert resolved(preset=preset, model=None, frames=33)[0].frames == 33


@pytest.mark.parametrize(
    ("size", "made", "delivered", "driving"),
    [(None, "608x816", "608x810", (528, 944)), ("1280x720", "816x1104", "816x1088", (720, 1280))],
)
def test_the_size_is_an_area_and_a_record_gives_the_same_job(size, made, delivered, driving):
    job, notices = resolved(image="upright.png", size=size)
    assert (job.size, job.output_size, driving_size(job, (1080, 1920))) == (made, delivered, driving)
    assert "cuts the black bars" in notices
    again, notices = resolved(**job.given())
    assert again == job
    assert requested_area(again) == (1280 * 720 if size else 640 * 800)
    assert "size" not in notices


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@example((2, 900), "2048x2048")
@example((900, 2), "64x64")
@given(st.tuples(*[st.integers(1, 300)] * 2), st.none() | st.builds("{}x{}".format, *[st.integers(16, 2048)] * 2))
def test_so_does_that_of_any_image_at_any_size(image_size, size):
    image = "{}x{}.png".format(*image_size)
    Image.new("RGB", image_size).save(image)
    job, _ = resolved(image=image, size=size)
    assert resolved(**job.given())[0] == job


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": None}, "needs a picture of the character"),
        ({"driving_video": None}, "Give driving_video"),
        ({"driving_video": "absent.mp4"}, "driving_video: .*absent.mp4"),
        ({"model": "wan2.1-i2v-14b-480p"}, f"takes no driving_video.*{BASE}"),
        ({"end_image": "wide.png"}, "takes no end_image"),
        ({"attention": "sol"}, "cannot attend to a driving video"),
        ({"driving_video": None, "shots": [{"driving_video": "dance.mp4"}] * 2}, "shot 2: .*Give this shot cut: true"),
    ],
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        resolved(**options)


@given(st.integers(1, 12))
def test_padding_plays_the_video_backwards_and_forwards(count):
    frames = list(range(count))
    expected = np.pad(frames, (0, 30), "reflect").tolist()
    assert [back_and_forth(place, count) for place in range(count + 30)] == expected


@pytest.mark.parametrize("model", [BASE, DISTILLED])
@pytest.mark.parametrize("size", ["832x480", None])
def test_a_12_gb_card_with_32_gb_of_ram_keeps_the_whole_cache_in_ram(model, size):
    plan = plan_for("rtx4070", {"ram": 26}, model=model, size=size)
    assert plan.backends.attention == "int8"
    assert plan.needs.driving_cache == DrivingCache(in_ram=True, recomputed=0)
    assert plan.memory.vram <= 12 * GIB
    assert plan.needs.host_bytes < plan.memory.ram <= 26 * GIB
    assert plan.memory.chunk > 4096


def test_the_cache_is_a_quarter_of_the_peers_and_stays_on_a_card_that_has_room():
    plan = plan_for("rtx4090", {"ram": 26})
    assert "Driving video's cache: 6.6 GiB on the device" in describe(plan).details
    assert plan.needs.host_bytes == 0


def test_blocks_are_recomputed_only_as_far_as_the_cache_fits_nowhere():
    counts = [plan_for("rtx4060", {"ram": ram}).needs.driving_cache.recomputed for ram in (12, 8, 4)]
    assert counts[0] == 0
    assert counts[0] < counts[1] < counts[2]
    assert "blocks, which run twice in each pass" in describe(plan_for("rtx4060", {"ram": 4})).text()


def test_after_an_oom_the_cache_leaves_the_card():
    plan = plan_for("rtx4090", {"ram": 48})
    while not plan.needs.driving_cache.in_ram:
        plan = plan.smaller()
    assert plan.needs.driving_cache.recomputed == 0


def test_speed_ups_that_cannot_go_with_a_driving_video_give_way_or_are_refused():
    plan = plan_for("rtx4090", {"graphs": "on"}, model=BASE, quality="turbo", attention="auto")
    assert (plan.attention, plan.needs.graphs) == ("int8", False)
    assert any(notice.startswith("Graphs are off") for notice in plan.notices)
    assert not any("calibrate" in notice for notice in plan.notices)  # which takes no driving video
    with pytest.raises(UserError, match=r"no constants for magcache\. Use --cache auto"):
        plan_for("rtx4090", cache="magcache")
    assert any("needs the log-sum-exp" in notice for notice in plan_for("rtx4090", attention="cudnn").notices)
    with pytest.raises(UserError, match="cannot run a driving video"):
        plan_for("rtx4090", {"offload": "mmgp"})


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("path", ["fused int8"], indirect=True)
@pytest.mark.parametrize(
    ("chunk", "lanes", "recomputed"),
    [(34320, 1, 0), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(6912, 1, 0), (6912, 2, 3)])],
)
def test_two_predictions_stay_just_below_their_footprint(path, chunk, lanes, recomputed):  # noqa: F811
    """On the meta device, where a host sync would fail."""
    config = TransformerConfig(5120, 13824, 40, layers=3, in_channels=36, image_dim=1280)
    linears, kernels, attention = path
    backend = replace(attention.chosen(None), features=("lse",))
    attention.chosen = lambda device: backend
    model = model_of(config, linears)
    cache = DrivingCache(False, recomputed)
    run = Execution(kernels, attention, chunk=chunk, together=lanes == 2, driving_cache=cache)
    grid = 22, 30, 52
    driving = DrivingInputs(meta(1, 36, 21, 104, 62), meta(1, 257, 1280), (21, 1612), -1.3)
    stream = DrivingStream(model, driving, meta(128, config.text_dim), grid, run, riflex=False)
    half = partial(meta, dtype=torch.bfloat16)
    arguments = meta(1, 36, 22, 60, 104), meta(1, 1, 7, config.dim), half(lanes, 129, config.dim)
    with LiveBytes() as tensors:
        for _ in range(2):
            model.predict(*arguments, in_whole_frames(run, grid), half(1, 257, config.dim), drive=stream.advance)

    sizes = dict.fromkeys(["compute_bytes", "text_bytes", "vae_bytes"], 2) | {"linear_bytes": 1}
    options = {"passes": 2, "steps": 10, "attention": "int8", "fused": True, "driving_cache": cache}
    predicted = AnimateFootprint(config, VaeConfig(), (16, 22, 60, 104), **sizes, **options).to_denoise(chunk, lanes)
    assert tensors.peak < predicted - WORKSPACE < 1.6 * tensors.peak
