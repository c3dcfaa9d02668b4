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
from shared.kernels.plain import Kernels
from shared.memory.disk_cache import DiskCache
from shared.memory.link import link_to
from shared.memory.mmgp_blocks import moved_by_mmgp
from shared.memory.store import BlockStore
from shared.memory.stream import BlockStream
from shared.monitor import Monitor
from shared.weights.checkpoint import map_tensors, real_value, without_padding
from shared.weights.conversion import as_stored, convert_block, converted_shapes
from shared.weights.header import Shapes, identity
from shared.weights.linear import Weights
from shared.weights.lora import LoraWeights, overlay
from shared.weights.precision import Precision
from shared.weights.stored import PLAIN, companions, is_packed
from shared.weights.upload import Uploader

CPU = torch.device("cpu")
Loras = Sequence[tuple[Path, float]]  # each with its strength


@dataclass(frozen=True)
class BlockSource:
    weights: Weights
    precision: Precision
    cache: DiskCache
    key: object
    kernels: Kernels = PLAIN  # these two serve on a card
    upload: Uploader | None = None

    def load(self, device: torch.device) -> Mapping[str, Tensor]:
        linears, compute = self.precision.linears, self.precision.compute
        if device.type == "meta":
            return converted_shapes(self.weights, linears, compute)
        if not as_stored(self.weights, linears):
            if cached := self.cache.get(self.key):
                return cached
        elif self.precision.quantised:
            device = CPU  # no matrix needs converting, so they stay mapped until they are copied to their place
        if device.type == "cuda":
            return convert_block(self.weights, linears, compute, device, self.kernels, self.upload)
        return convert_block(self.weights, linears, compute, device)

    def mapped(self, device: torch.device) -> Mapping[str, Tensor]:
        stored = as_stored(self.weights, self.precision.linears)
        return stored or self.cache.get(self.key) or self.cache.put(self.key, self.load(device))


class LoadedTransformer:
    """Opening it reads no matrix of a block: `store.arrange` brings the blocks in, converted with `kernels`."""

    def __init__(
        self,
        path: Path,
        config: TransformerConfig,
        precision: Precision,
        device: torch.device,
        cache: DiskCache,
        kernels: Kernels = PLAIN,
    ) -> None:
        self._config, self._precision, self._device = config, precision, device
        weights, file = without_padding(with_official_names(map_tensors(path)), config.shapes()), identity(path)
        self._stem = _stem(weights, config.stem_shapes(), device)
        link = link_to(device)
        self._upload = Uploader(link)
        source = partial(BlockSource, precision=precision, cache=cache, kernels=kernels, upload=self._upload)
        self.sources = [
            source(_select(weights, f"{block}.", config.block_shapes(block)), key=(file, block, precision))
            for block in config.block_names()
        ]
        self.store = BlockStore(self.sources, link)

    def with_blocks(self, blocks: Iterable[Block], loras: Sequence[LoraWeights] = ()) -> WanTransformer:
        stem, exact = dict(self._stem), Precision(torch.float32, torch.float32)
        for name, tensor in overlay(loras, "", self._stem, exact, CPU).items():
            stem[name] = tensor if name.startswith(ONCE_A_JOB) else tensor.to(self._device)
        return WanTransformer(self._config, stem, blocks, self._precision.compute)

    def block(self, index: int, device: torch.device, loras: Sequence[LoraWeights] = ()) -> Block:
        tensors = {name: tensor.to(device) for name, tensor in self.sources[index].load(device).items()}
        return build_block(tensors | self._overlay(loras, device, index), self._config.heads)

    @contextmanager
    def running(self, loras: Loras = (), monitor: Monitor | None = None) -> Iterator[WanTransformer]:
        opened, build = self._open(loras, monitor or Monitor()), partial(build_block, heads=self._config.heads)
        extras = partial(self._overlay, opened, self._device)
        self._upload.release()
        with closing(BlockStream(self.store.blocks, self.store.link, build, extras)) as blocks:
            yield self.with_blocks(blocks, opened)

    @contextmanager
    def running_under_mmgp(
        self, profile: int, loras: Loras = (), monitor: Monitor | None = None
    ) -> Iterator[WanTransformer]:
        opened = self._open(loras, monitor or Monitor())
        with moved_by_mmgp([self.block(index, CPU, opened) for index in range(len(self.sources))], profile) as blocks:
            yield self.with_blocks(blocks, opened)

    def _open(self, loras: Loras, monitor: Monitor) -> list[LoraWeights]:
        opened = []
        for path, strength in loras:
            changes, notices = match_lora(path, self._config)
            for notice in notices:
                monitor.notice(notice)
            if strength:
                opened.append(LoraWeights.open(path, changes, strength))
        return opened

    def _overlay(self, loras: Sequence[LoraWeights], device: torch.device, index: int) -> dict[str, Tensor]:
        block = self._config.block_names()[index]
        return overlay(loras, f"{block}.", self.sources[index].weights, self._precision, device)


def _stem(weights: Weights, shapes: Shapes, device: torch.device) -> dict[str, Tensor]:
    """What every step uses goes to the device in fp32. The matrices that run once a job stay in the file."""
    selected, stem = _select(weights, "", shapes), {}
    for name, shape in shapes.items():
        if not name.startswith(ONCE_A_JOB):
            stem[name] = real_value(selected, name, device, torch.float32)
        elif len(shape) == 2:
            stem |= {name: selected[name], **companions(selected, name)}
        else:  # a table or a norm, which may be fp8 too
            stem[name] = real_value(selected, name, CPU, torch.float32)
    return stem


def _select(weights: Weights, prefix: str, shapes: Shapes) -> dict[str, Tensor]:
    """Matrices as stored, with their companions; tables get back the axis that GGUF drops."""
    selected: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        stored = weights[prefix + name]
        if len(shape) == 2:
            selected |= {part.removeprefix(prefix): t for part, t in companions(weights, prefix + name).items()}
        elif is_packed(stored):
            stored = real_value(weights, prefix + name, CPU, torch.float32)
        selected[name] = stored if len(shape) == 2 else stored.view(shape)
    return selected
