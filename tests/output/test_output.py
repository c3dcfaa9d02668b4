import errno
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import av
import numpy as np
import pytest

from reelwright import Job, UserError
from reelwright.job.settings import Settings
from reelwright.output import ClipWriter, deliver, delivery, read_job, space
from reelwright.runner import Runner
from shared.media.names import unique_name
from shared.media.video import EXACT_ROUNDING, mp4_writer, png_writer, write_mp4

COLOURS = np.array(
    [[255, 0, 0], [0, 255, 0], [0, 0, 255], [191, 191, 0], [200, 150, 120], [128] * 3, [0] * 3, [255] * 3]
)
BARS = np.tile(COLOURS.repeat(32, axis=0), (32, 1, 1)).astype(np.uint8)
SIZE = (256, 32)


def decode(path, format="rgb24"):
    with av.open(path) as video:
        return [frame.to_ndarray(format=format, interpolation=EXACT_ROUNDING) for frame in video.decode(video=0)]


@pytest.mark.parametrize("prompt", ['**a** "b": c/d?\ne\\f', "../..", "猫" * 500, "CON", "\0", "🙂"])
def test_names_are_safe_bounded_and_unique(prompt):
    name = unique_name(prompt)
    assert re.fullmatch(r"\d[\w-]+", name)
    assert len(name.encode()) <= 100
    assert name != unique_name(prompt)


def test_an_mp4_is_what_browsers_play():
    write_mp4(Path("a.mp4"), [BARS] * 17, SIZE, 16, "")
    with av.open("a.mp4") as video:
        stream = video.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, stream.average_rate, stream.frames) == ("h264", "yuv420p", 16, 17)
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)


def test_the_conversion_is_the_one_that_the_tags_name():
    write_mp4(Path("a.mp4"), [BARS], SIZE, 16, "")
    luma = decode("a.mp4", "yuv420p")[0][16, 16::32]
    assert np.abs(luma - (16 + COLOURS @ [0.2126, 0.7152, 0.0722] * 219 / 255)).max() <= 1


def test_colours_do_not_drift_over_five_generations():
    frames = [BARS] * 3
    for _ in range(5):
        write_mp4(Path("a.mp4"), frames, SIZE, 16, "")
        frames = decode("a.mp4")
    assert np.abs(frames[1][16, 16::32] - COLOURS).max() <= 3


@pytest.mark.parametrize("writer", [lambda path: mp4_writer(path, SIZE, 16, ""), lambda path: png_writer(path, "")])
def test_an_interrupted_clip_leaves_nothing(writer):
    clip = Path("clips/a")
    with pytest.raises(KeyboardInterrupt), writer(clip) as write:
        for _ in range(3):
            write(BARS)
        assert not clip.exists()
        raise KeyboardInterrupt
    assert list(clip.parent.iterdir()) == []


def test_disk_space_stays_reserved_for_the_frames_still_to_come(monkeypatch):
    def temporary_file(**options):
        reservations.append(real(**options))
        return reservations[-1]

    reservations = []
    real = space.TemporaryFile
    monkeypatch.setattr(space, "TemporaryFile", temporary_file)
    job = Runner(Settings(device="cpu")).prepare(Job(prompt="a red circle", size="256x256", frames=9, format="png")).job
    sizes = []
    with ClipWriter(job, Path("out"), {}) as clip:
        reserved, _ = reservations
        clip.start("sdpa")
        for _ in range(9):
            sizes.append(os.fstat(reserved.fileno()).st_size)
            clip.write(np.zeros((256, 256, 3), np.uint8))
        clip.finish()
    assert sizes == [left * 2 * 256 * 256 - 2**16 for left in range(9, 0, -1)]
    assert reserved.closed
    assert len(list(clip.path.glob("*.png"))) == 9


@pytest.mark.parametrize(("name", "inner"), [("a.b.mp4", ""), ("a.b", "00000.png")])
def test_clips_that_are_delivered_at_once_all_get_a_name_of_their_own(monkeypatch, name, inner):
    def take_name_together(path, wanted, draft):
        if wanted.name == name:
            together.wait(10)
        return take_name(path, wanted, draft)

    together = Barrier(4)
    take_name = delivery._take_name
    monkeypatch.setattr(delivery, "_take_name", take_name_together)
    sources = [Path(f"made{number}", name) for number in range(4)]
    for source in sources:
        (source / inner).parent.mkdir(parents=True)
        (source / inner).write_text(str(source))
    with ThreadPoolExecutor(4) as pool:
        delivered = list(pool.map(lambda source: deliver(source, Path("out", name)), sources))
    assert [(path / inner).read_text() for path in delivered] == [str(source) for source in sources]
    numbered = {name.replace("a.b", f"a.b{number}") for number in ("", "(2)", "(3)", "(4)")}
    assert {path.name for path in Path("out").iterdir()} == numbered


def test_the_output_folder_is_checked_before_sampling(cli, grey_renderer):
    Path("taken").touch()
    status, [line] = cli("generate", "x", "--output-dir", "taken/videos")
    assert (status, grey_renderer.prompts) == (1, [])
    assert "--output-dir" in line["error"]


def test_a_full_output_disk_keeps_the_video(cli, grey_renderer, monkeypatch):
    def copy_to_full_disk(source, target):
        target.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("shutil.copyfile", copy_to_full_disk)
    status, [line] = cli("generate", "x")
    assert status == 1
    assert "No space left" in line["error"]
    assert len(decode(re.search('kept at "(.*)"', line["error"])[1])) == 17
    assert list(Path("outputs").iterdir()) == []


@pytest.mark.parametrize(
    ("comment", "message"),
    [("holiday", "no Reelwright record"), (json.dumps({"generator": "reelwright", "version": 2}), "Update Reelwright")],
)
def test_a_foreign_or_newer_record_is_refused(comment, message):
    write_mp4(Path("a.mp4"), [BARS], SIZE, 16, comment)
    with pytest.raises(UserError, match=message):
        read_job(Path("a.mp4"))
