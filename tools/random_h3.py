"""MiniMax H3 with random weights, as a Diffusers folder, and diffusers' own pipeline on such a folder."""

import json
from pathlib import Path
from typing import Any

import torch
from diffusers import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Audio,
    MiniMaxH3Blocks,
    MiniMaxH3Scheduler,
    MiniMaxH3Transformer3DModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2TokenizerFast, Qwen2VLImageProcessorPil, Qwen3VLConfig, Qwen3VLForConditionalGeneration

from tools.random_model import write_component, write_transformer

TINY_TRANSFORMER = {
    "num_attention_heads": 2,
    "attention_head_dim": 128,
    "hidden_size": 48,
    "num_layers": 2,
    "num_refiner_layers": 1,
    "ffn_dim": 64,
    "text_dim": 32,
    "time_embed_hidden_dim": 48,
    "time_embed_dim": 16,
}
# A single file has no config. So what shapes do not show, such as a head's width, is as in the published parts.
TINY_VAE = {
    "block_out_channels": (32, 32, 32, 64),
    "layers_per_block": 1,
    "spatial_downsample_factors": (2, 2, 2, 2),
    "temporal_downsample_factors": (1, 2, 2, 1),
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 2,
    "decoder_ffn_mult": 1,
}
TINY_AUDIO_VAE = {
    "encoder_dim": 2,
    "latent_dim": 64,
    "num_attention_heads": 2,
    "decoder_dim": 128,
    "resblock_kernel_sizes": (3,),
    "resblock_dilation_sizes": ((1,),),
}
TINY_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 51,  # diffusers needs one more than the 50 that run
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
}
TINY_VISION = {
    "depth": 25,
    "hidden_size": 64,
    "intermediate_size": 16,
    "num_heads": 16,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [8, 16, 24],
}
_MARKERS = {  # the config's key for each of the tokens that stand around or for an image
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_SPARE_TOKENS = 12  # the real embedding has more rows than its tokenizer has tokens, and H3's extra ones use them


def write_tiny_h3(folder: Path, **changes: Any) -> None:
    """A whole model of a few million parameters. `changes` go to the transformer's config."""
    with torch.device("meta"):
        transformer = MiniMaxH3Transformer3DModel(**TINY_TRANSFORMER | changes)
    write_transformer(folder / "transformer", transformer, torch.float32)
    write_tokenizer(folder / "tokenizer")
    write_text_encoder(folder / "text_encoder", TINY_TEXT, TINY_VISION)
    write_vae(folder / "vae", **TINY_VAE)
    write_audio_vae(folder / "audio_vae", **TINY_AUDIO_VAE)
    write_index(folder)


def byte_tokenizer(unused: int = 0) -> Any:
    """Qwen's tokenizer with one token for each byte, that many unused ones, and the markers of an image."""
    symbols = [*sorted(ByteLevel.alphabet()), *(f"unused{number}" for number in range(unused))]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    return Qwen2TokenizerFast(vocab=vocabulary, merges=[], extra_special_tokens=list(_MARKERS.values()))


def write_tokenizer(folder: Path) -> None:
    byte_tokenizer().save_pretrained(folder)


def write_text_encoder(folder: Path, text: dict[str, Any], vision: dict[str, Any]) -> None:
    tokenizer = byte_tokenizer()
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in _MARKERS.items()}
    vocabulary = {"vocab_size": len(tokenizer) + _SPARE_TOKENS}
    config = Qwen3VLConfig(text_config=vocabulary | text, vision_config=vision, **ids)
    with torch.device("meta"):
        tensors = Qwen3VLForConditionalGeneration(config).state_dict()
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    write_component(folder, "model", config.to_dict(), shapes, torch.float32, "cpu")


def write_vae(folder: Path, **sizes: Any) -> None:
    with torch.device("meta"):
        vae = AutoencoderKLMiniMaxH3(**_uneven_statistics(24) | sizes)
    write_transformer(folder, vae, torch.float32)


def write_audio_vae(folder: Path, **sizes: Any) -> None:
    random_audio_vae(**sizes).save_pretrained(folder)


def random_audio_vae(**sizes: Any) -> Any:
    """An audio VAE whose sound follows its latents. As diffusers initialises it, the biases drown them."""
    vae = AutoencoderKLMiniMaxH3Audio(**_uneven_statistics(32) | sizes)
    for name, parameter in vae.named_parameters():
        if name.endswith("weight_g"):
            gain = 0.1 if "conv_post" in name else 0.5 if "resblocks" in name else 1.0
            parameter.data = gain * (1 + 0.1 * torch.randn_like(parameter))
        elif name.endswith("bias"):
            parameter.data = 0.02 * torch.randn_like(parameter)
        elif name.endswith(("alpha", "beta")):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return vae


def write_index(folder: Path) -> None:
    index = {
        "_class_name": "MiniMaxH3ModularPipeline",
        "transformer": ["diffusers", "MiniMaxH3Transformer3DModel"],
        "text_encoder": ["transformers", "Qwen3VLForConditionalGeneration"],
        "tokenizer": ["transformers", "Qwen2TokenizerFast"],
        "vae": ["diffusers", "AutoencoderKLMiniMaxH3"],
        "audio_vae": ["diffusers", "AutoencoderKLMiniMaxH3Audio"],
    }
    (folder / "modular_model_index.json").write_text(json.dumps(index), encoding="utf-8")


class ImageOnlyProcessor:
    """What diffusers' pipeline uses of `Qwen3VLProcessor`, whose video half needs torchvision."""

    def __init__(self, tokenizer: Any) -> None:
        self._image_token = tokenizer.convert_tokens_to_ids("<|image_pad|>")
        self.image_processor = Qwen2VLImageProcessorPil(
            patch_size=16,
            merge_size=2,
            temporal_patch_size=2,
            size={"shortest_edge": 1024, "longest_edge": 2**24},
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        )

    def create_mm_token_type_ids(self, batch: list[list[int]]) -> list[list[int]]:
        return [[int(token == self._image_token) for token in tokens] for tokens in batch]


def diffusers_pipeline(folder: Path) -> Any:
    """diffusers' pipeline on the CPU, in fp32. Its `num_inference_steps` is one more than its passes."""
    tokenizer = Qwen2TokenizerFast.from_pretrained(folder / "tokenizer")
    pipeline = MiniMaxH3Blocks().init_pipeline()
    pipeline.update_components(
        transformer=MiniMaxH3Transformer3DModel.from_pretrained(folder / "transformer"),
        text_encoder=Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder"),
        tokenizer=tokenizer,
        vae=AutoencoderKLMiniMaxH3.from_pretrained(folder / "vae"),
        audio_vae=AutoencoderKLMiniMaxH3Audio.from_pretrained(folder / "audio_vae"),
        scheduler=MiniMaxH3Scheduler(shift=12.0),
        audio_scheduler=MiniMaxH3Scheduler(shift=3.0),
    )
    pipeline.processor = ImageOnlyProcessor(tokenizer)
    return pipeline


def _uneven_statistics(channels: int) -> dict[str, list[float]]:
    with torch.device("cpu"):
        return {"latents_mean": torch.randn(channels).tolist(), "latents_std": (1 + torch.rand(channels)).tolist()}
