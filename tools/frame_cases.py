"""The jobs that `tools.same_frames` renders, and the tiny random models and inputs that they need."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tools.random_model import VARIANTS, random_tensor, write_tiny_t2v, write_tiny_variant

COMMON = {"prompt": "a cat walks", "negative_prompt": "blurry", "size": "64x32", "frames": 9, "steps": 3, "seed": 7}
DEMO = {"model": "demo", "prompt": "a red circle moving left", "negative_prompt": "", "size": "64x64"}
LARGE = {"attention_head_dim": 64, "num_layers": 6, "ffn_dim": 4096}  # so that a small budget cannot hold its blocks
SPARSE = {"size": "128x128", "frames": 17, "steps": 2, "dense_steps": 1}
TWO_IMAGES = {"image": "first.png", "end_image": "last.png"}
CONTROL = {"control_video": "video", "control_mask": "mask", "reference_images": ["first.png"], "control_scale": 0.7}
WINDOWS = {"frames": 13, "window": 5, "overlap": 1}
EXPERT_LORAS = [
    {"path": "narrow-a.safetensors", "strength": [1, 0.5, 0.5, 0]},
    {"path": "narrow-b.safetensors", "strength": 0.8, "expert": "low"},
]

# A case is one `batch` command, so its later jobs also meet the models that the earlier ones left loaded.
# It has `jobs`, and may have `common` keys, command-line `flags`, and the number of saves to `interrupt_after`.
CASES: dict[str, dict[str, Any]] = {
    "demo": {
        "common": DEMO,
        "jobs": {
            "text": {},
            "windows": {"image": "first.png", "colour_match": 0.5, **WINDOWS},
            "magcache": {"steps": 10, "cache": "magcache", "cache_threshold": 0.3},
        },
    },
    "t2v": {
        "common": {"model": "t2v"},
        "jobs": {
            "exact": {"quality": "exact"},
            "lora": {"loras": ["wide.safetensors:0.8"], "sampler": "euler"},
            "still": {"frames": 1, "sampler": "euler-full"},
            "restyle": {"video": "video", "strength": 0.7, "sampler": "dpm++"},
            "nag": {"guidance": 1, "nag_scale": 5, "sampler": "fastwan"},
            "cfg-zero": {"cfg_zero_star": True, "cfg_zero_steps": 1},
            "skip-layers": {"skip_layers": [0, 2]},
            "riflex": {"size": "16x16", "frames": 181, "steps": 1, "riflex": True},
        },
    },
    "teacache": {
        "common": {"model": "teacache.json"},
        "jobs": {"text": {"steps": 9, "cache": "teacache", "cache_threshold": 0.3}},
    },
    "precisions": {
        "common": {"model": "t2v", "frames": 5, "steps": 2},
        "jobs": {
            "bf16": {"precision": "bf16"},
            "fp8": {"precision": "fp8", "attention": "int8"},
            "int8": {"precision": "int8", "attention": "int8", "loras": ["wide.safetensors"]},
        },
    },
    "sparse": {
        "common": {"model": "t2v", **SPARSE},
        "jobs": {
            "sol": {"attention": "sol"},
            "sparge": {"attention": "sparge"},
            "radial": {"attention": "radial"},
            "vsa": {"model": "gated", "dense_steps": 0, "steps": 1},
        },
    },
    "images": {
        "jobs": {
            "i2v": {"model": "i2v", "image": "first.png"},
            "i2v-nag": {"model": "i2v", "image": "first.png", "nag_scale": 3},
            "i2v-continued": {"model": "i2v", "continue_from": "video", "overlap": 5},
            "flf2v": {"model": "flf2v", **TWO_IMAGES},
            "ti2v-text": {"model": "ti2v"},
            "ti2v-windows": {"model": "ti2v", "image": "first.png", **WINDOWS},
        },
    },
    "vace": {
        "common": {"model": "vace"},
        "jobs": {
            "control": CONTROL,
            "windows": {"window_prompts": ["a cat", "a dog runs"], **CONTROL, **WINDOWS},
            "int8": {"precision": "int8", "skip_layers": [1], **TWO_IMAGES},
        },
    },
    "experts": {
        "common": {"steps": 4, "shift": 5},
        "jobs": {
            "t2v": {"model": "t2v-experts", "guidance_low": 2, "loras": EXPERT_LORAS},
            "i2v": {"model": "i2v-experts", "guidance_low": 1, **TWO_IMAGES},
        },
    },
    # In this budget the blocks stream, the tokens go in chunks, and the frames are decoded in strips.
    "streaming": {
        "common": {"size": "96x384", "frames": 13, "steps": 1},
        "flags": ["--vram", "0.145"],
        "jobs": {
            "lora": {"model": "large-t2v", "loras": ["wide.safetensors"]},
            "vace": {"model": "large-vace", "frames": 17, "precision": "int8", "attention": "int8"},
        },
    },
    # The first window takes five saves, so this stops between two steps of the second.
    "resumed": {
        "common": {"model": "i2v-experts", "steps": 4, "shift": 5},
        "interrupt_after": 7,
        "jobs": {"windows": {"image": "first.png", "loras": EXPERT_LORAS, **WINDOWS}},
    },
}


def write_cases(folder: Path) -> None:
    """Writes the models, the inputs, a batch file for each case, and `cases.json`, which lists the cases."""
    torch.manual_seed(0)
    _write_models(folder)
    _write_lora(folder / "wide.safetensors", width=128)
    _write_lora(folder / "narrow-a.safetensors", width=64)
    _write_lora(folder / "narrow-b.safetensors", width=64)
    _write_pictures(folder)
    for case_name, case in CASES.items():
        jobs = [{"name": name, **job} for name, job in case["jobs"].items()]
        batch = {**COMMON, **case.get("common", {}), "jobs": jobs}
        (folder / f"batch-{case_name}.json").write_text(json.dumps(batch), "utf-8")
    (folder / "cases.json").write_text(json.dumps(CASES), "utf-8")


def _write_models(folder: Path) -> None:
    write_tiny_t2v(folder / "t2v")
    write_tiny_t2v(folder / "large-t2v", **LARGE)
    write_tiny_variant(folder / "large-vace", "vace", folder / "t2v", **LARGE)
    for variant in VARIANTS:
        write_tiny_variant(folder / variant, variant, folder / "t2v")
    shutil.copytree(folder / "t2v", folder / "gated")
    _add_vsa_gates(folder / "gated" / "transformer")
    with_constants = {"version": 1, "base": "demo", "folder": "t2v", "caches": "wan2.1-t2v-1.3b", "vocabulary": None}
    (folder / "teacache.json").write_text(json.dumps(with_constants), "utf-8")


def _add_vsa_gates(transformer: Path) -> None:
    [shard] = transformer.glob("*.safetensors")
    tensors = load_file(shard)
    for block in range(4):
        tensors[f"blocks.{block}.to_gate_compress.weight"] = random_tensor("weight", (128, 128), torch.float32)
        tensors[f"blocks.{block}.to_gate_compress.bias"] = random_tensor("bias", (128,), torch.float32)
    save_file(tensors, transformer / "diffusion_pytorch_model.safetensors")
    shard.unlink()
    (transformer / "diffusion_pytorch_model.safetensors.index.json").unlink()


def _write_lora(path: Path, width: int) -> None:
    tensors = {}
    for linear in ("0.self_attn.q", "0.self_attn.v", "1.self_attn.o", "1.cross_attn.k"):
        tensors[f"blocks.{linear}.lora_A.weight"] = random_tensor("weight", (4, width), torch.float32)
        tensors[f"blocks.{linear}.lora_B.weight"] = random_tensor("weight", (width, 4), torch.float32)
    save_file(tensors, path)


def _write_pictures(folder: Path) -> None:
    frames = np.random.default_rng(0).integers(0, 256, (15, 32, 64, 3), np.uint8)
    Image.fromarray(frames[13]).save(folder / "first.png")
    Image.fromarray(frames[14]).save(folder / "last.png")
    (folder / "video").mkdir()
    (folder / "mask").mkdir()
    for index, frame in enumerate(frames[:13]):
        Image.fromarray(frame).save(folder / "video" / f"{index:02}.png")
        Image.fromarray(frame[:, :, 0] > 127).save(folder / "mask" / f"{index:02}.png")
