"""Sound is read from files as people have them, keeps its time, and is written beside the picture."""

import tracemalloc
import wave
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from media_files import encoded, numbered
from sound_files import RATE, add_sound, change_times, click_times, click_video, clicks, heard, played, sound_file

from reelwright.resolve.sound import video_sound
from shared.errors import UserError
from shared.media.inputs import load_video
from shared.media.sound import read_track
from shared.media.sound_check import check_segment
from shared.media.sound_track import Segment
from shared.media.video import write_mp4

NTSC = Fraction(30000, 1001)
TIMES = [0.1, 0.75, 1.4]
SOUND_FILES = [
    ("Song (feat. Zoë).MP3", "libmp3lame", 44100, "stereo"),
    ("a.wav", "pcm_u8", 8000, "mono"),
    ("a.wav", "pcm_s24le", 96000, "5.1"),
    ("a.wav", "pcm_f32le", 37801, "stereo"),
    ("a.flac", "flac", 44100, "stereo"),
    ("a.m4a", "aac", 22050, "mono"),
    ("a.m4a", "aac", 48000, "5.1"),
    ("a.m4a", "alac", 44100, "stereo"),
    ("a.opus", "libopus", 48000, "mono"),
    ("a.webm", "libopus", 48000, "stereo"),
    ("a.ogg", "vorbis", 44100, "stereo"),
    ("a.aiff", "pcm_s16be", 11025, "mono"),
]


def near(times, within=0.0015):
    return pytest.approx(times, abs=within)


def hiss(name, seconds, codec, **options):
    """A file whose bytes are spread evenly over its time."""
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, (1, round(seconds * RATE))).astype(np.float32)
    return Path(sound_file(name, samples, codec, **options))


@pytest.mark.parametrize(("name", "codec", "rate", "layout"), SOUND_FILES)
def test_a_sound_file_keeps_its_time_and_is_padded(name, codec, rate, layout):
    samples = clicks(TIMES, 1.5, rate, av.AudioLayout(layout).nb_channels)
    path = Path(sound_file(name, samples, codec, rate, layout, cover=codec in ("libmp3lame", "flac")))
    sound = heard(Segment(2, path))
    assert sound.shape == (2, 2 * RATE)
    assert click_times(sound) == near(TIMES)
    assert sound.max(axis=1) == pytest.approx([0.8, 0.8], abs=0.15)  # mono is no quieter, and 5.1 does not clip
    assert check_segment(Segment(1.5, path)) == []
    assert check_segment(Segment(2, path)) == [f'The sound of "{name}" is 0.5 s too short, so silence follows it.']


def test_left_and_right_stay_apart():
    samples = np.concatenate([clicks([0.1], 0.5), clicks([0.3], 0.5)])
    write_mp4(
        Path("a.mp4"),
        numbered(8),
        (48, 32),
        16,
        "",
        [Segment(1, Path(sound_file("a.wav", samples, "pcm_s16le", layout="stereo")))],
    )
    sound, _, _ = played("a.mp4")
    assert click_times(sound[:1]) + click_times(sound[1:]) == near([0.1, 0.3])


def test_segments_are_cut_and_joined_to_the_sample():
    ramp = np.arange(3 * RATE, dtype=np.float32)[None] / (3 * RATE)
    path = Path(sound_file("a.wav", ramp, "pcm_f32le"))
    sound = heard(Segment(0.25, path, 2.5), Segment(0.5), Segment(0.5, path, -0.25), Segment(0.5, path, 2.75))
    quarter = np.zeros(RATE // 4)
    expected = [ramp[0, 120_000:132_000], quarter, quarter, quarter, ramp[0, :12_000], ramp[0, 132_000:], quarter]
    assert np.array_equal(sound[1], np.concatenate(expected))


def test_rounding_does_not_add_up_over_segments():
    assert heard(*[Segment(float(1 / NTSC))] * 300).shape[1] == 300 / NTSC * RATE


@pytest.mark.parametrize(("picture_start", "sound_start"), [(0, 0.12), (100, 99.7)])
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "aac"), ("a.mov", "pcm_s16le"), ("a.mkv", "libopus"), ("a.ts", "ac3"), ("a.flv", "libmp3lame")],
)
def test_a_videos_sound_follows_its_picture(name, codec, picture_start, sound_start):
    click_video(name, [5, 20, 35], 40, 25, codec, picture_start, sound_start)
    assert change_times(load_video(name, 25), 25) == near([0.2, 0.8, 1.4])
    assert click_times(heard(*video_sound(name, 25))) == near([0.2, 0.8, 1.4])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_gap_in_the_sound_does_not_move_what_follows(name):
    click_video(name, [5, 35], 40, edit=lambda packets: packets[:20] + packets[50:])
    (segment,) = video_sound(name, 25)
    assert check_segment(segment) == [f'The sound of "{name}" has gaps of 0.6 s in all, which stay silent.']
    assert click_times(heard(*video_sound(name, 25))) == near([0.2, 1.4])


