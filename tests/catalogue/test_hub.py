import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import torch
from huggingface_hub._local_folder import get_local_download_paths
from PIL import Image
from published import publish
from safetensors.torch import save

from reelwright import UserError
from reelwright.catalogue.definition import bundled_files, read_definition
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings
from shared.errors import Cancelled
from shared.monitor import Monitor
from tests.measures import read_pngs

ID = "wan2.1-t2v-1.3b"
GENERATE = ["generate", "a cat", "--model", ID, "--size", "32x32", "--frames", "5", "--steps", "2"]


class Hub(BaseHTTPRequestHandler):
    """The hub's file listing and downloads. A file named in `server.broken` stops halfway, then fails."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        owner, repo, *rest = path.removeprefix("/api/models").strip("/").split("/")
        files, name = self.server.repos[f"{owner}/{repo}"], "/".join(rest[2:])
        if rest[:1] in ([], ["revision"]):
            self.reply(json.dumps({"id": f"{owner}/{repo}", "sha": "a" * 40}).encode())
        elif rest[0] == "tree":
            listing = [{"type": "file", "path": file, "size": len(data), "oid": "0"} for file, data in files.items()]
            self.reply(json.dumps([{"type": "directory", "path": "vae", "oid": "0"}, *listing]).encode())
        elif self.command == "GET" and name in self.server.broken:
            if self.server.requests.count(("GET", path)) > 1:
                self.send_error(403)
            else:
                self.reply(files[name], cut=True)
        else:
            self.reply(files[name])

    do_HEAD = do_GET

    def reply(self, data, cut=False):
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if cut else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(isolated, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repos, server.requests, server.broken = {}, [], set()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub(server, tiny_wan):
    publish(server, ID, tiny_wan, "fp32")
    return server


def fetched(hub):
    return [path.rsplit("/", 1)[1] for method, path in hub.requests if method == "GET" and "/resolve/" in path]


def test_a_model_downloads_by_id_and_then_needs_no_network(cli, hub):
    status, [line] = cli(*GENERATE)
    assert (status, line["error"]) == (0, None)
    assert "wan2.1_t2v_1.3B_fp16.safetensors" in fetched(hub)
    assert "unwanted.safetensors" not in fetched(hub)
    hub.requests.clear()
    status, [line] = cli(*GENERATE)
    assert (status, hub.requests) == (0, [])
    assert not any("download" in notice for notice in line["notices"])


def test_the_size_is_stated_before_the_first_request(hub):
    heard = []
    find_model(ID).files(Monitor(on_notice=lambda text: heard.append(("14.8 GB" in text, len(hub.requests)))))
    assert heard == [(True, 0)]


def test_an_interrupted_download_carries_on(hub):
    hub.broken.add("vae/diffusion_pytorch_model.safetensors")
    model = find_model(ID)
    with pytest.raises(UserError, match=r"vae/diffusion_pytorch_model\.safetensors.*Try again"):
        model.files(Monitor())
    assert not (model.locations["vae"] / "diffusion_pytorch_model.safetensors").exists()
    hub.broken.clear()
    hub.requests.clear()
    model.files(Monitor())
    assert fetched(hub) == ["diffusion_pytorch_model.safetensors"]
    assert model.download_bytes() == 0


def test_a_file_cut_short_on_disk_is_fetched_again(hub):
    file = find_model(ID).files(Monitor())["transformer"]
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    assert find_model(ID).files(Monitor())["transformer"].read_bytes() == whole


def test_a_download_that_cannot_fit_whole_is_not_started(hub, monkeypatch):
    needed = sum(len(data) for files in hub.repos.values() for name, data in files.items() if "unwanted" not in name)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=needed - 1))
    with pytest.raises(UserError, match="Make room"):
        find_model(ID).files(Monitor())
    assert fetched(hub) == []


def test_nor_is_one_whose_last_file_is_not_on_the_hub(hub):
    del hub.repos["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"]["vae/diffusion_pytorch_model.safetensors"]
    with pytest.raises(UserError, match='has no file like "vae/'):
        find_model(ID).files(Monitor())
    assert fetched(hub) == []


def test_progress_counts_megabytes_and_cancel_stops_within_a_file(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 2**14)
    monkeypatch.setattr("shared.weights.hub.MB", 1000)
    model, seen = find_model(ID), []
    with pytest.raises(Cancelled):
        model.files(Monitor(on_progress=lambda *report: seen.append(report), is_cancelled=lambda: len(seen) == 3))
    assert [done for _, done, _ in seen] == [0, 17, 33]
    assert not model.locations["transformer"].exists()
    model.files(Monitor(on_progress=lambda *report: seen.append(report)))
    counts = [done for _, done, _ in seen[3:]]
    assert (counts, counts[-1]) == (sorted(counts), seen[0][2])


def test_what_a_killed_download_left_is_removed(hub):
    repo = Settings().downloads / "Comfy-Org/Wan_2.1_ComfyUI_repackaged"
    folder = get_local_download_paths(repo, "split_files/a.safetensors").incomplete_path("etag").parent
    (folder / "a.etag.1234.incomplete").touch()
    find_model(ID).files(Monitor())
    assert not list(repo.rglob("*.incomplete"))


def test_jobs_that_start_together_fetch_each_file_once(hub):
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: tuple(find_model(ID).files(Monitor()).items()), range(3)))) == 1
    paths = [path for method, path in hub.requests if method == "GET" and "/resolve/" in path]
    assert len(paths) == len(set(paths)) == 7


def first_runs():
    for id, file in bundled_files().items():
        for candidate in read_definition(file).sources["transformer"]:
            if candidate.repo:
                yield id, "fp8" if candidate.stored == "fp8" else "fp32"


@pytest.mark.parametrize(("id", "precision"), list(first_runs()))
def test_the_first_run_of_each_model_from_files_laid_out_as_published(cli, server, tiny_wan, id, precision):
    publish(server, id, tiny_wan, precision)
    Image.effect_noise((40, 40), 64).save("a.png")
    definition = find_model(id).definition
    flags = [f"--{key.replace('_', '-')}=a.png" for key in ("image", "end_image") if key in definition.inputs]
    flags += ["--size", "32x32", "--frames", 5, "--steps", 4, "--precision", precision, "--format", "png"]
    status, [line] = cli("generate", "a cat", "--model", id, *flags)
    assert (status, line["error"]) == (0, None)
    frames = read_pngs(line["output"])
    assert (frames.shape, len(np.unique(frames)) > 20) == ((5, 32, 32, 3), True)
    assert any("fp8" in name for name in fetched(server)) == (precision == "fp8")


def test_an_unreachable_hub_points_to_a_folder_or_the_demo(cli):
    status, [line] = cli(*GENERATE)
    assert status == 1
    assert "--model FOLDER" in line["error"]
    assert "--model demo" in line["error"]
    assert not Settings().downloads.exists()


def test_a_presets_lora_is_announced_downloaded_and_checked(cli, hub, grey_renderer):
    def lora(width):
        halves = {"A": torch.zeros(2, width), "B": torch.zeros(width, 2)}
        return save({f"blocks.0.self_attn.q.lora_{half}.weight": value for half, value in halves.items()})

    def run(name):
        entry = {"repo": "me/loras", "path": f"{name}.safetensors", "bytes": 10**9}
        Path("mine.json").write_text(json.dumps({"loras": [entry]}))
        return cli(*GENERATE, "--preset", "mine.json")[1][0]

    hub.repos["me/loras"] = {"fits[1].safetensors": lora(64), "wide.safetensors": lora(256)}
    line = run("fits[1]")
    assert (line["error"], "15.8 GB" in " ".join(line["notices"])) == (None, True)
    assert Path(line["job"]["loras"][0]["path"]).read_bytes() == lora(64)
    assert "width 256" in run("wide")["error"]
    assert len(grey_renderer.prompts) == 1
