"""The trial's process. Arguments: a folder for the verdicts, a device, and the subjects."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from shared.attention.modes import SPARSE
from shared.attention.registry import describe
from shared.errors import UserError
from shared.media.atomic import atomic
from shared.trial.attention import try_attention
from shared.trial.kernels import try_kernels
from shared.trial.sparse import try_sparse
from shared.trial.verdicts import KERNELS, Verdict

Check = Callable[[str, torch.device, torch.dtype], Any]  # from a subject to a dataclass


def main(folder: str, device_name: str, *subjects: str) -> None:
    serve(_try, folder, device_name, *subjects)


def _try(subject: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    check = try_kernels if subject in KERNELS else try_sparse if subject in SPARSE else try_attention
    return check(subject, device, dtype)


@torch.no_grad()
def serve(check: Check, folder: str, device_name: str, *subjects: str) -> None:
    """Writes each subject's result, or its fault, where `run.in_a_child` looks for it."""
    for number, subject in enumerate(subjects):
        try:
            device = torch.empty(0, device=device_name).device
            if device.type == "cuda":
                torch.cuda.set_device(device)
            torch.manual_seed(0)
            old_card = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
            verdict, sound = check(subject, device, torch.float16 if old_card else torch.bfloat16), True
        except Exception as error:
            # A full card says nothing about the subject.
            verdict = None if "out of memory" in str(error) else Verdict(describe(error))
            sound = isinstance(error, UserError)
        with atomic(Path(folder, f"{number}.json")) as partial:
            partial.write_text(json.dumps(asdict(verdict) if verdict else None), encoding="utf-8")
        if not sound:  # after a CUDA error, every later subject would fail too
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # unloading torch takes a second, and some packages hang or crash in it
