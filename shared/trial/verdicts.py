"""The subjects that can be tried on a device, and what the trials found about them.

A subject is an attention mode, one of KERNELS, or a follow-up on one of these.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from shared.attention.modes import SPARSE, modes
from shared.kernels.target import AMPERE, RTX_20, RTX_40, Capability, attention_shapes
from shared.measurements import Measurements, Timing, Verdict, save_verdict

MARGIN = 1.05  # an alternative must be this much faster than the default, so that noise does not flip the choice

FUSED = "fused kernels"
FP8_MATMUL = "fp8 matmul"
INT8_MATMUL = "int8 matmul"
KERNELS = FUSED, FP8_MATMUL, INT8_MATMUL
MATMULS = {"int8": INT8_MATMUL, "fp8": FP8_MATMUL}  # by precision
TWINNED = "int8", *SPARSE  # attention modes with a twin in plain PyTorch, which the CPU runs

# Follow-ups are subjects of their own, so that one that crashes or hangs does not disqualify the kernel it is about.
LINEAR_SPEED = "linear speed"
ATTENTION_SHAPES = "attention shapes"
RECORDED = " in a graph"  # the suffix of any subject's trial in a CUDA graph
SIXTEEN_BITS = "16 bits"  # among the timings of LINEAR_SPEED, beside those of MATMULS

OLDEST_CARD = {FUSED: RTX_20, INT8_MATMUL: RTX_20, FP8_MATMUL: RTX_40} | dict.fromkeys((*TWINNED, "cudnn"), AMPERE)
SERIES = {RTX_20: "RTX 20", AMPERE: "RTX 30", RTX_40: "RTX 40"}
NOT_INSTALLED = "it is not installed"


@dataclass(frozen=True)
class Trials:
    """Looks up one device's trial results in a snapshot of the measurements."""

    device: str
    card: str
    capability: Capability | None  # NVIDIA's compute capability
    measurements: Measurements = field(repr=False)

    def obstacle(self, subject: str) -> str | None:
        """Why a subject cannot run here, if that is known without a trial: a missing package, or an old GPU."""
        installed = self.measurements.installed
        if subject in modes() and subject not in installed:
            return NOT_INSTALLED
        if subject not in OLDEST_CARD or (subject in TWINNED and self.device == "cpu"):
            return None
        if not self.could_run(subject):
            return f"it needs an NVIDIA card from {SERIES[OLDEST_CARD[subject]]} on, not {self.card}"
        if subject != "cudnn" and "triton" not in installed:
            return "Triton is not installed"
        return None

    def could_run(self, subject: str) -> bool:
        """Whether the card is one that the kernel is written for."""
        return self.capability is not None and self.capability >= OLDEST_CARD[subject]

    def follow_ups(self, subject: str) -> list[str]:
        """The further trials that go with this subject's own: in a CUDA graph, and of its launch shapes."""
        if not self.device.startswith("cuda") or not (subject in modes() or subject in KERNELS):
            return []
        names = [subject + RECORDED]
        if subject == "int8" and self.capability and attention_shapes(self.capability):
            names.append(ATTENTION_SHAPES)
        if subject in MATMULS.values():
            names.append(LINEAR_SPEED)
        return names

    def with_follow_ups(self, subjects: Iterable[str]) -> list[str]:
        """Each subject and then its follow-ups, without repeats."""
        names = []
        for subject in subjects:
            names += [subject, *self.follow_ups(subject)]
        return list(dict.fromkeys(names))

    def verdict(self, subject: str) -> Verdict | None:
        """The subject's verdict, or None if it has not been measured."""
        if obstacle := self.obstacle(subject):
            return Verdict(fault=obstacle)
        return self.measurements.verdicts.get(self._key(subject))

    def timings(self, subject: str) -> dict[str, Timing]:
        """The times that a trial compared. Empty if it has not run, or crashed."""
        verdict = self.verdict(subject)
        return verdict.timings if verdict else {}

    def fault(self, subject: str) -> str | None:
        """Why the subject is not usable. None if it works, or has not been measured."""
        verdict = self.verdict(subject)
        return verdict.fault if verdict else None

    def record(self, subject: str, verdict: Verdict) -> None:
        """Saves a verdict in the store. It shows in later snapshots, not in this one."""
        name = subject.removesuffix(RECORDED)
        save_verdict(self._key(subject), verdict, attention=name if name in modes() else None)

    def _key(self, subject: str) -> str:
        return f"{self.card}, capability {self.capability}: {subject}"
