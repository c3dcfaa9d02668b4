import hashlib
import json
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from safetensors.torch import load_file, save

from models.wan.config import TransformerConfig
from models.wan.names import with_official_names
from reelwright import UserError
from reelwright.candidates import models_folder
from reelwright.catalogue import find_model
from reelwright.definition import definition_files, finetunes_folder, read_definition
from shared.monitor import Monitor
from shared.weights.header import weight_files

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
def hub(isolated, tiny_wan, monkeypatch):
    """Serves the tiny model under the real definition's repos and paths."""
    config = TransformerConfig.from_path(tiny_wan / "transformer")
    finetunes_folder().mkdir(parents=True)
    (finetunes_folder() / f"{ID}.json").write_text(json.dumps({"base": ID, "transformer": asdict(config)}))
    sources = {part: known[0].source for part, known in read_definition(definition_files()[ID]).sources.items()}
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repos, server.requests, server.broken = {}, [], set()
    for part, source in sources.items():
        files = server.repos.setdefault(source.repo, {"transformer/unwanted.safetensors": b"fp32"})
        if part == "transformer":
            tensors = {key: value for file in weight_files(tiny_wan / part) for key, value in load_file(file).items()}
            files[source.path] = save({key: value.half() for key, value in with_official_names(tensors).items()})
        else:
            files |= {f"{part}/{file.name}": file.read_bytes() for file in (tiny_wan / part).iterdir()}
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    yield server
    server.shutdown()
    server.server_close()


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
    assert not (model.locations.vae / "diffusion_pytorch_model.safetensors").exists()
    hub.broken.clear()
    hub.requests.clear()
    model.files(Monitor())
    assert fetched(hub) == ["diffusion_pytorch_model.safetensors"]
    assert model.download_bytes() == 0


def test_a_file_cut_short_on_disk_is_fetched_again(hub):
    file = find_model(ID).files(Monitor()).transformer
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    assert find_model(ID).files(Monitor()).transformer.read_bytes() == whole


def test_a_download_that_cannot_fit_is_not_started(hub, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=10))
    with pytest.raises(UserError, match="Make room"):
        find_model(ID).files(Monitor())
    assert fetched(hub) == []


def test_an_unreachable_hub_points_to_a_folder_or_the_demo(cli):
    status, [line] = cli(*GENERATE)
    assert status == 1
    assert "--model FOLDER" in line["error"]
    assert "--model demo" in line["error"]
    assert not models_folder().exists()


def test_a_presets_lora_is_announced_downloaded_and_checked(cli, hub, grey_engine):
    def lora(width):
        halves = {"A": torch.zeros(2, width), "B": torch.zeros(width, 2)}
        return save({f"blocks.0.self_attn.q.lora_{half}.weight": value for half, value in halves.items()})

    def run(name):
        entry = {"repo": "me/loras", "path": f"{name}.safetensors", "bytes": 10**9}
        Path("mine.json").write_text(json.dumps({"loras": [entry]}))
        return cli(*GENERATE, "--preset", "mine.json")[1][0]

    hub.repos["me/loras"] = {"fits[1].safetensors": lora(128), "wide.safetensors": lora(256)}
    line = run("fits[1]")
    assert (line["error"], "15.8 GB" in " ".join(line["notices"])) == (None, True)
    assert Path(line["job"]["loras"][0]["path"]).read_bytes() == lora(128)
    assert "width 256" in run("wide")["error"]
    assert len(grey_engine.prompts) == 1
