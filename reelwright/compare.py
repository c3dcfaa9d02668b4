"""One seed under each value of one or two keys: time, memory, error, and a video of them all in a labelled grid."""

import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import psutil

from reelwright.job.name_template import naming
from reelwright.job.options import FINISHING, Job
from reelwright.job.sweeps import (
    Sweep,
    combinations,
    in_words,
    is_strength,
    labels_of,
    size_of,
    with_keys,
    with_strengths,
)
from reelwright.output import check_writable, save_mp4
from reelwright.result import Result
from reelwright.runner import Runner
from reelwright.task import Task
from shared.errors import Cancelled, UserError
from shared.folders import data_folder
from shared.media.contact_sheet import ContactSheet
from shared.media.inputs import VideoReader
from shared.media.names import unique_name
from shared.monitor import Monitor

KEYS_WITH_AN_EXACT_VALUE = ("attention", "precision")
MAX_RUNS = 36  # each one's frames are kept uncompressed until the end


@dataclass(frozen=True)
class Grid:
    """The planned runs of a comparison. The first is the reference, which the others are measured against."""

    keys: tuple[str, ...]
    runs: Mapping[str, Task | Result]  # by label, row after row
    values: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # each run's value of each key, by label
    columns: int | None = None  # with two keys, the number of values of the second


@dataclass(frozen=True)
class ComparisonRow:
    """One run, and its figures. A run that failed has none."""

    value: str  # its label
    result: Result
    seconds: float | None = None  # of denoising alone, as only the first run loads the model and encodes the prompt
    peak_memory: int | None = None  # bytes of VRAM on a CUDA card; elsewhere of RAM, sampled at each step
    psnr: float | None = None  # dB against the reference, before compression; inf if identical


@dataclass(frozen=True)
class Comparison:
    """A finished comparison: a row for each run, and the video of the grid."""

    keys: tuple[str, ...]
    rows: list[ComparisonRow]
    video: Path | None = None  # None if no run finished

    @property
    def reference(self) -> ComparisonRow:
        return self.rows[0]

    @property
    def heading(self) -> str:
        return " and ".join(self.keys).capitalize()

    def closeness(self, row: ComparisonRow) -> str:
        """How close a run is to the reference, in words or in dB."""
        if row.psnr is None:
            return ""
        if row is self.reference:
            return "exact" if _are_exact(self.keys) else "reference"
        return "identical" if row.psnr == math.inf else f"{row.psnr:.1f} dB"


def compare(runner: Runner, job: Job, sweep: Sweep, monitor: Monitor) -> Comparison:
    """Runs the job under each combination of the sweep's values. A run that fails stops no other."""
    return run_grid(runner, prepare_comparison(runner, job, sweep), monitor)


def prepare_comparison(runner: Runner, job: Job, sweep: Sweep) -> Grid:
    """Plans a job for each combination. An error that every one shares is raised."""
    sweep = values_to_run(runner, job, sweep)
    runs: dict[str, Task | Result] = {}
    values = {}
    for combination in combinations(sweep):
        labels = labels_of(combination)
        label = in_words(labels) if len(labels) > 1 else "".join(labels.values())
        if label in runs:  # long values are cut short
            label += f" ({len(runs) + 1})"
        values[label] = combination
        try:
            task = runner.prepare(with_strengths(with_keys(job, combination), combination))
        except UserError as error:
            runs[label] = Result("failed", error=str(error))
            continue
        job = job.model_copy(update={"seed": task.job.seed})  # every run takes the first one's seed
        if not (task.job.name and _are_exact(tuple(sweep))):
            task = replace(task, job=task.job.model_copy(update={"name": naming(task.job.name, labels)}))
        runs[label] = task
    errors = {run.error if isinstance(run, Result) else None for run in runs.values()}
    if len(errors) == 1 and (shared := errors.pop()):
        raise UserError(shared)
    return Grid(tuple(sweep), runs, values, columns_of(sweep))


def values_to_run(runner: Runner, job: Job, sweep: Sweep) -> Sweep:
    """The sweep without blanks and repeats, and with the exact values that the others are measured against."""
    sweep = {key: _values_to_run(runner, job, key, values) for key, values in sweep.items()}
    if size_of(sweep) > MAX_RUNS:
        raise UserError(f"That is {size_of(sweep):,} runs, and a grid holds {MAX_RUNS}. Use batch with --sweep.")
    return sweep


