"""Tells which part of a Wan model a file holds, whatever its name. Only headers are read."""

import re
from dataclasses import astuple, replace
from math import prod
from pathlib import Path

from models.family import LORA, Contents
from models.wan.animate import files as animate
from models.wan.checks import clip_width, require_conditionings
from models.wan.config import TransformerConfig
from models.wan.text_config import TextConfig, with_transformers_names
from models.wan.tokenizer_files import holds_vocabulary, is_umt5_tokenizer
from models.wan.vae.config import WAN_2_2
from models.wan.vae.headers import read_vae_config
from shared.errors import UserError
from shared.weights.containers import Header
from shared.weights.header import Shapes, read_header
from shared.weights.lora_keys import has_adapter_keys, split_key
from shared.weights.quantised_formats import find_parts
from shared.weights.storage import Storage, storage_of

_SIZES = {1536: "1.3B", 3072: "5B", 5120: "14B"}  # by the transformer's width
_TOKENIZER = Contents("tokenizer", "umt5", "UMT5 tokenizer", Storage("full", ""))

# In the original naming, in a VACE module, and in the Diffusers naming.
_TRANSFORMER_KEY = re.compile(r"time_projection\.1\.|vace_patch_embedding|condition_embedder\.time_proj")
# A layer of a block whose inputs have the transformer's width. Other families have `transformer_blocks` and the like.
_BLOCK_LAYER = re.compile(
    r"(^|\.|unet_+|lycoris_|lora_transformer_|vace_)blocks[._]\d+[._](block[._])?"
    r"((self_attn|cross_attn)[._](to_)?[qkvo]|attn[12][._]to_[qkv]|ffn[._](0|net[._]0[._]proj))(?=\.)"
)
# The tensors of an adapter whose last axes, multiplied, are its layer's inputs.
_INPUT_FACTOR = re.compile(r"\.(lora[._](A|down)\b.*|hada_w1_b|lokr_w[12](_b)?)")


def variant_for(part: str, config: TransformerConfig, conditioning: str) -> str:
    """The `Contents.variant` of the files that can serve as that part beside a transformer of this config."""
    if part.startswith("transformer"):
        return _transformer_variant(config, conditioning if conditioning in animate.CONDITIONINGS else None)
    variants = {
        "text_encoder": config.text_dim,
        "tokenizer": _TOKENIZER.variant,
        "vae": config.out_channels,
        "image_encoder": config.image_dim,
        LORA: config.dim,
    }
    return str(variants[part])


def read_contents(path: Path) -> tuple[Contents, ...]:
    """See `models.family.Family.read_contents`."""
    if path.name == "tokenizer.json":
        return (_TOKENIZER,) if is_umt5_tokenizer(path) else ()
    header = read_header(path)
    names = header.entries
    if has_adapter_keys(names):
        return _lora(path, header)
    if any(map(_TRANSFORMER_KEY.search, names)):
        return (_transformer(path, header),)
    if _is_umt5(header):
        return _text_encoder(path, header)
    if any(
        name in names and len(names[name].shape) == 5 for name in ("decoder.conv1.weight", "decoder.conv_in.weight")
    ):
        return (_vae(path, header),)
    if any(name.endswith(("class_embedding", "visual.cls_embedding")) for name in names):
        return _image_encoder(path, header)
    return ()


def _transformer(path: Path, header: Header) -> Contents:
    shapes, storage = _shapes_and_storage(path, header)
    if all("vace_" in name for name in shapes):
        raise UserError(f'"{path}" is a VACE module, without the transformer that it sits on. Use a whole VACE model.')
    config = TransformerConfig.from_shapes(shapes, heads=1)
    tasks = {
        "text": "text-to-video",
        "image": "first-and-last-frame" if config.image_positions else "image-to-video",
        "first_frame": "text- and image-to-video",
        "vace": "VACE",
    }
    task = tasks[require_conditionings(path, config)[0]]
    animate_kind = animate.animate_kind(path, config, header)
    title = f"{_size(config.dim)} {animate.TITLES[animate_kind] if animate_kind else task} transformer"
    return Contents("transformer", _transformer_variant(config, animate_kind), title, storage)


def _transformer_variant(config: TransformerConfig, animate_kind: str | None) -> str:
    """The dimensions that shapes show, and which Animate 2 it is, if any.

    Shapes show neither the heads, nor which blocks have a control block.
    """
    shown = replace(config, heads=1, vace_layers=tuple(range(len(config.vace_layers))))
    return repr(astuple(shown)) + (animate_kind or "")


def _is_umt5(header: Header) -> bool:
    """Whether each layer has its own position bias. In the T5 of other families, only the first layer has one."""
    names = with_transformers_names(header.entries)
    layers = {name.split(".")[2] for name in names if name.startswith("encoder.block.")}
    with_bias = {name.split(".")[2] for name in names if ".SelfAttention.relative_attention_bias" in name}
    return bool(layers) and layers == with_bias


def _text_encoder(path: Path, header: Header) -> tuple[Contents, ...]:
    storage = storage_of(find_parts(path, header, skip_extras=True).values())
    encoder = Contents("text_encoder", str(TextConfig.from_path(path).d_model), "UMT5 text encoder", storage)
    return (encoder, _TOKENIZER) if holds_vocabulary(path) else (encoder,)


def _vae(path: Path, header: Header) -> Contents:
    if "qwen" in (path.parent.name + path.name).lower():
        raise UserError(f"\"{path}\" is Qwen-Image's VAE by its name, which has the shapes of Wan's but other weights.")
    channels = read_vae_config(path).z_dim
    title = "Wan 2.2 VAE, for 5B models" if channels == WAN_2_2.z_dim else "Wan 2.1 VAE"
    return Contents("vae", str(channels), title, _shapes_and_storage(path, header)[1])


def _image_encoder(path: Path, header: Header) -> tuple[Contents, ...]:
    shapes, storage = _shapes_and_storage(path, header)
    width = clip_width(shapes)
    return (Contents("image_encoder", str(width), f"CLIP image encoder of width {width}", storage),) if width else ()


def _lora(path: Path, header: Header) -> tuple[Contents, ...]:
    """A LoRA, if it changes Wan's blocks. The inputs of one of their layers tell the size that it was made for."""
    entries = header.entries
    layer = next((key[: match.end()] for key in entries if (match := _BLOCK_LAYER.search(key))), None)
    if not layer:
        return ()
    for key, entry in entries.items():
        split_key(path, key, entry)  # refuses the kinds of adapter that cannot be applied
    own = {key.removeprefix(layer): entry for key, entry in entries.items() if key.startswith(f"{layer}.")}
    factors = [entry for leaf, entry in own.items() if _INPUT_FACTOR.fullmatch(leaf) and entry.shape]
    if not factors and ".diff" in own:
        factors = [own[".diff"]]
    if not factors:
        return ()
    width = prod(factor.shape[-1] for factor in factors)
    return (Contents(LORA, str(width), f"LoRA for {_size(width)} models", Storage("full", factors[0].type)),)


def _shapes_and_storage(path: Path, header: Header) -> tuple[Shapes, Storage]:
    tensors = find_parts(path, header)
    # The text encoder in an all-in-one file is not used, and may be stored otherwise than the transformer.
    used = [tensor for name, tensor in tensors.items() if not name.startswith("text_encoders.")]
    return {name: tensor.entry.shape for name, tensor in tensors.items()}, storage_of(used or tensors.values())


def _size(width: int) -> str:
    return _SIZES.get(width, f"{width}-wide")
