"""FlashAttention: the newest flash-attn package that imports or, if none is installed, the kernel inside torch."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from shared.attention.backend import Attend, Attended, Backend, Feature, Options
from shared.attention.backends import sdpa
from shared.attention.modes import is_importable
from shared.errors import UserError

Kernel = Callable[[Tensor, Tensor, Tensor, Options], Any]


def _backend(source: str, kernel: Kernel, *features: Feature) -> Backend:
    """Wraps a flash kernel as a backend. `features` are those beyond what every version has."""

    def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
        def attend(q: Tensor, offset: int) -> Attended:
            result = kernel(q, k, v, options)
            # Some builds return the output alone, and others a tuple.
            if isinstance(result, Tensor):
                return result, None
            return result[0], result[1] if options.lse else None

        return attend

    return Backend(f"flash ({source})", prepare, ("causal", "gqa", *features), widths=range(8, 257, 8))


def _keywords(options: Options, no_window: tuple[int | None, int | None] = (-1, -1)) -> dict[str, Any]:
    """The keyword arguments that all versions share. They differ in how they spell "no window"."""
    return {"softmax_scale": options.scale, "causal": options.causal, "window_size": options.window or no_window}


def _version_4(module: str) -> Backend:
    function = import_module(module).flash_attn_func
    if "return_lse" not in signature(function).parameters:
        raise ImportError(f"{module} is the early preview that came with flash-attn 2")

    def kernel(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        return function(q, k, v, return_lse=options.lse, **_keywords(options, (None, None)))

    widths = *range(8, 129, 8), 256  # other widths fail an assertion on a B200
    return replace(_backend("flash-attn 4", kernel, "window", "lse"), widths=widths)


def _version_3(module: str) -> Backend:
    function = import_module(module).flash_attn_func

    def kernel(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        if options.lse:
            return function(q, k, v, **_keywords(options), return_attn_probs=True)
        return function(q, k, v, **_keywords(options))

    if "return_attn_probs" in signature(function).parameters:
        return _backend("flash-attn 3", kernel, "window", "lse")
    return _backend("flash-attn 3", kernel, "window")


def _version_2(module: str) -> Backend:
    function = import_module(module).flash_attn_func

    def kernel(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        return function(q, k, v, dropout_p=options.dropout, return_attn_probs=options.lse, **_keywords(options))

    return _backend("flash-attn 2", kernel, "window", "lse", "dropout")


def _torch_kernel(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    left, right = options.window or (None, None)
    return torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, q.shape[1], k.shape[1], options.dropout, options.causal, False,
        scale=options.scale, window_size_left=left, window_size_right=right,
    )  # fmt: skip


def _inside_torch(device: torch.device) -> Backend:
    """The backend on torch's own flash kernel."""
    if device.type == "cpu":  # on the CPU, SDPA already uses its flash kernel for these features
        return Backend("flash (torch)", sdpa.prepare, ("causal", "gqa", "lse"), sdpa.load(device).dtypes)
    built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    if not built or torch.cuda.get_device_capability(device) < (8, 0):
        raise UserError("no flash-attn is installed, and this torch has no flash kernel for the device")
    if torch.version.hip:
        return _backend("torch", _torch_kernel)
    return _backend("torch", _torch_kernel, "window", "lse", "dropout")


def load(device: torch.device) -> Backend:
    """Tries the installed versions, newest first. Version 3 is left out from Blackwell on."""
    versions = {"flash_attn.cute": _version_4}
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (10, 0):
        versions |= {"flash_attn_3.flash_attn_interface": _version_3, "flash_attn_interface": _version_3}
    versions["flash_attn"] = _version_2
    errors = []
    for module, adapt in versions.items():
        if is_importable(module.partition(".")[0]):
            try:
                return adapt(module)
            except Exception as error:  # an older version may still work
                errors.append(error)
    if errors:
        # Prefer the error of a version that is present but broken to one that only says a version is missing.
        broken = [error for error in errors if getattr(error, "name", None) not in versions]
        raise broken[0] if broken else errors[-1]
    return _inside_torch(device)
