"""A job's memory needs and amount of computation, worked out from shapes and file headers."""

from dataclasses import dataclass, replace
from pathlib import Path

from models.family import LoraInfo
from models.footprint import Footprint, RunOptions, WindowSize
from reelwright.catalogue.downloads import for_planning
from reelwright.catalogue.model import Model
from reelwright.job.options import INPUTS, ResolvedJob
from reelwright.plan.approximations import Approximations, approximations_of
from reelwright.plan.backends import Backends
from reelwright.plan.driving import denoised_frames
from reelwright.plan.machine import Machine
from reelwright.plan.parallel import layout_notices, layout_of
from reelwright.plan.schedule import phases_of, windows_of
from shared.attention.sparse.sparsity import MOST_TOKENS
from shared.errors import UserError
from shared.parallel.layout import Layout
from shared.sampling.phases import Phase

BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}  # of one number


@dataclass(frozen=True)
class Workload:
    """A job's work, before it is fitted into a machine's memory."""

    needs: Footprint  # with every expert that runs loaded at once
    passes: int  # of the transformer, in each window
    phases: int
    windows: float  # the video's length in windows; a shorter last one counts as a fraction
    notices: tuple[str, ...]
    approximations: Approximations
    layout: Layout


def workload_of(job: ResolvedJob, model: Model, backends: Backends, machine: Machine) -> Workload:
    """The job's `Workload`. Raises UserError if these backends or ranks cannot run it in any amount of memory."""
    traits = model.spec.traits
    _check_machine(model, backends, machine)
    phases = phases_of(job)
    windows = windows_of(job)
    passes_by_step = [step.passes for phase in phases for step in phase.steps]
    lora_bytes, lora_working_bytes = _lora_bytes(job, model, phases)
    approximations = approximations_of(job, model, backends)
    layout = layout_of(job, machine)

    options = RunOptions(
        passes=max(1, max(passes_by_step) // layout.teams),
        steps=job.steps,
        linear_bytes=BYTES[backends.precision],
        compute_bytes=BYTES[backends.compute],
        text_bytes=BYTES[backends.text],
        vae_bytes=BYTES[backends.vae],
        attention=backends.attention,
        fused=backends.fused,
        sparse=backends.sparse,
        experts=len({phase.expert for phase in phases}),
        encodes=len(windows) > 1 or traits.has_control or any(getattr(job, key) for key in INPUTS),
        nag=job.nag_scale != 1,
        cached=approximations.cache is not None,
        lora_bytes=lora_bytes * BYTES[backends.compute] // 2,
        lora_working_bytes=lora_working_bytes * BYTES[backends.compute] // 2,
        footage_bytes=_footage_bytes(job),
        layout=layout,
    )
    exact_model = model.for_precision(backends.precision)
    files = {part: for_planning(path, exact_model) for part, path in exact_model.locations.items()}
    needs = model.spec.footprint(files, _longest_window(job), options)

    if backends.sparse and needs.tokens > MOST_TOKENS:
        raise UserError(f'Attention "{backends.sparse}" takes {MOST_TOKENS:,} tokens at most. Use a shorter window.')
    fewest_tokens = needs.video_tokens(WindowSize(windows[-1].frames, job.height, job.width))
    if fewest_tokens < len(layout.members[0]):
        raise UserError(
            f"A window of {fewest_tokens} tokens is too small for {layout.ranks} ranks. Run without torchrun."
        )

    notices = [*approximations.notices, *layout_notices(job, machine, layout)]
    return Workload(
        needs=needs,
        passes=sum(passes_by_step),
        phases=len(phases),
        windows=sum(denoised_frames(job, window.frames) for window in windows) / _longest_window(job).frames,
        notices=tuple(notices),
        approximations=approximations,
        layout=layout,
    )


def _check_machine(model: Model, backends: Backends, machine: Machine) -> None:
    """Raises UserError if the model cannot run on several ranks, or in the number type, that the job has."""
    traits = model.spec.traits
    if machine.ranks and not traits.splits_among_ranks:
        raise UserError(
            f"Several GPUs cannot share one clip of {model.id}. Run without torchrun, or give each GPU jobs of its "
            "own with batch --ray."
        )
    if backends.compute == "fp16" and traits.overflows_fp16:
        raise UserError(
            f"{model.id} overflows fp16, and would make noise. Use precision auto or bf16 on a card from RTX 30 on, "
            "or else fp32, which is slow."
        )


def resized(needs: Footprint, job: ResolvedJob) -> Footprint:
    """The needs of a job that differs only in its size and length."""
    return replace(needs.resized(_longest_window(job)), footage_bytes=_footage_bytes(job))


def _longest_window(job: ResolvedJob) -> WindowSize:
    frames = denoised_frames(job, min(job.frames, job.window))
    return WindowSize(frames, job.height, job.width, len(job.reference_images))


def _footage_bytes(job: ResolvedJob) -> int:
    """The RAM for one window of the input videos, and for the frames that a window continues from."""
    videos = len([path for path in (job.video, job.control_video, job.control_mask, job.driving_video) if path])
    copies = videos + 1 if videos else 0  # a video is held twice while it is read
    frames = copies * _longest_window(job).frames
    if job.continue_from or job.frames > job.window:
        frames += 6 * job.overlap  # twice in 8 bits, and once in fp32
        frames += job.overlap // 4 if job.svi else 0  # a motion latent takes less than one frame
    return 3 * frames * job.height * job.width


def _lora_bytes(job: ResolvedJob, model: Model, phases: list[Phase]) -> tuple[int, int]:
    """The most that any phase's LoRAs add to one block, and the most that one needs for temporaries, at 16 bits."""

    def inspect(path: Path) -> LoraInfo:
        if for_planning(path, model).is_file():
            return model.spec.inspect_lora(path, model.locations["transformer"])
        # A file that is still to be downloaded is known only by its size.
        return LoraInfo((), max(source.bytes for source in model.loras) // model.spec.traits.layers)

    by_path = {Path(lora.path): inspect(Path(lora.path)) for lora in job.loras}
    by_phase = [[by_path[path] for path, _ in phase.loras] for phase in phases]
    in_a_block = max(sum(lora.block_bytes for lora in loras) for loras in by_phase)
    return in_a_block, max((lora.working_bytes for loras in by_phase for lora in loras), default=0)
