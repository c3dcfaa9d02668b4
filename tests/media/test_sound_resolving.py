"""Which sound a job gets, and that a source's own follows the frames that the job reads."""

from contextlib import closing
from fractions import Fraction
from pathlib import Path

import pytest
from media_files import encoded, numbered, saved
from PIL import Image
from sound_files import RATE, change_times, click_times, click_video, clicks, heard, sound_file

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.schedule import windows_of
from reelwright.render.inputs import InputMedia
from reelwright.resolve.sound import own_sound, resolve_sound, video_sound
from reelwright.runner import Runner
from shared.errors import UserError
from shared.media.sound_track import Segment, is_silent

NTSC = Fraction(30000, 1001)


def job_with(**options):
    """A resolved job of one window, at 16 fps."""
    job = Runner(Settings(device="cpu")).prepare(Job(model="demo", prompt="a", size="48x32", fps=16)).job
    return job.model_copy(update={"window": 1025} | options)


def near(times):
    return pytest.approx(times, abs=0.001)


@pytest.mark.parametrize("key", ["video", "control_video"])
def test_a_sources_sound_is_within_a_frame_of_the_frames_that_are_read(key):
    click_video("a.mp4", [7, 22, 40], 60, NTSC, picture_start=0.5, sound_start=0.2)
    job = job_with(**{key: "a.mp4"}, frames=29)
    with closing(InputMedia(job)) as media:
        inputs = media.for_window(windows_of(job)[0], None)
    frames = inputs.source_video if key == "video" else inputs.control_video
    sound = heard(*own_sound(job))
    assert sound.shape[1] == 29 * RATE // 16
    lag = 0.5 / NTSC  # of the pictures among the frames, on average
    assert click_times(sound) == pytest.approx([frame / NTSC + lag for frame in (7, 22, 40)], abs=0.003)
    assert click_times(sound) == pytest.approx(change_times(frames, 16), abs=1 / 16)


@pytest.mark.parametrize("rate", [8, 16, 32])
def test_sound_is_not_delayed_if_the_frames_fall_on_the_pictures(rate):
    click_video("a.mov", [rate // 2], rate, rate, "pcm_s16le")
    assert own_sound(job_with(video="a.mov", frames=13)) == [Segment(13 / 16, Path("a.mov"), 0.0)]


def test_sound_ends_with_a_control_video_that_is_shorter_than_the_clip():
    click_video("a.mkv", [4, 20], 16, 16, "flac", sound_seconds=2)
    sound = heard(*own_sound(job_with(control_video="a.mkv", frames=33)))
    assert (sound.shape[1], click_times(sound)) == (33 * RATE // 16, near([0.25]))


@pytest.mark.parametrize(("count", "overlap"), [(32, 9), (5, 9)])
def test_a_continued_clip_starts_with_the_sound_of_the_sources_last_frames(count, overlap):
    click_video("a.mkv", [count - 3, count + 2], count, 16, "flac", sound_seconds=3)
    job = job_with(continue_from="a.mkv", frames=17, overlap=overlap)
    with closing(InputMedia(job)) as media:
        assert change_times(media.continued_frames(), 16) == [6 / 16]
    sound = heard(*own_sound(job))
    assert (sound.shape[1], click_times(sound)) == (17 * RATE // 16, near([6 / 16]))
    assert is_silent(own_sound(job, first=overlap))


def test_a_clip_that_continues_one_video_and_follows_another_has_both_sounds():
    click_video("before.mkv", [14], 16, 16, "flac")
    click_video("control.mkv", [1, 10], 17, 16, "flac")
    job = job_with(continue_from="before.mkv", control_video="control.mkv", frames=17, overlap=5)
    assert click_times(heard(*own_sound(job))) == near([3 / 16, 10 / 16])
    with_the_source = heard(*video_sound("before.mkv", 16), *own_sound(job, first=5))
    assert (with_the_source.shape[1], click_times(with_the_source)) == (28 * RATE // 16, near([14 / 16, 21 / 16]))


def test_sources_without_sound_give_silence_of_their_length():
    first, second = map(Image.fromarray, numbered(2))
    Path("frames").mkdir()
    saved(first, "frames/1.png")
    gif = saved(first, "a.gif", save_all=True, append_images=[second], duration=250)
    lengths = {"frames": 1 / 16, "frames/1.png": 1 / 16, gif: 0.5, encoded("a.mp4", numbered(4), rate=16): 0.25}
    for source, seconds in lengths.items():
        assert video_sound(source, 16) == [Segment(seconds)]


@pytest.mark.parametrize(
    ("audio", "format", "keeps_own", "is_kept", "notice"),
    [
        (None, "mp4", False, False, "Set audio to source"),
        (None, "mp4", True, True, None),
        ("source", "mp4", False, True, None),
        ("none", "mp4", True, False, None),
        ("none", "png", True, False, None),
        (None, "png", False, False, "PNG frames hold none"),
        (None, "png", True, False, "PNG frames hold none"),
        ("source", "png", False, False, "PNG frames hold none"),
    ],
)
def test_a_sources_sound_is_kept_or_declined_or_named_in_a_notice(audio, format, keeps_own, is_kept, notice):
    own = video_sound(click_video("a.mkv", [2], 8, 16, "flac"), 16)
    track, notices = resolve_sound(audio, own, format, keeps_own)
    assert list(track) == (own if is_kept else [])
    assert [notice in text and '"a.mkv"' in text for text in notices] == ([True] if notice else [])


def test_only_a_job_that_asks_for_a_sound_that_is_not_there_gets_a_notice():
    assert resolve_sound(None, [Segment(1)], "mp4", keeps_own=True) == ((), [])
    _, (notice,) = resolve_sound("source", [Segment(1)], "mp4")
    assert "no input video has sound" in notice


def test_a_file_replaces_the_sources_sound_over_the_whole_clip():
    own = [*video_sound(click_video("a.mkv", [2], 8, 16, "flac"), 16), Segment(1)]
    music = sound_file("music.wav", clicks([1], 2), "pcm_s16le")
    assert resolve_sound(music, own, "mp4", keeps_own=True) == ((Segment(1.5, Path(music)),), [])
    with pytest.raises(UserError, match=r'audio: PNG frames cannot hold "music\.wav"'):
        resolve_sound(music, own, "png")


def test_a_source_with_broken_sound_is_refused_only_if_the_sound_is_wanted():
    def spoil(packets):
        for packet in packets[10:]:
            packet.update(b"\x5a" * packet.size)
        return packets

    own = video_sound(click_video("a.mp4", [2], 25, edit=spoil), 25)
    assert resolve_sound(None, own, "mp4")[0] == ()
    with pytest.raises(UserError, match=r'audio: "a\.mp4" is damaged.* Or set audio to none'):
        resolve_sound("source", own, "mp4")
