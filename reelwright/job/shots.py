"""How a job's `shots` relate to the job: laying each over it, and packing the resolved shots back into one job.

`requests_of` gives what each shot asks for. Once those are resolved, `packed` makes them the one job that is recorded,
and `unpacked` gives the plain job that renders each shot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from reelwright.job.files import asked_for, layers_of
from reelwright.job.frame_counts import FrameCounts
from reelwright.job.lora import Lora
from reelwright.job.options import COMMON_TO_SHOTS, Job, ResolvedJob, Shot, layered
from reelwright.job.values import MAX_SEED
from shared.errors import UserError

SHOT_BEFORE = "the shot before"  # the `continue_from` of a shot that continues, until those frames exist
_SEED_STRIDE = 100_000  # from one shot's seed to the next. Windows count up from it, and are far fewer
# Each shot would read these from their beginning.
_TIMED_INPUTS = ("video", "control_video", "control_mask", "driving_video")
_NEVER_PACKED_AS_COMMON = ("end_image", *_TIMED_INPUTS)


@dataclass(frozen=True)
class Request:
    """What the user asks of one shot, or of a job without shots."""

    options: dict[str, Any]  # of all layers, merged
    loras: list[tuple[Lora, ...]]  # by layer, since they add up
    own_keys: frozenset[str] = frozenset()  # those that the shot itself gives
    continues: bool = False  # from the shot before
    number: int | None = None  # from 1; None for a job without shots

    @property
    def is_trimmed(self) -> bool:
        """Whether frames beyond its `seconds` are cut off. A shot that ends on an image keeps them."""
        return self.number is not None and "end_image" not in self.options

    def inherits(self, key: str) -> bool:
        """Whether the job's own value of this key reaches the shot."""
        return key == "loras" or (key in self.options and key not in self.own_keys)


class Take(NamedTuple):
    """A shot as a plain job, and which of that job's frames are in the clip."""

    job: ResolvedJob
    kept: range


def requests_of(job: Job) -> list[Request]:
    """What each of the job's shots asks for. A job without shots is one request."""
    layers = layers_of(job)
    loras = [layer.loras or () for layer in layers]
    asked = asked_for(job)
    asked.pop("shots", None)
    shots = shots_of(job)
    if not shots:
        return [Request(asked, loras)]
    if len(shots) > 1 and (key := next((key for key in _TIMED_INPUTS if key in asked), None)):
        raise UserError(f"{key} would start again in each shot. Move it into the shot that it is for.")

    requests = []
    for index, shot in enumerate(shots):
        own = {key: value for key, value in shot.given().items() if key != "cut"}
        continues = index > 0 and not (shot.cut or shot.image)
        not_inherited = {
            "image": continues,
            "continue_from": index > 0,
            "keep_source": index > 0,
            "end_image": index < len(shots) - 1,
            "window_prompts": "prompt" in own,
            "prompt": bool(shot.window_prompts),
        }
        inherited = {key: value for key, value in asked.items() if not not_inherited.get(key)}
        options = layered(inherited, own)
        requests.append(Request(options, [*loras, shot.loras or ()], frozenset(own), continues, number=index + 1))
    if shots[0].cut and "continue_from" in asked:
        raise UserError("shot 1: cut starts afresh, but continue_from carries on from a video. Remove one.")
    return requests


def shots_of(job: Job) -> tuple[Shot, ...]:
    """The shots of the last layer that gives any."""
    return next((layer.shots for layer in reversed(layers_of(job)) if layer.shots is not None), ())


def named_by_shot(notices: Sequence[Sequence[str]]) -> list[str]:
    """The notices of all shots as one list. Each names its shot, unless all shots have it."""
    named = [
        notice if all(notice in others for others in notices) else f"shot {number}: {notice}"
        for number, own in enumerate(notices, start=1)
        for notice in own
    ]
    return list(dict.fromkeys(named))


def first_kept(job: ResolvedJob) -> int:
    """The first of a plain job's frames that is in the clip. Those before it repeat what the clip holds already."""
    return job.overlap if job.keep_source or job.continue_from == SHOT_BEFORE else 0


def packed(takes: Sequence[Take], requests: Sequence[Request], seed: int) -> ResolvedJob:
    """One job that resolves to these shots again. It has the first shot's options, and each shot how it differs."""
    jobs = [take.job for take in takes]
    fresh = [job for job, request in zip(jobs, requests, strict=True) if not request.continues]
    # A shot can neither unset a key nor remove a LoRA, so the job holds only what suits all that inherit it.
    unset = list(_NEVER_PACKED_AS_COMMON)
    for key in Job.model_fields:
        heirs = fresh if key == "image" else jobs
        if key not in COMMON_TO_SHOTS and any(getattr(job, key) is None for job in heirs):
            unset.append(key)
    loras = jobs[0].loras if all(job.loras == jobs[0].loras for job in jobs) else ()
    whole = jobs[0].model_copy(update=dict.fromkeys(unset) | {"loras": loras, "window_prompts": (), "seed": seed})
    shots = [_differences(take, request, whole) for take, request in zip(takes, requests, strict=True)]
    for shot, request in zip(shots[1:], requests[1:], strict=True):
        shot["cut"] = None if request.continues else True
    return whole.model_copy(update={"shots": tuple(Shot().model_copy(update=shot) for shot in shots)})


def _differences(take: Take, request: Request, whole: ResolvedJob) -> dict[str, Any]:
    """The keys that, laid over `whole`, give this shot."""
    job = take.job
    own = {key: value for key, value in job if key not in COMMON_TO_SHOTS and value != getattr(whole, key)}
    if "guidance" in own:
        own["guidance_low"] = job.guidance_low
    if job.window_prompts:
        own["prompt"] = job.prompt
    own["seed"] = job.seed if "seed" in request.own_keys else None
    if take.kept.stop < job.frames:
        own |= {"frames": None, "seconds": len(take.kept) / job.fps}
    return own


def unpacked(whole: ResolvedJob, counts: FrameCounts) -> list[Take]:
    """The plain job of each shot, without the finishing keys. A job without shots is its own only shot."""
    common = whole.without_finishing().model_copy(update={"shots": None})
    takes = []
    anchor = None  # with SVI, what a shot keeps to
    for index, shot in enumerate(whole.shots or [Shot()]):
        changes: dict[str, Any] = {"seed": (whole.seed + index * _SEED_STRIDE) % (MAX_SEED + 1)}
        if index > 0:
            changes |= {"keep_source": None, "continue_from": None}
        if index > 0 and not shot.cut:
            changes |= {"image": anchor, "continue_from": SHOT_BEFORE}
        changes |= {key: value for key, value in shot if value is not None and key not in ("cut", "seconds")}
        job = common.model_copy(update=changes)
        if job.svi:
            anchor = job.image or job.continue_from
        start, stop = first_kept(job), job.frames
        if shot.seconds:
            stop = start + round(float(shot.seconds) * job.fps)
            job = job.model_copy(update={"frames": counts.at_least(stop)})
        takes.append(Take(job, range(start, stop)))
    return takes