def columns_of(sweep: Sweep) -> int | None:
    """The number of columns in the grid of two keys. None for one key."""
    return len(list(sweep.values())[-1]) if len(sweep) > 1 else None


def run_grid(runner: Runner, grid: Grid, monitor: Monitor) -> Comparison:
    """Runs and measures jobs that are already planned."""
    tasks = {label: run for label, run in grid.runs.items() if isinstance(run, Task)}
    rows = {label: ComparisonRow(label, run) for label, run in grid.runs.items() if isinstance(run, Result)}
    if not tasks:
        return Comparison(grid.keys, list(rows.values()))
    reference = next(iter(grid.runs))
    first = next(iter(tasks.values()))
    check_writable(first.output_folder)
    shows_finishing = any(key in FINISHING for key in grid.keys)
    compiled: list[object] = []
    with ExitStack() as stack:
        clips: dict[str, _Clip] = {}
        for label, task in tasks.items():
            if _compiles(task) and (kernels := _kernels_of(task)) not in compiled:
                _warm_up(runner, label, task, monitor)
                compiled.append(kernels)
            clip = _Clip(stack.enter_context(TemporaryFile(dir=data_folder(), buffering=0)), task.job.fps)
            rows[label] = _measure(runner, label, task, clip, monitor)
            if output := rows[label].result.output:
                if shows_finishing:
                    clip.replace_with(output, float(task.job.output_rate))
                clips[label] = clip
                if reference in clips:
                    rows[label] = replace(rows[label], psnr=clip.psnr(clips[reference]))
        comparison = Comparison(grid.keys, [rows[label] for label in grid.runs])
        return replace(comparison, video=_save_grid(first, comparison, clips, grid.columns, monitor))


class _Clip:
    """A run's frames as they were decoded, in a temporary file. The mp4's compression would hide the differences."""

    def __init__(self, file: IO[bytes], fps: float) -> None:
        self._file = file
        self.fps = fps
        self.count = 0
        self.shape: tuple[int, ...] = ()

    def add(self, frame: np.ndarray) -> None:
        self.shape = frame.shape
        self.count += 1
        frame.tofile(self._file)

    def replace_with(self, video: Path, fps: float) -> None:
        """Takes the frames of the saved video, which alone show its finishing."""
        self._file.seek(0)
        self.fps, self.count = fps, 0
        with closing(VideoReader(video, fps)) as reader:
            for frame in reader.frames():
                self.add(frame)

    def frame(self, index: int) -> np.ndarray:
        """A frame, or beyond the end the last one."""
        size = math.prod(self.shape)
        self._file.seek(min(index, self.count - 1) * size)
        return np.frombuffer(self._file.read(size), np.uint8).reshape(self.shape)

    def psnr(self, other: "_Clip") -> float | None:
        """None if the clips differ in size or length."""
        if (self.shape, self.count) != (other.shape, other.count):
            return None
        differences = (self.frame(index).astype(np.float32) - other.frame(index) for index in range(self.count))
        error = np.mean([np.square(difference).mean() for difference in differences])
        return 10 * math.log10(255**2 / error) if error else math.inf


class _WarmedUp(Cancelled):
    """Ends a warm-up."""


def _are_exact(keys: Sequence[str]) -> bool:
    return all(key in KEYS_WITH_AN_EXACT_VALUE for key in keys)


def _values_to_run(runner: Runner, job: Job, key: str, values: Sequence[Any]) -> list[Any]:
    """A key's values without blanks and repeats. If the key has an exact value, that comes first."""
    if key != "negative_prompt":  # where a blank stands for the default
        values = [value for value in values if str(value).strip()]
    if not values:
        raise UserError(f"Name at least one value of {key} to compare.")
    if not is_strength(key):
        values = [Job.parse({key: value}).given().get(key) for value in values]
    if key in KEYS_WITH_AN_EXACT_VALUE:
        values = [_exact_value(runner, job, key, values), *values]
    return list({repr(value): value for value in values}.values())


