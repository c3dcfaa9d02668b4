"""WanGP's tasks for VACE's preparation, the Fun models and Animate 2."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from reelwright.wangp.jobs import read_jobs
from shared.media.video import write_mp4

VACE = {
    "model_type": "vace_14B",
    "video_guide": "dance.mp4",
    "video_mask": "photo.png",
    "image_refs": ["photo.png"] * 2,
}
ANIMATE = {"image_start": "photo.png", "video_guide": "dance.mp4"}
PREPARED = ("control", "invert_mask", "grow_mask", "remove_background")


@pytest.fixture(autouse=True)
def inputs(isolated):
    Image.new("RGB", (52, 30)).save("photo.png")
    write_mp4(Path("dance.mp4"), np.zeros((70, 30, 52, 3), np.uint8), (52, 30), 30, comment="")


def read(settings, **given):
    Path("task.json").write_text(json.dumps({"prompt": "a dancer"} | settings))
    [item] = read_jobs(Path("task.json").absolute(), Job(**given))
    return item


def planned(item):
    assert item.error is None
    return Runner(Settings(device="cpu", ram=200)).prepare(item.job).job


@pytest.mark.parametrize(
    ("letters", "more", "expected", "notice"),
    [
        ("V", {}, {}, ""),
        ("PV", {}, {"control": "pose"}, ""),
        ("DV", {}, {"control": "depth"}, ""),
        ("SV", {}, {"control": "edges"}, ""),
        ("CV", {}, {"control": "grey"}, ""),
        ("EV", {}, {"control": "edges"}, "not Canny's"),
        ("DPV", {}, {"control": "pose"}, '"D" is left out'),
        ("MV", {}, {}, '"M" is left out'),
        ("MVA", {"mask_expand": 5}, {"control": "inpaint", "grow_mask": 5}, "white grows"),
        ("PVNA", {"mask_expand": 5}, {"control": "pose", "invert_mask": True, "grow_mask": -5}, "white grows"),
        ("UVA", {"mask_expand": 5}, {}, ""),
        ("I", {}, {"remove_background": "all"}, ""),
        ("KI", {}, {"remove_background": "all-but-first"}, ""),
        ("I", {"remove_background_images_ref": 0}, {}, ""),
    ],
)
def test_letters_become_the_keys_that_prepare_vaces_inputs(letters, more, expected, notice):
    item = read(VACE | {"video_prompt_type": letters} | more)
    assert {key: value for key, value in planned(item).given().items() if key in PREPARED} == expected
    others = " ".join(item.notices[1:])
    assert notice in others if notice else not others


def test_inputs_that_are_given_with_the_file_count_as_prepared_unless_a_key_says_otherwise():
    settings, files = VACE | {"video_prompt_type": "PVNA"}, {"control_video": "dance.mp4", "control_mask": "photo.png"}
    item = read(settings, **files)
    assert (item.job.control, item.job.invert_mask) == (None, None)
    assert all(flag in " ".join(item.notices) for flag in ("--control pose", "--invert-mask"))
    item = read(settings, **files, control="pose", invert_mask=True)
    assert (item.job.control, item.job.invert_mask, item.notices[1:]) == ("pose", True, [])


def test_without_onnxruntime_references_keep_their_background_and_the_task_runs(monkeypatch):
    monkeypatch.setattr("reelwright.wangp.control.has_onnxruntime", lambda: False)
    item = read(VACE | {"video_prompt_type": "I"})
    assert planned(item).remove_background is None
    assert "onnxruntime" in item.notices[-1]


def test_fun_vace_has_wangps_defaults_and_the_guides_rate():
    job = planned(read(VACE | {"model_type": "vace_fun_14B_2_2", "video_prompt_type": "DV", "force_fps": "control"}))
    assert (job.model, job.steps, job.guidance, job.shift, job.boundary) == ("wan2.2-fun-vace-a14b", 30, 1, 2, 875)
    assert job.fps == 30


def test_wan_2_2_with_the_older_vace_module_is_not_taken_for_fun_vace():
    model = {"architecture": "vace_14B_2_2", "URLs": "t2v_2_2", "URLs2": "t2v_2_2", "modules": ["vace_14B"]}
    assert "not a Wan model" in read({"model": model}).error
    assert "not a Wan model" in read({"model_type": "vace_14B_2_2", "base_model_type": "vace_14B_2_2"}).error


@pytest.mark.parametrize(("name", "model"), [("fun_inp", "14b"), ("fun_inp_1.3B", "1.3b")])
def test_fun_inp_goes_from_one_image_to_another(name, model):
    images = {"image_start": "photo.png", "image_end": "photo.png"}
    job = planned(read({"model_type": name, "image_prompt_type": "SE"} | images))
    assert (job.model, Path(job.end_image).name) == (f"wan2.1-fun-inp-{model}", "photo.png")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("animate2", ("wan2.2-animate2-14b", 40, 3)), ("animate2_distilled", ("wan2.2-animate2-14b-distilled", 10, 1))],
)
def test_animate_2_takes_the_guide_as_its_driving_video(name, expected):
    job = planned(read(ANIMATE | {"model_type": name, "base_model_type": "animate2", "alt_prompt": "she spins"}))
    assert (job.model, job.steps, job.guidance) == expected
    assert (Path(job.driving_video).name, job.driving_prompt) == ("dance.mp4", "she spins")
    assert (job.fps, job.frames, job.overlap, job.audio, job.control_video) == (30, 65, 1, "none", None)


def test_the_distilled_animate_2_is_known_by_the_weights_that_its_definition_names():
    files = [
        f"https://example.invalid/wan2.2_animate2_14B_distilled_{kind}.safetensors"
        for kind in ("mbf16", "int8_convrot")
    ]
    item = read(ANIMATE | {"model": {"architecture": "animate2", "URLs": files}, "postprocess_audio": "control"})
    assert (item.job.model, item.job.audio) == ("wan2.2-animate2-14b-distilled", "source")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "animate"}, "'animate' is not a Wan model that Reelwright runs"),
        ({"model_type": "animate2", "image_start": "photo.png"}, "--driving-video"),
        (ANIMATE | {"model_type": "animate2", "image_prompt_type": "V"}, "continues a video is not imported"),
    ],
)
def test_an_animate_task_that_cannot_run_says_why(settings, message):
    assert message in read(settings).error
