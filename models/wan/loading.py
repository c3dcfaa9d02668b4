"""A checkpoint as a stem and blocks that can be converted one at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from models.wan.block import Block, build_block
from models.wan.config import TransformerConfig
from models.wan.footprint import ONCE_A_JOB
from models.wan.lora import match_lora
from models.wan.names import with_official_names
from models.wan.transformer import WanTransformer
from shared.memory.disk_cache import DiskCache
from shared.memory.link import link_to
from shared.memory.mmgp_blocks import moved_by_mmgp
from shared.memory.store import BlockStore
from shared.memory.stream import BlockStream
from shared.monitor import Monitor
from shared.weights.checkpoint import is_packed, map_tensors, real_value, scale_name
from shared.weights.conversion import as_stored, convert_block
from shared.weights.header import Shapes, identity
from shared.weights.linear import Weights
from shared.weights.lora import Lora, overlay
from shared.weights.precision import Precision

CPU = torch.device("cpu")
Loras = Sequence[tuple[Path, float]]  # each with its strength


@dataclass(frozen=True)
class BlockSource:
    weights: Weights
    precision: Precision
    cache: DiskCache
    key: object

    def load(self, device: torch.device) -> Mapping[str, Tensor]:
        linears, compute = self.precision.linears, self.precision.compute
        if device.type != "meta":
            if not as_stored(self.weights, linears):
                return self.cache.get(self.key) or convert_block(self.weights, linears, compute, device)
            if self.precision.quantised:
                device = CPU  # no matrix needs converting, so they stay mapped until they are copied to their place
        return convert_block(self.weights, linears, compute, device)

    def mapped(self, device: torch.device) -> Mapping[str, Tensor]:
        stored = as_stored(self.weights, self.precision.linears)
        return stored or self.cache.get(self.key) or self.cache.put(self.key, self.load(device))


class LoadedTransformer:
    """Opening it reads no matrix of a block: `store.arrange` brings the blocks in."""

    def __init__(
        self, path: Path, config: TransformerConfig, precision: Precision, device: torch.device, cache: DiskCache
    ) -> None:
        self._config, self._precision, self._device = config, precision, device
        weights, file = with_official_names(map_tensors(path)), identity(path)
        self._stem = _select(weights, "", config.stem_shapes())
        for name in config.stem_shapes():
            if not name.startswith(ONCE_A_JOB):
                self._stem[name] = real_value(self._stem, name, device, torch.float32)
                self._stem.pop(scale_name(name), None)
            elif self._stem[name].ndim != 2:  # a packed matrix, or a table or a norm, which may be fp8 too
                self._stem[name] = real_value(self._stem, name, CPU, torch.float32)
        self.sources = [
            BlockSource(
                _select(weights, f"{block}.", config.block_shapes(block)), precision, cache, (file, block, precision)
            )
            for block in config.block_names()
        ]
        self.store = BlockStore(self.sources, link_to(device))

    def with_blocks(self, blocks: Iterable[Block], loras: Sequence[Lora] = ()) -> WanTransformer:
        stem, exact = dict(self._stem), Precision(torch.float32, torch.float32)
        for name, tensor in overlay(loras, "", self._stem, exact, CPU).items():
            stem[name] = tensor if name.startswith(ONCE_A_JOB) else tensor.to(self._device)
        return WanTransformer(self._config, stem, blocks, self._precision.compute)

    def block(self, index: int, device: torch.device, loras: Sequence[Lora] = ()) -> Block:
        tensors = {name: tensor.to(device) for name, tensor in self.sources[index].load(device).items()}
        return build_block(tensors | self._overlay(loras, device, index), self._config.heads)

    @contextmanager
    def running(self, loras: Loras = (), monitor: Monitor | None = None) -> Iterator[WanTransformer]:
        opened, build = self._open(loras, monitor or Monitor()), partial(build_block, heads=self._config.heads)
        extras = partial(self._overlay, opened, self._device)
        with closing(BlockStream(self.store.blocks, self.store.link, build, extras)) as blocks:
            yield self.with_blocks(blocks, opened)

    @contextmanager
    def running_under_mmgp(
        self, profile: int, loras: Loras = (), monitor: Monitor | None = None
    ) -> Iterator[WanTransformer]:
        opened = self._open(loras, monitor or Monitor())
        with moved_by_mmgp([self.block(index, CPU, opened) for index in range(len(self.sources))], profile) as blocks:
            yield self.with_blocks(blocks, opened)

    def _open(self, loras: Loras, monitor: Monitor) -> list[Lora]:
        opened = []
        for path, strength in loras:
            changes, notices = match_lora(path, self._config)
            for notice in notices:
                monitor.notice(notice)
            if strength:
                opened.append(Lora.open(path, changes, strength))
        return opened

    def _overlay(self, loras: Sequence[Lora], device: torch.device, index: int) -> dict[str, Tensor]:
        block = self._config.block_names()[index]
        return overlay(loras, f"{block}.", self.sources[index].weights, self._precision, device)


def _select(weights: Weights, prefix: str, shapes: Shapes) -> dict[str, Tensor]:
    """Matrices as stored, with their scales; tables get back the axis that GGUF drops."""
    selected = {}
    for name, shape in shapes.items():
        stored = weights[prefix + name]
        if len(shape) != 2:
            stored = (real_value(weights, prefix + name, CPU, torch.float32) if is_packed(stored) else stored).view(
                shape
            )
        elif (scale := weights.get(scale_name(prefix + name))) is not None:
            selected[scale_name(name)] = scale
        selected[name] = stored
    return selected
