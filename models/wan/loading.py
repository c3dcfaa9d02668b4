"""Opens a Wan transformer's checkpoint. Its stem is all that lies outside the blocks: the embeddings and the head."""

from collections.abc import Iterable, Mapping, Sequence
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
from shared.monitor import Monitor
from shared.streamed_model import CPU, Loras, StreamedModel, select_weights
from shared.weights.checkpoint import map_tensors, real_value, reshaped, without_padding
from shared.weights.header import Shapes
from shared.weights.linear import Weights
from shared.weights.lora import LoraWeights, overlay
from shared.weights.precision import Precision
from shared.weights.stored import PLAIN, companions


class LoadedTransformer(StreamedModel[WanTransformer, Block]):
    """A Wan checkpoint with its stem loaded, and its blocks ready to load."""

    def __init__(
        self,
        path: Path,
        config: TransformerConfig,
        precision: Precision,
        device: torch.device,
        cache: DiskCache,
        kernels: Kernels = PLAIN,
    ) -> None:
        self._config = config
        shapes = config.shapes()
        weights = reshaped(without_padding(with_official_names(map_tensors(path)), shapes), shapes)
        self._stem = load_stem(weights, config.stem_shapes(), device)
        block_shapes = {name: config.block_shapes(name) for name in config.block_names()}
        super().__init__(path, weights, block_shapes, precision, device, cache, kernels)

    def build_block(self, tensors: Mapping[str, Tensor]) -> Block:
        return build_block(tensors, self._config.heads)

    def with_blocks(self, blocks: Iterable[Block], loras: Sequence[LoraWeights] = ()) -> WanTransformer:
        stem = dict(self._stem)
        fp32 = Precision(torch.float32, torch.float32)
        for name, tensor in overlay(loras, "", self._stem, fp32, CPU).items():
            stem[name] = tensor if name.startswith(ONCE_A_JOB) else tensor.to(self.device)
        return WanTransformer(self._config, stem, blocks, self.precision.compute)

    def open_loras(self, loras: Loras, monitor: Monitor) -> list[LoraWeights]:
        opened = []
        for path, strength in loras:
            changes, notices = match_lora(path, self._config)
            for notice in notices:
                monitor.notice(notice)
            if strength:
                opened.append(LoraWeights.open(path, changes, strength))
        return opened


def load_stem(weights: Weights, shapes: Shapes, device: torch.device) -> dict[str, Tensor]:
    """Loads what every step uses onto the device, in fp32. Matrices that run only once a job stay in the file."""
    selected = select_weights(weights, "", shapes)
    stem = {}
    for name, shape in shapes.items():
        if not name.startswith(ONCE_A_JOB):
            stem[name] = real_value(selected, name, device, torch.float32)
        elif len(shape) == 2:
            stem[name] = selected[name]
            stem.update(companions(selected, name))
        else:  # a table or a norm, which may be stored in fp8 too
            stem[name] = real_value(selected, name, CPU, torch.float32)
    return stem
