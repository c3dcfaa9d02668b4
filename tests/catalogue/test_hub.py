import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from published import publish
from safetensors.torch import save
from stand_in_hub import StandInHub

from models.registry import FAMILIES
from reelwright import UserError
from reelwright.catalogue.definition import bundled_files, read_definition
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings
from shared.media.video import write_mp4
from shared.monitor import Monitor
from tests.measures import read_pngs

ID = "wan2.1-t2v-1.3b"
GENERATE = ["generate", "a cat", "--model", ID, "--size", "32x32", "--frames", "5", "--steps", "2"]


@pytest.fixture
def server(isolated, monkeypatch):
    server = StandInHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    yield server
    server.close()


@pytest.fixture
def hub(server, tiny_wan):
    publish(server, ID, tiny_wan, "fp32")
    return server


def test_a_model_downloads_by_id_and_then_needs_no_network(cli, hub):
    status, [line] = cli(*GENERATE)
    assert (status, line["error"]) == (0, None)
    assert "wan2.1_t2v_1.3B_fp16.safetensors" in hub.fetched()
    assert "unwanted.safetensors" not in hub.fetched()
    hub.requests.clear()
    status, [line] = cli(*GENERATE)
    assert (status, hub.requests) == (0, [])
    assert not any("download" in notice for notice in line["notices"])


def test_the_size_is_stated_before_the_first_request(hub):
    heard = []
    find_model(ID).files(Monitor(on_notice=lambda text: heard.append(("14.8 GB" in text, len(hub.requests)))))
    assert heard == [(True, 0)]


def test_an_interrupted_download_carries_on(hub):
    hub.faults["vae/diffusion_pytorch_model.safetensors"] = ["refuse"]
    model = find_model(ID)
    with pytest.raises(UserError, match=r"vae/diffusion_pytorch_model\.safetensors.*Try again"):
        model.files(Monitor())
    assert not (model.locations["vae"] / "diffusion_pytorch_model.safetensors").exists()
    hub.transfers.clear()
    model.files(Monitor())
    assert hub.fetched() == ["diffusion_pytorch_model.safetensors"]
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
    assert hub.fetched() == []


def test_nor_is_one_whose_last_file_is_not_on_the_hub(hub):
    del hub.repos["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"]["vae/diffusion_pytorch_model.safetensors"]
    with pytest.raises(UserError, match='has no file like "vae/'):
        find_model(ID).files(Monitor())
    assert hub.fetched() == []


def test_jobs_that_start_together_fetch_each_file_once(hub):
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: tuple(find_model(ID).files(Monitor()).items()), range(3)))) == 1
    paths = [path for method, path in hub.requests if method == "GET" and "/resolve/" in path]
    assert len(paths) == len(set(paths)) == 7


def first_runs():
    for id, file in bundled_files().items():
        for candidate in read_definition(file).sources["transformer"]:
            if candidate.repo and id.startswith("wan"):
                yield id, {"fp8": "fp8", "gguf q8": "fp8", "rotated int8": "int8"}.get(candidate.stored, "fp32")


@pytest.mark.parametrize(("id", "precision"), list(first_runs()))
def test_the_first_run_of_each_model_from_files_laid_out_as_published(cli, server, tiny_wan, id, precision):
    publish(server, id, tiny_wan, precision)
    Image.effect_noise((40, 40), 64).save("a.png")
    definition = find_model(id).definition
    flags = [f"--{key.replace('_', '-')}=a.png" for key in ("image", "end_image") if key in definition.inputs]
    flags += ["--size", "32x32", "--frames", 5, "--steps", 4, "--precision", precision, "--format", "png"]
    if "driving_video" in definition.inputs:
        write_mp4(Path("a.mp4"), list(np.zeros((5, 32, 32, 3), np.uint8)), (32, 32), definition.fps, "")
        flags += ["--driving-video", "a.mp4", "--window", 5, "--skip-layers", 1]
    status, [line] = cli("generate", "a cat", "--model", id, *flags)
    assert (status, line["error"]) == (0, None)
    frames = read_pngs(line["output"])
    assert (frames.shape, len(np.unique(frames)) > 20) == ((5, 32, 32, 3), True)
    assert any("fp8" in name or "Q8_0" in name for name in server.fetched()) == (precision == "fp8")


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


@pytest.mark.slow
def test_the_first_run_of_h3_fetches_nothing_before_its_licence_and_then_only_comfyuis_set(cli, server, tmp_path):
    from tools.random_h3_comfy import FILES, write_comfy_set

    parts = write_comfy_set(tmp_path / "published", full_size=False)
    tokenizer = parts.pop("tokenizer") / "tokenizer.json"
    server.repos["MiniMaxAI/MiniMax-H3"] = {
        "tokenizer/tokenizer.json": tokenizer.read_bytes(),
        "vae/config.json": b"{}",
    }
    server.repos["Comfy-Org/MiniMax-H3"] = {FILES[part]: path.read_bytes() for part, path in parts.items()}
    sizes = asdict(FAMILIES["h3"].read_config(parts["transformer"]))
    Path("tiny.json").write_text(json.dumps({"base": "minimax-h3", "transformer": sizes}))
    job = ["a cat", "--model", "tiny.json", "--size", "32x32", "--frames", 22, "--steps", 1, "--precision", "int8"]

    assert cli("generate", *job)[0] != 0
    assert not server.requests
    status, [line] = cli("generate", *job, "--accept-licence", "minimax-h3")
    assert (status, line["error"]) == (0, None)
    assert set(server.fetched()) == {"tokenizer.json", *(path.name for path in parts.values())}
