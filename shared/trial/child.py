"""The child process that runs trials. Its arguments: a folder for the verdicts, a device, and the subjects."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shared.attention.card import capability_of
from shared.attention.modes import SPARSE
from shared.attention.registry import describe
from shared.errors import UserError
from shared.files import atomic
from shared.kernels.target import AMPERE
from shared.measurements import Verdict
from shared.toolchain import missing_for_triton
from shared.trial.attention import try_attention, try_attention_recorded, try_attention_shapes
from shared.trial.kernels import try_kernels, try_kernels_recorded
from shared.trial.linear_speed import try_linear_speed
from shared.trial.sparse import try_sparse, try_sparse_recorded
from shared.trial.timing import Wait, no_wait
from shared.trial.verdicts import ATTENTION_SHAPES, KERNELS, LINEAR_SPEED, RECORDED

Check = Callable[[str, torch.device, torch.dtype], Any]  # runs a subject's check, and returns its result as a dataclass


def main(folder: str, device_name: str, *subjects: str, wait: Wait = no_wait) -> None:
    serve(partial(_try, wait), folder, device_name, *subjects)


def _try(wait: Wait, subject: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    """Runs the trial that the subject names."""
    if subject == LINEAR_SPEED:
        return try_linear_speed(device, dtype, wait)
    if subject == ATTENTION_SHAPES:
        return try_attention_shapes(device, dtype, wait)
    if subject.endswith(RECORDED):
        return _try_recorded(subject.removesuffix(RECORDED), device, dtype)
    if subject in KERNELS:
        return try_kernels(subject, device, dtype)
    if subject in SPARSE:
        return try_sparse(subject, device, dtype, wait)
    return try_attention(subject, device, dtype, wait)


def _try_recorded(subject: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    """Runs the subject's trial in a CUDA graph."""
    if subject in KERNELS:
        return try_kernels_recorded(subject, device, dtype)
    if subject in SPARSE:
        return try_sparse_recorded(subject, device, dtype)
    return try_attention_recorded(subject, device, dtype)


def fault_of(error: Exception, device_name: str) -> str:
    """An exception as a verdict's message. Missing build tools are named first, as a compiler's error is obscure."""
    missing = missing_for_triton() if device_name.startswith("cuda") and not isinstance(error, UserError) else None
    return f"{missing}; the error was {describe(error)}" if missing else describe(error)


@torch.no_grad()
def serve(check: Check, folder: str, device_name: str, *subjects: str) -> None:
    """Writes each subject's result, or its fault, where `run.in_a_child` looks for it."""
    for number, subject in enumerate(subjects):
        try:
            device = torch.empty(0, device=device_name).device
            if device.type == "cuda":
                torch.cuda.set_device(device)
            torch.manual_seed(0)
            capability = capability_of(device)
            lacks_bf16 = capability is not None and capability < AMPERE
            verdict = check(subject, device, torch.float16 if lacks_bf16 else torch.bfloat16)
            can_go_on = True
        except Exception as error:
            # Running out of VRAM is not the subject's fault, so it gives no verdict.
            verdict = None if "out of memory" in str(error) else Verdict(fault=fault_of(error, device_name))
            can_go_on = isinstance(error, UserError)  # a wrong result, not a broken device
        with atomic(Path(folder, f"{number}.json")) as file:
            file.write_text(json.dumps(asdict(verdict) if verdict else None), encoding="utf-8")
        if not can_go_on:  # after a CUDA error, every later subject would fail too
            return


if __name__ == "__main__":
    main(*sys.argv[1:], wait=sys.stdin.read)  # the parent closes stdin when no other trial uses the GPU
    os._exit(0)  # unloading torch takes a second, and some packages hang or crash in it
