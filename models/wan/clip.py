"""The CLIP image encoder. As with the text encoder, only one layer is on the device at a time."""

from collections.abc import Callable, Sequence
from math import isqrt
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import CLIPVisionConfig
from transformers.models.clip.modeling_clip import CLIPEncoderLayer, CLIPVisionEmbeddings

from models.wan.conditioning.pixels import resized, signed
from shared.errors import UserError
from shared.weights.checkpoint import map_tensors, real_value
from shared.weights.header import read_json
from shared.weights.linear import Weights, within
from shared.weights.stored import companions, is_companion

MEAN = (0.48145466, 0.4578275, 0.40821073)
STD = (0.26862954, 0.26130258, 0.27577711)
HEADS = 16  # of ViT-H/14, for a single file, whose shapes do not give the number of heads
_FROM_ORIGINAL = {
    "patch_embedding": "embeddings.patch_embedding",
    "pre_norm": "pre_layrnorm",
    "transformer.": "encoder.layers.",
    ".norm": ".layer_norm",
    ".attn.proj": ".self_attn.out_proj",
    ".mlp.0": ".mlp.fc1",
    ".mlp.2": ".mlp.fc2",
}


class ImageEncoder:
    """CLIP's vision tower, in fp32. It reads a Diffusers folder, or one file with those names or the original ones."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._device = device
        stored = map_tensors(path)
        self._tensors = _with_transformers_names(within(stored, "visual")) or within(stored, "vision_model") or stored
        try:
            width, _, patch, _ = self._tensors["embeddings.patch_embedding.weight"].shape
            positions = len(self._tensors["embeddings.position_embedding.weight"])
            ffn_width = len(self._tensors["encoder.layers.0.mlp.fc1.weight"])
        except KeyError as error:
            raise UserError(
                f'"{path}" is not a CLIP vision encoder that Reelwright knows: it lacks {error}. Use '
                "Comfy-Org's clip_vision_h.safetensors, or the image_encoder folder of a Diffusers model."
            ) from error
        stated = read_json(path / "config.json") if (path / "config.json").is_file() else {}
        self._config = CLIPVisionConfig(
            hidden_size=width,
            intermediate_size=ffn_width,
            num_hidden_layers=len({name.split(".")[0] for name in within(self._tensors, "encoder.layers")}),
            num_attention_heads=stated.get("num_attention_heads", HEADS),
            image_size=patch * isqrt(positions - 1),
            patch_size=patch,
            hidden_act="gelu",
            attn_implementation="sdpa",
        )

    @torch.no_grad()
    def encode(self, images: Sequence[Image], on_layer: Callable[[int, int], None]) -> Tensor:
        """The output [images, tokens, width] of the second-last layer, with no final norm."""
        config = self._config
        side = config.image_size
        pixels = torch.stack([resized(signed(image), side, side, "bicubic") for image in images])
        pixels = ((pixels + 1) / 2 - torch.tensor(MEAN)) / torch.tensor(STD)
        with torch.device("meta"):
            norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
            layer = CLIPEncoderLayer(config).eval()
        x: Tensor = self._with_weights(CLIPVisionEmbeddings(config), "embeddings")(
            pixels.permute(0, 3, 1, 2).to(self._device)
        )
        x = self._with_weights(norm, "pre_layrnorm")(x)
        for index in range(config.num_hidden_layers - 1):
            on_layer(index, config.num_hidden_layers - 1)
            x = self._with_weights(layer, f"encoder.layers.{index}")(x, None)
        return x.cpu()

    def _with_weights(self, module: nn.Module, name: str) -> nn.Module:
        """Loads the weights under `name` into the module, on the device, in place of those that it had."""
        stored = within(self._tensors, name)
        weights = {key: real_value(stored, key, self._device, torch.float32) for key in module.state_dict()}
        module.load_state_dict(weights, assign=True)
        return module.to(self._device)


def _with_transformers_names(original: Weights) -> dict[str, Tensor]:
    """The vision tower of Wan's own CLIP file, under transformers' names."""
    tensors = {}
    for name, tensor in original.items():
        if "to_qkv" in name and is_companion(name):
            continue
        if "to_qkv" in name and companions(original, name):  # only real values can be split in three
            tensor = real_value(original, name, tensor.device, torch.float32)
        for old, new in _FROM_ORIGINAL.items():
            name = name.replace(old, new)
        if name == "cls_embedding":
            tensors["embeddings.class_embedding"] = tensor.flatten()
        elif name == "pos_embedding":
            tensors["embeddings.position_embedding.weight"] = tensor[0]
        elif "to_qkv" in name:
            for letter, third in zip("qkv", tensor.chunk(3), strict=True):
                tensors[name.replace("attn.to_qkv", f"self_attn.{letter}_proj")] = third
        else:
            tensors[name] = tensor
    return tensors
