"""`Job`, the options of one video. Flags, batch files, presets, the web form and video metadata all parse into it."""

import json
import os
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, ForwardRef, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from reelwright.job.images import ImageFile
from reelwright.job.lora import Lora, Loras
from reelwright.job.paths import File
from reelwright.job.schema import Schema, listed
from reelwright.job.values import (
    AUDIO_NAMES,
    BACKGROUNDS,
    CACHES,
    CONTROLS,
    DRAWN_SEED,
    INTERPOLATORS,
    MAX_FRAMES,
    MAX_MASK_GROWTH,
    MAX_NAME,
    MAX_OUTPUT_FPS,
    MAX_REPEAT,
    MAX_SEED,
    MAX_SHOTS,
    MAX_STEPS,
    MAX_WINDOW,
    METADATA,
    PRECISIONS,
    SAMPLERS,
    UPSCALERS,
    Attention,
    Audio,
    Backgrounds,
    Cache,
    Control,
    Files,
    Format,
    Guidance,
    Interpolator,
    Layers,
    Metadata,
    Precision,
    Presets,
    Prompts,
    Quality,
    Sampler,
    Seconds,
    Size,
    Span,
    Text,
    Upscaler,
    sides_of,
)
from shared.attention.modes import mode_names
from shared.media.rate import exact_rate

INPUTS = (
    *("image", "end_image", "video", "continue_from"),
    *("control_video", "control_mask", "reference_images", "driving_video"),
)
LENGTHS = ("frames", "seconds")
PROMPTS = ("prompt", "negative_prompt", "window_prompts", "driving_prompt")
GUIDANCES = ("guidance", "guidance_low")  # each is a number, or a list that is spread over the steps

# The keys that act before sampling, and the input that each prepares.
PREPARES = {
    "control": "control_video",
    "invert_mask": "control_mask",
    "grow_mask": "control_mask",
    "remove_background": "reference_images",
}
# The keys that act after sampling. Saved latents and shots do not depend on them.
FINISHING = ("output_fps", "interpolator", "output_size", "upscaler", "audio", "metadata")
# The keys that are used up when a job is resolved.
EXPANDED = ("repeat", "wildcards", "wildcard_folder")
# The keys that hold for a whole clip, and so cannot stand in a shot.
COMMON_TO_SHOTS = (
    *EXPANDED,
    *("model", "model_low", "preset", "attention", "precision", "quality", "svi"),
    *("size", "fps", "format", "name", "continue_from", "keep_source", "shots", *FINISHING),
)

ChangePath = Callable[[str], str | os.PathLike[str]]


def _shot_entries(value: Any) -> Any:
    """A job's shots as a list. A shot may be text: its prompt, or its keys as a JSON object."""
    items = listed(value)
    if not isinstance(items, list | tuple):
        return items
    if len(items) > MAX_SHOTS:
        raise ValueError(f"There are {len(items):,}, and a clip has at most {MAX_SHOTS}. Make several clips.")
    return [_shot_entry(item) if isinstance(item, str) else item for item in items]


def _shot_entry(text: str) -> Any:
    if not text.lstrip().startswith("{"):
        return {"prompt": text}
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f'{text[:40]!r} starts with a brace, but is not JSON. Write it like {{"prompt": "a cat", "seconds": 5}}.'
        ) from error


def _omitted_if_unset(description: str, **limits: Any) -> Any:
    """A field that is left out of dumps while it is unset, so that the keys of latents saved without it still fit."""
    return Field(default=None, description=description, exclude_if=lambda value: value is None, **limits)


if TYPE_CHECKING:
    _Shot: TypeAlias = "Shot"
else:  # naming the module lets pydantic resolve it for a subclass of Job that is defined elsewhere
    _Shot = ForwardRef("Shot", module=__name__)
Shots = Annotated[tuple[_Shot, ...], BeforeValidator(_shot_entries)]


