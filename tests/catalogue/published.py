"""A bundled model's downloads at toy size: under their real repos and paths, and in their publishers' layouts."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import save
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from models.wan.vae.config import WAN_2_2
from models.wan.vae.names import layers
from reelwright.catalogue.definition import finetunes_folder
from reelwright.catalogue.model import find_model
from tests.sparse.turbodiffusion import random_state
from tests.weights.writers import WRITERS, random_weights
from tools.random_model import TINY, TINY_CLIP, random_tensor

# The published configs are older than the libraries: they have keys that are gone, and lack newer ones.
OLD_TEXT_KEYS = {
    "scalable_attention": True,
    "output_past": True,
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
}
NEW_VAE_KEYS = ("scale_factor", "patch_size", "in_channels", "out_channels", "is_residual", "decoder_base_dim")


def publish(server, id, tiny_wan, precision):
    real = find_model(id).for_precision(precision)
    sizes = {"dim": 64, "heads": 2, "ffn_dim": 96, "layers": 2, "text_dim": 32}
    if real.locations["transformer"].suffix == ".gguf":  # such a file does not state its heads
        sizes |= {"dim": 128, "heads": 1}
    sizes |= {"image_dim": real.spec.config.image_dim and 32, "vace_layers": real.spec.config.vace_layers[:1]}
    config = replace(real.spec.config, **sizes, sla_width=real.spec.config.sla_width and 32)
    finetunes_folder().mkdir(parents=True)
    (finetunes_folder() / f"{id}.json").write_text(json.dumps({"base": id, "transformer": asdict(config)}))
    parts = {path: part for part, path in real.locations.items()}
    for source in real.missing_sources():
        part = next(part for path, part in parts.items() if path and path.match(f"{source.repo}/{source.path}"))
        files = server.repos.setdefault(source.repo, {"transformer_2/unwanted.safetensors": b"fp32"})
        if source.path.endswith((".safetensors", ".gguf")):
            files[source.path] = _single_file(part, source.path, config)
        elif source.path.endswith(".pth"):
            torch.save(random_state(config), "transformer")
            files[source.path] = Path("transformer").read_bytes()
        else:
            files |= {f"{source.path}/{name}": data for name, data in _folder(part, config, tiny_wan).items()}


def _random(shapes):
    return {name: random_tensor(name, shape, torch.float16) for name, shape in shapes.items()}


def _single_file(part, name, config):
    if part == "vae":
        shapes = {name: shape for name, _, shape in layers(replace(WAN_2_2, base_dim=8, decoder_base_dim=8))}
        return save({name: t + 1 if name.endswith("gamma") else t for name, t in _random(shapes).items()})
    if part == "image_encoder":
        model = CLIPVisionModelWithProjection(CLIPVisionConfig(patch_size=14, **TINY_CLIP))
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        return save(_random(shapes) | {"vision_model.embeddings.position_ids": torch.arange(257)[None]})
    layouts = {"fp8_scaled": "scaled-older", "fp8": "plain-e4m3", ".gguf": "gguf", "convrot": "convrot"}
    layout = next((layout for word, layout in layouts.items() if word in name), "comfy")
    WRITERS[layout](Path("transformer"), random_weights(config))
    return Path("transformer").read_bytes()


def _folder(part, config, tiny_wan):
    if part == "transformer":
        model = WanTransformer3DModel(**TINY, in_channels=config.in_channels, out_channels=config.out_channels)
        weights = save(_random({name: tensor.shape for name, tensor in model.state_dict().items()}))
        return {"config.json": model.to_json_string().encode(), "diffusion_pytorch_model.safetensors": weights}
    files = {file.name: file.read_bytes() for file in (tiny_wan / part).iterdir()}
    if part == "tokenizer":
        return {"tokenizer.json": files["tokenizer.json"], "unwanted.model": b"spiece"}
    stated = json.loads(files["config.json"])
    stated = (
        {k: v for k, v in stated.items() if not k.startswith(NEW_VAE_KEYS)} if part == "vae" else stated | OLD_TEXT_KEYS
    )
    return files | {"config.json": json.dumps(stated).encode()}
