"""The API, the password, and what a shared page keeps to itself. Nothing here leaves loopback."""

import json
import os
import re
import signal
import sys
import zipfile
from pathlib import Path
from unittest.mock import MagicMock

import gradio as gr
import httpx
import pytest
import stand_in
from fastapi import FastAPI
from fastapi.testclient import TestClient
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image
from processes import until
from served import App

from reelwright import Job, UserError
from reelwright.catalogue.local_files import loras_folder
from reelwright.job.settings import Settings
from reelwright.output import read_job
from reelwright.ui import app as ui
from reelwright.ui import routes
from reelwright.ui.app_state import AppState
from reelwright.ui.files import served_folder
from reelwright.ui.presets import save_preset
from reelwright.ui.restore import permitted, read_dropped
from reelwright.ui.shell import Shell
from reelwright.ui.tabs import settings
from tests.ui.form_user import User, text_of

LOGIN = "reelwright", "harbour"
SMALL = {"prompt": "a red circle", "model": "demo", "size": "32x32", "frames": 5, "steps": 2}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("app"), "--password", LOGIN[1], script=stand_in.__file__)
    yield app
    app.program.kill()


@pytest.fixture(scope="module")
def client(app):
    client = Client(app.url, auth=LOGIN, verbose=False, analytics_enabled=False, download_files=app.home / "fetched")
    yield client
    client.close()


@pytest.fixture
def shared(home):
    return AppState(Settings(device="cpu"), is_remote=True)


@pytest.fixture
def launch(monkeypatch):
    """Serves with Gradio's launch and the worker mocked, and returns what the launch was given."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(signal, "signal", MagicMock())
    monkeypatch.setattr("reelwright.ui.app_state.Supervisor", MagicMock())
    monkeypatch.setattr(ui, "build_page", lambda app: page)
    page = MagicMock(local_url="here", share_url=None)

    def launch(*arguments):
        ui.serve(Settings(device="cpu"), *arguments)
        return page.launch.call_args.kwargs

    return launch


def test_the_default_is_loopback_without_a_link_or_analytics(launch):
    options = launch()
    assert (options["server_name"], options["share"], "auth" in options) == ("127.0.0.1", False, False)
    assert os.environ["GRADIO_ANALYTICS_ENABLED"] == "False"


@pytest.mark.parametrize(("host", "share"), [("0.0.0.0", False), ("studio.example", False), ("127.0.0.1", True)])
def test_anything_wider_has_a_password(launch, capsys, host, share):
    checks = [launch(host, 7860, share, none, False)["auth"] for none in (None, "")]
    made = re.findall(r"password (\S{16,})", capsys.readouterr().out)
    assert [[admits("reelwright", password) for password in made] for admits in checks] == [[1, 0], [0, 1]]
    admits = launch(host, 7860, share, "mine", False)["auth"]
    assert admits("reelwright", "mine") and admits("Reelwright", "mine")
    assert not any(admits(*login) for login in [("reelwright", "Mine"), ("reelwright", "miné"), ("other", "mine")])
    assert "mine" not in capsys.readouterr().out


def test_a_start_removes_what_a_killed_page_left_a_day_ago(launch):
    old, recent = (served_folder() / name / "a.png" for name in ("old", "recent"))
    for file in (old, recent):
        file.parent.mkdir(parents=True)
        file.touch()
    for path in (old, old.parent, recent.parent):
        os.utime(path, (0, 0))
    launch()
    assert (old.parent.exists(), recent.exists()) == (False, True)


def test_a_local_page_answers_only_to_its_own_names_and_takes_no_url_either(launch):
    app = FastAPI(**launch()["app_kwargs"])
    app.get("/{path:path}")(lambda path: path)
    for host, status in {"localhost:7860": 200, "127.0.0.1:7860": 200, "other.example": 400}.items():
        assert TestClient(app).get("/a.png", headers={"host": host}).status_code == status
    assert TestClient(app).get("/http://127.0.0.1/a.png", headers={"host": "localhost"}).status_code == 403


def test_the_page_fetches_no_url(app, client):
    """The URL is the app's own. Gradio refuses loopback too, so it is the message that shows who refused."""
    api, url = f"{app.url}gradio_api", f"{app.url}favicon.ico"
    job = SMALL | {"reference_images": [{"path": url, "meta": {"_type": "gradio.FileData"}}]}
    with httpx.Client(cookies=client.cookies) as user:
        answers = [user.get(f"{api}/{route}{url}") for route in ("file=", "file/", "proxy=")]
        answers += [user.post(f"{api}/{route}", json={"data": [job]}) for route in ("call/submit", "queue/join")]
        assert {(answer.status_code, "fetches no URLs" in answer.text) for answer in answers} == {(403, True)}
    id = client.predict(SMALL | {"prompt": url}, api_name="/submit")
    assert client.predict(id, api_name="/status")["job"]["prompt"] == url


def test_the_api_submits_reports_cancels_and_fetches(client):
    endpoints = client.view_api(return_format="dict", all_endpoints=True, print_info=False)["named_endpoints"]
    takes = {name: [each["parameter_name"] for each in about["parameters"]] for name, about in endpoints.items()}
    assert takes == {"/submit": ["job"], "/status": ["id"], "/cancel": ["id"], "/fetch": ["id"]}
    Image.new("RGB", (32, 32), "red").save("start.png")
    video, frames, unwanted = (
        client.predict(SMALL | extra, api_name="/submit")
        for extra in ({"image": handle_file("start.png")}, {"format": "png"}, {"steps": 1000})
    )
    assert list(client.predict(unwanted, api_name="/cancel")) == ["id", "status", "job", "progress", "notices", "error"]
    until(lambda: client.predict(frames, api_name="/status")["status"] not in ("waiting", "running"))
    job = read_job(Path(client.predict(video, api_name="/fetch")))
    assert (job.seed, Path(job.image).name) == (client.predict(video, api_name="/status")["job"]["seed"], "start.png")
    with zipfile.ZipFile(client.predict(frames, api_name="/fetch")) as archive:
        assert "00004.png" in archive.namelist()
    with pytest.raises(AppError, match="is cancelled"):
        client.predict(unwanted, api_name="/fetch")
    with pytest.raises(AppError, match='Did you mean "steps"'):
        client.predict({"stpes": 3}, api_name="/submit")