@pytest.mark.parametrize("jump", [0, 3600])
@pytest.mark.parametrize("sound_seconds", [0.6, 0.9])
def test_recordings_that_were_joined_stay_in_step(jump, sound_seconds):
    first = click_video("1.ts", [5, 10], 20, picture_start=10, sound_start=10, sound_seconds=sound_seconds)
    second = click_video("2.ts", [8], 20, picture_start=10 + jump, sound_start=10 + jump)
    Path("a.ts").write_bytes(Path(first).read_bytes() + Path(second).read_bytes())
    assert click_times(heard(*video_sound("a.ts", 25))) == near(change_times(load_video("a.ts", 25), 25))


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"), [("mp3", "libmp3lame", 48000), ("opus", "libopus", 48000), ("aac", "aac", 24000)]
)
def test_sound_files_that_were_joined_play_one_after_the_other(suffix, codec, rate):
    first = sound_file(f"1.{suffix}", clicks([0.5], 1), codec)
    second = sound_file(f"2.{suffix}", clicks([0.25], 1, rate), codec, rate)
    Path("joined").write_bytes(Path(first).read_bytes() + Path(second).read_bytes())
    segment = Segment(2, Path("joined"))
    assert click_times(heard(segment)) == near([0.5, 1.25], 0.12)  # each keeps its encoder's padding
    check_segment(segment)


def test_the_default_stream_is_read():
    with av.open("a.mkv", "w") as container:
        _, commentary = add_sound(container, clicks([0.1], 0.5), "flac")
        stream, main = add_sound(container, clicks([0.3], 0.5), "flac")
        stream.disposition = av.stream.Disposition.default
        container.mux([*commentary(), *main()])
    assert click_times(heard(Segment(1, Path("a.mkv")))) == near([0.3])


def test_tags_that_are_not_utf8_do_no_harm():
    path = Path(sound_file("a.wav", clicks([0.1], 0.5), "pcm_s16le"))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"Caf\xe9"))
    assert click_times(heard(Segment(1, path))) == near([0.1])


@pytest.mark.parametrize(("fps", "count"), [(16, 1), (16, 25), (NTSC, 20), (NTSC, 61), (120, 100)])
def test_the_written_sound_is_as_long_as_the_picture_and_in_step(fps, count):
    path = Path(sound_file("a.mp3", clicks([0.03, 0.6], 1, 44100), "libmp3lame", 44100))
    write_mp4(Path("a.mp4"), [np.zeros((18, 34, 3), np.uint8)] * count, (34, 18), fps, "", [Segment(1.2, path)])
    sound, picture_seconds, sound_seconds = played("a.mp4")
    assert picture_seconds == near(count / fps, 1e-9)
    assert sound_seconds == near(count / fps, 0.001)
    assert click_times(sound) == near([time for time in (0.03, 0.6) if time < count / fps], 0.0002)
    with av.open("a.mp4") as container:
        picture = container.streams.video[0]
        assert (picture.average_rate, picture.frames, picture.width, picture.height) == (fps, count, 34, 18)


def test_a_silent_track_changes_no_byte():
    write_mp4(Path("a.mp4"), numbered(3), (48, 32), 16, "")
    write_mp4(Path("b.mp4"), numbered(3), (48, 32), 16, "", [Segment(1)])
    assert Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes()


