"""The Queue tab and the API's sweeps, without a browser."""

import io
import re
from pathlib import Path

import av
import pytest
from browsing import HTML
from markupsafe import Markup
from own_routes import Refused, Routes
from videos import SMALL

from reelwright import Job, UserError
from reelwright.output import read_job
from reelwright.queue.entry import Progress
from reelwright.queue.lease import Lease
from reelwright.ui import queue_view
from reelwright.ui.api import jobs_of


@pytest.fixture
def page(home):
    return Routes()


def submit(page, prompt, **options):
    return page.app.submit(Job.parse(SMALL | {"prompt": prompt} | options))


def act(page, action, id=0):
    page.post("/queue/act", action=action, id=id)


def offered(row):
    return re.findall(r'data-action="([\w-]+)"', row)


def test_a_waiting_job_is_moved_released_and_removed(page):
    a, b, c = (submit(page, prompt) for prompt in (HTML, "b", "c"))
    act(page, "first", c)
    act(page, "down", a)
    assert list(page.rows()) == [c, b, a]
    assert "<img src=x" not in page.rows()[a] and HTML in Markup(page.rows()[a]).unescape()

    page.app.queue.hold(b)
    assert ">held<" in page.rows()[b] and "release" in offered(page.rows()[b])
    act(page, "release", b)
    assert offered(page.rows()[b]) == ["first", "up", "down", "edit", "cancel", "remove"]
    act(page, "remove", b)
    assert list(page.rows()) == [c, a]
    for action, id, cause in [("up", b, f"no job {b}"), ("retry", a, "is waiting"), ("_read", a, "no such action")]:
        with pytest.raises(Refused, match=cause):
            act(page, action, id)


def test_a_finished_row_plays_and_downloads_its_video_or_its_frames(page, work):
    video, frames = submit(page, "a"), submit(page, "b", format="png")
    work()
    for id in (video, frames):
        assert offered(page.rows()[id]) == ["play", "download", "remove"]
        with av.open(io.BytesIO(page.get(f"/queue/video/{id}").content)) as played:
            assert len(list(played.decode(video=0))) == 5
    saved = Path(page.app.queue.get(video).output)
    assert page.get(f"/queue/file/{video}").content == saved.read_bytes()

    page.post("/gallery/delete", ids=page.ids(search="prompt:a"))
    assert offered(page.rows()[video]) == ["remove"] and "no longer where it was saved" in page.rows()[video]
    with pytest.raises(Refused, match="no longer there"):
        page.get(f"/queue/video/{video}")


def test_a_row_shows_its_notices_and_that_it_was_interrupted(page, work):
    id = submit(page, "a", strength=0.5)
    assert re.search("<details>.*has no effect", page.rows()[id])
    (killed := Lease(page.app.queue)).claim()
    killed.report(Progress(stage="denoise", done=1, total=2))
    assert "Denoise: 1 of 2" in page.rows()[id]
    work()
    row = Markup(page.rows()[id]).unescape()
    assert ">done<" in row and "It was interrupted at 1 of 2 (denoise)." in row
    assert "has no effect" in row and "<details>" not in row


def test_a_long_queue_is_counted_whole_and_listed_in_part(page, monkeypatch):
    monkeypatch.setattr(queue_view, "MAX_WAITING_SHOWN", 2)
    submit(page, "a", repeat=5)
    view = page.get("/queue/view").json()
    assert (len(view["rows"]), "5 waiting" in view["bar"], "And 3 more" in view["footer"]) == (2, True, True)
    assert page.get("/queue/view", params={"known": view["digest"]}).json() is None
    act(page, "pause")
    assert "Paused" in page.get("/queue/view", params={"known": view["digest"]}).json()["bar"]


def test_a_job_without_a_video_says_why(page):
    waiting, cancelled = submit(page, "a"), submit(page, "b")
    act(page, "cancel", cancelled)
    for id, cause in [(waiting, "no video yet"), (cancelled, "is cancelled, so it will have no video")]:
        with pytest.raises(UserError, match=cause):
            page.app.queue.get(id).saved_video()
    (lease := Lease(page.app.queue)).claim()
    lease.finish("failed", error="No space left.")
    with pytest.raises(Refused, match=r"failed, so it has no video\. No space left"):
        page.get(f"/queue/file/{waiting}")


def test_a_rows_error_and_notices_name_the_pages_controls(page):
    id = submit(page, "a")
    (lease := Lease(page.app.queue)).claim()
    lease.note(["output_fps has no effect."])
    lease.finish("failed", error="Try --output-size 64x64.")
    assert "Delivered frame rate has no effect." in page.rows()[id] and "Try Delivered size 64x64." in page.rows()[id]


def test_two_jobs_with_one_name_and_seed_give_two_files(page, work):
    ids = [submit(page, "a", name="boat", seed=1) for _ in range(2)]
    work()
    saved = [Path(page.app.queue.get(id).output) for id in ids]
    assert [(path.name, read_job(path).seed) for path in saved] == [("boat.mp4", 1), ("boat(2).mp4", 1)]


def test_a_sweep_gives_a_job_for_each_value_and_they_share_each_drawn_seed(page):
    jobs = jobs_of(page.app, SMALL | {"prompt": "a", "repeat": 2, "sweep": {"steps": [2, 3]}})
    assert [job.steps for job in jobs] == [2, 2, 3, 3]
    seeds = [job.seed for job in jobs]
    assert seeds[:2] == seeds[2:] and len(set(seeds)) == 2
    assert len(page.app.submit_all(jobs)) == 4


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ({"image": ["/etc/a.png"]}, "no paths on the server"),
        ({"preset": ["./mine.json"]}, "no paths on the server"),
        ({"model": ["demo", "./mine.safetensors"]}, "no paths on the server"),
        ({"steps": [2, 0]}, "steps"),
        ({"seed": list(range(1000)), "steps": list(range(1, 1000))}, "jobs"),
    ],
    ids=lambda value: next(iter(value)),
)
def test_a_sweep_passes_the_shared_pages_checks_and_is_queued_whole_or_not_at_all(home, sweep, cause):
    app = Routes(is_remote=True).app
    with pytest.raises(UserError, match=cause):
        app.submit_all(jobs_of(app, SMALL | {"prompt": "a", "sweep": sweep}))
    assert app.queue.counts() == {}
