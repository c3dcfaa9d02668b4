"""The models that stay loaded from one job to the next: one of each kind, or a pair of experts."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from models.family import Files
from models.wan.clip import ImageEncoder
from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from models.wan.text import TextEncoder
from models.wan.vae.model import Vae
from reelwright.plan.backends import Backends
from reelwright.render.disk_caches import block_cache
from shared.kernels.select import load_kernels
from shared.memory.device import release
from shared.weights.header import identity
from shared.weights.precision import DTYPES, Precision

T = TypeVar("T")


class Loaded:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._kept: dict[str, tuple[object, Any]] = {}
        self._transformers: dict[object, LoadedTransformer] = {}
        self.placed: WeakSet[LoadedTransformer] = WeakSet()  # those that hold blocks in memory

    def transformers(
        self, paths: Mapping[int, Path], config: TransformerConfig, backends: Backends
    ) -> dict[int, LoadedTransformer]:
        """By expert. Any other is let go first."""
        precision = Precision(DTYPES[backends.precision], DTYPES[backends.compute])
        keys = {expert: (expert, identity(path), precision) for expert, path in paths.items()}
        if self._transformers.keys() - keys.values():
            self._transformers = {key: kept for key, kept in self._transformers.items() if key in keys.values()}
            release(self.device)
        for expert, key in keys.items():
            if key not in self._transformers:
                self._transformers[key] = LoadedTransformer(
                    paths[expert], config, precision, self.device, block_cache(), load_kernels(backends.fused)
                )
        return {expert: self._transformers[key] for expert, key in keys.items()}

    def evict(self) -> None:
        """Frees the device of blocks."""
        for transformer in self._transformers.values():
            transformer.store.evict()
        release(self.device)

    def image_encoder(self, files: Files) -> ImageEncoder:
        path = files.get("image_encoder")
        assert path is not None
        return self._keep("image", identity(path), lambda: ImageEncoder(path, self.device))

    def text_encoder(self, files: Files, backends: Backends) -> TextEncoder:
        return self._keep(
            "text",
            (identity(files["text_encoder"]), files["tokenizer"], backends.text),
            lambda: TextEncoder(files["text_encoder"], files["tokenizer"], self.device, DTYPES[backends.text]),
        )

    def vae(self, files: Files, backends: Backends) -> Vae:
        return self._keep(
            "vae", (identity(files["vae"]), backends.vae), lambda: Vae(files["vae"], self.device, DTYPES[backends.vae])
        )

    def _keep(self, kind: str, key: object, load: Callable[[], T]) -> T:
        if kind in self._kept and self._kept[kind][0] != key:
            del self._kept[kind]
            release(self.device)
        if kind not in self._kept:
            self._kept[kind] = key, load()
        model: T = self._kept[kind][1]
        return model
