"""Whole H3 jobs on each layout of its files, with LoRAs and presets, and with `sol` and `veda`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from reelwright import Job
from reelwright.runner import checked
from shared.errors import UserError
from shared.monitor import Monitor
from shared.weights.mapping import map_as_stored
from tests.h3.jobs import job_of, photo, runner_in
from tests.measures import psnr
from tools import h3_layouts
from tools.random_h3_comfy import FILES, comfy_set, write_comfy_set, write_safetensors
from tools.random_veda import write_predictor


@pytest.fixture
def runner(tmp_path):
    return runner_in(tmp_path)


@pytest.fixture
def model(layouts, tmp_path_factory):
    """Writes a definition for the tiny model's single files, with any of them replaced."""

    def write(**changes):
        sources = {part: str(path) for part, path in (layouts["comfy"] | changes).items()}
        file = tmp_path_factory.mktemp("model") / "mine.json"
        file.write_text(json.dumps({"base": "minimax-h3", "sources": sources}), encoding="utf-8")
        return file

    return write


def frames_of(runner, job):
    frames = []
    runner.stream(runner.prepare(job), Monitor(), frames.append)
    return np.stack(frames)


def saved(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return path


def test_comfyuis_files_give_the_diffusers_folders_frames(runner, tiny_h3, model, tmp_path):
    image = photo(tmp_path / "first.png", (64, 32))
    frames = frames_of(runner, job_of(model(), image=image))
    assert frames.std() > 10
    assert psnr(frames, frames_of(runner, job_of(tiny_h3, image=image))) > 70


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_so_do_the_original_shards_and_a_pruned_file(runner, tiny_h3, model, tmp_path, precision):
    stored = map_as_stored(tiny_h3 / "transformer")
    shards = saved(tmp_path / "FL2VA/transformer/model.safetensors", h3_layouts.original_transformer(stored, True))
    # Random weights do not have the low rank of trained ones, so the table keeps all 16 columns.
    pruned = saved(tmp_path / "pruned.safetensors", h3_layouts.pruned(h3_layouts.original_transformer(stored), 16))
    expected = frames_of(runner, job_of(tiny_h3, precision=precision))
    assert np.array_equal(frames_of(runner, job_of(model(transformer=shards.parent), precision=precision)), expected)
    least = 60 if precision == "fp32" else 40  # a pruned file's modulation is computed in fp32, and a full one's is not
    assert psnr(frames_of(runner, job_of(model(transformer=pruned), precision=precision)), expected) > least


@pytest.mark.slow
def test_the_quantised_set_gives_a_clip_that_is_close_to_its_exact_one(runner, model, tmp_path):
    torch.manual_seed(0)
    definition = model(**write_comfy_set(tmp_path / "comfy", full_size=False))
    exact, fast = (frames_of(runner, job_of(definition, precision=precision)) for precision in ("fp32", "int8"))
    assert exact.std() > 10
    assert 35 < psnr(fast, exact) < 100


def lora_on_every_matrix(tensors):
    """A LoRA with the original names, and the weights with it merged in."""
    torch.manual_seed(0)
    lora, merged = {}, dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and ("blocks." in name or "adaln" in name):
            up, down = 0.3 * torch.randn(len(weight), 2), torch.randn(2, weight.shape[1]) / weight.shape[1] ** 0.5
            module = "diffusion_model." + name.removesuffix(".weight")
            lora |= {f"{module}.lora_B.weight": up, f"{module}.lora_A.weight": down}
            merged[name] = weight + 0.5 * up @ down
    return lora, merged


@pytest.mark.slow
def test_a_lora_in_one_layout_on_a_model_in_another_equals_the_merged_model(runner, tiny_h3, layouts, model, tmp_path):
    lora, merged = lora_on_every_matrix(load_file(layouts["comfy"]["transformer"]))
    expected = frames_of(runner, job_of(model(transformer=saved(tmp_path / "merged.safetensors", merged))))
    loras = [f"{saved(tmp_path / 'style.safetensors', lora)}:0.5"]
    assert psnr(frames_of(runner, job_of(tiny_h3, loras=loras)), expected) > 65
    assert psnr(frames_of(runner, job_of(tiny_h3)), expected) < 40


def test_a_lora_on_the_modulation_is_refused_with_a_pruned_file_before_it_loads(runner, layouts, model, tmp_path):
    full = load_file(layouts["comfy"]["transformer"])
    lora = saved(tmp_path / "turbo.safetensors", lora_on_every_matrix(full)[0])
    pruned = saved(tmp_path / "pruned.safetensors", h3_layouts.pruned(full))
    with pytest.raises(UserError, match="this transformer is pruned"):
        runner.prepare(job_of(model(transformer=pruned), loras=[str(lora)]))


def test_and_so_is_one_that_has_just_been_downloaded(runner, layouts, model, tmp_path, monkeypatch):
    full = load_file(layouts["comfy"]["transformer"])
    pruned = saved(tmp_path / "pruned.safetensors", h3_layouts.pruned(full))
    lora = {"repo": "someone/turbo", "path": "turbo.safetensors", "bytes": 1000}
    task = runner.prepare(job_of(model(transformer=pruned), loras=[lora]))

    def download(sources, folder, monitor):
        saved(sources[0].location(folder), lora_on_every_matrix(full)[0])

    monkeypatch.setattr("reelwright.catalogue.model.download", download)
    with pytest.raises(UserError, match="this transformer is pruned"):
        task.model.files(Monitor())


def test_and_before_a_pruned_file_is_downloaded(runner, tmp_path):
    layer = "blocks.0.adaln_proj.linear"
    factors = {f"{layer}.lora_A.weight": torch.ones(1, 2688), f"{layer}.lora_B.weight": torch.ones(18 * 5376, 1)}
    loras = [str(saved(tmp_path / "turbo.safetensors", factors))]
    runner.prepare(Job(prompt="a cat", model="minimax-h3-full", loras=loras))
    with pytest.raises(UserError, match="Use the model minimax-h3-full"):
        runner.prepare(Job(prompt="a cat", model="minimax-h3", loras=loras))


@pytest.mark.parametrize(
    ("preset", "steps", "shift", "is_pruned", "has_predictor"),
    [("h3-turbo", 4, 6, True, False), ("h3-turbo-8", 8, 12, True, False), ("h3-veda", 8, 12, False, True)],
)
def test_a_preset_plans_the_files_that_its_lora_needs(runner, preset, steps, shift, is_pruned, has_predictor):
    task = runner.prepare(Job(prompt="a cat", preset=preset, precision="int8"))
    files = task.model.locations
    assert (task.job.steps, task.job.shift, len(task.job.loras)) == (steps, shift, 1)
    assert ("pruned" in files["transformer"].name, "veda_predictor" in files) == (is_pruned, has_predictor)


@pytest.mark.slow
def test_comfyuis_default_set_is_found_where_it_lies(tmp_path):
    models = tmp_path / "ComfyUI/models"
    for part, tensors in comfy_set(full_size=True, device="meta").items():
        write_safetensors(models / FILES[part], tensors)
    runner = runner_in(tmp_path, model_folders=[str(tmp_path / "ComfyUI")])
    for name in ("minimax-h3", Path(FILES["transformer"]).name):
        model = runner.prepare(Job(prompt="a cat", model=name, precision="int8")).model
        assert [source.path for source in model.missing_sources()] == ["tokenizer"]
        assert model.locations["text_encoder"] == models / FILES["text_encoder"]
    # No finer encoder can be downloaded, so the quantised one serves every quality, and no notice promises another.
    for options in ({"precision": "int8"}, {"precision": "bf16"}, {"quality": "exact"}):
        model = checked(Job(prompt="a cat", model="minimax-h3", **options), runner.settings, "cpu")[1]
        assert model.locations["text_encoder"] == models / FILES["text_encoder"]
        assert "nvfp4" not in model.download_notice()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sol", "veda"])
def test_a_sparse_job_leaves_blocks_out(runner, model, tmp_path, mode):
    definition = model(veda_predictor=write_predictor(tmp_path / "veda.safetensors", layers=2, heads=2))
    result = runner.generate(job_of(definition, size="256x256", steps=1, attention=mode, dense_layers=0))
    assert result.attention.startswith(mode) and 0.3 < result.density < 0.9
