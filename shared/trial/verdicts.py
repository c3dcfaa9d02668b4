"""What the trials found, kept on disk for as long as the card and the packages stay the same."""

import json
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from shared.attention.modes import SPARSE, is_importable, modes, version_of
from shared.errors import UserError
from shared.folders import data_folder
from shared.media.atomic import atomic

VERSION = 1
FUSED, FP8_MATMUL, INT8_MATMUL = "fused kernels", "fp8 matmul", "int8 matmul"
KERNELS = FUSED, FP8_MATMUL, INT8_MATMUL
TWINNED = "int8", *SPARSE  # modes that the CPU runs in plain PyTorch
OLDEST_CARD = dict.fromkeys((*TWINNED, FUSED, INT8_MATMUL), (8, 0)) | {FP8_MATMUL: (8, 9)}
NOT_INSTALLED = "it is not installed"


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None  # why the subject is not usable
    error: float | None = None  # the worst relative L2 error
    milliseconds: float | None = None
    backend: str | None = None
    masked: str | None = None  # the backend that serves a masked call
    bits: int = 16


@dataclass(frozen=True)
class Trials:
    """Those of one device. A subject is an attention mode or one of KERNELS."""

    device: str
    card: str
    capability: tuple[int, int] | None = None  # NVIDIA's

    def obstacle(self, subject: str) -> str | None:
        """What rules a subject out without a trial."""
        if subject in modes() and not modes()[subject].installed():
            return NOT_INSTALLED
        if subject not in OLDEST_CARD or (subject in TWINNED and self.device == "cpu"):
            return None
        if not self.could_run(subject):
            series = "RTX 40" if subject == FP8_MATMUL else "RTX 30"
            return f"it needs an NVIDIA card from {series} on, not {self.card}"
        return None if is_importable("triton") else "Triton is not installed"

    def could_run(self, subject: str) -> bool:
        """Whether the card is one that a kernel of ours is written for."""
        return self.capability is not None and self.capability >= OLDEST_CARD[subject]

    def verdict(self, subject: str) -> Verdict | None:
        """None if it has not been measured."""
        if obstacle := self.obstacle(subject):
            return Verdict(obstacle)
        with suppress(KeyError, TypeError, ValueError):
            entry = _read()[f"{self.card}: {subject}"]
            if entry["software"] == _software(subject):
                return TypeAdapter(Verdict).validate_python(entry["verdict"])
        return None

    def fault(self, subject: str) -> str | None:
        verdict = self.verdict(subject)
        return verdict.fault if verdict else None

    def record(self, subject: str, verdict: Verdict) -> None:
        entries = _read() | {f"{self.card}: {subject}": {"software": _software(subject), "verdict": asdict(verdict)}}
        try:
            with atomic(trials_file()) as partial:
                partial.write_text(json.dumps({"version": VERSION, "trials": entries}, indent=1), encoding="utf-8")
        except OSError as error:
            raise UserError(f"The trial cannot be saved: {error}. Set REELWRIGHT_HOME to a writable folder.") from error


def trials_file() -> Path:
    return data_folder() / "cache" / "trials.json"


def _read() -> dict[str, Any]:
    """A damaged file, or one of another version, only costs new trials."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        document = json.loads(trials_file().read_bytes())
        if document["version"] == VERSION:
            return dict(document["trials"])
    return {}


def _software(subject: str) -> str:
    packages = modes()[subject].found() if subject in modes() else []
    return ", ".join([_common_software(), *(f"{name} {version_of(name)} {_written(name)}" for name in packages)])


def _written(package: str) -> int | None:
    """A rebuild from source keeps its version number, and a package on PYTHONPATH has none."""
    with suppress(OSError, ValueError, StopIteration):
        if spec := find_spec(package):
            return Path(spec.origin or next(iter(spec.submodule_search_locations or ()))).stat().st_mtime_ns
    return None


@cache
def _common_software() -> str:
    root = Path(__file__).parents[1]
    sources = sorted(file for folder in ("attention", "kernels", "trial") for file in (root / folder).rglob("*.py"))
    triton = version_of("triton") or version_of("triton-windows")
    return f"torch {version_of('torch')}, triton {triton}, ours {zlib.crc32(b''.join(map(Path.read_bytes, sources)))}"
