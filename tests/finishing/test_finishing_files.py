"""The `finish` command, on videos that exist."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reelwright
from reelwright import UserError
from reelwright.cli.main import commands
from reelwright.output import read_job, read_record
from shared.media.inputs import load_video
from shared.media.rate import exact_rate, own_rate
from shared.media.timeline import Timeline
from shared.media.video import write_mp4
from tests.finishing.finishing_files import SMALL, decoded, flags, music, probe, upscaler
from tests.media.media_files import encoded, marked, numbered, numbers, red_corner
from tests.media.sound_files import change_times, click_times, click_video, played

TELEVISION = Fraction(30000, 1001)
DOUBLED = ["--output-fps", 32, "--interpolator", "ffmpeg"]


@pytest.fixture
def ours(cli, grey_renderer):
    return lambda *more, **options: Path(cli("generate", *flags(SMALL | options), *more)[1][0]["output"])


def packets(video):
    with av.open(str(video)) as container:
        return [(bytes(packet), packet.pts * packet.time_base) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize("name", ["phone.mp4", "Écran 1.MKV"])
def test_anybodys_video_is_finished_at_its_own_rate_with_its_sound_in_step(cli, name):
    before = Path(click_video(name, [6, 21], 30, TELEVISION)).read_bytes()
    status, [line] = cli("finish", name, "--output-fps", 59.94, "--interpolator", "ffmpeg", "--output-size", "96x64")
    assert (status, Path(name).read_bytes()) == (0, before)
    assert probe(line["output"]).shape == (96, 64, 2 * TELEVISION, 60)
    samples, picture_seconds, sound_seconds = played(line["output"])
    assert sound_seconds == pytest.approx(picture_seconds, abs=0.002)
    assert click_times(samples) == pytest.approx(change_times(decoded(line["output"]), 2 * TELEVISION), abs=1 / 59)


def test_our_record_is_kept_and_brought_up_to_date(cli, ours):
    video = ours(output_size="48x48")
    _, [line] = cli("finish", video, *DOUBLED, "--audio", music())
    expected = {"output_fps": 32, "interpolator": "ffmpeg", "audio": str(Path(music()).absolute())}
    assert read_job(Path(line["output"])) == read_job(video).model_copy(update=expected)
    record = read_record(Path(line["output"]))
    assert record["finishing"] == {"upscaler": "Lanczos", "interpolator": "FFmpeg's filter"}
    assert ("mark" in record, record["attention"]) == (False, "sdpa")


def test_cuts_that_the_record_states_are_never_blended(cli, ours, grey_renderer):
    grey_renderer.paint = lambda job, monitor: 100 if "red" in job.prompt else 130
    video = ours("--shot", "red", "--shot", '{"prompt": "blue", "cut": true}')
    _, [line] = cli("finish", video, *DOUBLED)
    assert [round(frame.mean(), -1) for frame in decoded(line["output"])] == [100] * 10 + [130] * 10


def test_a_change_of_sound_or_record_copies_the_picture(cli, tmp_path):
    write_mp4(Path("clip.mp4"), numbered(33), (48, 32), 16, "from another program")
    _, [line] = cli("finish", "clip.mp4", "--audio", music(times=[0.5, 1.5]))
    assert packets(line["output"]) == packets("clip.mp4")
    samples, picture_seconds, sound_seconds = played(line["output"])
    assert (picture_seconds, sound_seconds) == pytest.approx((33 / 16, 33 / 16), abs=0.002)
    assert click_times(samples) == pytest.approx([0.5, 1.5], abs=0.002)
    assert probe(line["output"]).tags["comment"] == "from another program"

    _, [bare] = cli("finish", line["output"], "--audio", "none", "--metadata", "no-paths")
    assert packets(bare["output"]) == packets("clip.mp4")
    assert (probe(bare["output"]).sound_seconds, "comment" in probe(bare["output"]).tags) == (None, False)


@pytest.mark.parametrize("options", [["--metadata", "none"], ["--output-size", "32x48"]])
def test_a_phones_upright_video_stays_upright(cli, options):
    with av.open("upright.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=30, width=96, height=64)
        stream.set_display_rotation(90)
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(marked(), "rgb24")))
        container.mux(stream.encode())
    _, [line] = cli("finish", "upright.mp4", *options)
    assert red_corner(load_video(line["output"], 30)[0]) == ["bottom left"]


def test_paths_can_be_taken_out_afterwards_and_do_not_come_back(cli, ours, tmp_path):
    _, [line] = cli("finish", ours(audio=music()), "--metadata", "no-paths")
    _, [again] = cli("finish", line["output"], "--audio", music("other.mp3"))
    for video in (line["output"], again["output"]):
        assert tmp_path.name.encode() not in Path(video).read_bytes()
        assert probe(video).sound_seconds
    assert read_job(Path(again["output"])).audio == "other.mp3"


def test_bad_files_do_not_stop_the_rest_and_nothing_is_overwritten(cli):
    encoded("good.mp4", numbered(4))
    shutil.copy("good.mp4", "good_finished.mp4")
    Path("empty.mp4").touch()
    Path("cut.mp4").write_bytes(Path("good.mp4").read_bytes()[:300])
    Image.new("RGB", (8, 8)).save("photo.png")
    bad = ["gone.mp4", "empty.mp4", "cut.mp4", "photo.png", music()]
    status, lines = cli("finish", *bad, '"good.mp4"', "--output-size", "96x64", "--output-dir", ".")
    assert (status, [line["status"] for line in lines]) == (1, ["failed"] * 5 + ["done"])
    assert all(name in line["error"] for name, line in zip(bad, lines, strict=False))
    assert Path(lines[-1]["output"]).name == "good_finished(2).mp4"
    assert Path("good_finished.mp4").read_bytes() == Path("good.mp4").read_bytes()


def test_a_dry_run_plans_and_writes_nothing():
    encoded("clip.mp4", numbered(5))
    text = CliRunner().invoke(commands, ["finish", "clip.mp4", "--output-fps", "50", "--dry-run"]).stdout
    assert "Finishing: 48x32 at 25 fps to 48x32 at 50 fps, 10 frames, by RIFE" in text
    assert "a download of about 23.0 MB" in text
    assert not Path("outputs").exists()


def test_a_folder_of_frames_has_the_rate_of_its_record_or_needs_one(cli, ours):
    folder = ours(format="png", output_fps=8, output_size="33x35")
    _, [line] = cli("finish", folder, "--audio", music())
    assert probe(line["output"]).shape == (32, 34, 8, 3)
    assert "The size becomes 32x34, because an mp4 needs even sides." in line["notices"]
    (folder / "record.json").write_text(json.dumps({}))
    assert "--fps 16" in cli("finish", folder, "--audio", music())[1][0]["error"]
    assert probe(cli("finish", folder, "--fps", 12)[1][0]["output"]).shape[2:] == (12, 3)


def test_python_finishes_a_video(rife):
    encoded("clip.mp4", numbered(3))
    result = reelwright.finish(Path("clip.mp4"), output_fps=50, interpolator=rife, output_size="96x64")
    assert numbers(decoded(result.output))[::2] == [0, 1, 2]
    larger = reelwright.finish("clip.mp4", output_size="96x64", upscaler=upscaler())
    assert not np.array_equal(decoded(larger.output), decoded(result.output)[::2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to do"),
        ({"steps": 4}, "steps cannot be applied"),
        ({"upscaler": "esrgan"}, "upscaler needs output_size"),
        ({"output_sise": "8x8"}, "output_size"),
    ],
)
def test_options_that_do_nothing_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        reelwright.finish("clip.mp4", **options)


@given(
    st.sampled_from([8, 12.5, 16, 23.976, 24, 25, 29.97, 30, 32, 59.94, 60, 120]), st.integers(1, 3000), st.booleans()
)
def test_a_videos_own_rate_picks_every_picture_once(fps, count, in_milliseconds):
    rate = exact_rate(fps)
    *starts, end = (round(float(number / rate), 3 if in_milliseconds else 9) for number in range(count + 1))
    timeline = Timeline(starts, end)
    found = own_rate(timeline)
    assert found == rate or (in_milliseconds and count < 3 * fps)
    assert [timeline.picture_of(frame, found) for frame in range(timeline.count_frames(found))] == list(range(count))


def test_pauses_do_not_lower_a_videos_rate():
    numbers = [*range(40), *range(40, 80, 4), *range(200, 240)]
    assert own_rate(Timeline([number / 30 for number in numbers], 8)) == 30
