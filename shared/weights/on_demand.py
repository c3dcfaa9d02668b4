"""Runs another library's model from a checkpoint, with weights on the device only while they are needed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from shared.memory.link import link_to
from shared.weights.linear import frozen
from shared.weights.stored import StoredWeight, moved
from shared.weights.upload import Uploader


class WeightReader:
    """Dequantises a checkpoint's mapped tensors on a device. `close` frees its pinned buffers."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._uploader = Uploader(link_to(device))
        self._upload = self._uploader if device.type == "cuda" else partial(moved, device=device)

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        return StoredWeight.of(self._tensors, name).with_tensors(self._upload).real(dtype)

    def close(self) -> None:
        self._uploader.release()


@contextmanager
def loaded(model: nn.Module, reader: WeightReader, prefix: str, skip: str | None = None) -> Iterator[None]:
    """Gives a model on the meta device its weights for a while, each in the dtype that it has there.

    `prefix` is the model's name in the checkpoint. Modules whose names start with `skip` stay empty.
    """
    with ExitStack() as stack:
        for name, module in model.named_modules(prefix=prefix):
            if not (skip and name.startswith(skip)):
                stack.callback(_unload, module)
                _load(module, reader=reader, name=name)
        yield


@contextmanager
def loaded_on_demand(model: nn.Module, reader: WeightReader) -> Iterator[None]:
    """As `loaded`, but each layer has its weights only while it runs. So one matrix is on the device at a time."""
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if any(True for _ in module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_pre_hook(partial(_load, reader=reader, name=name)))
                stack.enter_context(module.register_forward_hook(_unload, always_call=True))
        yield


def _load(module: nn.Module, *hook_arguments: object, reader: WeightReader, name: str) -> None:
    for leaf, empty in list(module.named_parameters(recurse=False)):
        setattr(module, leaf, frozen(reader.read(f"{name}.{leaf}", empty.dtype)))


def _unload(module: nn.Module, *hook_arguments: object) -> None:
    for leaf, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, leaf, frozen(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")))
