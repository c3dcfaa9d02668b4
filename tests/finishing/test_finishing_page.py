"""Finishing on the page and in its queue: the controls, the guards of a shared page, and kept inputs."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from reelwright import Job, UserError
from reelwright.finishing.stage import Finisher
from reelwright.job.settings import Settings
from reelwright.output import read_job
from reelwright.queue.lease import Lease
from reelwright.queue.worker import QueueWorker
from reelwright.ui.api import _with_paths
from reelwright.ui.app_state import AppState
from reelwright.ui.files import scratch_folder
from reelwright.ui.presets import save_preset
from reelwright.ui.restore import permitted
from shared.media.video import write_mp4
from tests.finishing.finishing_files import SMALL, music, probe, upscaler
from tests.media.media_files import encoded, numbered
from tests.media.sound_files import click_video
from tests.ui.form_user import User


def page(is_remote=False):
    return AppState(Settings(device="cpu", model_folders=["Comfy"]), is_remote)


def uploaded(file):
    return shutil.move(file, scratch_folder())


def photo(name="photo.png"):
    Image.new("RGB", (32, 32)).save(name)
    return str(Path(name).absolute())


def work(app):
    lease = Lease(app.queue)
    worker = QueueWorker(lease, app.settings)
    worker.recover()
    while entry := lease.claim():
        worker.run(entry)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_finished_jobs_record_comes_back_through_the_form_whole(grey_renderer, is_remote):
    upscaler("Comfy/models/upscale_models/4x tiny.safetensors")
    user = User(is_remote, model_folders=["Comfy"])
    app = user.app
    shots = ["a red circle", {"prompt": "a blue square", "image": uploaded(photo()), "seconds": 0.25}]
    finishing = {"output_fps": 32, "interpolator": "ffmpeg", "output_size": "48x64", "upscaler": "4x tiny.safetensors"}
    id = app.submit(Job.parse(SMALL | finishing | {"shots": shots, "audio": uploaded(music()), "metadata": "full"}))
    shutil.rmtree(scratch_folder().parent)  # the queue has its own copies
    work(app)
    video = Path(app.queue.get(id).output)
    assert probe(video).shape == (48, 64, 32, 18)
    assert probe(video).sound_seconds

    recorded = read_job(video)
    user.receive(user.form.fill(recorded))
    assert user.state["report"] == []
    (restored,) = user.generate()
    assert restored.with_media(lambda path: Path(path).name).given() == (
        recorded.with_media(lambda path: Path(path).name).given()
    )


def test_the_form_keeps_an_input_videos_sound_unless_told_otherwise():
    def audio(key, file, preset=None, **typed):
        user = User()
        user.press({"video": "Restyle", "continue_from": "Extend"}[key])
        user.upload(key, file)
        user.type(**typed)
        if preset:
            user.do("preset", preset)
        return user.generate()[0].audio

    loud, silent = click_video("loud.mp4", [2], 9), encoded("silent.mp4", numbered(9))
    save_preset("mute", Job(audio="none"))
    assert audio("video", loud) == audio("continue_from", loud) == "source"
    assert audio("video", loud, audio="none") == audio("video", loud, preset="mute") == "none"
    assert audio("video", silent) is None


def test_a_saved_preset_holds_no_upload():
    saved = save_preset("mine", Job(audio=uploaded(music()), output_fps=32))
    assert json.loads(saved.read_text()) == {"version": 1, "output_fps": 32}


@pytest.mark.parametrize(
    "options",
    [
        {"audio": "private.png"},
        {"interpolator": "private.png"},
        {"upscaler": "Comfy/../private.png"},
        {"shots": ["a", {"image": "private.png"}]},
        {"shots": [{"reference_images": ["private.png"]}]},
        {"shots": ["a", {"loras": ["private.png"]}]},
    ],
)
def test_a_shared_page_takes_no_path_in_any_new_place(options):
    photo("private.png")
    with pytest.raises(UserError, match="a shared page takes no paths"):
        page(is_remote=True).prepare(Job.parse(SMALL | options))


@pytest.mark.parametrize("key", ["model", "upscaler", "loras"])
def test_a_shared_page_follows_no_path_in_a_kept_sources_record(key):
    record = {"generator": "reelwright", "version": 1, "job": SMALL | {key: photo("private.png")}}
    write_mp4(Path("source.mp4"), numbered(5), (48, 32), 16, json.dumps(record))
    with pytest.raises(UserError, match="a shared page takes no paths"):
        page(is_remote=True).prepare(Job(continue_from=uploaded("source.mp4"), keep_source=True))


def test_a_shared_page_names_the_files_of_a_record_that_it_will_not_show():
    job = Job.parse({"audio": Path(music()).absolute(), "shots": [{"image": photo()}]})
    shown, notices = permitted(page(is_remote=True), job)
    assert (shown.audio, shown.shots[0].image) == (music(), "photo.png")
    assert [notice.split('"')[1] for notice in notices] == [music(), "photo.png"]


def test_the_api_takes_uploads_as_sound_and_in_shots():
    track, image = uploaded(music()), uploaded(photo())
    job = _with_paths({"audio": {"path": track}, "shots": ["a", {"image": {"path": image}}]})
    assert job == {"audio": track, "shots": ["a", {"image": image}]}
    with pytest.raises(UserError, match="not uploaded"):
        _with_paths({"shots": [{"image": {"path": photo()}}]})


def test_a_retry_after_a_fault_in_finishing_samples_nothing(grey_renderer, spy):
    app = page()
    spy(Finisher, "write_all", fails=[1])
    id = app.submit(Job.parse(SMALL | {"output_size": "64x64", "image": photo()}))
    work(app)
    assert app.queue.get(id).status == "failed"
    app.queue.retry(id)
    work(app)
    assert (app.queue.get(id).status, len(grey_renderer.prompts)) == ("done", 1)


@pytest.mark.parametrize("format", ["mp4", "png"])
@pytest.mark.parametrize("method", ["keep", "finish"])
def test_a_job_without_a_record_is_not_doubled_by_a_crash(grey_renderer, monkeypatch, format, method):
    app = page()
    id = app.submit(Job.parse(SMALL | {"metadata": "none", "format": format}))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Lease, method, lambda *arguments, **keywords: sys.exit())
        work(app)
    work(app)
    assert (app.queue.get(id).status, len(grey_renderer.prompts), len(list(Path("outputs").iterdir()))) == (
        "done",
        1,
        1,
    )
