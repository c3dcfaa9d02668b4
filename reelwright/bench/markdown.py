"""A report as Markdown, to paste into an issue. Its tables are padded, so they also read well in a terminal."""

from collections.abc import Iterable, Sequence
from math import isfinite

from reelwright.bench.errors import BlockError, PathErrors
from reelwright.bench.model import BenchClip, ModelCheck
from reelwright.bench.privacy import anonymous
from reelwright.bench.report import BenchReport
from reelwright.bench.speed import Speed, SpeedRow
from reelwright.plan.backends import Backends
from shared.memory.plan import GIB


def markdown(report: BenchReport) -> str:
    """The whole report. Each section gives a list of paragraphs, of which the empty ones are dropped."""
    paragraphs = [*_heading(report), *_block_section(report.speed), *_attention_section(report.speed)]
    if report.weights:
        paragraphs += [*_errors_section(report.weights), *_clips_section(report.weights)]
    elif report.model_wanted:
        paragraphs += ["### Real weights", "This check was stopped before it ended."]
    return "\n\n".join(filter(None, paragraphs))


def _heading(report: BenchReport) -> list[str]:
    card = report.card
    speed = report.speed
    architecture = " (kernels for sm{}{})".format(*card.capability) if card.capability else ""
    facts = [
        f"Result: {'passed' if report.passed else '**not passed**; see below'}",
        f"Device: {card.name}{architecture}, {card.usable_gib} GiB usable",
        f"Versions: {', '.join(f'{name} {version}' for name, version in report.versions.items())}",
        f"`auto` at quality `fast`: {_describe_backends(speed.auto_fast)}",
        f"`auto` at quality `exact`: {_describe_backends(speed.auto_exact)}",
        *map(anonymous, speed.auto_fast.notices),
    ]
    paragraphs = [f"## Reelwright bench: {card.name}"]
    if not speed.real_shapes:
        paragraphs.append(
            "**No CUDA card is in use.** These are the demo model's small shapes, on PyTorch versions of the kernels. "
            "The times say nothing about Wan on a card."
        )
    return [*paragraphs, _bullets(facts)]


def _describe_backends(backends: Backends) -> str:
    linears = f"linears `{backends.precision}`"
    if backends.rival:
        linears += f" (`{backends.rival}` is as fast)"
    parts = [f"attention `{backends.attention}`", linears, "fused kernels" if backends.fused else "plain PyTorch"]
    parts += [f"`{shape}`" for shape in (backends.attention_shape, backends.matmul_shape) if shape]
    if backends.unrecordable:
        parts.append(f"no CUDA graphs, because {anonymous(backends.unrecordable)}")
    return ", ".join(parts)


def _block_section(speed: Speed) -> list[str]:
    def cells(row: SpeedRow) -> list[str]:
        whole_pass = _number(row.calculated_pass_seconds, " s")
        return [row.attention, str(row.precision), *_figures(row), whole_pass, row.status]

    headings = "Attention", "Linears", "Block", "TOPS", "Speed-up", "Error", "Pass (calculated)", "Status"
    return [
        "### One block",
        f"Random weights in the shapes of `{speed.model}`, at {speed.size}x{speed.frames} ({speed.tokens:,} tokens). "
        "The first row is the exact path. Errors are against plain PyTorch with SDPA. "
        f"A pass is calculated as {speed.layers} blocks, without streaming.",
        _table(headings, map(cells, speed.paths)),
        _reasons(speed.paths),
    ]


def _attention_section(speed: Speed) -> list[str]:
    rows = ([row.backend or row.attention, *_figures(row), row.status] for row in speed.attention)
    return [
        "### Attention alone",
        "The same tokens and heads, quantisation included. Errors are against fp32.",
        _table(("Mode", "Call", "TOPS", "Speed-up", "Error", "Status"), rows),
        _reasons(speed.attention),
        f"Not installed: {', '.join(speed.not_installed)}." if speed.not_installed else "",
    ]


def _figures(row: SpeedRow) -> list[str]:
    """The cells that both timing tables have: time, TOPS, speed-up and error."""
    speedup = "" if row.speedup is None else f"{row.speedup:.2f}x"
    return [_number(row.milliseconds, " ms"), _number(row.tops), speedup, _error(row.error)]


def _errors_section(check: ModelCheck) -> list[str]:
    def cells(path: PathErrors) -> list[str]:
        worst = [_error(path.worst.error), _location(path.worst)] if path.worst else ["", ""]
        return [path.attention, path.precision, _error(path.median), *worst, path.status]

    heading = f"### Real weights: {anonymous(check.model)}"
    if check.fault:
        return [heading, f"The blocks could not be checked: {_sentence(check.fault)}"]
    timesteps = sorted({round(each.timestep) for path in check.paths for each in path.blocks}, reverse=True)
    return [
        heading,
        f"Stored as {check.stored_as}; LoRAs: {check.loras}. Each block gets the exact path's input, at timesteps "
        f"{', '.join(map(str, timesteps))}. Errors are against the same file in plain PyTorch with SDPA.",
        _table(("Attention", "Linears", "Median error", "Worst", "Where", "Status"), map(cells, check.paths)),
        _reasons(check.paths),
    ]


def _location(error: BlockError) -> str:
    expert = f"{error.expert}-noise " if error.expert else ""
    return f"{expert}{error.block}, timestep {error.timestep:.0f}"


def _clips_section(check: ModelCheck) -> list[str]:
    def cells(clip: BenchClip) -> list[str]:
        plan_heading = (clip.plan or "").partition("\n")[0]
        ran = plan_heading.rpartition(": ")[2]  # the attention and the precision
        memory = _number(clip.peak_vram / GIB, " GiB") if clip.peak_vram else ""
        return [clip.quality, ran, _number(clip.denoising_seconds, " s"), memory, clip.file.name if clip.file else ""]

    psnr = "not measured" if check.psnr is None else f"**{check.psnr:.1f} dB**"
    closeness = "The clips are identical." if check.identical else f"PSNR of `fast` against `exact`: {psnr}."
    faults = [f"`{clip.quality}` failed: {clip.fault}" for clip in check.clips if clip.fault]
    return [
        "### Clips",
        f"{check.size}x{check.frames}, {check.steps} steps, one seed. {closeness}",
        _table(("Quality", "Ran with", "Denoising", "Peak VRAM", "File"), map(cells, check.clips)),
        _bullets(map(_sentence, [*faults, *check.notices])),
    ]


def _reasons(rows: Iterable[SpeedRow | PathErrors]) -> str:
    """A line for each reason, with the rows that share it."""
    names: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if row.reason:
            name = " + ".join(filter(None, (row.attention, row.precision)))
            names.setdefault((row.status, row.reason), []).append(f"`{name}`")
    return _bullets(f"{', '.join(each)} {status}: {_sentence(reason)}" for (status, reason), each in names.items())


def _sentence(text: str) -> str:
    """A message as one anonymous line that ends in a full stop."""
    return " ".join(anonymous(text).split()).rstrip(".") + "."


def _number(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    return f"{value:,.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"


def _error(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if isfinite(value) else "not finite"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table whose columns are padded to equal width."""
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
