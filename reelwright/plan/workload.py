"""What a job asks of any machine: its memory, from shapes and file headers, and its amount of work."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from models.wan.config import PATCH
from models.wan.footprint import Footprint
from models.wan.lora import inspect_lora
from models.wan.vae.config import VaeConfig
from reelwright.catalogue.model import Model
from reelwright.job.options import INPUTS, ResolvedJob
from reelwright.plan.approximations import Approximations, approximations_of
from reelwright.plan.backends import Backends
from reelwright.plan.machine import Machine
from reelwright.plan.parallel import layout_notices, layout_of
from reelwright.plan.schedule import phases_of, windows_of
from reelwright.plan.split_footprint import SplitFootprint
from shared.attention.sparse.sparsity import MOST_TOKENS
from shared.errors import UserError
from shared.parallel.layout import Layout
from shared.weights.header import packed_block_bytes

BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}
RIFLEX_FROM = 181  # frames: a shorter window lies within the period that RIFLEx would stretch


@dataclass(frozen=True)
class Workload:
    needs: Footprint  # with every expert that runs loaded at once
    passes: int  # of the transformer, in each window
    phases: int
    windows: float  # in lengths of the first
    notices: tuple[str, ...]
    approximations: Approximations
    layout: Layout


def workload_of(job: ResolvedJob, model: Model, backends: Backends, machine: Machine) -> Workload:
    phases, windows, files = phases_of(job), windows_of(job), model.for_precision(backends.precision).locations
    passes = [step.passes for phase in phases for step in phase.steps]
    loras = {Path(lora.path): _lora_bytes(Path(lora.path), model) for lora in job.loras}
    lora_bytes = max(sum(loras[path] for path, _ in phase.loras) for phase in phases)
    on_disk = [path for path in (files["transformer"], files.get("transformer_low")) if path and path.is_file()]
    vae = VaeConfig.find(files["vae"], model.config.out_channels)
    approximations, layout = approximations_of(job, model, backends), layout_of(job, machine)
    footprint = partial(SplitFootprint, layout=layout) if machine.ranks else Footprint
    needs = footprint(
        model.config,
        vae,
        vae.latent_shape(job.frames, job.height, job.width),
        passes=max(1, max(passes) // layout.teams),
        steps=job.steps,
        linear_bytes=BYTES[backends.precision],
        compute_bytes=BYTES[backends.compute],
        text_bytes=BYTES[backends.text],
        vae_bytes=BYTES[backends.vae],
        attention=backends.attention,
        fused=backends.fused,
        experts=len({phase.expert for phase in phases}),
        encodes=len(windows) > 1 or model.definition.conditioning == "vace" or any(getattr(job, k) for k in INPUTS),
        nag=job.nag_scale != 1,
        lora_bytes=lora_bytes * BYTES[backends.compute] // 2,
        sparse=backends.sparse,
        cached=approximations.cache is not None,
    )
    if packed := _packed_bytes(on_disk, needs, needs.linear_bytes):
        exact = _packed_bytes(on_disk, needs, needs.compute_bytes)
        needs = replace(needs, packed_bytes=packed, exact_packed_bytes=exact)
    if backends.sparse and resized(needs, job).tokens > MOST_TOKENS:
        raise UserError(f'Attention "{backends.sparse}" takes {MOST_TOKENS:,} tokens at most. Use a shorter window.')
    _, frames, rows, columns = vae.latent_shape(windows[-1].frames, job.height, job.width)
    if (tokens := frames * rows * columns // PATCH**2) < len(layout.members[0]):
        raise UserError(f"A window of {tokens} tokens is too small for {layout.ranks} ranks. Run without torchrun.")
    notices = [*approximations.notices, *layout_notices(job, machine, layout)]
    if job.riflex and windows[0].frames < RIFLEX_FROM:
        notices.append(f"riflex changes nothing in a window of under {RIFLEX_FROM} frames.")
    length = sum(window.frames for window in windows) / windows[0].frames
    return Workload(resized(needs, job), sum(passes), len(phases), length, tuple(notices), approximations, layout)


def resized(needs: Footprint, job: ResolvedJob) -> Footprint:
    """For the job's size and length."""
    length = min(job.frames, job.window)
    channels, frames, rows, columns = needs.vae.latent_shape(length, job.height, job.width)
    videos = sum(map(bool, (job.video, job.control_video, job.control_mask)))
    # A video is held twice while it is read, and the frames that a window carries on from in fp32 too.
    held = (videos + bool(videos)) * length + (6 * job.overlap if job.continue_from or job.frames > job.window else 0)
    latent = channels, frames + len(job.reference_images), rows, columns
    return replace(needs, latent=latent, footage_bytes=3 * held * job.height * job.width)


def _packed_bytes(files: list[Path], needs: Footprint, linear_bytes: int) -> int | None:
    """The largest block of any expert, if some weights stay packed."""
    sizes = [packed_block_bytes(path, linear_bytes) for path in files]
    if not any(sizes):
        return None
    converted = replace(needs, linear_bytes=linear_bytes, lora_bytes=0).block_bytes
    return max(size or converted for size in sizes)


def _lora_bytes(path: Path, model: Model) -> int:
    """In one block. A file that is still to be downloaded is known only by its size."""
    if path.is_file():
        return inspect_lora(path, model.config).block_bytes
    return max(source.bytes for source in model.loras) // model.config.layers
