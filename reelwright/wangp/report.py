"""What the importer made of a task."""

from dataclasses import dataclass, field
from typing import Literal

from reelwright.job.options import Job


@dataclass(frozen=True)
class Finding:
    kind: Literal["applied", "changed", "unsupported"]
    key: str  # WanGP's
    text: str = ""


@dataclass(frozen=True)
class Imported:
    """With an error, the job must not run as it is. It is still there if it can fill a form: an image may be all
    that it lacks."""

    label: str  # its place in the file, like "task 3"
    job: Job | None
    findings: tuple[Finding, ...] = ()
    error: str | None = None

    @property
    def notices(self) -> list[str]:
        applied = [finding.key for finding in self.findings if finding.kind == "applied"]
        others = [f"WanGP {one.key}, {one.kind}: {one.text}" for one in self.findings if one.kind != "applied"]
        return ([f"WanGP settings applied: {', '.join(applied)}."] if applied else []) + others


@dataclass
class ImportReport:
    _findings: list[Finding] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # what stops the job from running

    def applied(self, *keys: str) -> None:
        self._findings += [Finding("applied", key) for key in keys]

    def changed(self, key: str, text: str) -> None:
        self._findings.append(Finding("changed", key, text))

    def unsupported(self, key: str, text: str) -> None:
        self._findings.append(Finding("unsupported", key, text))

    def findings(self) -> tuple[Finding, ...]:
        """A key counts as applied only if nothing else was said of it."""
        others = {finding.key for finding in self._findings if finding.kind != "applied"}
        return tuple(dict.fromkeys(one for one in self._findings if one.kind != "applied" or one.key not in others))
