"""What the trials found, kept on disk for as long as the card and the packages stay the same."""

import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from shared.attention.modes import SPARSE, is_importable, modes, version_of
from shared.errors import UserError
from shared.files import atomic
from shared.folders import data_folder
from shared.kernels.target import AMPERE, RTX_20, RTX_40, Capability, attention_shapes

VERSION = 1
MARGIN = 1.05  # a rival must be this much faster than the favourite, so that noise does not flip the choice

FUSED, FP8_MATMUL, INT8_MATMUL = "fused kernels", "fp8 matmul", "int8 matmul"
KERNELS = FUSED, FP8_MATMUL, INT8_MATMUL
MATMULS = {"int8": INT8_MATMUL, "fp8": FP8_MATMUL}  # by precision
TWINNED = "int8", *SPARSE  # modes that the CPU runs in plain PyTorch

# Follow-ups are subjects of their own, so that one that crashes or hangs does not cost the kernel that it is about.
LINEAR_SPEED, ATTENTION_SHAPES = "linear speed", "attention shapes"
RECORDED = " in a graph"  # ends the name of any subject's trial in a CUDA graph
SIXTEEN_BITS = "16 bits"  # among the timings of LINEAR_SPEED, beside those of MATMULS

OLDEST_CARD = {FUSED: RTX_20, INT8_MATMUL: RTX_20, FP8_MATMUL: RTX_40} | dict.fromkeys((*TWINNED, "cudnn"), AMPERE)
SERIES = {RTX_20: "RTX 20", AMPERE: "RTX 30", RTX_40: "RTX 40"}
NOT_INSTALLED = "it is not installed"


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    shape: tuple[int, ...] | None = None  # the launch shape that gave this time, where there is a choice


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None  # why the subject is not usable
    error: float | None = None  # the worst relative L2 error
    milliseconds: float | None = None
    backend: str | None = None
    masked: str | None = None  # the backend that serves a masked call
    bits: int = 16
    timings: dict[str, Timing] = field(default_factory=dict)  # of LINEAR_SPEED and ATTENTION_SHAPES


@dataclass(frozen=True)
class Trials:
    """Those of one device. A subject is an attention mode, one of KERNELS, or a follow-up on one of these."""

    device: str
    card: str
    capability: Capability | None = None  # NVIDIA's
    described: bool = False  # a card that is not here: nothing is measured, and it has a fresh installation

    def obstacle(self, subject: str) -> str | None:
        """What rules a subject out without a trial."""
        if subject in modes() and not (modes()[subject].bundled if self.described else modes()[subject].installed()):
            return NOT_INSTALLED
        if subject not in OLDEST_CARD or (subject in TWINNED and self.device == "cpu"):
            return None
        if not self.could_run(subject):
            return f"it needs an NVIDIA card from {SERIES[OLDEST_CARD[subject]]} on, not {self.card}"
        if subject == "cudnn" or self.described or is_importable("triton"):
            return None
        return "Triton is not installed"

    def could_run(self, subject: str) -> bool:
        """Whether the card is one that the kernel is written for."""
        return self.capability is not None and self.capability >= OLDEST_CARD[subject]

    def follow_ups(self, subject: str) -> list[str]:
        """What else is tried wherever this subject is."""
        if not self.device.startswith("cuda") or not (subject in modes() or subject in KERNELS):
            return []
        names = [subject + RECORDED]
        if subject == "int8" and self.capability and attention_shapes(self.capability):
            names.append(ATTENTION_SHAPES)
        if subject in MATMULS.values():
            names.append(LINEAR_SPEED)
        return names

    def with_follow_ups(self, subjects: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(name for subject in subjects for name in (subject, *self.follow_ups(subject))))

    def verdict(self, subject: str) -> Verdict | None:
        """None if it has not been measured."""
        if obstacle := self.obstacle(subject):
            return Verdict(obstacle)
        if self.described:
            return None
        with suppress(KeyError, TypeError, ValueError):
            entry = _read()[f"{self.card}: {subject}"]
            if entry["software"] == self.software(subject):
                return read_verdict(entry["verdict"])
        return None

    def timings(self, subject: str) -> dict[str, Timing]:
        """Empty if the subject has not been measured, or failed."""
        verdict = self.verdict(subject)
        return verdict.timings if verdict else {}

    def software(self, subject: str) -> str:
        """All that a verdict depends on, besides the card's name."""
        name = subject.removesuffix(RECORDED)
        packages = modes()[name].found() if name in modes() else []
        builds = [f"{package} {version_of(package)} {_written(package)}" for package in packages]
        return ", ".join([_common_software(), f"capability {self.capability}", *builds])

    def fault(self, subject: str) -> str | None:
        verdict = self.verdict(subject)
        return verdict.fault if verdict else None

    def record(self, subject: str, verdict: Verdict) -> None:
        from filelock import FileLock  # it would slow a dry run

        entry = {"software": self.software(subject), "verdict": asdict(verdict)}
        try:
            trials_file().parent.mkdir(parents=True, exist_ok=True)
            # Another process may be trying another card.
            with FileLock(trials_file().with_suffix(".lock")), atomic(trials_file()) as partial:
                entries = _read() | {f"{self.card}: {subject}": entry}
                partial.write_text(json.dumps({"version": VERSION, "trials": entries}, indent=1), encoding="utf-8")
        except OSError as error:
            raise UserError(f"The trial cannot be saved: {error}. Set REELWRIGHT_HOME to a writable folder.") from error


def read_verdict(fields: dict[str, Any]) -> Verdict:
    return _verdict_adapter().validate_python(fields)


@cache
def _verdict_adapter() -> TypeAdapter[Verdict]:
    return TypeAdapter(Verdict)


def trials_file() -> Path:
    return data_folder() / "cache" / "trials.json"


def _read() -> dict[str, Any]:
    """A damaged file, or one of another version, only costs new trials."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        document = json.loads(trials_file().read_bytes())
        if document["version"] == VERSION:
            return dict(document["trials"])
    return {}


def _written(package: str) -> int | None:
    """A rebuild from source keeps its version number, and a package on PYTHONPATH has none."""
    with suppress(OSError, ValueError, StopIteration):
        if spec := find_spec(package):
            return Path(spec.origin or next(iter(spec.submodule_search_locations or ()))).stat().st_mtime_ns
    return None


@cache
def _common_software() -> str:
    root = Path(__file__).parents[1]
    folders = "attention", "kernels", "trial", "weights"
    sources = sorted(file for folder in folders for file in (root / folder).rglob("*.py"))
    triton = version_of("triton") or version_of("triton-windows")
    return f"torch {version_of('torch')}, triton {triton}, ours {zlib.crc32(b''.join(map(Path.read_bytes, sources)))}"
