"""Which picture each frame shows, and how much is decoded to find it."""

from contextlib import closing
from itertools import accumulate
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from media_files import X265, encoded, numbered, numbers, saved
from PIL import Image

from shared.errors import UserError
from shared.media.inputs import VideoReader, count_frames, load_video

B_FRAMES = {
    "libx264": {"x264-params": "bframes=3:b-adapt=0:scenecut=0:keyint=12"},
    "libx265": {"x265-params": f"bframes=3:b-adapt=0:{X265}"},
    "mpeg4": {"bf": "2", "sc_threshold": "1000000000"},
    "mpeg2video": {"bf": "2", "sc_threshold": "1000000000"},
}


def with_b_frames(name, count=32, codec="libx264", **settings):
    return encoded(name, numbered(count), codec, options=B_FRAMES[codec], **settings)


def animation(name, pictures, delays):
    first, *rest = map(Image.fromarray, pictures)
    return saved(first, name, save_all=True, append_images=rest, duration=delays, lossless=True)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "libx264") for suffix in ("avi", "asf", "mpg", "flv", "ts", "mkv", "mp4")),
        *((f"a.{suffix}", "mpeg4") for suffix in ("avi", "asf", "mp4")),
        *((f"a.{suffix}", "mpeg2video") for suffix in ("avi", "mpg", "ts")),
        ("a.mp4", "libx265"),
    ],
)
def test_b_frames_are_all_kept_in_order(name, codec):
    with_b_frames(name, codec=codec)
    assert numbers(load_video(name, 25)) == list(range(32))
    assert numbers(load_video(name, 10)) == [frame * 25 // 10 for frame in range(13)]
    assert numbers(load_video(name, 25, limit=3, from_end=True)) == [29, 30, 31]


def test_the_packed_b_frames_of_xvid_are_in_order():
    """PyAV cannot write these. The file is `numbered(32)` after `ffmpeg -c:v libxvid -bf 2`, which loses the end."""
    avi = Path(__file__).parent / "data" / "xvid.avi"
    with av.open(avi) as source, av.open("a.mkv", "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    for path in (avi, "a.mkv"):
        assert numbers(load_video(path, 25)) == [*range(29), 30]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_b_frames_that_were_copied_from_an_avi_are_in_order(name):
    with av.open(with_b_frames("a.avi")) as source, av.open(name, "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream, packet.pts = stream, packet.dts
                copy.mux(packet)
    assert numbers(load_video(name, 25)) == list(range(32))


def test_a_frame_that_an_avi_skips_holds_the_one_before():
    encoded("a.avi", numbered(6), "ffv1", gop_size=1, edit=lambda packets: packets[:2] + packets[4:])
    assert numbers(load_video("a.avi", 25)) == [0, 1, 1, 1, 4, 5]


def shifted(frames):
    def edit(packets):
        for packet in packets:
            packet.pts += frames
            packet.dts += frames
        return packets

    return edit


def test_an_edit_list_hides_the_frames_before_a_cut():
    assert numbers(load_video(with_b_frames("a.mp4", edit=shifted(-5)), 25)) == list(range(5, 32))


def test_each_frame_tells_its_time_in_the_source():
    reader = VideoReader(with_b_frames("a.mkv", edit=shifted(50)), 10)
    assert [reader.time_of(frame) for frame in (0, 1, 12)] == pytest.approx([2.0, 2.1, 3.2])
    assert (reader.count, reader.timeline.end) == (13, pytest.approx(2 + 32 / 25))


def test_a_recording_starts_at_its_first_whole_picture():
    assert numbers(load_video(with_b_frames("a.ts", edit=lambda packets: packets[5:]), 25)) == list(range(12, 32))


@pytest.mark.parametrize("jump", [0, 25 * 3600])
def test_recordings_that_were_joined_play_one_after_the_other(jump):
    parts = with_b_frames("1.ts", 12, edit=shifted(10)), with_b_frames("2.ts", 9, edit=shifted(10 + jump))
    Path("a.ts").write_bytes(b"".join(Path(part).read_bytes() for part in parts))
    assert numbers(load_video("a.ts", 25)) == [*range(12), *range(9)]


def test_a_video_may_change_its_size():
    larger = [pixels.repeat(2, 0).repeat(2, 1) for pixels in numbered(8)[4:]]
    parts = encoded("1.ts", numbered(4)), encoded("2.ts", larger)
    Path("a.ts").write_bytes(b"".join(Path(part).read_bytes() for part in parts))
    frames = load_video("a.ts", 25)
    assert (frames.shape, numbers(frames)) == ((8, 32, 48, 3), list(range(8)))


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.gif", "a.avif"])
def test_an_animation_keeps_each_of_its_delays(name):
    animation(name, numbered(4), [100, 300, 50, 150])
    assert numbers(load_video(name, 20)) == [0, 0, 1, 1, 1, 1, 1, 1, 2, 3, 3, 3]


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.gif"])
@pytest.mark.parametrize("delay", [0, 10])
def test_an_animation_without_delays_plays_as_in_a_browser(name, delay):
    assert numbers(load_video(animation(name, numbered(4), delay), 10)) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["ComfyUI_00001_.webp", "ComfyUI_00001_.png"])
@pytest.mark.parametrize("fps", [16, 24, 30])
def test_an_animation_from_comfyui_is_taken_frame_for_frame(name, fps):
    levels = [*range(100), 99, 99, *range(102, 161)]  # encoders merge the equal frames
    animation(name, [np.full((8, 8, 3), level, np.uint8) for level in levels], int(1000 / fps))
    assert load_video(name, fps)[:, 0, 0, 0].tolist() == levels


def test_timestamps_years_apart_are_refused():
    def years_apart(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * 25 * 10**8
        return packets

    encoded("a.mkv", numbered(3), "ffv1", edit=years_apart)
    animation("a.webp", numbered(9), 2**24 - 1)
    for name in ("a.mkv", "a.webp"):
        for load in (count_frames, lambda path, fps: load_video(path, fps, limit=5, from_end=True)):
            with pytest.raises(UserError, match=f"{name}.* hours by its timestamps, and the limit is 24"):
                load(name, 16)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(-6, 8), st.integers(1, 9)), min_size=1, max_size=6))
def test_reads_in_any_order_give_the_same_frames(reads):
    if not Path("a.mp4").exists():
        with_b_frames("a.mp4", 20)
    expected = [frame * 25 // 30 for frame in range(24)]
    with closing(VideoReader("a.mp4", 30, overlap=4)) as reader:
        for place, (_, length) in zip(accumulate(move for move, _ in reads), reads, strict=True):
            start = place % 24
            assert numbers(reader.read(start, length)) == expected[start : start + length]


def test_a_read_that_failed_can_be_repeated(tmp_path):
    for number, pixels in enumerate(numbered(4)):
        Image.fromarray(pixels).save(f"{number}.png")
    reader = VideoReader(tmp_path, 16)
    Path("2.png").rename("away")
    with pytest.raises(UserError, match=r"2\.png"):
        reader.read()
    Path("away").rename("2.png")
    assert numbers(reader.read()) == [0, 1, 2, 3]
