"""Checks a model's real weights: makes a clip at `exact` and at `fast`, then measures each path's error by block."""

from collections import Counter
from dataclasses import dataclass
from math import inf, prod
from pathlib import Path

from reelwright import compare
from reelwright.bench.clips import make_clips, prepare_clip
from reelwright.bench.errors import PathErrors
from reelwright.bench.speed import Speed
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from reelwright.task import Task
from shared.attention.shield import attention_packages_hidden
from shared.errors import Cancelled
from shared.monitor import Monitor
from shared.weights.header import read_header
from shared.weights.quantised_formats import find_parts


@dataclass(frozen=True)
class BenchClip:
    """The outcome of one of the two clips."""

    quality: str
    file: Path | None  # None if it failed
    fault: str | None
    plan: str | None  # what really ran
    denoising_seconds: float | None
    peak_vram: int | None  # bytes


@dataclass(frozen=True)
class ModelCheck:
    """The results of checking one model."""

    model: str  # an id, or the name of a file or folder
    stored_as: str  # the type of most of the transformer's weights
    loras: int
    size: str
    frames: int
    steps: int
    clips: list[BenchClip]  # exact, then fast
    psnr: float | None  # dB, before compression; None if a clip failed or the two are identical
    identical: bool
    side_by_side: Path | None
    paths: list[PathErrors]
    fault: str | None  # why the blocks could not be checked
    notices: list[str]


def check_model(settings: Settings, wanted: Job, speed: Speed, monitor: Monitor) -> ModelCheck:
    """Makes the clips and checks the blocks, on the paths that passed in `speed`. Downloads the model if need be."""
    task, comparison = _make_clips(settings, wanted, monitor)
    clips = [_bench_clip(row) for row in comparison.rows]
    source = next((clip.file for clip in clips if clip.file), None)
    # The task's own notices are left out: they may quote the prompt.
    notices = [text for row in comparison.rows for text in row.result.notices if text not in task.notices]
    if not source:
        notices.append("No clip was made, so the blocks were checked on noise alone.")
    if mode := task.model.spec.traits.trained_attention:
        notices.append(f'Both clips ran attention "{mode}", but the blocks were checked with dense attention.')
    paths, fault = _block_errors(task, source, speed, monitor)
    psnr = comparison.rows[-1].psnr
    return ModelCheck(
        model=Path(task.model.id).name,
        stored_as=_stored_type(task.model.locations["transformer"]),
        loras=len(task.job.loras),
        size=task.job.size,
        frames=task.job.frames,
        steps=task.job.steps,
        clips=clips,
        psnr=None if psnr == inf else psnr,
        identical=psnr == inf,
        side_by_side=comparison.video,
        paths=paths,
        fault=fault,
        notices=list(dict.fromkeys(notices)),
    )


def _make_clips(settings: Settings, wanted: Job, monitor: Monitor) -> tuple[Task, compare.Comparison]:
    """Makes both clips on a runner of their own, so that its weights leave the GPU before the blocks are checked."""
    runner = Runner(settings)
    task = prepare_clip(runner, wanted)
    return task, make_clips(runner, task, monitor)


def _bench_clip(row: compare.ComparisonRow) -> BenchClip:
    result = row.result
    return BenchClip(row.value, result.output, result.error, result.plan, row.seconds, result.peak_vram)


def _block_errors(task: Task, clip: Path | None, speed: Speed, monitor: Monitor) -> tuple[list[PathErrors], str | None]:
    """Each path's errors, or no paths and the reason why the check could not run."""
    with attention_packages_hidden():
        from reelwright.bench.blocks import check_blocks
        from shared.attention.registry import describe

    passed = [row.choices for row in speed.paths if row.status == "ok" and row.choices]
    try:
        return check_blocks(task, clip, passed, monitor), None
    except Cancelled:
        raise
    except Exception as error:  # the clips and the timings still stand
        if "out of memory" in str(error):
            return [], "the card ran out of memory. Try a smaller --size or fewer --frames"
        return [], describe(error)


def _stored_type(transformer: Path) -> str:
    """The type in which most of a checkpoint's values are stored."""
    values: Counter[str] = Counter()
    for part in find_parts(transformer, read_header(transformer)).values():
        name = part.entry.type if part.rotation == 1 else f"rotated {part.entry.type}"
        values[name] += prod(part.entry.shape)
    return values.most_common(1)[0][0]
