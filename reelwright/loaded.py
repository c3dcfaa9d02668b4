"""The models that stay loaded from one job to the next: one of each kind."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from models.wan.config import TransformerConfig
from models.wan.files import WanFiles
from models.wan.loading import LoadedTransformer
from models.wan.text import TextEncoder
from models.wan.vae.model import Vae
from reelwright.caches import block_cache
from reelwright.choices import Choices
from shared.memory.device import release
from shared.weights.header import identity
from shared.weights.precision import DTYPES, Precision

T = TypeVar("T")


class Loaded:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._kept: dict[str, tuple[object, Any]] = {}

    def transformer(self, files: WanFiles, config: TransformerConfig, choices: Choices) -> LoadedTransformer:
        precision = Precision(DTYPES[choices.precision], DTYPES[choices.compute])
        return self._keep(
            "transformer",
            (identity(files.transformer), precision),
            lambda: LoadedTransformer(files.transformer, config, precision, self.device, block_cache()),
        )

    def text_encoder(self, files: WanFiles, choices: Choices) -> TextEncoder:
        return self._keep(
            "text",
            (identity(files.text_encoder), files.tokenizer, choices.text),
            lambda: TextEncoder(files.text_encoder, files.tokenizer, self.device, DTYPES[choices.text]),
        )

    def vae(self, files: WanFiles, choices: Choices) -> Vae:
        return self._keep(
            "vae", (identity(files.vae), choices.vae), lambda: Vae(files.vae, self.device, DTYPES[choices.vae])
        )

    def _keep(self, kind: str, key: object, load: Callable[[], T]) -> T:
        if kind in self._kept and self._kept[kind][0] != key:
            del self._kept[kind]
            release(self.device)
        if kind not in self._kept:
            self._kept[kind] = key, load()
        model: T = self._kept[kind][1]
        return model
