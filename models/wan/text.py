"""The UMT5 text encoder. Only one layer is on the device at a time, so its 11 GB never have to fit."""

import html
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import ftfy
import torch
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from tokenizers.pre_tokenizers import Metaspace
from torch import Tensor, nn
from transformers import UMT5Config, UMT5EncoderModel

from models.wan.config import TEXT_ROWS
from models.wan.text_config import TextConfig, with_transformers_names
from models.wan.tokenizer_files import read_vocabulary
from shared.errors import UserError
from shared.weights.checkpoint import map_tensors, real_values, without_padding
from shared.weights.containers import UnreadableFile
from shared.weights.header import read_config
from shared.weights.linear import within
from shared.weights.stored import StoredWeight

END_TOKEN = 1
UNKNOWN_TOKEN = 3  # the last of the special tokens that begin the vocabulary


def clean(prompt: str) -> str:
    """Mends broken Unicode and HTML escapes, and collapses white space, as Wan's own code does."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())


def read_tokenizer(path: Path) -> Tokenizer:
    """The tokenizer of a folder with a tokenizer.json, or of a text encoder's file that holds its vocabulary."""
    return _from_vocabulary(read_vocabulary(path)) if path.is_file() else _from_folder(path)


def _from_vocabulary(vocabulary: list[tuple[str, float]]) -> Tokenizer:
    """Builds what UMT5's tokenizer.json describes. Its one normaliser collapses spaces, which `clean` has done."""
    tokenizer = Tokenizer(Unigram(vocabulary, UNKNOWN_TOKEN, byte_fallback=False))
    tokenizer.pre_tokenizer = Metaspace()
    tokenizer.add_special_tokens([text for text, _ in vocabulary[: UNKNOWN_TOKEN + 1]])
    return tokenizer


def _from_folder(folder: Path) -> Tokenizer:
    """Reads the file as it is. transformers would rebuild it as T5's, whose unknown token is UMT5's start token."""
    file = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_buffer(file.read_bytes())
    except Exception as error:  # the library raises no narrower kind
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise UnreadableFile.of(file, error) from error
        raise UserError(f'"{file}" cannot be read: {error}. Download it again.') from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class TextEncoder:
    """transformers' UMT5, with hooks that load each layer's weights just before it runs and free them after."""

    def __init__(self, weights: Path, tokenizer: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._tokenizer = read_tokenizer(tokenizer)
        found = TextConfig.from_path(weights)
        config = read_config(weights) or asdict(found)
        tensors = with_transformers_names(map_tensors(weights, skip_extras=True))
        self._tensors = without_padding(tensors, found.shapes())
        with torch.device("meta"):
            self._encoder = UMT5EncoderModel(UMT5Config.from_dict(config)).encoder.eval()

    @torch.no_grad()
    def encode(self, prompt: str, on_layer: Callable[[int, int], None]) -> tuple[Tensor, int]:
        """The embeddings [tokens, width] of the prompt and its end token, and how many tokens did not fit."""
        tokens = self._tokenizer.encode(clean(prompt), add_special_tokens=False).ids
        kept = [*tokens[: TEXT_ROWS - 1], END_TOKEN]
        layers = {f"encoder.block.{index}": block for index, block in enumerate(self._encoder.block)}
        layers["encoder.final_layer_norm"] = self._encoder.final_layer_norm

        def load_layer(index: int, name: str, layer: nn.Module, inputs: object) -> None:
            on_layer(index, len(layers))
            layer.load_state_dict(real_values(within(self._tensors, name), self._device, self._dtype), assign=True)

        def free_layer(layer: nn.Module, inputs: object, output: object) -> None:
            layer.to("meta")

        hooks = []
        for index, (name, layer) in enumerate(layers.items()):
            hooks.append(layer.register_forward_pre_hook(partial(load_layer, index, name)))
            hooks.append(layer.register_forward_hook(free_layer, always_call=True))
        try:
            table = StoredWeight.of(self._tensors, "shared.weight").select(torch.tensor(kept))
            embedded = table.to(self._device).real(self._dtype)
            rows: Tensor = self._encoder(inputs_embeds=embedded[None]).last_hidden_state[0]
        finally:
            for hook in hooks:
                hook.remove()
        if not rows.isfinite().all():
            raise UserError("The text encoder gave NaN. Its files may be damaged: download them again.")
        dropped = len(tokens) + 1 - len(kept)
        return rows.cpu(), dropped
