"""The UMT5 text encoder. Only one layer is on the device at a time, so its 11 GB never have to fit."""

import html
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import ftfy
import torch
from PIL.Image import Image
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from tokenizers.pre_tokenizers import Metaspace
from torch import Tensor, nn
from transformers import UMT5Config, UMT5EncoderModel

from models.wan.config import TEXT_ROWS
from models.wan.text_config import TextConfig, with_transformers_names
from models.wan.tokenizer_files import read_vocabulary
from shared.weights.checkpoint import map_tensors, without_padding
from shared.weights.header import read_config
from shared.weights.on_demand import WeightReader, loaded
from shared.weights.stored import StoredWeight
from shared.weights.tokenizer import read_tokenizer_json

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
    return read_tokenizer_json(folder / "tokenizer.json")


class TextEncoder:
    """transformers' UMT5, built with a single layer. That takes each layer's weights in turn, for all the prompts."""

    def __init__(self, weights: Path, tokenizer: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._tokenizer = read_tokenizer(tokenizer)
        found = TextConfig.from_path(weights)
        config = UMT5Config.from_dict(read_config(weights) or asdict(found))
        self._layers = config.num_layers
        config.num_layers = 1
        tensors = with_transformers_names(map_tensors(weights, skip_extras=True))
        self._tensors = without_padding(tensors, found.shapes())
        self._reader = WeightReader(self._tensors, device)
        with torch.device("meta"):
            self._encoder = UMT5EncoderModel(config).encoder.to(dtype).eval()
        self._final_norm = self._encoder.final_layer_norm
        self._encoder.final_layer_norm = nn.Identity()

    def encode(self, prompt: str, on_layer: Callable[[int, int], None]) -> tuple[Tensor, int]:
        """The embeddings [tokens, width] of the prompt and its end token, and how many tokens did not fit."""
        return self.encode_all([prompt], on_layer)[0]

    @torch.no_grad()
    def encode_all(
        self, prompts: Sequence[str], on_layer: Callable[[int, int], None], images: Sequence[Image] = ()
    ) -> list[tuple[Tensor, int]]:
        """As `encode` for each prompt, with the weights read once. Wan gives it no `images`.

        Each goes through a layer on its own, since in a padded batch its rounding would depend on the others.
        Between layers they wait in RAM, so their number does not count against the device's memory.
        """
        tokens = [self._tokenizer.encode(clean(prompt), add_special_tokens=False).ids for prompt in prompts]
        kept = [[*ids[: TEXT_ROWS - 1], END_TOKEN] for ids in tokens]
        states = [self._embed(ids) for ids in kept]
        with closing(self._reader):
            for index in range(self._layers):
                on_layer(index, self._layers + 1)
                with loaded(self._encoder.block[0], self._reader, f"encoder.block.{index}"):
                    states = [self._encoder(inputs_embeds=x.to(self._device)).last_hidden_state.cpu() for x in states]
            on_layer(self._layers, self._layers + 1)
            with loaded(self._final_norm, self._reader, "encoder.final_layer_norm"):
                rows = [self._final_norm(x.to(self._device))[0].cpu() for x in states]
        return [(own, len(ids) + 1 - len(own)) for own, ids in zip(rows, tokens, strict=True)]

    def _embed(self, tokens: list[int]) -> Tensor:
        """The tokens' rows of the embedding table, as [1, tokens, width] on the CPU."""
        table = StoredWeight.of(self._tensors, "shared.weight").select(torch.tensor(tokens))
        return table.to(self._device).real(self._dtype)[None].cpu()
