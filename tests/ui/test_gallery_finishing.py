"""Finishing the gallery's videos through the queue."""

from pathlib import Path

import av
import pytest
from own_routes import Refused, Routes
from videos import add_video

from reelwright.output import read_job


@pytest.fixture
def page(home):
    return Routes()


def test_any_video_gets_a_finished_copy_even_if_it_is_deleted_meanwhile(page, work):
    add_video(page.outputs / "ours.mp4", "a", written=3)
    add_video(page.outputs / "frames", "b", written=2)
    add_video(page.outputs / "holiday.mp4", None, written=1)
    options = {"output_fps": " 32 ", "interpolator": "ffmpeg", "output_size": "64x48"}
    jobs = page.post("/gallery/finish", ids=page.ids(), options=options)
    assert "Finish &#34;ours.mp4&#34;" in page.rows()[jobs[0]] and "edit" not in page.rows()[jobs[0]]
    page.post("/gallery/delete", ids=page.ids())
    work()
    saved = [Path(page.app.queue.get(id).saved_video()) for id in jobs]
    assert [path.name for path in saved] == ["ours_finished.mp4", "frames_finished.mp4", "holiday_finished.mp4"]
    for path in saved:
        with av.open(str(path)) as video:
            stream = video.streams.video[0]
            assert (stream.width, stream.height, stream.average_rate, stream.frames) == (64, 48, 32, 10)
    assert (read_job(saved[0]).prompt, read_job(saved[0]).output_fps, len(page.ids())) == ("a", 32, 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "nothing to do"),
        ({"output_fps": "fast"}, "Delivered frame rate"),
        ({"upscaler": "lanczos"}, "needs Delivered size"),
        ({"steps": 4}, "cannot be applied"),
        ({"audio": "absent.wav"}, '"a.mp4" cannot be finished'),
    ],
)
def test_bad_options_name_the_control_and_queue_nothing(page, options, cause):
    add_video(page.outputs / "a.mp4", "a")
    with pytest.raises(Refused, match=cause):
        page.post("/gallery/finish", ids=page.ids(), options=options)
    assert page.rows() == {}
