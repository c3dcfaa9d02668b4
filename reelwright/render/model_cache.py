"""The models that stay loaded from one job to the next."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from models.runtime import Runtime
from reelwright.plan.backends import Backends
from reelwright.render.disk_caches import block_cache
from reelwright.render.picture_cache import PictureCache
from shared.kernels.select import load_kernels
from shared.memory.device import release
from shared.streamed_model import StreamedModel
from shared.weights.header import identity
from shared.weights.precision import DTYPES, Precision

T = TypeVar("T")
Transformer = StreamedModel[Any, Any]


class ModelCache:
    """One device's loaded models: at most one of each part, and one or two transformers."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.placed: WeakSet[Transformer] = WeakSet()  # the transformers that hold blocks in memory
        self.pictures = PictureCache()
        self._parts: dict[str, tuple[object, Any]] = {}  # each part's key and model
        self._transformers: dict[object, Transformer] = {}

    def get(self, part: str, key: object, load: Callable[[], T]) -> T:
        """The model for a part such as "vae". If the cached one has another key, it is freed before `load` runs."""
        if part in self._parts and self._parts[part][0] != key:
            del self._parts[part]
            release(self.device)
        if part not in self._parts:
            self._parts[part] = (key, load())
        model: T = self._parts[part][1]
        return model

    def transformers(self, runtime: Runtime, paths: Mapping[int, Path], backends: Backends) -> dict[int, Transformer]:
        """The transformers at `paths`, by expert. Any others are freed before these are opened."""
        precision = Precision(DTYPES[backends.precision], DTYPES[backends.compute])
        joined = tuple(map(identity, runtime.joined_weights))
        keys = {expert: (expert, identity(path), joined, precision) for expert, path in paths.items()}
        unwanted = self._transformers.keys() - keys.values()
        for stale in unwanted:
            del self._transformers[stale]
        if unwanted:
            release(self.device)
        for expert, key in keys.items():
            if key not in self._transformers:
                self._transformers[key] = runtime.open_transformer(
                    paths[expert], precision, self.device, block_cache(), load_kernels(backends.fused)
                )
        return {expert: self._transformers[key] for expert, key in keys.items()}

    def evict_blocks(self) -> None:
        """Frees the transformer blocks that are on the device. The next phase loads them again."""
        for transformer in self._transformers.values():
            transformer.store.evict()
        release(self.device)