def test_samples_that_are_no_numbers_become_silence():
    samples = clicks([0.3], 0.5)
    samples[0, 100:103] = np.nan, np.inf, -np.inf
    write_mp4(
        Path("a.mp4"), numbered(8), (48, 32), 16, "", [Segment(1, Path(sound_file("a.wav", samples, "pcm_f32le")))]
    )
    assert click_times(played("a.mp4")[0]) == near([0.3])


def test_a_track_that_has_gone_leaves_no_video():
    with pytest.raises(UserError, match=r"gone\.wav"):
        write_mp4(Path("a.mp4"), numbered(3), (48, 32), 16, "", [Segment(1, Path("gone.wav"))])
    assert not list(Path().glob("*.mp4")) + list(Path().glob(".*.partial"))


def test_memory_does_not_grow_with_the_length():
    path = Path(sound_file("a.wav", np.zeros((1, 20 * 8000), np.float32), "pcm_u8", 8000))
    tracemalloc.start()
    try:
        length = sum(chunk.shape[1] for chunk in read_track([Segment(600, path)]))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert length == 600 * RATE
    assert peak < 2 * 2**20  # the file alone is 7.7 MB once decoded


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp3", "libmp3lame"), ("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.m4a", "aac"), ("a.webm", "libopus")],
)
def test_a_file_that_is_cut_short_is_refused_only_if_the_missing_part_is_needed(name, codec):
    path = hiss(name, 3, codec, options={"movflags": "+faststart"} if codec == "aac" else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert check_segment(Segment(1, path)) == []
    with pytest.raises(UserError, match=f'"{name}" is cut short'):
        check_segment(Segment(3, path))


@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "libmp3lame"), ("a.m4a", "aac"), ("a.flac", "flac")])
def test_damage_is_refused_only_in_the_part_that_is_needed(name, codec):
    path = hiss(name, 6, codec)
    data = bytearray(path.read_bytes())
    sixth = len(data) // 6
    data[3 * sixth : 4 * sixth] = bytes(sixth)
    path.write_bytes(data)
    assert check_segment(Segment(1, path)) == []
    with pytest.raises(UserError, match=f'"{name}" is damaged'):
        check_segment(Segment(6, path))


def test_pages_that_an_ogg_has_lost_get_a_notice():
    path = hiss("a.opus", 6, "libopus")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 5 // 12] + bytes(100) + data[len(data) * 5 // 12 + 100 :])
    assert check_segment(Segment(6, path)) == ['The sound of "a.opus" has gaps of 1.0 s in all, which stay silent.']


def test_one_bad_packet_gets_a_notice_and_moves_nothing():
    def spoil(packets):
        packets[30].update(b"\x5a" * packets[30].size)
        return packets

    (segment,) = video_sound(click_video("a.mp4", [5, 35], 40, edit=spoil), 25)
    assert check_segment(segment) == ['0.02 s of "a.mp4" cannot be decoded, and are left out.']
    assert click_times(heard(segment)) == near([0.2, 1.4])


def test_files_that_give_no_sound_are_refused_with_the_cause():
    Path("empty.mp3").touch()
    Path("page.mp3").write_text("<html>Not found</html>")
    Path("folder").mkdir()
    Path("list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nheader.wav\n")
    Path("header.wav").write_bytes(hiss("header.wav", 1, "pcm_s16le", options={"fflags": "bitexact"}).read_bytes()[:44])
    with wave.open("desk.wav", "w") as recording:
        recording.setparams((9, 2, RATE, 0, "NONE", ""))
        recording.writeframes(bytes(18_000))
    Path("codec.mov").write_bytes(
        Path(sound_file("a.mov", clicks([], 0.1), "pcm_s16le")).read_bytes().replace(b"sowt", b"xyzw")
    )
    causes = {
        "desk.wav": "9 channels",
        "codec.mov": "codec that cannot be decoded",
        "missing.mp3": "There is no file",
        "folder": "There is no file",
        "empty.mp3": "no sound format",
        "page.mp3": "no sound format",
        "list.m3u8": "no sound format",
        "header.wav": "cut short",
        encoded("silent.mp4", numbered(3)): "has no sound",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause) as error:
            check_segment(Segment(1, Path(name)))
        assert name in str(error.value)
