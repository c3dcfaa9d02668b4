"""Opens an H3 transformer's checkpoint. Its stem is the small layers before and after the blocks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from models.h3.block import Block, zero_biases
from models.h3.checkpoint import map_transformer, open_lora
from models.h3.config import TransformerConfig
from models.h3.modulation import Modulation, Times, modulations_of
from models.h3.transformer import H3Transformer, OnceAJob
from models.h3.transformer_files import read_time_path
from models.h3.vdn import map_branch
from models.h3.vdn_files import joined_shapes
from shared.kernels.plain import Kernels
from shared.memory.disk_cache import DiskCache
from shared.monitor import Monitor
from shared.streamed_model import CPU, Loras, StreamedModel, select_weights
from shared.weights.checkpoint import real_value
from shared.weights.conversion import convert_block
from shared.weights.header import Shapes, identity
from shared.weights.linear import Weights
from shared.weights.lora import LoraWeights, overlay
from shared.weights.precision import Precision
from shared.weights.stored import PLAIN

FP32 = Precision(torch.float32, torch.float32)


@dataclass(frozen=True)
class _StampedLora(LoraWeights):
    """A LoRA, with what tells its file from any other."""

    stamp: str


class LoadedTransformer(StreamedModel[H3Transformer, Block]):
    """An H3 checkpoint with its stem loaded, and its blocks ready to load."""

    def __init__(
        self,
        path: Path,
        config: TransformerConfig,
        precision: Precision,
        device: torch.device,
        cache: DiskCache,
        kernels: Kernels = PLAIN,
        branch: Path | None = None,
        adapters: Sequence[Path] = (),
    ) -> None:
        """`branch` and `adapters` are VDN's files. The first joins the blocks, and the others are always applied."""
        self._adapters = [(adapter, 1.0) for adapter in adapters]
        self._config = config
        stored = map_transformer(path)
        self._time = read_time_path(path)
        self._stem = {name: real_value(stored, name, device, torch.float32) for name in config.stem_shapes()}
        self._last_modulations: tuple[object, list[Modulation]] | None = None

        self._weights = {**stored, **(map_branch(branch, config) if branch else {})}
        plain = config.block_shapes()
        self._refiner_shapes = self._with_biases(config.refiner_names(), plain)
        of_a_branch = joined_shapes(config) if branch else {}
        block_shapes = dict.fromkeys(config.block_names(), self._with_biases(config.block_names(), plain | of_a_branch))
        super().__init__(
            path, self._weights, block_shapes, precision, device, cache, kernels, [branch] if branch else []
        )

    def build_block(self, tensors: Mapping[str, Tensor]) -> Block:
        return Block(tensors)

    def with_blocks(self, blocks: Iterable[Block], loras: Sequence[LoraWeights] = ()) -> H3Transformer:
        changes = overlay(loras, "", self._stem, FP32, CPU)
        stem = self._stem | {name: tensor.to(self.device) for name, tensor in changes.items()}
        once = OnceAJob(partial(self._under, loras), partial(self._refiner, loras), partial(self._modulations, loras))
        return H3Transformer(self._config, stem, once, blocks, self.precision.compute)

    def open_loras(self, loras: Loras, monitor: Monitor) -> list[LoraWeights]:
        opened: list[LoraWeights] = []
        for path, strength in (*self._adapters, *loras):
            lora = open_lora(path, strength, self._config, self._time, monitor)
            if strength:
                opened.append(_StampedLora(lora.tensors, lora.changes, strength, identity(path)))
        return opened

    def _with_biases(self, blocks: list[str], shapes: Shapes) -> Shapes:
        """Gives those blocks their biases of zero, and returns the shapes with them."""
        zeros = zero_biases(shapes)
        self._weights |= {f"{block}.{name}": bias for block in blocks for name, bias in zeros.items()}
        return shapes | {name: tuple(bias.shape) for name, bias in zeros.items()}

    def _under(self, loras: Sequence[LoraWeights], prefix: str) -> Weights:
        """The mapped tensors whose names start with `prefix`, with their LoRAs."""
        stored = {name: tensor for name, tensor in self._weights.items() if name.startswith(prefix)}
        return stored | overlay(loras, "", stored, FP32, CPU)

    def _refiner(self, loras: Sequence[LoraWeights]) -> Iterator[Block]:
        """The refiner's blocks in the compute type, each loaded when it is asked for."""
        exact = Precision(self.precision.compute, self.precision.compute)
        for name in self._config.refiner_names():
            stored = select_weights(self._weights, f"{name}.", self._refiner_shapes)
            changes = overlay(loras, f"{name}.", stored, exact, self.device)
            yield Block(convert_block(stored, exact.linears, exact.compute, self.device) | changes)

    def _modulations(self, loras: Sequence[LoraWeights], steps: list[Times]) -> list[Modulation]:
        """The modulation of these steps. It is kept, since the next job is likely to take the same ones."""
        names = self._config.modulation_shapes(self._time).keys()
        changing = cast(list[_StampedLora], [lora for lora in loras if names & lora.changes.keys()])
        key = steps, [(lora.stamp, lora.strength) for lora in changing]
        if self._last_modulations is None or self._last_modulations[0] != key:
            self._last_modulations = None
            weights = partial(self._under, loras)
            modulations = modulations_of(steps, weights, self._config, self.device, self.precision.compute)
            self._last_modulations = key, modulations
        return self._last_modulations[1]
