"""Runs trials in child processes, so that a package that crashes or hangs takes nothing with it."""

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
PATIENCE = 180.0  # seconds for one subject, which may have to compile its kernels
POLL = 0.1

Answer = dict[str, Any] | None  # a result's fields, or a "fault"; None if the card was too full


def measure_missing(
    trials: Trials, subjects: Iterable[str], monitor: Monitor, meanwhile: Callable[[], object] = lambda: None
) -> None:
    wanted = trials.with_follow_ups(subject for subject in subjects if not trials.fault(subject))
    _measure(trials, [subject for subject in wanted if trials.verdict(subject) is None], monitor, meanwhile)


def measure(
    trials: Trials, subjects: list[str], monitor: Monitor, meanwhile: Callable[[], object] = lambda: None
) -> None:
    _measure(trials, trials.with_follow_ups(subjects), monitor, meanwhile)


def _measure(trials: Trials, subjects: list[str], monitor: Monitor, meanwhile: Callable[[], object]) -> None:
    """The time goes into importing and compiling, so two children work at once, and this process does `meanwhile`.

    One tries the kernels. The other has all that is timed, and starts no clock until the first has ended.
    Our own modes share a child, and no package meets another.
    """
    kernels, own = [], []
    foreign: dict[str, list[str]] = {}
    for subject in subjects:
        name = subject.removesuffix(RECORDED)
        if name in KERNELS:
            kernels.append(subject)
        elif name in modes() and modes()[name].found():
            foreign.setdefault(name, []).append(subject)
        else:
            own.append(subject)
    own.sort(key=lambda subject: subject != "int8")  # it has the most to compile while it waits for the card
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
        """It follows up on subjects that have just failed."""
        leads = [lead for lead in subjects if subject in trials.follow_ups(lead)]
        return bool(leads) and failed.issuperset(leads)

    def in_turn(groups: list[list[str]], is_card_free: Callable[[], bool]) -> Generator[None, None, None]:
        return in_children("shared.trial.child", trials.device, groups, done, record, is_card_free, is_pointless)

    with (
        closing(in_turn([own, *foreign.values()], lambda: not kernels)) as timed,
        closing(in_turn([kernels], lambda: True)) as untimed,
    ):
        for poll, _ in enumerate(zip_longest(timed, untimed)):
            monitor.progress(STAGE, len(done), len(subjects))
            if poll == 0:
                meanwhile()
            time.sleep(POLL)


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
    """Runs a module that calls `child.serve`, and yields while it works. Its input is closed once the card is free.

    Returns the answers on the first few subjects, at least one.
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
            finished, since = 0, time.monotonic()
            while (status := child.poll()) is None and time.monotonic() - since < PATIENCE:
                if is_card_free():
                    child.stdin.close()
                yield
                if not child.stdin.closed:  # it may be waiting, which is no hang
                    since = time.monotonic()
                if _finished(folder) > finished:
                    finished, since = _finished(folder), time.monotonic()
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
    return len(list(folder.glob("*.json")))


def _cause(status: int | None, log: str) -> str:
    if status is None:
        return f"its trial did not end within {PATIENCE:.0f} seconds"
    ending = f"exit status {status}"
    with suppress(ValueError):
        ending = signal.Signals(-status).name
    last_words = [line.strip()[:300] for line in log.splitlines() if line.strip()][-1:]
    return ": ".join([f"it crashed the trial's process ({ending})", *last_words])