def test_the_api_takes_a_sweep(client):
    ids = client.predict(SMALL | {"sweep": {"steps": [1, 2]}}, api_name="/submit")
    assert [client.predict(id, api_name="/status")["job"]["steps"] for id in ids] == [1, 2]


def test_each_of_the_pages_own_routes_needs_the_login(app, client, shared):
    described = FastAPI()
    described.include_router(routes.router(shared))
    own = [(method, path) for path, methods in described.openapi()["paths"].items() for method in methods]
    assert {("get", "/gallery/video/{id}"), ("post", "/queue/act")} < set(own)
    with httpx.Client(base_url=app.url) as visitor:
        assert {visitor.request(method, path, json={}).status_code for method, path in own} == {401}
        visitor.cookies = client.cookies
        assert visitor.get("queue/view").is_success


def test_only_results_and_uploads_are_served_and_only_after_logging_in(app, client):
    app.outputs.mkdir(exist_ok=True)
    private = [app.home / "marker.png", app.outputs / "private.png", app.home.parent / "beside.png"]
    for file in private:
        Image.new("RGB", (32, 32)).save(file)
    assert httpx.get(f"{app.url}config").status_code == 401
    for file in [*private, app.home / "queue" / "queue.sqlite"]:
        assert httpx.get(f"{app.url}gradio_api/file={file}", cookies=client.cookies).status_code == 403
    for image in (str(private[0]), {"path": str(private[0])}):
        with pytest.raises(AppError, match=r"no paths on the server|not uploaded"):
            client.predict(SMALL | {"image": image}, api_name="/submit")


@pytest.mark.parametrize(
    "key",
    ["model", "preset", "loras", "image", "end_image", "video", "continue_from", "control_mask", "reference_images"],
)
def test_a_shared_page_refuses_a_path_whether_or_not_it_exists(shared, home, key):
    Path("there").touch()
    messages = set()
    for path in ("there", Path("there").absolute(), "absent", home / "cache" / "page" / ".." / "marker"):
        with pytest.raises(UserError, match="no paths on the server") as refusal:
            shared.submit(Job.parse(SMALL | {key: str(path)}))
        messages.add(str(refusal.value))
    assert (len(messages), shared.queue.counts()) == (1, {})


def test_a_shared_page_takes_listed_loras_but_no_repo_folder_or_outside_name(shared):
    loras_folder().mkdir(parents=True)
    (loras_folder() / "mine.safetensors").touch()
    shared.path_policy.check(Job.parse({"loras": "mine.safetensors:0.5"}), shared.settings)
    with pytest.raises(UserError, match="LoRA is refused"):
        shared.submit(Job.parse(SMALL | {"loras": {"path": "mine.safetensors", "repo": "some/one", "bytes": 1}}))
    for key in ("output_dir", "model_folders"):
        with pytest.raises(UserError, match="Folders cannot be changed"):
            shared.change_settings(**{key: "elsewhere"})
    with pytest.raises(UserError, match="needs a name"):
        save_preset("../settings", Job())


def test_a_shared_pages_settings_and_form_show_no_folder_of_the_server(home, tmp_path):
    user = User(is_remote=True, output_dir=str(tmp_path / "videos"))
    user.type(attention="kitchen")
    with gr.Blocks() as page:
        settings.build(Shell(user.app, page))
    shown = [handler.fn() for handler in page.fns.values() if handler.outputs and not handler.inputs]
    text = f"{shown} {settings._diagnosis(user.app)} {text_of(user.page)}"
    assert "pip install" in text
    assert not any(str(folder) in text for folder in (home, tmp_path, Path(sys.executable).parent))


def test_a_dropped_file_learns_nothing_of_the_servers_files(shared, tmp_path):
    secret, dropped = tmp_path / "secret.png", Path("upload", "settings.json").absolute()
    dropped.parent.mkdir()
    dropped.write_text(json.dumps({"model_type": "i2v", "prompt": "a", "image_start": str(secret), "seed": 1}))
    absent = read_dropped(dropped, is_remote=True)
    Image.new("RGB", (64, 32)).save(secret)
    assert read_dropped(dropped, is_remote=True) == absent
    assert read_dropped(dropped, is_remote=False)[0].image == str(secret)
    job, notices = permitted(shared, Job(image=str(secret)))
    assert job.image is None and "no paths on the server" in notices[0]


def test_a_queued_job_can_still_download_the_loras_of_its_preset(home):
    app, lora = AppState(Settings(device="cpu"), False), {"path": "a.safetensors", "repo": "some/one", "bytes": 1000}
    Path("preset.json").write_text(json.dumps({"loras": [lora]}))
    id = app.submit(Job.parse(SMALL | {"preset": "preset.json"}))
    Path("preset.json").unlink()
    assert app.runner.prepare(Job.parse(app.queue.get(id).job)).model.download_bytes() == 1000


def test_a_saved_preset_layers_its_options_as_the_job_did(home):
    save_preset("experts", Job(guidance=4, guidance_low=3, steps=8))
    saved = json.loads(save_preset("mine", Job(preset="experts", guidance=2)).read_text())
    assert saved == {"version": 1, "guidance": 2, "steps": 8}
