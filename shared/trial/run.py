"""Runs trials in child processes, so that a package that crashes or hangs cannot take down the application."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import TypeAdapter

from shared.attention.modes import modes
from shared.measurements import Verdict
from shared.monitor import Monitor
from shared.trial.verdicts import KERNELS, RECORDED, Trials

STAGE = "trying kernels"
PATIENCE = 180.0  # the timeout in seconds for one subject, which may have to compile its kernels
POLL = 0.1  # seconds

Answer = dict[str, Any] | None  # a result's fields, or a "fault"; None if the GPU ran out of memory


def measure_missing(
    trials: Trials, subjects: Iterable[str], monitor: Monitor, meanwhile: Callable[[], object] = lambda: None
) -> None:
    """Tries those of the subjects and of their follow-ups that have no verdict yet, and saves the verdicts."""
    wanted = trials.with_follow_ups(subject for subject in subjects if not trials.fault(subject))
    _measure(trials, [subject for subject in wanted if trials.verdict(subject) is None], monitor, meanwhile)


def measure(
    trials: Trials, subjects: list[str], monitor: Monitor, meanwhile: Callable[[], object] = lambda: None
) -> None:
    """Tries the subjects and their follow-ups, even if they have verdicts, and saves the verdicts."""
    _measure(trials, trials.with_follow_ups(subjects), monitor, meanwhile)


def _measure(trials: Trials, subjects: list[str], monitor: Monitor, meanwhile: Callable[[], object]) -> None:
    """Runs the trials in two series of child processes at once, while this process calls `meanwhile`.

    Most of the time goes into importing and compiling, which can overlap. One series runs the untimed kernel checks.
    The other runs the timed trials, and waits to time them until the first has ended.
    """
    kernels, timed_groups = _grouped(subjects)
    done: set[str] = set()
    failed: set[str] = set()

    def record(subject: str, answer: Answer) -> None:
        if answer is None:
            monitor.notice(f'The card is too full to try "{subject}", so that is left for another time.')
            return
        trials.record(subject, read_verdict(answer))
        if answer["fault"]:
            failed.add(subject)

    def is_pointless(subject: str) -> bool:
        """Whether this is a follow-up, and every subject that calls for it has just failed."""
        leads = [lead for lead in subjects if subject in trials.follow_ups(lead)]
        return bool(leads) and failed.issuperset(leads)

    def in_turn(groups: list[list[str]], is_card_free: Callable[[], bool]) -> Generator[None, None, None]:
        return in_children("shared.trial.child", trials.device, groups, done, record, is_card_free, is_pointless)

    with (
        closing(in_turn(timed_groups, lambda: not kernels)) as timed,
        closing(in_turn([kernels], lambda: True)) as untimed,
    ):
        for poll, _ in enumerate(zip_longest(timed, untimed)):
            monitor.progress(STAGE, len(done), len(subjects))
            if poll == 0:
                meanwhile()
            time.sleep(POLL)


def _grouped(subjects: list[str]) -> tuple[list[str], list[list[str]]]:
    """The subjects that check kernels, and the timed ones in a group for each child.

    Our own modes share a child. Each third-party package gets its own, so that no two are imported together.
    """
    kernels = []
    own = []
    third_party: dict[str, list[str]] = {}
    for subject in subjects:
        name = subject.removesuffix(RECORDED)
        if name in KERNELS:
            kernels.append(subject)
        elif name in modes() and modes()[name].found():
            third_party.setdefault(name, []).append(subject)
        else:
            own.append(subject)
    own.sort(key=lambda subject: subject != "int8")  # int8 first: it has most to compile while it waits for the card
    return kernels, [own, *third_party.values()]


def in_children(
    module: str,
    device: str,
    groups: Iterable[list[str]],
    done: set[str],
    on_answer: Callable[[str, Answer], None],
    is_card_free: Callable[[], bool] = lambda: True,
    is_pointless: Callable[[str], bool] = lambda subject: False,
) -> Generator[None, None, None]:
    """Runs each group of subjects in a child process of its own, one after the other, and yields while they work.

    After a crash, a new child takes the rest of the group. Finished subjects move from their group to `done`.
    """
    for waiting in groups:
        while waiting:
            answers = yield from in_a_child(module, device, waiting, done, is_card_free)
            for answer in answers:
                subject = waiting.pop(0)
                done.add(subject)
                on_answer(subject, answer)
            done.update(filter(is_pointless, waiting))
            waiting[:] = [subject for subject in waiting if subject not in done]
            yield


def in_a_child(
    module: str, device: str, subjects: list[str], done: set[str], is_card_free: Callable[[], bool] = lambda: True
) -> Generator[None, None, list[Answer]]:
    """Runs a module that calls `child.serve`, and yields while it works. Its stdin is closed once the GPU is free.

    Returns the answers for the first few subjects, at least one. A crash or hang counts against the next one.
    """
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        # The child must find the packages that this process would, however they came onto its path.
        path = os.pathsep.join([*(str(Path(entry).absolute()) for entry in sys.path), str(Path(__file__).parents[2])])
        with (folder / "log").open("wb") as log:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, name, device, *subjects],
                stdin=subprocess.PIPE, stdout=log, stderr=log, env=os.environ | {"PYTHONPATH": path},
            )  # fmt: skip
        assert child.stdin
        try:
            finished = 0
            last_progress = time.monotonic()
            while (status := child.poll()) is None and time.monotonic() - last_progress < PATIENCE:
                if is_card_free():
                    child.stdin.close()
                yield
                if not child.stdin.closed:  # it may be waiting for the card, which is no hang
                    last_progress = time.monotonic()
                if _finished(folder) > finished:
                    finished = _finished(folder)
                    last_progress = time.monotonic()
                    done.update(subjects[:finished])
        finally:
            child.kill()
            child.wait()
            child.stdin.close()
        answers = [json.loads((folder / f"{number}.json").read_bytes()) for number in range(_finished(folder))]
        if not answers or (status != 0 and len(answers) < len(subjects)):
            answers.append({"fault": _cause(status, (folder / "log").read_text("utf-8", "replace"))})
        return answers


def read_verdict(fields: dict[str, Any]) -> Verdict:
    """The verdict in a child's answer."""
    return TypeAdapter(Verdict).validate_python(fields)


def _finished(folder: Path) -> int:
    """How many subjects the child has answered."""
    return len(list(folder.glob("*.json")))


def _cause(status: int | None, log: str) -> str:
    """Why a child gave no answer, from its exit status (None if it hung) and its log."""
    if status is None:
        return f"its trial did not end within {PATIENCE:.0f} seconds"
    ending = f"exit status {status}"
    with suppress(ValueError):
        ending = signal.Signals(-status).name
    last_line = [line.strip()[:300] for line in log.splitlines() if line.strip()][-1:]
    return ": ".join([f"it crashed the trial's process ({ending})", *last_line])
