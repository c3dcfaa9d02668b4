"""Input media within jobs, and the files that jobs write."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from media_files import encoded, heic, marked, numbered, numbers, saved
from PIL import Image

from reelwright import Job
from reelwright.batch.read import read_source
from reelwright.job.settings import Settings
from reelwright.plan.schedule import windows_of
from reelwright.render.inputs import InputMedia
from reelwright.runner import Runner
from shared.errors import UserError
from shared.media import clips
from shared.media.names import safe_name, unique_name
from shared.media.video import write_mp4


@pytest.fixture
def prepare(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return lambda **options: Runner(Settings(device="cpu")).prepare(Job.parse({"prompt": "a", **options}))


def test_the_windows_of_a_video_are_read_in_one_pass(prepare, monkeypatch):
    encoded("a.mp4", numbered(41), rate=16)
    job = prepare(model="demo", video="a.mp4", size="48x32", fps=16, frames=41, window=9, overlap=5).job
    packets, read = clips._packets, []
    monkeypatch.setattr(clips, "_packets", lambda *stream: (read.append(1) or packet for packet in packets(*stream)))
    with closing(InputMedia(job)) as media:
        windows = [numbers(media.for_window(window, None).source_video) for window in windows_of(job)]
    assert windows == [list(range(start, start + 9)) for start in range(0, 33, 4)]
    assert 2 * 41 <= len(read) < 3 * 41  # once for the timestamps, and once to decode


@pytest.mark.parametrize("key", ["video", "continue_from"])
def test_timestamps_years_apart_are_refused_in_the_plan(prepare, key):
    def years_apart(packets):
        packets[-1].pts = packets[-1].dts = 25 * 10**8
        return packets

    with pytest.raises(UserError, match=f"{key}: .* the limit is 24"):
        prepare(model="demo", **{key: encoded("a.mkv", numbered(3), "ffv1", edit=years_apart)})


def test_a_phone_photo_gives_the_video_its_upright_shape(prepare):
    job = prepare(model="wan2.2-i2v-a14b", image=heic("IMG_0042.HEIC", marked(128, 64), turns=3)).job
    assert job.height / job.width == pytest.approx(2, abs=0.1)


def test_an_animation_given_as_an_image_gets_a_notice(prepare):
    first, second = map(Image.fromarray, numbered(2))
    task = prepare(model="wan2.2-i2v-a14b", image=saved(first, "a.webp", save_all=True, append_images=[second]))
    assert 'image: "a.webp" is an animation. Only its first frame is used.' in task.notices


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("แมวกำลังวิ่ง ที่ชายหาด", "แมวกำลังวิ่ง-ที่"),
        ("बिल्ली, दौड़ती", "बिल्ली-दौड़ती"),
        ("Cafe\u0301 in Hà Nội", "café-in-hà-nội"),
        ("I \u2764\ufe0f snake_case", "i-snake-case"),
    ],
)
def test_a_file_name_keeps_the_marks_on_its_letters(prompt, words):
    assert unique_name(prompt).split("_")[1].startswith(words)
    assert safe_name(words) == words


def test_the_same_frames_give_the_same_bytes():
    """Only a CPU with AVX-512 can fail this, and only at some sizes."""
    colours = np.random.default_rng(0).integers(0, 255, (4, 9, 9, 3), np.uint8)
    scenes = [np.asarray(Image.fromarray(scene).resize((208, 112))) for scene in colours]
    frames = [np.roll(scenes[number // 9], 3 * number, axis=1) for number in range(33)]
    files = set()
    for _ in range(4):
        write_mp4(Path("a.mp4"), frames, (208, 112), 16, "")
        files.add(Path("a.mp4").read_bytes())
    assert len(files) == 1


def test_a_batch_takes_the_phone_photos_in_a_folder():
    Path("photos").mkdir()
    heic("photos/IMG_0042.HEIC", marked(64, 64))
    saved(Image.fromarray(marked()), "photos/IMG_0043.JPG")
    Path("jobs.json").write_text('[{"prompt": "a", "image": "photos"}]')
    items = read_source(Path("jobs.json"), Job())
    assert [Path(item.job.image).name for item in items] == ["IMG_0042.HEIC", "IMG_0043.JPG"]
