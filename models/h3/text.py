"""H3's text encoder, Qwen3-VL, which also sees the keyframes. One matrix of its 50 GB is on the device at a time."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import Qwen2VLImageProcessorPil, Qwen3VLConfig, Qwen3VLModel

from models.h3.text_config import (
    EMBEDDING,
    FIRST_EXTRA_ID,
    IMAGE_PATCH,
    LAYERS,
    MERGE,
    MOST_PROMPT_TOKENS,
    TextConfig,
    read_text_config,
    with_transformers_names,
)
from models.runtime import OnProgress
from shared.errors import UserError
from shared.weights.checkpoint import map_tensors, without_padding
from shared.weights.header import read_config
from shared.weights.on_demand import WeightReader, loaded_on_demand
from shared.weights.stored import StoredWeight
from shared.weights.tokenizer import read_tokenizer_json

# H3 adds these to Qwen's tokens. Speech is written between the first two.
EXTRA_TOKENS = (
    "<d>", "</d>", "<|cutoff|>", "<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>",
)  # fmt: skip
IMAGE_START, IMAGE_PAD, IMAGE_END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_MARKERS = IMAGE_START, IMAGE_PAD, IMAGE_END, "<|video_pad|>"
_PADDING = "<|endoftext|>"


def read_tokenizer(folder: Path, vocabulary: int) -> Tokenizer:
    """Qwen3's tokenizer with H3's extra tokens. Raises `UserError` unless it suits an embedding of that many rows."""
    file = folder / "tokenizer.json"
    tokenizer = read_tokenizer_json(file)
    tokenizer.add_special_tokens(list(EXTRA_TOKENS))
    has_markers = all(tokenizer.token_to_id(token) is not None for token in (*_MARKERS, _PADDING))
    # Qwen2's tokenizer is four tokens shorter, so it would number the extra ones wrongly.
    is_misnumbered = vocabulary == TextConfig.vocabulary and tokenizer.token_to_id(EXTRA_TOKENS[0]) != FIRST_EXTRA_ID
    if not has_markers or is_misnumbered or tokenizer.get_vocab_size() > vocabulary:
        raise UserError(f'"{file}" is not the tokenizer of this text encoder. Use the one that came with MiniMax H3.')
    return tokenizer


class TextEncoder:
    """transformers' Qwen3-VL, cut to the layers that H3 uses, and running on the weights in their file."""

    def __init__(self, weights: Path, tokenizer: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        found = read_text_config(weights)
        self._tokenizer = read_tokenizer(tokenizer, found.vocabulary)
        tensors = with_transformers_names(map_tensors(weights, skip_extras=True))
        self._tensors = without_padding(tensors, found.shapes())
        config = Qwen3VLConfig.from_dict(read_config(weights) or _transformers_config(found))
        config.image_token_id = self._tokenizer.token_to_id(IMAGE_PAD)
        self._model = _empty_model(config, device, dtype)
        self._model.language_model.embed_tokens = _Lookup(StoredWeight.of(self._tensors, EMBEDDING), dtype)

    @torch.no_grad()
    def encode(self, prompt: str, images: Sequence[Image], on_layer: OnProgress) -> tuple[Tensor, Tensor]:
        """The embeddings [tokens, width] of the keyframes and the prompt, and which of them belong to a picture.

        The sides of each image must be multiples of 32.
        """
        tokens, is_picture = self._tokens(prompt, images)
        inputs = self._inputs(torch.tensor([tokens]), images)
        layers = self._model.language_model.layers

        def report(index: int, layer: nn.Module, arguments: object) -> None:
            on_layer(index, len(layers))

        with ExitStack() as stack:
            for index, layer in enumerate(layers):
                stack.enter_context(layer.register_forward_pre_hook(partial(report, index)))
            reader = stack.enter_context(closing(WeightReader(self._tensors, self._device)))
            stack.enter_context(loaded_on_demand(self._model, reader))
            rows: Tensor = self._model(**inputs, use_cache=False).last_hidden_state[0]
        if not rows.isfinite().all():
            raise UserError("The text encoder gave NaN. Its files may be damaged: download them again.")
        return rows.cpu(), torch.tensor(is_picture)

    def _tokens(self, prompt: str, images: Sequence[Image]) -> tuple[list[int], list[bool]]:
        """Each image's label and placeholders, then the prompt, with no template around them."""
        if marker := next((marker for marker in _MARKERS if marker in prompt), None):
            raise UserError(f"The prompt holds {marker}, which H3 keeps for its pictures. Remove it.")
        words = self._ids(prompt)
        if len(words) > MOST_PROMPT_TOKENS:
            raise UserError(f"The prompt has {len(words)} tokens, and the limit is {MOST_PROMPT_TOKENS}. Shorten it.")
        tokens: list[int] = []
        is_picture: list[bool] = []
        for number, image in enumerate(images, start=1):
            label = self._ids(f"<Picture {number}>: ")
            count = image.width * image.height // (IMAGE_PATCH * MERGE) ** 2
            picture = self._ids(IMAGE_START) + self._ids(IMAGE_PAD) * count + self._ids(IMAGE_END)
            tokens += label + picture
            is_picture += [False] * len(label) + [True] * len(picture)
        if not tokens and not words:
            words = self._ids(_PADDING)  # as in ComfyUI
        return tokens + words, is_picture + [False] * len(words)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def _inputs(self, tokens: Tensor, images: Sequence[Image]) -> dict[str, Tensor]:
        """The model's arguments, on the device."""
        count = tokens.shape[1]
        # Without a mask, transformers leaves grouped keys to SDPA, which on many cards then holds every score at once.
        inputs = {"input_ids": tokens, "attention_mask": torch.ones(1, 1, count, count, dtype=torch.bool).tril_()}
        if images:
            processor = Qwen2VLImageProcessorPil(
                do_resize=False, patch_size=IMAGE_PATCH, merge_size=MERGE, image_mean=[0.5] * 3, image_std=[0.5] * 3
            )
            inputs |= processor(images=list(images), return_tensors="pt")
            is_pad = (tokens == self._model.config.image_token_id).long()
            inputs["position_ids"], _ = self._model.get_rope_index(tokens, is_pad, inputs["image_grid_thw"])
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}


