"""Each file layout, written as its makers write it. A writer returns the real values of what it stored."""

import json
from functools import partial

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from models.wan.transformer import WanTransformer
from reelwright.render.disk_caches import block_cache
from shared.execution import Execution
from shared.kernels.plain import FP8, quantise
from shared.kernels.rotation import group_for
from shared.monitor import Monitor
from shared.weights.checkpoint import map_tensors, real_values, without_padding
from shared.weights.precision import DTYPES, Precision
from tools.random_model import random_tensor
from tools.random_weights import random_blocks, random_comfy_layer

E5M2 = torch.float8_e5m2
CONFIG = TransformerConfig(dim=256, ffn_dim=512, heads=2, layers=2, text_dim=32, freq_dim=32)
NAMES = [  # transformers, Wan, GGUF
    ("shared", "token_embedding", "token_embd"),
    ("encoder.final_layer_norm", "norm", "enc.output_norm"),
    ("encoder.block", "blocks", "enc.blk"),
    ("layer.0.layer_norm", "norm1", "attn_norm"),
    ("layer.0.SelfAttention.relative_attention_bias", "pos_embedding.embedding", "attn_rel_b"),
    ("layer.0.SelfAttention.", "attn.", "attn_"),
    ("layer.1.layer_norm", "norm2", "ffn_norm"),
    ("layer.1.DenseReluDense.wi_0", "ffn.gate.0", "ffn_gate"),
    ("layer.1.DenseReluDense.wi_1", "ffn.fc1", "ffn_up"),
    ("layer.1.DenseReluDense.wo", "ffn.fc2", "ffn_down"),
]


def named(name, naming):
    for row in NAMES:
        name = name.replace(row[0], row[naming])
    return name


def random_weights(config=CONFIG):
    return {name: random_tensor(name, shape, torch.float32) for name, shape in config.shapes().items()}


def load(path, precision="fp32", resident=99, pinned=0):
    types = Precision(DTYPES[precision], torch.float32 if precision in ("fp8", "int8") else DTYPES[precision])
    loaded = LoadedTransformer(path, TransformerConfig.from_path(path), types, torch.device("cpu"), block_cache())
    loaded.store.arrange(resident, pinned, Monitor())
    return loaded


def velocity(model, run=None):
    config, noise = model.config, partial(torch.randn, generator=torch.Generator().manual_seed(1))
    latents, text = noise(1, config.in_channels, 2, 4, 6), model.embed_text(noise(1, 5, config.text_dim))
    image = model.embed_image(noise(1, config.image_positions or 3, config.image_dim)) if config.image_dim else None
    control = noise(1, config.control_channels, 2, 4, 6) if config.control_channels else None
    return model.predict(latents, model.embed_time(torch.tensor([[700.0]])), text, run or Execution(), image, control)


def output(loaded, loras=(), monitor=None):
    with loaded.running(loras, monitor) as model:
        return velocity(model)


def expected_from(weights):
    return velocity(WanTransformer.from_state_dict(weights))


def modules(weights):
    return [name.removesuffix(".weight") for name, tensor in weights.items() if tensor.ndim == 2]


def comfy(path, weights):
    save_file({f"model.diffusion_model.{n}": t.half() for n, t in weights.items()} | {"vae.x": torch.ones(1)}, path)
    return {name: tensor.half().float() for name, tensor in weights.items()}


def pickled(path, weights):
    torch.save({name: tensor.bfloat16() for name, tensor in weights.items()}, path)
    return {name: tensor.bfloat16().float() for name, tensor in weights.items()}


def plain_fp8(path, weights, dtype=FP8):
    save_file({name: tensor.to(dtype) for name, tensor in weights.items()}, path)
    return {name: tensor.to(dtype).float() for name, tensor in weights.items()}


def scaled(path, weights, suffix, shape, dtype=FP8, marker=None, prefix="", described=None):
    stored, real, layers = dict(weights), dict(weights), {}
    for module in modules(weights):
        values, largest = weights[f"{module}.weight"], 127 if dtype == torch.int8 else torch.finfo(dtype).max
        scale = (values.abs().amax(1, keepdim=True) if shape == "rows" else values.abs().max().view(shape)) / largest
        data = ((values / scale).round() if dtype == torch.int8 else values / scale).to(dtype)
        real[f"{module}.weight"] = data.float() * scale
        stored |= {f"{module}.weight": data.view(torch.uint8) if described else data, f"{module}.{suffix}": scale}
        stored[f"{module}.{'scale_input' if suffix == 'scale_weight' else 'input_scale'}"] = torch.tensor(3.0)
        layers[module] = {"format": str(dtype).removeprefix("torch."), "full_precision_matrix_mult": True}
        if described == "tensor":
            stored[f"{module}.comfy_quant"] = note(layers[module])
    if marker is not None:
        stored["scaled_fp8"] = torch.zeros(marker).to(dtype)
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if described == "metadata" else None
    save_file({prefix + name: tensor for name, tensor in stored.items()}, path, metadata)
    return real


