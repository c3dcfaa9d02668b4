"""One seed under several attention modes or precisions: time, memory, error, and a video of them side by side."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import psutil

from reelwright.job.options import Job
from reelwright.output import check_writable, save_mp4
from reelwright.result import Result
from reelwright.runner import Runner
from reelwright.task import Task
from shared.errors import UserError
from shared.folders import data_folder
from shared.media.contact_sheet import ContactSheet
from shared.media.names import unique_name
from shared.monitor import Monitor

KEYS = ("attention", "precision")


@dataclass(frozen=True)
class ComparisonRow:
    """The run of one value, and its figures. A run that failed has none."""

    value: str
    result: Result
    seconds: float | None = None  # of denoising alone, as only the first run loads the model and encodes the prompt
    peak_memory: int | None = None  # bytes of VRAM on a CUDA card; elsewhere of RAM, sampled at each step
    psnr: float | None = None  # dB against the exact run, before compression; inf if identical


@dataclass(frozen=True)
class Comparison:
    """A finished comparison: a row for each value of the option `key`, and the side-by-side video."""

    key: str
    rows: list[ComparisonRow]  # the exact run comes first
    video: Path | None  # None if no run finished

    @property
    def exact(self) -> ComparisonRow:
        return self.rows[0]


def compare(runner: Runner, job: Job, key: str, values: Sequence[str], monitor: Monitor) -> Comparison:
    """Runs the job under each value of `key`, and under the exact value too. A value that fails stops no other."""
    return compare_tasks(runner, key, prepare_comparison(runner, job, key, values), monitor)


def compare_tasks(runner: Runner, key: str, items: Mapping[str, Task | Result], monitor: Monitor) -> Comparison:
    """Runs jobs that are already planned. `items` holds them by their value of `key`, the exact one first."""
    tasks = {value: item for value, item in items.items() if isinstance(item, Task)}
    rows = {value: ComparisonRow(value, item) for value, item in items.items() if isinstance(item, Result)}
    if not tasks:
        return Comparison(key, list(rows.values()), None)
    exact = next(iter(items))
    first = next(iter(tasks.values()))
    check_writable(first.output_folder)
    with ExitStack() as stack:
        clips: dict[str, _Clip] = {}
        for value, task in tasks.items():
            clip = _Clip(stack.enter_context(TemporaryFile(dir=data_folder(), buffering=0)))
            rows[value] = _measure(runner, value, task, clip, monitor)
            if rows[value].result.status == "done":
                clips[value] = clip
                if exact in clips:
                    rows[value] = replace(rows[value], psnr=clip.psnr(clips[exact]))
        runs = [(rows[value], clip) for value, clip in clips.items()]
        video = _side_by_side(first, key, runs, exact, monitor)
    return Comparison(key, [rows[value] for value in items], video)


def prepare_comparison(runner: Runner, job: Job, key: str, values: Sequence[str]) -> dict[str, Task | Result]:
    """Plans a job for each value, the exact one first. An error that every value shares is raised."""
    if key not in KEYS:
        raise UserError(f'"{key}" cannot be compared. Compare {" or ".join(KEYS)}.')
    names = [getattr(Job.parse({key: value}), key) for value in values if value.strip()]
    if not names:
        raise UserError(f"Name at least one {key} to compare with the exact one.")
    exact = _exact_value(runner, job, key, names)
    items: dict[str, Task | Result] = {}
    for name in dict.fromkeys([exact, *names]):
        try:
            task = runner.prepare(job.model_copy(update={key: name}))
            items[name] = task
            job = job.model_copy(update={"seed": task.job.seed})  # every run takes the first one's seed
        except UserError as error:
            items[name] = Result("failed", error=str(error))
    errors = {item.error if isinstance(item, Result) else None for item in items.values()}
    if len(errors) == 1 and (shared := errors.pop()):
        raise UserError(shared)
    return items


class _Clip:
    """A run's frames as they were decoded, in a temporary file. The mp4's compression would hide the differences."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.count = 0
        self.shape: tuple[int, ...] = ()

    def add(self, frame: np.ndarray) -> None:
        self.shape = frame.shape
        self.count += 1
        frame.tofile(self._file)

    def __iter__(self) -> Iterator[np.ndarray]:
        size = math.prod(self.shape)
        for index in range(self.count):
            self._file.seek(index * size)
            yield np.frombuffer(self._file.read(size), np.uint8).reshape(self.shape)

    def psnr(self, other: "_Clip") -> float:
        error = np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in zip(self, other, strict=True)])
        return 10 * math.log10(255**2 / error) if error else math.inf


def _exact_value(runner: Runner, job: Job, key: str, values: Sequence[str]) -> str:
    """The attention mode or precision that the others are measured against."""
    if key == "attention":
        return "sdpa"
    if "fp32" in values:
        return "fp32"
    exact_job = job.model_copy(update={"precision": "auto", "quality": "exact"})
    return runner.prepare(exact_job).plan.backends.precision


def _measure(runner: Runner, value: str, task: Task, clip: _Clip, monitor: Monitor) -> ComparisonRow:
    """Runs one task, collecting its frames in `clip`, and measures its time and peak memory."""
    process = psutil.Process()
    ram = process.memory_info().rss

    def on_progress(stage: str, done: int, total: int) -> None:
        nonlocal ram
        ram = max(ram, process.memory_info().rss)
        monitor.on_progress(f"{value}: {stage}", done, total)

    run_monitor = replace(monitor, on_progress=on_progress, on_notice=monitor.notice, notices=[], seconds={})
    result = runner.attempt(task, run_monitor, clip.add)
    if result.status != "done":
        return ComparisonRow(value, result)
    return ComparisonRow(value, result, result.seconds.get("denoise"), result.peak_vram or ram)


def _side_by_side(
    task: Task, key: str, runs: list[tuple[ComparisonRow, _Clip]], exact: str, monitor: Monitor
) -> Path | None:
    """Saves one video that shows all the runs under labels. Returns None if it cannot be made."""
    if not runs:
        return None
    height, width, _ = runs[0][1].shape
    sheet = ContactSheet((width, height), [_label(row, exact) for row, _ in runs])
    frames = map(sheet.show, zip(*(clip for _, clip in runs), strict=True))
    name = unique_name(f"compare {key} {task.job.prompt}")
    try:
        return save_mp4(frames, sheet.size, task.job.fps, "", task.output_folder, name)
    except UserError as error:  # the figures and the single videos are still useful
        monitor.notice(str(error))
        return None


def closeness(row: ComparisonRow, exact: str) -> str:
    """How close a run is to the exact one, in words or in dB."""
    if row.psnr is None:
        return ""
    if row.value == exact:
        return "exact"
    return "identical" if row.psnr == math.inf else f"{row.psnr:.1f} dB"


def _label(row: ComparisonRow, exact: str) -> str:
    seconds = f"{row.seconds:.1f} s" if row.seconds is not None else ""
    return "   ".join(part for part in (row.value, seconds, closeness(row, exact)) if part)