class _Lookup(nn.Module):
    """An embedding that reads only the rows it is asked for."""

    def __init__(self, table: StoredWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self._table = table
        self._dtype = dtype

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self._table.select(tokens.flatten().cpu()).to(tokens.device).real(self._dtype)
        return rows.view(*tokens.shape, -1)


def _empty_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """The model without weights, ending at the hidden state that H3 takes."""
    config.text_config.num_hidden_layers = LAYERS
    with torch.device("meta"):
        model = Qwen3VLModel(config).to(dtype).eval()
    model.language_model.norm = nn.Identity()
    for tower in (model.language_model, model.visual):
        # RoPE's frequencies are not in the file. Its module's name differs between versions of transformers.
        (name,) = (name for name, module in tower.named_children() if hasattr(module, "inv_freq"))
        setattr(tower, name, type(getattr(tower, name))(tower.config).to(device))
    return model


def _transformers_config(found: TextConfig) -> dict[str, Any]:
    """The config for a single file. What its shapes do not show is as in Qwen3-VL-32B."""
    text = {
        "vocab_size": found.vocabulary,
        "hidden_size": found.width,
        "intermediate_size": found.ffn_width,
        "num_attention_heads": found.heads,
        "num_key_value_heads": found.key_heads,
        "head_dim": found.head_width,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    }
    vision = {
        "depth": found.vision_layers,
        "hidden_size": found.vision_width,
        "intermediate_size": found.vision_ffn_width,
        "num_heads": 16,
        "out_hidden_size": found.width,
        "num_position_embeddings": found.vision_positions,
        "deepstack_visual_indexes": [8, 16, 24],
    }
    return {"text_config": text, "vision_config": vision}
