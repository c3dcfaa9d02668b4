"""Tells which part of H3 a file or folder holds, whatever its name, and whether it fits. Only headers are read."""

import re
from dataclasses import astuple
from pathlib import Path

from models.family import LORA, Contents, ForeignFile
from models.h3.config import TransformerConfig
from models.h3.lora import inspect_lora
from models.h3.names import module_pieces
from models.h3.text_config import FIRST_EXTRA_ID, is_text_encoder, read_text_config
from models.h3.transformer_files import holds_transformer, read_config, read_time_path, refuse_other_kinds
from models.h3.vae_config import is_audio_vae, is_video_vae, read_audio_config, read_video_config
from models.h3.vdn_files import ADAPTERS, BRANCH, branch_width, check_branch
from models.h3.veda_files import PART as PREDICTOR
from models.h3.veda_files import PredictorSize, is_predictor, read_plans
from shared.errors import UserError
from shared.weights.containers import Header, reading
from shared.weights.header import read_header
from shared.weights.lora_keys import has_adapter_keys, split_key
from shared.weights.quantised_formats import find_parts as find_tensors
from shared.weights.storage import Storage, storage_of

REQUIRED_PARTS = ("transformer", "text_encoder", "tokenizer", "vae", "audio_vae")  # also their Diffusers subfolders

_TOKENIZER = Contents("tokenizer", "qwen3", "Qwen3 tokenizer, for MiniMax H3", Storage("full", ""))
_ADDED_TOKEN = re.compile(rb'"id":\s*(\d+),\s*"content":\s*"([^"]*)"')


def variant_for(part: str, config: TransformerConfig) -> str:
    """The `Contents.variant` of the files that can serve as that part beside a transformer of this config."""
    variants = {
        "transformer": astuple(config),
        "text_encoder": config.text_dim,
        "vae": config.video_channels,
        "audio_vae": config.audio_channels,
        PREDICTOR: tuple(PredictorSize.of(config)),
        BRANCH: config.dim,
        LORA: config.dim,
    }
    return _TOKENIZER.variant if part == "tokenizer" else _variant(variants.get(part, part))


def read_contents(path: Path) -> tuple[Contents, ...]:
    """See `models.family.Family.read_contents`."""
    if path.name == "tokenizer.json":
        return (_TOKENIZER,) if _is_qwen3_tokenizer(path) else ()
    header = read_header(path)
    names = header.entries
    if has_adapter_keys(names):
        return _lora(path, header)
    if is_predictor(header):
        variant = _variant(tuple(read_plans(path)[0]))
        storage = Storage("full", header.entries["layers.0.proj_q"].type)  # no more exact file is published
        return (Contents(PREDICTOR, variant, "Veda predictor for MiniMax H3", storage),)

    def holding(part: str, variant: object, title: str) -> tuple[Contents, ...]:
        storage = storage_of(find_tensors(path, header, skip_extras=part == "text_encoder").values())
        return (Contents(part, _variant(variant), f"MiniMax H3 {title}", storage),)

    if width := branch_width(header):
        return holding(BRANCH, width, "linear branch for VDN")
    if holds_transformer(header):
        config = read_config(path)
        title = "transformer, pruned" if read_time_path(path).table_rows else "transformer"
        return holding("transformer", astuple(config), title)
    if is_text_encoder(names):
        return holding("text_encoder", read_text_config(path).width, "text encoder (Qwen3-VL)")
    if is_video_vae(names):
        return holding("vae", read_video_config(path).channels, "video VAE")
    if is_audio_vae(names):
        return holding("audio_vae", read_audio_config(path).channels, "audio VAE")
    return ()


def identify_parts(path: Path) -> dict[str, Path]:
    """The parts in a model's folder, or a transformer's file or folder as the one part."""
    if (path / "transformer").is_dir():
        return find_parts(path)
    _require_transformer(path)
    return {"transformer": path}


