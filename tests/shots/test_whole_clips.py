"""Jobs with shots or a kept source, from the command line to the file."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from reelwright import Job, UserError
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from reelwright.ui.files import served
from reelwright.ui.path_policy import PathPolicy
from shared.media.inputs import load_video
from shared.media.video import write_mp4
from tests.finishing.finishing_files import music, probe
from tests.measures import read_pngs
from tests.media.sound_files import click_times, click_video, played
from tests.shots.numbered import frame

SMALL = {"model": "demo", "size": "32x32", "frames": 5, "steps": 2}


def photo(name="photo.jpg"):
    picture = Image.new("RGB", (96, 160), (20, 20, 20))
    ImageDraw.Draw(picture).ellipse((30, 60, 66, 96), fill=(230, 40, 40))
    picture.save(name)
    return name


@pytest.fixture
def example(root):
    """The job of docs/shots.md with its files, and the lines of the plan that the page shows for it."""
    job, plan = re.findall(r"```\w*\n(.*?)```", (root / "docs" / "shots.md").read_text(), re.S)[:2]
    Path("clip.toml").write_text(job)
    photo()
    music("music.mp3", seconds=20, times=(1, 14))
    Path("demo.json").write_text('{"model": "demo", "interpolator": "ffmpeg"}')
    return plan


def test_the_documented_job_has_the_documented_plan(cli, example):
    _, [line] = cli("batch", "clip.toml", "--dry-run", "--ram", 512)
    assert example in line["plan"]


def test_the_documented_job_lasts_fifteen_seconds(cli, example, grey_renderer):
    _, [line] = cli("batch", "clip.toml", "--preset", "demo.json", "--size", "32x48", "--output-size", "36x64")
    found = probe(line["output"])
    assert found.shape == (36, 64, 32, 480)
    assert found.sound_seconds == pytest.approx(15, abs=1 / 32)
    assert click_times(played(line["output"])[0]) == pytest.approx([1, 14], abs=1 / 32)
    assert len(grey_renderer.prompts) == 3


def test_a_shot_that_continues_is_the_next_window_of_one_long_video():
    runner = Runner(Settings(device="cpu"))
    job = SMALL | {"seed": 1, "format": "png", "frames": 9, "overlap": 5}
    shots = runner.generate(Job(**job, shots=["a red circle", {"prompt": "a blue square", "seed": 2}]))
    windows = runner.generate(Job(**job | {"frames": 13}, window=9, window_prompts=["a red circle", "a blue square"]))
    assert np.array_equal(read_pngs(shots.output), read_pngs(windows.output))


def test_a_batch_without_a_seed_reuses_the_shots_of_a_job_that_was_edited(cli, grey_renderer):
    def rendered(last, *flags, copies=1):
        grey_renderer.prompts.clear()
        Path("job.json").write_text(json.dumps([SMALL | {"shots": ["a", "red", last]}] * copies))
        lines = cli("batch", "job.json", *flags)[1]
        return grey_renderer.prompts, lines[0]

    _, first = rendered("blue")
    assert rendered("blue")[1]["status"] == "skipped"
    prompts, second = rendered("green")
    assert (prompts, second["job"]["seed"]) == (["green"], first["job"]["seed"])
    assert rendered("green", "--output-size", "64x64")[0] == []
    assert rendered("yellow", copies=2)[0] == ["yellow", "a", "red", "yellow"]
    assert len(rendered("up", "--again")[0]) == len(rendered("down", "--seed", -1)[0]) == 3

    Path(rendered("left")[1]["output"]).unlink()
    assert len(rendered("left")[0]) == 3


def test_a_batch_makes_a_clip_again_when_a_file_in_a_shot_changes(cli, grey_renderer):
    Path("job.json").write_text(json.dumps(SMALL | {"shots": ["a", {"prompt": "red", "image": photo()}]}))
    assert [cli("batch", "job.json")[1][0]["status"] for _ in range(2)] == ["done", "skipped"]
    Image.new("RGB", (32, 32)).save("photo.jpg")
    assert cli("batch", "job.json")[1][0]["status"] == "done"
    assert grey_renderer.prompts == ["a", "red", "red"]


def test_the_record_makes_the_same_clip(cli, grey_renderer):
    shots = ["a", {"prompt": "red", "seconds": 0.7}, {"prompt": "blue", "image": photo(), "seed": 3}]
    Path("job.json").write_text(json.dumps(SMALL | {"shots": shots}))
    _, [first] = cli("batch", "job.json")
    _, [again] = cli("batch", first["output"])
    assert again["job"] == first["job"]
    assert probe(again["output"]).shape == (32, 32, 16, 5 + 11 + 5)
    assert grey_renderer.prompts == ["a", "red", "blue"]


def test_an_extended_video_is_extended_again_with_its_sound(cli, grey_renderer):
    click_video("take.mp4", changes=[8], count=32, rate=32)
    flags = ["--keep-source", "--seconds", 0.5]
    _, [once] = cli(
        "generate", "a red", "--continue-from", "take.mp4", "--interpolator", "ffmpeg", "--steps", 3, *flags
    )
    _, [twice] = cli("generate", "--continue-from", once["output"], *flags)
    assert probe(twice["output"]).shape == (48, 32, 32, 64)
    assert (twice["job"]["prompt"], twice["job"]["steps"], twice["job"]["fps"]) == ("a red", 3, 16)
    assert click_times(played(twice["output"])[0]) == pytest.approx([0.25], abs=1 / 64)
    kept, source = (load_video(video, 32, limit=31).astype(int) for video in (twice["output"], "take.mp4"))
    assert np.abs(kept - source).max() <= 2


@pytest.mark.parametrize(("short", "long"), [(1, 3), pytest.param(5, 50, marks=pytest.mark.slow)])
def test_memory_does_not_grow_with_the_source_or_the_shots(grey_renderer, short, long):
    size = (128, 128)

    def peak(seconds):
        write_mp4(Path("source.mp4"), [frame(0, size)] * 16 * seconds, size, 16, "")
        job = Job(model="demo", continue_from="source.mp4", keep_source=True, seconds=seconds, shots=["a", "red"])
        tracemalloc.start()
        try:
            Runner(Settings(device="cpu")).generate(job)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    assert peak(long) < peak(short) + 10 * frame(0, size).nbytes  # each second adds 48 frames to the clip


def test_a_shared_page_takes_no_server_path_from_a_shot_or_a_record():
    def check(**options):
        PathPolicy(is_remote=True).check(Job(**options), Settings())

    def upload_made_by(**job):
        record = json.dumps({"generator": "reelwright", "version": 1, "job": job})
        write_mp4(Path("upload.mp4"), [frame(0, (32, 32))], (32, 32), 16, record)
        return served("upload.mp4")

    private = str(Path(photo()).absolute())
    check(shots=[{"image": served(private)}], continue_from=upload_made_by(model="demo"), keep_source=True)
    for shot in ({"image": private}, {"reference_images": [private]}, {"loras": private}):
        with pytest.raises(UserError, match="takes no paths"):
            check(shots=["a", shot])
    anchors = [{"svi": True, "image": path} for path in (private, "/not/there.png")]
    for job in ({"model": private}, {"loras": [private]}, {"shots": [{"loras": [private]}]}, *anchors):
        with pytest.raises(UserError, match="takes no paths"):
            check(continue_from=upload_made_by(**job), keep_source=True)
