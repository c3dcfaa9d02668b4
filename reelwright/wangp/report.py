"""The result of an import: each job, and what became of each setting."""

from dataclasses import dataclass, field
from typing import Literal

from reelwright.job.options import Job


@dataclass(frozen=True)
class Finding:
    """What became of one setting."""

    kind: Literal["applied", "changed", "unsupported"]
    key: str  # WanGP's name for the setting
    text: str = ""


@dataclass(frozen=True)
class Imported:
    """One imported job, or the reason why a task gave none.

    A job with an error must not run, but it can still fill the web page's form: it may lack only an image.
    """

    label: str  # its place in the file, like "task 3"
    job: Job | None
    findings: tuple[Finding, ...] = ()
    error: str | None = None

    @property
    def notices(self) -> list[str]:
        """The findings as text for the user."""
        applied = [finding.key for finding in self.findings if finding.kind == "applied"]
        others = [f"WanGP {one.key}, {one.kind}: {one.text}" for one in self.findings if one.kind != "applied"]
        return ([f"WanGP settings applied: {', '.join(applied)}."] if applied else []) + others


@dataclass
class ImportReport:
    """Collects the findings and errors while a task is read."""

    _findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # what stops the job from running

    def applied(self, *keys: str) -> None:
        self._findings += [Finding("applied", key) for key in keys]

    def changed(self, key: str, text: str) -> None:
        self._findings.append(Finding("changed", key, text))

    def unsupported(self, key: str, text: str) -> None:
        self._findings.append(Finding("unsupported", key, text))

    def findings(self) -> tuple[Finding, ...]:
        """Each finding once. A key is listed as "applied" only if it has no other finding."""
        others = {finding.key for finding in self._findings if finding.kind != "applied"}
        return tuple(dict.fromkeys(one for one in self._findings if one.kind != "applied" or one.key not in others))