class Job(Schema):
    """The options of one video, as the user asked for them.

    An option that is None is taken from the layers beneath: the presets, the saved settings, then the model's
    definition.
    """

    model: File | None = Field(default=None, description="A model id, a folder, a transformer file or a JSON file.")
    model_low: File | None = Field(
        default=None, description="The low-noise expert's file, when model is the high-noise one; none runs it alone."
    )
    preset: Presets | None = Field(default=None, description="A preset's name or file. Several stack in order.")
    prompt: Text | None = Field(default=None, description="What the video shows.")
    negative_prompt: Text | None = Field(
        default=None, description="What to avoid. Empty means the model's own default."
    )
    size: Size | None = Field(default=None, description="Width and height, like 832x480.")
    frames: int | None = Field(default=None, ge=1, le=MAX_FRAMES, description="Length in frames, over all windows.")
    seconds: Seconds | None = _omitted_if_unset("Length in seconds, in place of frames; source takes an input video's.")
    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS, description="Denoising steps.")
    guidance: Guidance | None = Field(
        default=None, description="How hard to follow the prompt. 1 runs one pass. A list is spread over the steps."
    )
    shift: float | None = Field(default=None, ge=0.01, le=100, description="Higher spends more steps at high noise.")
    sampler: Sampler | None = Field(default=None, description=f"{', '.join(SAMPLERS)}.")
    seed: int | None = Field(
        default=None, ge=DRAWN_SEED, le=MAX_SEED, description="Drawn and recorded if not given, or -1."
    )
    repeat: int | None = _omitted_if_unset("Make this many videos, with different seeds.", ge=1, le=MAX_REPEAT)
    wildcards: bool | None = _omitted_if_unset("Draw {red|blue} and __file__ in the prompts from the seed.")
    wildcard_folder: File | None = _omitted_if_unset(
        "Where the text files of __file__ are, if not in the settings folder."
    )
    image: ImageFile | None = Field(default=None, description="The image that the video starts from.")
    end_image: ImageFile | None = Field(default=None, description="The image that the video ends on.")
    video: File | None = Field(default=None, description="A video to restyle.")
    strength: float | None = Field(
        default=None, gt=0, le=1, description="The share of the steps run on that video: 1 keeps nothing of it."
    )
    continue_from: File | None = Field(default=None, description="A video to carry on from.")
    keep_source: bool | None = _omitted_if_unset("Put the whole of continue_from before the new part.")
    shots: Shots | None = _omitted_if_unset(
        "Shots, made in order into one file. Each is a prompt, or a job's keys as JSON."
    )
    control_video: File | None = Field(default=None, description="VACE: a video of poses, depth, edges or footage.")
    control: Control | None = _omitted_if_unset(f"VACE: what to extract from control_video: {', '.join(CONTROLS)}.")
    control_mask: ImageFile | None = Field(
        default=None, description="VACE: a video or an image, white where the control video is made anew."
    )
    invert_mask: bool | None = _omitted_if_unset("VACE: make anew what is black in the mask, and keep what is white.")
    grow_mask: int | None = _omitted_if_unset(
        "VACE: pixels by which the part that is made anew grows, or below 0 shrinks.",
        ge=-MAX_MASK_GROWTH,
        le=MAX_MASK_GROWTH,
    )
    control_scale: float | None = Field(default=None, ge=0, le=10, description="VACE: how hard the control steers.")
    reference_images: Files | None = Field(default=None, description="VACE: images of people or things to show.")
    remove_background: Backgrounds | None = _omitted_if_unset(
        f"VACE: which reference images lose their background: {', '.join(BACKGROUNDS)}."
    )
    driving_video: File | None = _omitted_if_unset(
        "Animate 2: a video of the movement that the image's character makes."
    )
    driving_prompt: Text | None = _omitted_if_unset("Animate 2: what the driving video shows. Empty means the default.")
    loras: Loras | None = Field(default=None, description="LoRAs by path or name, as FILE[:STRENGTH] or FILE:HIGH;LOW.")
    guidance_low: Guidance | None = Field(default=None, description="Guidance of the low-noise expert.")
    boundary: float | None = Field(
        default=None, ge=0, le=1000, description="The low-noise expert runs below this timestep, 0 to 1000."
    )
    nag_scale: float | None = Field(
        default=None, ge=1, le=100, description="Above 1, NAG makes the negative prompt work at guidance 1."
    )
    cfg_zero_star: bool | None = Field(default=None, description="Rescale the negative pass (CFG-Zero*).")
    cfg_zero_steps: int | None = Field(
        default=None, ge=0, le=MAX_STEPS, description="How many first steps predict zero (CFG-Zero*)."
    )
    skip_layers: Layers | None = Field(default=None, description="Blocks that the negative pass skips, like 9,10.")
    skip_span: Span | None = Field(default=None, description="The share of the steps that skip them, like 0.1,0.9.")
    riflex: bool | None = Field(default=None, description="RIFLEx, against repetition in a window past the usual.")
    window: int | None = Field(default=None, ge=1, le=MAX_WINDOW, description="Frames made at once in a long video.")
    overlap: int | None = Field(
        default=None, ge=1, le=MAX_WINDOW, description="Frames that a window takes from the one before, 4n + 1."
    )
    window_prompts: Prompts | None = Field(
        default=None, description="A prompt for each window, in place of prompt. The last serves the rest."
    )
    svi: bool | None = _omitted_if_unset(
        "SVI 2 Pro: every window keeps to the image. It needs the LoRAs of the preset svi."
    )
    colour_match: float | None = Field(
        default=None, ge=0, le=1, description="How far a window's colours match the frames it continues, 0 to 1."
    )
    fps: int | None = Field(default=None, ge=1, le=120, description="Frames a second, of the output and input videos.")
    attention: Attention | None = Field(default=None, description=f"{', '.join(mode_names())}.")
    precision: Precision | None = Field(default=None, description=f"{', '.join(PRECISIONS)}.")
    quality: Quality | None = Field(
        default=None,
        description="What auto may trade for speed: exact nothing, fast 8-bit maths, turbo sparsity and steps too.",
    )
    density: float | None = Field(default=None, gt=0, le=1, description="The share that sol, sparge, vsa or sla keeps.")
    radial_decay: float | None = Field(default=None, gt=0, le=4, description="The width of radial's band, like 0.2.")
    dense_steps: int | None = Field(default=None, ge=0, le=MAX_STEPS, description="First steps without sparsity.")
    dense_layers: int | None = Field(default=None, ge=0, le=1000, description="First blocks without sparsity.")
    cache: Cache | None = Field(default=None, description=f"The step cache: {', '.join(CACHES)}.")
    cache_threshold: float | None = Field(default=None, gt=0, le=10, description="Higher skips more steps.")
    output_fps: float | None = _omitted_if_unset("The delivered frame rate, by interpolation.", ge=1, le=MAX_OUTPUT_FPS)
    interpolator: Interpolator | None = _omitted_if_unset(
        f"For output_fps: {', '.join(INTERPOLATORS)}, or a RIFE file."
    )
    output_size: Size | None = _omitted_if_unset("The delivered size, like 1080x1920, by scaling and a centre crop.")
    upscaler: Upscaler | None = _omitted_if_unset(f"For output_size: {', '.join(UPSCALERS)}, or an upscaler's file.")
    audio: Audio | None = _omitted_if_unset(
        "A sound track to lay under the clip; source keeps an input video's, none drops it."
    )
    metadata: Metadata | None = _omitted_if_unset(f"What the video's record holds: {', '.join(METADATA)}.")
    format: Format | None = Field(default=None, description="mp4, or png for a folder of frames.")
    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME)] | None = Field(
        default=None, description="The output's name, as a template like boat_{seed}."
    )

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.frames and self.seconds:
            raise ValueError("frames and seconds both give the length. Remove one.")
        return self

    def given(self) -> dict[str, Any]:
        """The options that are set, as JSON values."""
        return self.model_dump(mode="json", exclude_none=True)

    def with_paths(self, change: ChangePath) -> Self:
        """A copy with `change` applied to the path of each of its media, and to the path or name of its weights."""
        return self.with_media(change).with_weights(change)

    def with_media(self, change: ChangePath) -> Self:
        """A copy with `change` applied to the path of each input, from images to wildcards, those of shots too."""
        update: dict[str, Any] = {}
        for key in INPUTS:
            if isinstance(value := getattr(self, key), str):
                update[key] = os.fspath(change(value))
            elif value:
                update[key] = tuple(os.fspath(change(path)) for path in value)
        if self.audio and self.audio not in AUDIO_NAMES:
            update["audio"] = os.fspath(change(self.audio))
        if self.wildcard_folder:
            update["wildcard_folder"] = os.fspath(change(self.wildcard_folder))
        if self.shots:
            update["shots"] = tuple(shot.with_media(change) for shot in self.shots)
        return self.model_copy(update=update)

    def with_weights(self, change: ChangePath) -> Self:
        """A copy with `change` applied to each LoRA that is not on the hub, and to the files of finishing networks."""
        update: dict[str, Any] = {}
        if self.loras:
            update["loras"] = tuple(
                lora if lora.repo else lora.model_copy(update={"path": os.fspath(change(lora.path))})
                for lora in self.loras
            )
        for key, names in (("interpolator", INTERPOLATORS), ("upscaler", UPSCALERS)):
            if (value := getattr(self, key)) and value not in names:
                update[key] = os.fspath(change(value))
        if self.shots:
            update["shots"] = tuple(shot.with_weights(change) for shot in self.shots)
        return self.model_copy(update=update)

    def without_finishing(self) -> Self:
        """A copy with only the options that sampling depends on."""
        return self.model_copy(update=dict.fromkeys(FINISHING))

    @property
    def all_loras(self) -> list[Lora]:
        """The job's LoRAs, and those of its shots."""
        return [lora for job in (self, *(self.shots or ())) for lora in job.loras or ()]

    @property
    def presets(self) -> tuple[str, ...]:
        """The presets' names or files, in the order in which they are layered."""
        return (self.preset,) if isinstance(self.preset, str) else self.preset or ()

    @property
    def width(self) -> int:
        return sides_of(str(self.size))[0]

    @property
    def height(self) -> int:
        return sides_of(str(self.size))[1]


