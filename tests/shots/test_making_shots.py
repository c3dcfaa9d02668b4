"""Shots are joined frame for frame, and reused exactly as long as nothing that made them has changed."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from reelwright import UserError
from reelwright.render import shot_store
from reelwright.render.shot_store import store_folder
from shared.errors import Cancelled
from shared.folders import DEFAULTS
from shared.monitor import Monitor
from tests.option_cases import write_inputs
from tests.shots.numbered import NumberedRenderer, number_of

JOB = {"model": "demo", "size": "32x32", "seed": 1, "frames": 5, "shots": ["a", "red", "blue"]}


@pytest.fixture
def renderer():
    return NumberedRenderer()


def numbers(made):
    return [number_of(frame) for frame in made.frames(lambda frames, cuts: frames)]


@pytest.mark.parametrize("options", [{}, {"overlap": 5}, {"overlap": 13}, {"fps": 24}], ids=str)
def test_continued_shots_neither_lose_nor_repeat_a_frame(renderer, options):
    made = renderer.make(**JOB | {"frames": None, "seconds": 0.5} | options)
    assert numbers(made) == list(range(3 * options.get("fps", 16) // 2))


def test_a_cut_starts_afresh_and_finishing_is_told_of_it(renderer):
    made = renderer.make(**JOB | {"prompt": "a", "shots": [{}, {}, {"cut": True}, {}]})
    assert numbers(made) == [*range(9), *range(9)]
    assert list(made.frames(lambda frames, cuts: cuts)) == [9]
    assert len({job.seed for job in renderer.jobs}) == 4


@pytest.mark.parametrize(
    ("change", "rendered"),
    [
        ({}, []),
        ({"shots": ["a", "red", "green"]}, ["green"]),
        ({"shots": ["a", "red", "blue", "green"]}, ["green"]),
        ({"shots": ["a", {"prompt": "red", "frames": 9}, "blue"]}, ["red", "blue"]),
        ({"output_fps": 32, "interpolator": "ffmpeg", "output_size": "64x64", "audio": "none", "name": "b"}, []),
        ({"seed": 2}, ["a", "red", "blue"]),
        ({"steps": 3}, ["a", "red", "blue"]),
    ],
)
def test_a_rerun_renders_only_what_a_change_reaches(renderer, change, rendered):
    renderer.make(**JOB)
    monitor = Monitor()
    made = renderer.make(monitor, **JOB | change)
    assert renderer.prompts == rendered
    assert numbers(made) == list(range(made.board.frames))
    assert (made.attention, len(made.facts)) == ("sdpa", len(rendered))
    assert ("Shot 1 is reused from an earlier run." in monitor.notices) == ("a" not in rendered)


def test_a_changed_input_or_weight_is_never_reused_but_a_copy_of_an_input_is(renderer):
    shutil.copytree(DEFAULTS / "demo", "model")
    config = json.loads(Path("model/transformer/config.json").read_text())
    write_inputs(config["num_attention_heads"] * config["attention_head_dim"])
    shots = [{"image": "first.png"}, {"cut": True, "loras": "style.safetensors"}]
    job = JOB | {"model": "model", "prompt": "a", "shots": shots}

    def rendered():
        renderer.make(**job)
        return [1 if shot.image else 2 for shot in renderer.jobs]

    assert rendered() == [1, 2]
    shots[0]["image"] = shutil.copy("first.png", "copy.png")
    assert rendered() == []
    Image.new("RGB", (64, 32)).save("copy.png")
    assert rendered() == [1]
    os.utime("style.safetensors", (1, 1))
    assert rendered() == [2]
    os.utime("model/vae/diffusion_pytorch_model.safetensors", (1, 1))
    assert rendered() == [1, 2]


@pytest.mark.parametrize(("fault", "words"), [(UserError("No room."), "shot 3: No room."), (Cancelled(), None)])
def test_a_fault_in_a_shot_costs_only_that_shot(renderer, fault, words):
    renderer.faults["blue"] = fault
    with pytest.raises(type(fault), match=words):
        renderer.make(**JOB)
    [interrupted] = [job for job in renderer.jobs if job.prompt == "blue"]
    stamps = shot_store.stamp(Path(interrupted.continue_from))
    assert not list(store_folder().glob(".*"))

    renderer.faults.clear()
    renderer.make(**JOB)
    assert renderer.jobs == [interrupted]  # with the same files, so its saved latents fit
    assert shot_store.stamp(Path(interrupted.continue_from)) == stamps


def test_damaged_shots_and_those_of_another_version_are_made_again(renderer, monkeypatch):
    first = renderer.make(**JOB).stored[0].path
    first.write_bytes(first.read_bytes()[:-200])
    assert numbers(renderer.make(**JOB)) == list(range(13))
    assert renderer.prompts == ["a"]
    monkeypatch.setattr(shot_store, "VERSION", shot_store.VERSION + 1)
    renderer.make(**JOB)
    assert len(renderer.jobs) == 3


def test_the_store_drops_the_shots_used_longest_ago_but_never_those_of_the_running_job(renderer, monkeypatch):
    def size():
        return sum(file.stat().st_size for file in store_folder().rglob("*") if file.is_file())

    renderer.make(**JOB)
    cap = int(2.2 * size())
    monkeypatch.setattr(shot_store, "CAP", cap)
    for seed in (2, 1, 3):
        renderer.make(**JOB | {"seed": seed})
        assert size() <= cap
    renderer.make(**JOB)
    assert renderer.jobs == []

    monkeypatch.setattr(shot_store, "CAP", 0)
    assert numbers(renderer.make(**JOB | {"seed": 4})) == list(range(13))
    assert len(list(store_folder().glob("*.mov"))) == 3


def test_a_store_that_cannot_be_written_is_explained(renderer):
    store_folder().parent.mkdir(parents=True, exist_ok=True)
    store_folder().touch()
    with pytest.raises(UserError, match="shot 1: The frames cannot be saved in"):
        renderer.make(**JOB)


def test_progress_counts_the_steps_of_all_shots_and_times_add_up(renderer):
    seen = []
    monitor = Monitor(on_progress=lambda *progress: seen.append(progress))
    renderer.make(monitor, **JOB | {"steps": 4, "shots": ["a", {"prompt": "red", "steps": 2}, "blue"]})
    assert seen == [("denoise", 4, 10), ("denoise", 6, 10), ("denoise", 10, 10)]
    assert monitor.seconds == {"denoise": 3}
