"""Resolves a job's `shots` one after another, so that they share a size and their lengths add up."""

from collections.abc import Callable
from typing import Any

from reelwright.catalogue.model import Model
from reelwright.job.options import LENGTHS, ResolvedJob
from reelwright.job.shots import Request, Take, first_kept, named_by_shot, packed
from reelwright.job.values import MAX_FRAMES
from reelwright.resolve.length import frames_in
from reelwright.resolve.shots import blaming_shot
from shared.errors import UserError
from shared.weights.hub import HubSource

Resolved = tuple[ResolvedJob, tuple[HubSource, ...], list[str]]  # a job, its LoRAs from the hub, and notices
ResolveRequest = Callable[[Request, dict[str, Any]], Resolved]  # the options in the dict override the request's

_AN_INSTANT = 1e-6  # seconds


def resolve_shots(requests: list[Request], seed: int, model: Model, resolve_request: ResolveRequest) -> Resolved:
    """Resolves each shot as a plain job, and packs them into one.

    What rounding adds to a shot in seconds, or takes from it, is made up for in the next.
    """
    takes: list[Take] = []
    hub_loras: list[HubSource] = []
    notices: list[list[str]] = []
    owed = 0.0  # seconds
    for request in requests:
        fixed: dict[str, Any] = {} if "seed" in request.own_keys else {"seed": seed}
        if takes:
            fixed["size"] = takes[0].job.size
        if isinstance(seconds := request.options.get("seconds"), float):
            fixed["seconds"] = max(seconds + owed, _AN_INSTANT)
        with blaming_shot(request.number):
            _check_start(request, model)
            job, from_hub, own_notices = resolve_request(request, fixed)
            kept = _kept_frames(job, fixed.get("seconds") if request.is_trimmed else None)
        if "seconds" in fixed:
            owed = fixed["seconds"] - len(kept) / job.fps
            if owed * job.fps > model.definition.frame_multiple:
                owed = 0  # it is no rounding: the shot's input video is shorter, as a notice says
        takes.append(Take(job, kept))
        hub_loras += from_hub
        notices.append(own_notices)
    all_notices = [*named_by_shot(notices), *_check_whole_length(requests, takes)]
    return packed(takes, requests, seed), tuple(dict.fromkeys(hub_loras)), all_notices


def _check_start(request: Request, model: Model) -> None:
    if request.continues and not model.spec.traits.can_continue:
        raise UserError(
            f"{model.id} cannot continue the shot before. Give this shot cut: true, or choose a model that takes an "
            "image."
        )


def _kept_frames(job: ResolvedJob, seconds: float | None) -> range:
    """The shot's frames that are in the clip: its new ones, for at most `seconds`."""
    new = range(first_kept(job), job.frames)
    if not new:
        raise UserError(f"All {job.frames} frames would repeat the {job.overlap} before it. Ask for more.")
    return new[: frames_in(seconds, job.fps)] if seconds else new


def _check_whole_length(requests: list[Request], takes: list[Take]) -> list[str]:
    """Refuses a clip that is too long. Returns a notice if the job's `seconds` may have been meant for all of it."""
    frames = sum(len(take.kept) for take in takes)
    if frames > MAX_FRAMES:
        raise UserError(f"shots: they have {frames:,} frames in all, and the limit is {MAX_FRAMES:,}. Make two clips.")
    first = takes[0].job
    is_shared = len(requests) > 1 and not any(request.own_keys.intersection(LENGTHS) for request in requests)
    if is_shared and "seconds" in requests[0].options and len(first.window_starts) > 1:
        return [f"seconds is the length of each shot, so the clip lasts {frames / first.fps:g}."]
    return []
