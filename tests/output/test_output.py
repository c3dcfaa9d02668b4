import errno
import json
import re
from pathlib import Path

import av
import numpy as np
import pytest

from reelwright import UserError
from reelwright.output import read_job
from shared.media.names import unique_name
from shared.media.video import EXACT_ROUNDING, write_mp4, write_pngs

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


@pytest.mark.parametrize("write", [lambda *to: write_mp4(*to, SIZE, 16, ""), lambda *to: write_pngs(*to, "")])
def test_an_interrupted_clip_leaves_nothing(write):
    clip = Path("clips/a")

    def frames():
        yield from [BARS] * 3
        assert not clip.exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(clip, frames())
    assert list(clip.parent.iterdir()) == []


def test_the_output_folder_is_checked_before_sampling(cli, grey_engine):
    Path("taken").touch()
    status, [line] = cli("generate", "x", "--output-dir", "taken/videos")
    assert (status, grey_engine.prompts) == (1, [])
    assert "--output-dir" in line["error"]


def test_a_full_output_disk_keeps_the_video(cli, grey_engine, monkeypatch):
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
