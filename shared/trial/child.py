"""The trial's process. Arguments: a folder for the verdicts, a device, and the subjects."""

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

Check = Callable[[str, torch.device, torch.dtype], Any]  # from a subject to a dataclass


def main(folder: str, device_name: str, *subjects: str, wait: Wait = no_wait) -> None:
    serve(partial(_try, wait), folder, device_name, *subjects)


def _try(wait: Wait, subject: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    if subject == LINEAR_SPEED:
        return try_linear_speed(device, dtype, wait)
    if subject == ATTENTION_SHAPES:
        return try_attention_shapes(device, dtype, wait)
    name = subject.removesuffix(RECORDED)
    if name in KERNELS:
        return (try_kernels if name == subject else try_kernels_recorded)(name, device, dtype)
    if name != subject:
        return (try_sparse_recorded if name in SPARSE else try_attention_recorded)(name, device, dtype)
    return (try_sparse if name in SPARSE else try_attention)(name, device, dtype, wait)


def fault_of(error: Exception, device_name: str) -> str:
    """A compiler's error says little to a user, so what the system lacks comes first."""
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
            old_card = capability is not None and capability < AMPERE
            verdict, sound = check(subject, device, torch.float16 if old_card else torch.bfloat16), True
        except Exception as error:
            # A full card says nothing about the subject.
            verdict = None if "out of memory" in str(error) else Verdict(fault_of(error, device_name))
            sound = isinstance(error, UserError)
        with atomic(Path(folder, f"{number}.json")) as file:
            file.write_text(json.dumps(asdict(verdict) if verdict else None), encoding="utf-8")
        if not sound:  # after a CUDA error, every later subject would fail too
            return


if __name__ == "__main__":
    main(*sys.argv[1:], wait=sys.stdin.read)  # the parent closes it when the card is free
    os._exit(0)  # unloading torch takes a second, and some packages hang or crash in it