def _exact_value(runner: Runner, job: Job, key: str, values: Sequence[str]) -> str:
    """The attention mode or precision that the others are measured against."""
    if key == "attention":
        return "sdpa"
    if "fp32" in values:
        return "fp32"
    exact_job = job.model_copy(update={"precision": "auto", "quality": "exact"})
    return runner.prepare(exact_job).plan.backends.precision


def _compiles(task: Task) -> bool:
    """Whether a first run spends time on compiling or choosing kernels. Nothing is compiled for a CPU."""
    return task.plan.machine.device != "cpu"


def _kernels_of(task: Task) -> object:
    """What decides which kernels a task runs, and on which shapes."""
    plan = task.plan
    loras = [lora.path for lora in task.job.loras]
    return task.model.id, plan.backends, plan.needs, plan.memory, plan.workload.approximations.sparsity, loras


def _warm_up(runner: Runner, label: str, task: Task, monitor: Monitor) -> None:
    """Takes a task's first steps, until each of its kernels has run, so that the timed run compiles nothing."""
    sparsity = task.plan.workload.approximations.sparsity
    steps = 1 + max(sparsity.dense_steps if sparsity else 0, task.job.cfg_zero_steps)

    def on_progress(stage: str, done: int, total: int) -> None:
        is_denoising = stage == "denoise"
        total = min(steps, total) if is_denoising else total
        monitor.on_progress(f"{label}: {'warm up' if is_denoising else stage}", done, total)
        if is_denoising and done >= total:
            raise _WarmedUp

    # With its own seed, it saves no steps that the timed run would resume from.
    task = replace(task, job=task.job.model_copy(update={"seed": secrets.randbits(63)}))
    untimed = Monitor(on_progress=on_progress, on_notice=monitor.notice, is_cancelled=monitor.is_cancelled)
    with suppress(Exception):  # the timed run reports any fault
        runner.stream(task, untimed, lambda frame: None)
    monitor.check()


def _measure(runner: Runner, label: str, task: Task, clip: _Clip, monitor: Monitor) -> ComparisonRow:
    """Runs one task, collecting its frames in `clip`, and measures its time and peak memory."""
    process = psutil.Process()
    ram = process.memory_info().rss

    def on_progress(stage: str, done: int, total: int) -> None:
        nonlocal ram
        ram = max(ram, process.memory_info().rss)
        monitor.on_progress(f"{label}: {stage}", done, total)

    run_monitor = replace(monitor, on_progress=on_progress, on_notice=monitor.notice, notices=[], seconds={})
    result = runner.attempt(task, run_monitor, clip.add)
    if result.status != "done":
        return ComparisonRow(label, result)
    return ComparisonRow(label, result, result.seconds.get("denoise"), result.peak_vram or ram)


def _save_grid(
    task: Task, comparison: Comparison, clips: Mapping[str, _Clip], columns: int | None, monitor: Monitor
) -> Path | None:
    """Saves one video that shows all the runs under labels. Returns None if it cannot be made."""
    if not clips:
        return None
    rows = [row for row in comparison.rows if columns or row.value in clips]  # in a table, a failed run keeps its place
    height, width, _ = max((clip.shape for clip in clips.values()), key=math.prod)
    sheet = ContactSheet((width, height), [_label(comparison, row) for row in rows], columns)
    fps = math.ceil(max(clip.fps for clip in clips.values()))

    def frames() -> Iterator[np.ndarray]:
        """The clips at their own speeds. One that has ended holds its last frame."""
        shown = [clips.get(row.value) for row in rows]
        for index in range(max(round(clip.count * fps / clip.fps) for clip in clips.values())):
            yield sheet.show([clip.frame(int(index * clip.fps / fps)) if clip else None for clip in shown])

    name = unique_name(f"compare {' '.join(comparison.keys)} {task.job.prompt}")
    try:
        return save_mp4(frames(), sheet.size, fps, "", task.output_folder, name)
    except UserError as error:  # the figures and the single videos are still useful
        monitor.notice(str(error))
        return None


def _label(comparison: Comparison, row: ComparisonRow) -> str:
    name = f"{comparison.keys[0]} {row.value}" if len(comparison.keys) == 1 else row.value
    seconds = f"{row.seconds:.1f} s" if row.seconds is not None else ""
    parts = name, seconds, comparison.closeness(row), "failed" if row.result.error else ""
    return "   ".join(filter(None, parts))