class Shot(Job):
    """One of a job's `shots`: the options in which it differs from the job."""

    cut: bool | None = Field(default=None, description="Start afresh, instead of continuing the shot before.")

    @model_validator(mode="after")
    def _check_own_keys(self) -> Self:
        if key := next((key for key in COMMON_TO_SHOTS if getattr(self, key) is not None), None):
            raise ValueError(f"{key} holds for the whole clip. Move it out of the shot.")
        if self.seed == DRAWN_SEED:
            raise ValueError("Only the whole clip can draw a seed. Give the shot a number, or leave its seed out.")
        if self.image and self.cut is False:
            raise ValueError("A shot with an image starts afresh, but cut is false. Remove one, or use end_image.")
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}


class ResolvedJob(Job):
    """A job with every choice made, and its files absolute and checked.

    `strength` is set exactly when `video` is; `guidance_low` and `boundary` exactly when the model has two experts.
    `window` is the most frames denoised at once. If `frames` is larger, the video is made in several windows.
    """

    model: str
    prompt: str
    negative_prompt: str
    size: str
    frames: int
    steps: int
    guidance: Guidance
    shift: float
    sampler: str
    seed: int
    attention: str
    precision: str
    quality: str
    format: str
    cache: str = "auto"
    control_scale: float = 1.0
    reference_images: Files = ()
    loras: Loras = ()
    nag_scale: float = 1.0
    cfg_zero_star: bool = False
    cfg_zero_steps: int = 0
    skip_layers: Layers = ()
    skip_span: Span = (0.1, 0.9)
    riflex: bool = False
    window: int = MAX_WINDOW
    overlap: int = 1
    window_prompts: Prompts = ()
    colour_match: float = 1.0
    fps: int = 16

    @property
    def output_rate(self) -> Fraction:
        """The delivered frame rate. 29.97 and its like stand for television's exact rates, such as 30000/1001."""
        return exact_rate(self.output_fps or self.fps)

    @property
    def delivered_size(self) -> tuple[int, int]:
        return sides_of(self.output_size or self.size)

    @property
    def cut_out_references(self) -> range:
        """The indices of the reference images that lose their background."""
        count = len(self.reference_images)
        return range({"all": 0, "all-but-first": 1}.get(str(self.remove_background), count), count)

    @property
    def window_starts(self) -> range:
        """The first frame of each window."""
        if self.frames <= self.window:
            return range(1)
        return range(0, self.frames - self.overlap, self.window - self.overlap)

    @property
    def steps_run(self) -> int:
        """How many of the steps run. Restyling a video runs only the last ones, by its strength."""
        return self.steps if self.strength is None else max(self.steps_in(self.strength), 1)

    @property
    def first_step(self) -> int:
        """The first step that runs, counted from 0."""
        return self.steps - self.steps_run

    def steps_in(self, share: float) -> int:
        """How many whole steps that share of the schedule is."""
        return int(round(share * self.steps, 6))  # in floating point, 0.29 * 100 is just below 29


def layered(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """Merges two layers of options, of which `upper` wins.

    A layer that sets `guidance` alone means it for both experts, so it also clears a `guidance_low` beneath it.
    """
    merged = beneath(lower, upper)
    if "guidance" in upper:
        merged.pop("guidance_low", None)
    return merged | upper


def beneath(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """The options of `lower`, without those that `upper` replaces under another key."""
    replaced: set[str] = set()
    if any(upper.get(key) is not None for key in LENGTHS):
        replaced.update(LENGTHS)
    if lower.get("model") and upper.get("model") not in (None, lower["model"]):
        replaced.add("model_low")  # it is the other half of the model beneath
    return {key: value for key, value in lower.items() if key not in replaced}


def paths_in(with_changed: Callable[[ChangePath], object]) -> set[str]:
    """The paths that one of a job's methods `with_paths`, `with_media` or `with_weights` would change."""
    paths: set[str] = set()

    def collect(path: str) -> str:
        paths.add(path)
        return path

    with_changed(collect)
    return paths
