"""Jobs from single files and with LoRAs, through the runner."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file, save_file

from benchmarks import two_experts
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.errors import UserError
from shared.memory import system
from tests.measures import manifest, psnr, read_pngs
from tests.weights.writers import CONFIG, WRITERS, named, random_weights
from tools.random_weights import random_lora


@pytest.fixture
def frames(tmp_path):
    runner = Runner(Settings(output_dir=str(tmp_path / "outputs"), device="cpu"))
    job = {"prompt": "a cat", "size": "32x32", "frames": 5, "steps": 2, "seed": 1, "format": "png"}
    return lambda **options: read_pngs(runner.generate(Job.parse(job | options)).output)


def define(file, folder, **sources):
    shared = {part: folder / part for part in ("text_encoder", "tokenizer", "vae")}
    sources = {part: str(path) for part, path in (shared | sources).items()}
    file.write_text(json.dumps({"version": 1, "base": "wan2.1-t2v-1.3b", "sources": sources}))
    return str(file)


@pytest.mark.parametrize("layouts", [("gguf-k", "quanto-int8"), ("mixed", "mixed")])
def test_quantised_single_files_give_the_video_of_their_dequantised_weights(tiny_wan, tmp_path, frames, layouts):
    folder = tiny_wan / "text_encoder"
    text = {named(name, 1): t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    vae = AutoencoderKLWan(base_dim=8).state_dict()
    parts = {
        "transformer": (layouts[0], random_weights()),
        "text_encoder": (layouts[1], text),
        "vae": ("pth", {old: vae[new] for old, new in manifest("wan2.1-vae.original")["to_diffusers"].items()}),
    }
    for part, (layout, weights) in parts.items():
        save_file(WRITERS[layout](tmp_path / f"{part}.stored", weights), tmp_path / f"{part}.real")
    stored, real = (
        frames(model=define(tmp_path / f"{kind}.json", tiny_wan, **{p: tmp_path / f"{p}.{kind}" for p in parts}))
        for kind in ("stored", "real")
    )
    assert real.std() > 5
    assert psnr(stored, real) > 60


def test_a_lora_changes_one_job_only_and_a_damaged_one_stops_it_early(tiny_wan, tmp_path, frames):
    WRITERS["kijai"](tmp_path / "model.safetensors", random_weights())
    model = define(tmp_path / "model.json", tiny_wan, transformer=tmp_path / "model.safetensors")
    lora = tmp_path / "harbour.safetensors"
    save_file(random_lora(CONFIG.shapes(), 8), lora)
    base, adapted, again = (frames(model=model, loras=loras) for loras in ([], [f"{lora}:4"], []))
    assert psnr(adapted, base) < 45
    assert np.array_equal(again, base)
    lora.write_bytes(lora.read_bytes()[:9999])
    with pytest.raises(UserError, match=r"harbour\.safetensors.*cut short"):
        frames(model=model, loras=[str(lora)])


@pytest.mark.skipif(sys.platform != "linux", reason="it evicts pages")
def test_the_two_experts_benchmark_runs_at_toy_size(tiny_wan, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(two_experts, "watching_memory", lambda: nullcontext({"vram": 0, "ram": 0}))
    monkeypatch.setattr(two_experts, "SAMPLING", two_experts.SAMPLING | {"size": "48x32", "frames": 5})
    monkeypatch.setattr(system, "read_host", system.read_host)  # so that the case's own is undone
    two_experts.write_files(tmp_path, tiny_wan, "int8", replace(CONFIG, in_channels=36), "cpu")
    two_experts.run_case("windows-evicted", tmp_path, tiny_wan)
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["made"] == second["made"] == "48x32x5"
    assert all(f"serves the {expert}-noise expert" in " ".join(first["notices"]) for expert in ("high", "low"))
    assert len(list((tmp_path / "outputs").glob("*.mp4"))) == 2
