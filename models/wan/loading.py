"""A checkpoint as a stem and blocks that can be converted one at a time."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from models.wan.block import Block, build_block
from models.wan.config import TransformerConfig
from models.wan.footprint import ONCE_A_JOB
from models.wan.names import with_official_names
from models.wan.transformer import WanTransformer
from shared.memory.disk_cache import DiskCache
from shared.memory.link import link_to
from shared.memory.mmgp_blocks import moved_by_mmgp
from shared.memory.store import BlockStore
from shared.memory.stream import BlockStream
from shared.weights.checkpoint import map_tensors
from shared.weights.header import identity
from shared.weights.linear import Weights, convert_block
from shared.weights.precision import Precision


@dataclass(frozen=True)
class BlockSource:
    weights: Weights
    precision: Precision
    cache: DiskCache
    key: object

    def load(self, device: torch.device) -> Mapping[str, Tensor]:
        if self.precision.quantised and device.type != "meta" and (cached := self.cache.get(self.key)):
            return cached
        return convert_block(self.weights, self.precision.linears, self.precision.compute, device)

    def mapped(self, device: torch.device) -> Mapping[str, Tensor]:
        if not self.precision.quantised:
            return self.weights
        return self.cache.get(self.key) or self.cache.put(self.key, self.load(device))


class LoadedTransformer:
    """Opening it reads nothing: `store.arrange` brings the blocks in."""

    def __init__(
        self, path: Path, config: TransformerConfig, precision: Precision, device: torch.device, cache: DiskCache
    ) -> None:
        self._config, self._precision = config, precision
        weights, file = with_official_names(map_tensors(path)), identity(path)
        self._stem = {
            name: weights[name] if name.startswith(ONCE_A_JOB) else weights[name].to(device, torch.float32)
            for name in config.stem_shapes()
        }
        self.sources = [
            BlockSource(
                {name: weights[f"{block}.{name}"] for name in config.block_shapes(block)},
                precision,
                cache,
                (file, block, precision),
            )
            for block in config.block_names()
        ]
        self.store = BlockStore(self.sources, link_to(device))

    def with_blocks(self, blocks: Iterable[Block]) -> WanTransformer:
        return WanTransformer(self._config, self._stem, blocks, self._precision.compute)

    def block(self, index: int, device: torch.device) -> Block:
        return build_block({n: t.to(device) for n, t in self.sources[index].load(device).items()}, self._config.heads)

    @contextmanager
    def running(self) -> Iterator[WanTransformer]:
        build = partial(build_block, heads=self._config.heads)
        with closing(BlockStream(self.store.blocks, self.store.link, build)) as blocks:
            yield self.with_blocks(blocks)

    @contextmanager
    def running_under_mmgp(self, profile: int) -> Iterator[WanTransformer]:
        on_cpu = [self.block(index, torch.device("cpu")) for index in range(len(self.sources))]
        with moved_by_mmgp(on_cpu, profile) as blocks:
            yield self.with_blocks(blocks)