def note(description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def quanto(path, weights, kind="qint8"):
    from optimum import quanto

    stored, real = dict(weights), dict(weights)
    for module in modules(weights):
        layer = torch.nn.Linear(*stored[f"{module}.weight"].shape[::-1], bias=False)
        layer.weight.data = stored.pop(f"{module}.weight")
        holder = torch.nn.Sequential(layer)
        quanto.quantize(holder, weights=getattr(quanto, kind))
        quanto.freeze(holder)
        stored |= {f"{module}.{name}": tensor for name, tensor in holder[0].state_dict().items()}
        if kind != "qint4":  # which would compile an extension
            real[f"{module}.weight"] = holder[0].weight.dequantize().detach()
    save_file(stored, path)
    return real


def ggufs(path, weights, kinds, prefix="", vocabulary=0):
    """Matrices take the types in turn. gguf cannot quantise to the K types, so those are random blocks."""
    writer, real = gguf.GGUFWriter(path, "wan"), {}
    if vocabulary:
        writer.add_token_list([f"piece{index}" for index in range(vocabulary)])
        writer.add_token_scores([0.5] * vocabulary)
    for index, (name, tensor) in enumerate(weights.items()):
        packs = tensor.ndim == 2 and tensor.shape[1] % 256 == 0
        kind = kinds[index % len(kinds)] if packs else "F32" if tensor.ndim == 5 else ("F16", "BF16")[index % 2]
        values = (tensor[0] if name.endswith(("modulation", "emb_pos")) else tensor).numpy()
        if kind.endswith("_K"):
            data = random_blocks(kind, *tensor.shape).flatten(1).numpy()
        else:
            data = gguf.quantize(values, gguf.GGMLQuantizationType[kind])
        if name == "blocks.1.ffn.2.weight":  # stored in another shape
            writer.add_array(f"comfy.gguf.orig_shape.{prefix}{name}", list(tensor.shape))
            data = data.reshape(2 * len(data), -1)
        writer.add_tensor(prefix + name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
        real[name] = torch.tensor(np.array(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))).view(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return real


def comfy_layer(kind, values):
    """A linear's tensors and marker. The packed formats get random codes, whatever the values."""
    if kind.startswith("int8"):
        group = {"int8": 1, "int8-64": 64, "int8-rotated": group_for(values.shape[1])}[kind]
        data, scale, _ = quantise(values, torch.int8, group)
        rotation = {"convrot": True, "convrot_groupsize": group} if group > 1 else {}
        return {"weight": data, "weight_scale": scale}, {"format": "int8_tensorwise", **rotation}
    if kind == "fp8":
        scale = values.abs().max() / 448
        return {"weight": (values / scale).to(FP8), "weight_scale": scale}, {"format": "float8_e4m3fn"}
    marker = {"format": kind, "convrot_groupsize": min(group_for(values.shape[1]), 64)}
    return random_comfy_layer(kind, *values.shape), marker


def marked(path, weights, kinds, prefix="", smoothed=False, extra=None):
    """Matrices take ComfyUI's formats in turn. test_comfy_kitchen.py checks the decoding that gives the values."""
    stored = dict(weights)
    for index, module in enumerate(name for name in modules(weights) if not name.endswith(("bias", "embedding"))):
        values = weights[f"{module}.weight"]
        tensors, marker = comfy_layer(kinds[index % len(kinds)], values)
        if smoothed:
            tensors["pre_quant_scale"] = (0.5 + torch.rand(values.shape[1])).bfloat16()
        if extra:
            tensors[extra] = torch.ones(len(values), 1)
        stored |= {f"{module}.{leaf}": tensor for leaf, tensor in (tensors | {"comfy_quant": note(marker)}).items()}
    save_file({prefix + name: tensor for name, tensor in stored.items()}, path)
    tensors = {name.removeprefix(prefix): tensor for name, tensor in map_tensors(path, skip_extras=bool(extra)).items()}
    tensors = without_padding(tensors, {name: tuple(tensor.shape) for name, tensor in weights.items()})
    tensors.pop("spiece_model", None)
    return {name: tensor.clone() for name, tensor in real_values(tensors, torch.device("cpu"), torch.float32).items()}


MIXED = ["int8-rotated", "int8", "nvfp4", "fp8", "asym_w4a8_int8", "mxfp8", "convrot_w4a4"]
WRITERS = {
    "comfy": comfy,
    "pth": pickled,
    "plain-e4m3": plain_fp8,
    "plain-e5m2": partial(plain_fp8, dtype=E5M2),
    "scaled-older": partial(scaled, suffix="scale_weight", shape=(), marker=0, prefix="model.diffusion_model."),
    "kijai": partial(scaled, suffix="scale_weight", shape=(1,), marker=2),
    "kijai-e5m2": partial(scaled, suffix="scale_weight", shape=(1,), marker=2, dtype=E5M2),
    "scaled-newer": partial(scaled, suffix="weight_scale", shape=(), described="tensor"),
    "scaled-metadata": partial(scaled, suffix="weight_scale", shape=(), described="metadata", prefix="model."),
    "lightx2v-fp8": partial(scaled, suffix="weight_scale", shape="rows"),
    "lightx2v-int8": partial(scaled, suffix="weight_scale", shape="rows", dtype=torch.int8),
    "quanto-int8": quanto,
    "quanto-fp8": partial(quanto, kind="qfloat8"),
    "gguf": partial(ggufs, kinds=["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"], prefix="model."),
    "gguf-k": partial(ggufs, kinds=["Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"]),
    "comfy-int8": partial(marked, kinds=["int8"]),
    "convrot": partial(marked, kinds=["int8-rotated"], prefix="model.diffusion_model."),
    "nvfp4": partial(marked, kinds=["nvfp4"]),
    "w6a8": partial(marked, kinds=["w6a8_int8"]),
    "mixed": partial(marked, kinds=MIXED),
    "mixed-smoothed": partial(marked, kinds=MIXED, smoothed=True),
    "gguf-f16": partial(ggufs, kinds=["F16"]),
}