def find_parts(folder: Path) -> dict[str, Path]:
    """The parts that a model's folder holds. It needs only the transformer, since few users keep all 144 GB."""
    _require_transformer(folder / "transformer")
    # The original layout's VAEs come as code of their own, so Diffusers' or ComfyUI's take their place.
    is_original = (folder / "video_vae").is_dir()
    parts = [part for part in REQUIRED_PARTS if not (is_original and part.endswith("vae"))]
    return {part: folder / part for part in parts if (folder / part).is_dir()}


def check_part(part: str, path: Path, config: TransformerConfig) -> None:
    """Raises `UserError` unless the file or folder can serve as that part beside a transformer of this config."""
    if part == "tokenizer":
        if not (path / "tokenizer.json").is_file():
            raise UserError(f'"{path}" lacks tokenizer.json. Download the model again.')
    elif part == "text_encoder":
        _require(part, path, read_text_config(path).width, config.text_dim)
    elif part == "vae":
        _require(part, path, read_video_config(path).channels, config.video_channels)
    elif part == "audio_vae":
        _require(part, path, read_audio_config(path).channels, config.audio_channels)
    elif part == BRANCH:
        check_branch(path, config)
    elif part in ADAPTERS:
        inspect_lora(path, config)
    elif part == PREDICTOR and read_plans(path)[0] != PredictorSize.of(config):
        raise UserError(f'{part} "{path}" was trained for a transformer of another size. Use the file made for it.')
    elif part == "transformer" and read_config(path) != config:
        raise UserError(f'{part} "{path}" has other shapes than the rest of the model. Use the file made for it.')


def _variant(size: object) -> str:
    return f"h3 {size}"


def _require(part: str, path: Path, found: int, needed: int) -> None:
    if found != needed:
        raise UserError(
            f'{part} "{path}" has {found} channels, but the transformer needs {needed}. Use the one it came with.'
        )


def _require_transformer(path: Path) -> None:
    """Raises `ForeignFile` unless the path is plainly H3's. One of its other parts gets a refusal that names it."""
    try:
        if holds_transformer(read_header(path)):
            return
        contents = read_contents(path)
    except UserError as error:
        raise ForeignFile(str(error)) from error
    if contents:
        raise UserError(f'"{path}" is a {contents[0].title}, not a transformer. Choose the diffusion model\'s file.')
    raise ForeignFile(f'"{path}" is not a MiniMax H3 transformer.')


def _is_qwen3_tokenizer(file: Path) -> bool:
    """Whether a tokenizer.json ends where Qwen3's does, or goes on with H3's own tokens."""
    with reading(file):
        text = file.read_bytes()
    added = {int(id): token for id, token in _ADDED_TOKEN.findall(text)}
    if added.get(FIRST_EXTRA_ID - 1) != b"</think>" or added.get(FIRST_EXTRA_ID, b"<d>") != b"<d>":
        return False
    if not text.rstrip().endswith(b"}") or b'"merges"' not in text:
        raise UserError(f'"{file}" is cut short. Download it again.')
    return True


def _lora(path: Path, header: Header) -> tuple[Contents, ...]:
    """A LoRA, if all its layers are H3's. Other families have some of the same names, but in other shapes."""
    inputs = {}
    for key, entry in header.entries.items():
        module, role = split_key(path, key, entry)
        pieces = module_pieces(module)
        if not pieces:
            return ()
        if role == "down" and len(entry.shape) == 2:
            inputs[pieces[0].name.split(".", 2)[-1]] = entry
    reads_the_stream = next((inputs[name] for name in ("attn.q", "ff.gate", "ff.up") if name in inputs), None)
    if not reads_the_stream:
        return ()
    width = reads_the_stream.shape[1]
    has_wider_attention = "attn.o" in inputs and inputs["attn.o"].shape[1] > width
    if width != TransformerConfig.dim and not has_wider_attention:
        return ()
    refuse_other_kinds(f'"{path}"', {key: entry.shape for key, entry in header.entries.items()})
    return (Contents(LORA, _variant(width), "LoRA for MiniMax H3", Storage("full", reads_the_stream.type)),)
