"""Runs trials in child processes, so that a package that crashes or hangs takes nothing with it."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from shared.attention.modes import modes
from shared.monitor import Monitor
from shared.trial.verdicts import Trials, Verdict

STAGE = "trying kernels"
PATIENCE = 180.0  # seconds for one subject, which may have to compile its kernels
_POLL = 0.1


def measure_missing(trials: Trials, subjects: Iterable[str], monitor: Monitor) -> None:
    measure(trials, [subject for subject in subjects if trials.verdict(subject) is None], monitor)


def measure(trials: Trials, subjects: list[str], monitor: Monitor) -> None:
    """Our own subjects share a child, since each child has to import torch. No package meets another."""
    foreign = [subject for subject in subjects if subject in modes() and modes()[subject].found()]
    done = 0

    def tick(finished: int) -> None:
        monitor.progress(STAGE, done + finished, len(subjects))

    for waiting in [[subject for subject in subjects if subject not in foreign], *([name] for name in foreign)]:
        while waiting:
            for verdict in _in_a_child(trials.device, waiting, tick):
                subject, done = waiting.pop(0), done + 1
                if verdict:
                    trials.record(subject, verdict)
                else:
                    monitor.notice(f'The card is too full to try "{subject}", so that is left for another time.')
            tick(0)


def _in_a_child(device: str, subjects: list[str], tick: Callable[[int], None]) -> list[Verdict | None]:
    """The verdicts on the first few subjects, at least one."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        # The child must find the packages that this process would, however they came onto its path.
        path = os.pathsep.join([*(str(Path(entry).absolute()) for entry in sys.path), str(Path(__file__).parents[2])])
        with (folder / "log").open("wb") as log:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "shared.trial.child", name, device, *subjects],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | {"PYTHONPATH": path},
            )  # fmt: skip
        try:
            status = _wait(child, folder, tick)
        finally:
            child.kill()
            child.wait()
        reports = [json.loads((folder / f"{number}.json").read_bytes()) for number in range(_finished(folder))]
        verdicts = [None if report is None else Verdict(**report) for report in reports]
        if not verdicts or (status != 0 and len(verdicts) < len(subjects)):
            verdicts.append(Verdict(_cause(status, (folder / "log").read_text("utf-8", "replace"))))
        return verdicts


def _finished(folder: Path) -> int:
    return len(list(folder.glob("*.json")))


def _wait(child: subprocess.Popen[bytes], folder: Path, tick: Callable[[int], None]) -> int | None:
    """Its exit status, or None if it hangs."""
    finished, since = 0, time.monotonic()
    while time.monotonic() - since < PATIENCE:
        tick(finished)
        with suppress(subprocess.TimeoutExpired):
            return child.wait(_POLL)
        if _finished(folder) > finished:
            finished, since = _finished(folder), time.monotonic()
    return None


def _cause(status: int | None, log: str) -> str:
    if status is None:
        return f"its trial did not end within {PATIENCE:.0f} seconds"
    ending = f"exit status {status}"
    with suppress(ValueError):
        ending = signal.Signals(-status).name
    last_words = [line.strip()[:300] for line in log.splitlines() if line.strip()][-1:]
    return ": ".join([f"it crashed the trial's process ({ending})", *last_words])
