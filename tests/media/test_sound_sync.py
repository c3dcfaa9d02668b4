"""A click track stays within one frame of the picture, through real jobs on the demo model.

In the source, a square swings from side to side at 29.97 fps, and a click sounds whenever it crosses the middle.
Run with -s to see the offsets.
"""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from click.testing import CliRunner
from sound_files import click_times, clicks, played, video_with_sound

from reelwright import Job
from reelwright.cli.main import commands
from reelwright.job.settings import Settings
from reelwright.runner import Runner

NTSC = Fraction(30000, 1001)
SIDE = 64
SWING = 33  # frames from one crossing to the next, so each falls differently between the frames of another rate


def swinging_square(count):
    """Writes the source. Its streams start at different times, as in many recordings."""
    frames = np.full((count, SIDE, SIDE, 3), (18, 18, 24), np.uint8)
    for number, frame in enumerate(frames):
        phase = (number + 1) % (2 * SWING)
        left = 1 + min(phase, 2 * SWING - phase)  # the only speed that the demo's VAE has learnt
        frame[18:47, left : left + 29] = (230, 40, 40)
    # The square is in the middle half way between two frames.
    crossings = [float((frame - 1 + SWING / 2) / NTSC) for frame in range(0, count - SWING // 2, SWING)]
    first, sound_start = 15, 0.2
    lead = float(first / NTSC) - sound_start
    samples = clicks([lead + time for time in crossings], lead + float(count / NTSC))
    return video_with_sound("source.mp4", frames, NTSC, samples, first=first, sound_start=sound_start), crossings


def crossing_times(path):
    """When the square crosses the middle, by its places in the frames on either side. Also returns the frame rate."""
    with av.open(str(path)) as container:
        fps = container.streams.video[0].average_rate
        frames = [(frame.time, frame.to_ndarray(format="gray")) for frame in container.decode(video=0)]
    times = np.array([time for time, _ in frames])
    columns = np.array([(luma - 35.0).clip(0).sum(0) for _, luma in frames])  # chroma has half the resolution
    places = columns @ np.arange(SIDE) / columns.sum(1) - (SIDE - 1) / 2
    before = np.flatnonzero(np.diff(places > 0))
    return times[before] + places[before] / (places[before] - places[before + 1]) / float(fps), fps


def assert_in_step(label, path, clicked_at, fps):
    """Returns the clip's length."""
    sound, picture_seconds, sound_seconds = played(path)
    crossings, written_fps = crossing_times(path)
    assert written_fps == fps
    assert sound_seconds == pytest.approx(picture_seconds, abs=0.001)
    assert click_times(sound) == pytest.approx(clicked_at, abs=0.02)  # restyling delays it by half a picture
    # An extension's new frames may have further crossings.
    offsets = crossings[: len(clicked_at)] - click_times(sound)
    print(f"{label}: the picture follows the click by {1000 * offsets.min():.1f} to {1000 * offsets.max():.1f} ms")
    assert np.abs(offsets).max() < 1 / fps
    return picture_seconds


def generate(**options):
    job = Job(model="demo", prompt="a red square moving right", steps=10, shift=1, guidance=1, seed=1, **options)
    return Runner(Settings(device="cpu", output_dir="out")).generate(job).output


def restyle(source, frames, **options):
    return generate(video=source, strength=0.1, size=f"{SIDE}x{SIDE}", frames=frames, audio="source", **options)


@pytest.mark.parametrize("frames", [33, pytest.param(161, marks=pytest.mark.slow)])
def test_clicks_stay_in_step_through_restyling_interpolation_and_extension(frames):
    source, crossings = swinging_square(round(frames / 16 * NTSC))
    restyled = restyle(source, frames, output_fps=32, interpolator="ffmpeg")
    assert assert_in_step("Restyled and interpolated", restyled, crossings, 32) == pytest.approx(frames / 16, abs=0.001)
    extended = generate(continue_from=str(restyled), keep_source=True, frames=9, interpolator="ffmpeg")
    assert assert_in_step("Then extended", extended, crossings, 32) == pytest.approx((frames + 8) / 16, abs=0.001)


@pytest.mark.slow
def test_clicks_stay_in_step_through_each_step_alone():
    source, crossings = swinging_square(302)
    restyled = restyle(source, 161)
    assert_in_step("Restyled", restyled, crossings, 16)

    arguments = ["finish", str(restyled), "--output-fps", "24", "--interpolator", "ffmpeg", "--output-dir", "finished"]
    result = CliRunner().invoke(commands, [*arguments, "--device", "cpu"])
    assert result.exit_code == 0, result.output
    (finished,) = Path("finished").glob("*.mp4")
    assert_in_step("Then finished at 24 fps", finished, crossings, 24)

    extended = generate(continue_from=source, keep_source=True, frames=9, interpolator="ffmpeg")
    assert_in_step("The source, extended", extended, crossings, NTSC)

    continued = generate(continue_from=str(restyled), overlap=17, window=33, frames=25, audio="source")
    last_second = [time - 9 for time in crossings if time > 9]
    assert_in_step("Continued from its last 17 frames", continued, last_second, 16)
