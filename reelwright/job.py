"""One video's options. Flags, batch files, presets, the web form and a video's record are all this model."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from reelwright.schema import Schema, one_of
from shared.attention.modes import mode_names

MAX_SIDE = 4096
MAX_PIXELS = 3840 * 2160
MAX_FRAMES = 1025
MAX_STEPS = 1000
MAX_TEXT = 10_000
MAX_SEED = 2**64 - 1

SAMPLERS = ["unipc", "euler"]
PRECISIONS = ["auto", "fp32", "bf16", "fp16", "fp8", "int8"]
QUALITIES = ["exact", "fast"]
FORMATS = ["mp4", "png"]


def _size(text: str) -> str:
    if not (match := re.fullmatch(r"(\d{1,9}) *[xX*\u00d7] *(\d{1,9})", text)):
        raise ValueError(f"{text[:40]!r} is not a width and a height. Write it like 832x480.")
    width, height = map(int, match.groups())
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE and width * height <= MAX_PIXELS):
        raise ValueError(f"{text} is out of range. Keep each side within 1 to {MAX_SIDE}, and {MAX_PIXELS:,} pixels.")
    return f"{width}x{height}"


def _quality(value: str) -> str:
    if value.lower() == "turbo":
        raise ValueError('"turbo" (sparsity and step caching) is not available yet. Use "fast" or "exact".')
    return one_of(value, QUALITIES)


Text = Annotated[str, Field(max_length=MAX_TEXT)]
Name = Annotated[str, Field(min_length=1, max_length=4096)]
Size = Annotated[str, AfterValidator(_size)]
Sampler = Annotated[str, AfterValidator(lambda value: one_of(value, SAMPLERS))]
Attention = Annotated[str, AfterValidator(lambda value: one_of(value, mode_names()))]
Precision = Annotated[str, AfterValidator(lambda value: one_of(value, PRECISIONS))]
Quality = Annotated[str, AfterValidator(_quality)]
Format = Annotated[str, AfterValidator(lambda value: one_of(value, FORMATS))]


class Job(Schema):
    """None leaves an option to the layers beneath: the preset, the saved settings, the model's definition."""

    model: Name | None = Field(default=None, description="A model id, a Diffusers folder or a transformer file.")
    preset: Name | None = Field(default=None, description="A preset's name or file.")
    prompt: Text | None = Field(default=None, description="What the video shows.")
    negative_prompt: Text | None = Field(
        default=None, description="What to avoid. Empty means the model's own default."
    )
    size: Size | None = Field(default=None, description="Width and height, like 832x480.")
    frames: int | None = Field(default=None, ge=1, le=MAX_FRAMES, description="Length in frames.")
    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS, description="Denoising steps.")
    guidance: float | None = Field(
        default=None, ge=0, le=100, description="How hard to follow the prompt. 1 runs one pass."
    )
    shift: float | None = Field(default=None, ge=0.01, le=100, description="Higher spends more steps at high noise.")
    sampler: Sampler | None = Field(default=None, description=f"{', '.join(SAMPLERS)}.")
    seed: int | None = Field(default=None, ge=0, le=MAX_SEED, description="Drawn and recorded if not given.")
    attention: Attention | None = Field(default=None, description=f"{', '.join(mode_names())}.")
    precision: Precision | None = Field(default=None, description=f"{', '.join(PRECISIONS)}.")
    quality: Quality | None = Field(
        default=None, description="What auto may trade for speed: exact nothing, fast 8-bit maths."
    )
    format: Format | None = Field(default=None, description="mp4, or png for a folder of frames.")

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    @property
    def width(self) -> int:
        return int(str(self.size).split("x")[0])

    @property
    def height(self) -> int:
        return int(str(self.size).split("x")[1])


class ResolvedJob(Job):
    """A job with every choice made."""

    model: str
    prompt: str
    negative_prompt: str
    size: str
    frames: int
    steps: int
    guidance: float
    shift: float
    sampler: str
    seed: int
    attention: str
    precision: str
    quality: str
    format: str
