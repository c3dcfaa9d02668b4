"""Loads an upscaler's file as a network: one of ours, or any that the optional spandrel knows."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shared.errors import UserError
from shared.finishing.esrgan import Compact, Rrdb
from shared.finishing.upscaler_layout import (
    ADVICE,
    CompactLayout,
    RrdbLayout,
    SpandrelLayout,
    UpscalerLayout,
    how_to_install_spandrel,
    network_tensors,
    read_upscaler_layout,
)
from shared.weights.mapping import map_as_stored


class Network(NamedTuple):
    """An upscaling network on a device."""

    run: Callable[[Tensor], Tensor]  # RGB in [0, 1], as [1, 3, height, width]
    layout: UpscalerLayout
    dtype: torch.dtype


def load_network(file: Path, device: torch.device, dtype: torch.dtype) -> Network:
    """Loads a file in `dtype`, or in fp32 if spandrel says that its network needs that."""
    layout = read_upscaler_layout(file)
    if isinstance(layout, SpandrelLayout):
        return _load_with_spandrel(file, layout, device, dtype)
    weights = {}
    for name, tensor in network_tensors(map_as_stored(file)).items():
        memory_format = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        weights[name] = tensor.to(device, dtype, copy=True, memory_format=memory_format)
    if isinstance(layout, RrdbLayout):
        return Network(Rrdb(layout, weights), layout, dtype)
    assert isinstance(layout, CompactLayout)
    return Network(Compact(layout, weights), layout, dtype)


def _load_with_spandrel(file: Path, layout: SpandrelLayout, device: torch.device, dtype: torch.dtype) -> Network:
    try:
        import spandrel
    except (ImportError, OSError, RuntimeError) as error:  # the last two come from a torchvision for another torch
        raise UserError(
            f'"{file}" needs spandrel, which could not be imported: {error}. {how_to_install_spandrel()}'
        ) from error

    # spandrel gets tensors and not the file, since it would run a TorchScript file's code.
    tensors = {name: tensor.clone() for name, tensor in map_as_stored(file).items()}
    try:
        model = spandrel.ModelLoader().load_from_state_dict(spandrel.canonicalize_state_dict(tensors))
    except (spandrel.UnsupportedModelError, RuntimeError, LookupError, ValueError) as error:
        raise UserError(f'"{file}" is not an upscaler that spandrel {spandrel.__version__} knows. {ADVICE}') from error
    if model.purpose not in ("SR", "Restoration") or (model.input_channels, model.output_channels) != (3, 3):
        raise UserError(f'"{file}" is a {model.architecture.name} model, but not one for whole RGB frames. {ADVICE}')

    dtype = dtype if model.supports_half else torch.float32
    model.to(device, dtype).eval()
    # Some of its networks reshape with `view`, which channels-last input would break.
    return Network(lambda image: model(image.contiguous()), replace(layout, enlargement=model.scale), dtype)
