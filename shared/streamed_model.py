"""A transformer checkpoint, opened so that its blocks can be converted, placed and streamed one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from shared.kernels.plain import Kernels
from shared.memory.disk_cache import DiskCache
from shared.memory.link import link_to
from shared.memory.mmgp_blocks import moved_by_mmgp
from shared.memory.store import BlockStore
from shared.memory.stream import BlockStream
from shared.monitor import Monitor
from shared.weights.conversion import as_stored, convert_block, converted_shapes
from shared.weights.header import Shapes, identity
from shared.weights.linear import Weights
from shared.weights.lora import LoraWeights, overlay
from shared.weights.precision import Precision
from shared.weights.stored import PLAIN, companions
from shared.weights.upload import Uploader

CPU = torch.device("cpu")
Loras = Sequence[tuple[Path, float]]  # each file with its strength
ModelT = TypeVar("ModelT")
BlockT = TypeVar("BlockT", bound=nn.Module)


@dataclass(frozen=True)
class BlockSource:
    """One block's weights in a checkpoint, converted to the job's precision when asked for."""

    weights: Weights
    precision: Precision
    cache: DiskCache  # of converted blocks
    key: object  # this block's key in the cache
    kernels: Kernels = PLAIN  # used only to convert on a GPU
    upload: Uploader | None = None  # likewise

    @property
    def needs_converting(self) -> bool:
        """Whether loading it computes on the device. Otherwise it is only copied from its file."""
        return not (self.precision.quantised and as_stored(self.weights, self.precision.linears))

    def load(self, device: torch.device) -> Mapping[str, Tensor]:
        """The converted tensors. They may be on the CPU instead of `device`, if they needed no work."""
        linears = self.precision.linears
        compute = self.precision.compute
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
        """The tensors mapped from a file: from the checkpoint if they need no converting, else from the cache."""
        stored = as_stored(self.weights, self.precision.linears)
        return stored or self.cache.get(self.key) or self.cache.put(self.key, self.load(device))


class StreamedModel(ABC, Generic[ModelT, BlockT]):
    """A checkpoint's blocks, and the ways to run a model on them. A family fills in the three abstract methods.

    Opening one reads no block. `store.arrange` loads the blocks, and converts them with `kernels`.
    """

    def __init__(
        self,
        path: Path,
        weights: Weights,
        block_shapes: Mapping[str, Shapes],
        precision: Precision,
        device: torch.device,
        cache: DiskCache,
        kernels: Kernels,
        joined: Sequence[Path] = (),
    ) -> None:
        """`block_shapes` has the tensors of each block, by the block's name, in the order that the blocks run.

        `joined` names any other files from which `weights` come.
        """
        self.precision = precision
        self.device = device
        self._block_names = list(block_shapes)
        link = link_to(device)
        self._upload = Uploader(link)
        file = identity(path)
        others = [identity(other) for other in joined]
        self.sources: list[BlockSource] = []
        for name, shapes in block_shapes.items():
            selected = select_weights(weights, f"{name}.", shapes)
            cache_key = (file, name, precision, *others)
            self.sources.append(BlockSource(selected, precision, cache, cache_key, kernels, self._upload))
        self.store = BlockStore(self.sources, link)
        self._kept_loras: list[tuple[str, float]] | None = None  # names the LoRAs whose tensors are in `store.extras`

    @abstractmethod
    def build_block(self, tensors: Mapping[str, Tensor]) -> BlockT:
        """A block that runs on these tensors, without copying them."""

    @abstractmethod
    def with_blocks(self, blocks: Iterable[BlockT], loras: Sequence[LoraWeights] = ()) -> ModelT:
        """The whole model, running on these blocks."""

    @abstractmethod
    def open_loras(self, loras: Loras, monitor: Monitor) -> list[LoraWeights]:
        """The LoRAs, with their tensors matched to this model's."""

    def block(self, index: int, device: torch.device, loras: Sequence[LoraWeights] = ()) -> BlockT:
        """Loads one block by itself, outside the store."""
        tensors = {name: tensor.to(device) for name, tensor in self.sources[index].load(device).items()}
        return self.build_block(tensors | self._lora_tensors(loras, device, index))

    @contextmanager
    def running(self, loras: Loras = (), monitor: Monitor | None = None) -> Iterator[ModelT]:
        """Yields the model, with its blocks streamed from wherever the store has placed them.

        The LoRAs' tensors stay beside the blocks afterwards, since the next job often has the same.
        """
        opened = self.open_loras(loras, monitor or Monitor())
        self.drop_loras(unless_among=[loras])
        self._kept_loras = _lora_key(loras)
        lora_tensors = partial(self._lora_tensors, opened, self.device)
        self._upload.release()
        store = self.store
        with closing(BlockStream(store.blocks, store.link, self.build_block, lora_tensors, store.extras)) as blocks:
            yield self.with_blocks(blocks, opened)

    def drop_loras(self, unless_among: Iterable[Loras]) -> None:
        """Frees the LoRA tensors of the last run, unless a run with one of these sets of LoRAs would use them."""
        if self._kept_loras not in [_lora_key(loras) for loras in unless_among]:
            self.store.extras.clear()

    @contextmanager
    def running_under_mmgp(self, profile: int, loras: Loras = (), monitor: Monitor | None = None) -> Iterator[ModelT]:
        """Yields the model, with its blocks offloaded by the mmgp package instead of our streaming."""
        opened = self.open_loras(loras, monitor or Monitor())
        with moved_by_mmgp([self.block(index, CPU, opened) for index in range(len(self.sources))], profile) as blocks:
            yield self.with_blocks(blocks, opened)

    def _lora_tensors(self, loras: Sequence[LoraWeights], device: torch.device, index: int) -> dict[str, Tensor]:
        prefix = f"{self._block_names[index]}."
        return overlay(loras, prefix, self.sources[index].weights, self.precision, device)


def _lora_key(loras: Loras) -> list[tuple[str, float]]:
    return [(identity(path), strength) for path, strength in loras]


def select_weights(weights: Weights, prefix: str, shapes: Shapes) -> dict[str, Tensor]:
    """The tensors that `shapes` names, with their companions, such as scales, and without their prefix."""
    selected: dict[str, Tensor] = {}
    for name in shapes:
        for companion, tensor in companions(weights, prefix + name).items():
            selected[companion.removeprefix(prefix)] = tensor
        selected[name] = weights[prefix + name]
    return selected
