"""`bench --model`, on the demo and on tiny random models."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from models.wan.noised_window import WanNoisedWindow
from reelwright import Job
from reelwright.bench import blocks, speed
from reelwright.bench.clips import prepare_clip
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.errors import UserError
from tests.weights.test_whole_jobs import define
from tests.weights.writers import WRITERS, random_weights
from tools.random_weights import random_lora

TINY = "--size", "64x32", "--frames", 5, "--steps", 4


@pytest.fixture(autouse=True)
def two_paths(in_this_process, monkeypatch):
    monkeypatch.setattr(speed, "_paths", lambda exact, fast: [("sdpa", "fp32"), ("int8", "int8")])


@pytest.fixture
def check(bench):
    def check(model, *flags, status=0):
        result = bench("--model", model, *TINY, *flags, "--json")
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)["weights"]

    return check


def places(path):
    return {(each["expert"], each["block"]) for each in path["blocks"]}


def test_the_demo_gets_two_clips_their_psnr_and_errors_by_block(bench, tmp_path):
    result = bench("--model", "demo", "--frames", 5, "--steps", 3, "--prompt", "a secret square")
    assert result.exit_code == 0
    for quality in ("exact", "fast"):
        (clip,) = (tmp_path / "outputs").glob(f"bench_*_{quality}.mp4")
        assert clip.name in result.stdout and str(clip) in result.stderr
    assert 30 < float(result.stdout.split("against `exact`: **")[1].split()[0]) < 80
    assert "attention sdpa, precision fp32" in result.stdout and "attention int8, precision int8" in result.stdout
    assert "at timesteps 999, 908, 713." in result.stdout
    assert "secret" not in result.stdout and str(tmp_path) not in result.stdout


@pytest.mark.parametrize(
    ("name", "experts", "names"),
    [
        ("i2v-experts", ["high", "low"], ["blocks.0", "blocks.1"]),
        pytest.param(
            "vace", [None], ["blocks.0", "blocks.1", "vace_blocks.0", "vace_blocks.1"], marks=pytest.mark.slow
        ),
        pytest.param("flf2v", [None], ["blocks.0", "blocks.1"], marks=pytest.mark.slow),
        pytest.param("i2v", [None], ["blocks.0", "blocks.1"], marks=pytest.mark.slow),
        pytest.param("ti2v", [None], ["blocks.0", "blocks.1"], marks=pytest.mark.slow),
        pytest.param("t2v-experts", ["high", "low"], ["blocks.0", "blocks.1"], marks=pytest.mark.slow),
    ],
)
def test_every_block_of_a_variant_is_checked(check, variant, tmp_path, name, experts, names):
    weights = check(variant(name))
    exact, fast = weights["paths"]
    assert places(exact) == places(fast) == {(expert, block) for expert in experts for block in names}
    assert len({each["timestep"] for each in fast["blocks"]}) >= 3
    assert exact["worst"]["error"] < 1e-5
    assert all(1e-3 < each["error"] < 0.1 for each in fast["blocks"])
    assert weights["psnr"] > 20 and weights["model"] == variant(name).name
    assert str(tmp_path.parent) not in json.dumps(weights)


@pytest.mark.parametrize(
    ("layout", "stored"),
    [
        ("convrot", "rotated I8"),
        pytest.param("nvfp4", "nvfp4", marks=pytest.mark.slow),
        pytest.param("gguf-k", "Q", marks=pytest.mark.slow),
        pytest.param("kijai", "F8_E4M3", marks=pytest.mark.slow),
    ],
)
def test_a_quantised_file_is_checked_with_its_lora(check, tiny_wan, tmp_path, spy, layout, stored):
    file, lora = tmp_path / "harbour.weights", tmp_path / "harbour.safetensors"
    WRITERS[layout](file, random_weights())
    save_file(random_lora(TransformerConfig.from_path(file).shapes(), 8), lora)
    loads = spy(blocks._Probe, "_error")
    weights = check(define(tmp_path / "harbour.json", tiny_wan, transformer=file), "--lora", lora)
    assert weights["stored_as"].startswith(stored) and weights["loras"] == 1
    assert 1e-3 < weights["paths"][1]["median"] < 0.1
    assert len(loads[0][0].loras) == 1


def damage_int8_block(monkeypatch, damaged, damage):
    load = LoadedTransformer.block

    def block(self, index, *arguments):
        loaded = load(self, index, *arguments)
        if index == damaged and loaded.ffn.down.weight.dtype == torch.int8:
            damage(loaded)
        return loaded

    monkeypatch.setattr(LoadedTransformer, "block", block)


@pytest.mark.parametrize("factor", [100, pytest.param(torch.nan, marks=pytest.mark.slow)])
def test_a_wrong_block_is_named_and_its_error_does_not_reach_the_next(check, tiny_wan, monkeypatch, factor):
    damage_int8_block(monkeypatch, 1, lambda block: block.ffn.down.scale.mul_(factor))
    exact, fast = check(tiny_wan, status=1)["paths"]
    assert (exact["status"], fast["status"], fast["worst"]["block"]) == ("ok", "wrong", "blocks.1")
    assert all(each["error"] < 0.1 for each in fast["blocks"] if each["block"] != "blocks.1")


def test_a_path_that_raises_costs_only_its_own_row(check, tiny_wan, monkeypatch):
    damage_int8_block(monkeypatch, 2, lambda block: block.missing)
    weights = check(tiny_wan, status=1)
    exact, fast = weights["paths"]
    assert (exact["status"], len(places(exact)), fast["status"], len(places(fast))) == ("ok", 4, "failed", 2)
    assert fast["reason"].startswith("in blocks.2: AttributeError")


@pytest.mark.slow
def test_the_blocks_get_the_noised_clip(check, spy):
    noised = spy(WanNoisedWindow, "noised")
    check("demo")
    window, last_step = noised[-1]
    sigma, clean = window.sampling.levels.sigmas[last_step], window.clean
    noise = (window.noised(last_step)[0] - (1 - sigma) * clean) / sigma
    assert last_step == 3 and clean.std() > 0.1
    assert torch.allclose(noise, torch.randn(noise.shape, generator=torch.Generator().manual_seed(0)), atol=1e-4)


def test_a_failed_download_keeps_the_timings(bench, monkeypatch):
    def refuse(sources, folder, monitor):
        raise UserError("The hub cannot be reached.")

    monkeypatch.setattr("reelwright.catalogue.model._download", refuse)
    result = bench("--model", "wan2.1-t2v-1.3b", "--vram", 16)
    assert result.exit_code == 1 and "The hub cannot be reached." in result.stderr
    assert result.stderr.index("needs a download") < result.stderr.index(speed.STAGE)
    assert "### One block" in result.stdout and "stopped before it ended" in result.stdout


def test_bad_input_is_refused_before_any_timing(bench, spy):
    timings = spy(speed, "workload_for")
    assert 'model "wan2.3" is not a known id' in bench("--model", "wan2.3").stderr
    assert "takes no image" in bench("--model", "wan2.1-t2v-1.3b", "--image", "photo.png").stderr
    assert "--steps is for the check of a model" in bench("--steps", 4).stderr
    assert not timings


def test_the_clip_is_short_unless_more_is_asked_for():
    runner = Runner(Settings(device="cpu", vram=64))

    def clip(**options):
        job = prepare_clip(runner, Job(**options)).job
        return job.size, job.frames, job.steps

    Image.new("RGB", (600, 900)).save(photo := Path("portrait.jpg"))
    assert clip(model="wan2.2-t2v-a14b") == ("832x480", 17, 20)
    assert clip(preset="lightning-i2v") == ("832x480", 17, 4)
    assert clip(preset="lightning-i2v", image=photo) == ("512x768", 17, 4)
    assert clip(model="wan2.1-vace-14b", size="1280x720", frames=33, steps=30) == ("1280x720", 33, 30)
    assert clip(model="demo") == ("128x128", 17, 20)
