import pytest
import torch
from safetensors.torch import save_file

from shared.weights.header import read_config
from shared.weights.mapping import map_as_stored
from tools import h3_layouts
from tools.random_h3 import diffusers_pipeline, write_tiny_h3
from tools.random_h3_comfy import FILES


@pytest.fixture(scope="session")
def tiny_h3(tmp_path_factory):
    """A whole Diffusers folder with random weights."""
    folder = tmp_path_factory.mktemp("tiny-h3")
    torch.manual_seed(0)
    write_tiny_h3(folder)
    return folder


@pytest.fixture(scope="session")
def oracle(tiny_h3):
    """diffusers' own pipeline on `tiny_h3`."""
    return diffusers_pipeline(tiny_h3)


@pytest.fixture(scope="session")
def layouts(tiny_h3, tmp_path_factory):
    """The parts of `tiny_h3`, in its folder and as ComfyUI's single files with the same values."""
    diffusers = {part: tiny_h3 / part for part in FILES}
    folder = tmp_path_factory.mktemp("comfy-h3")
    comfy = {part: folder / f"{part}.safetensors" for part in FILES} | {"tokenizer": diffusers["tokenizer"]}
    stored = {part: map_as_stored(path) for part, path in diffusers.items() if part != "tokenizer"}
    converted = {
        "transformer": h3_layouts.original_transformer(stored["transformer"]),
        "text_encoder": h3_layouts.comfy_text_encoder(stored["text_encoder"]),
        "vae": h3_layouts.original_vae(stored["vae"], read_config(diffusers["vae"])),
        "audio_vae": h3_layouts.comfy_audio_vae(stored["audio_vae"], read_config(diffusers["audio_vae"])),
    }
    for part, tensors in converted.items():
        save_file(tensors, comfy[part])
    return {"diffusers": diffusers, "comfy": comfy}
