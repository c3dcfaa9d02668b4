"""The values that a job's keys take: their limits, their choices, and the types that validate them."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from reelwright.job.images import ImageFile, listed_images
from reelwright.job.paths import MAX_PATH, File, checked_path
from reelwright.job.schema import listed, one_of
from shared.attention.modes import mode_names, refusal

MAX_SIDE = 4096
MAX_PIXELS = 3840 * 2160
MAX_FRAMES = 10_001
MAX_WINDOW = 1025
MAX_LORAS = 32
MAX_MASK_GROWTH = 256
MAX_OUTPUT_FPS = 240
MAX_PRESETS = 16
MAX_REFERENCES = 8
MAX_SHOTS = 100
MAX_REPEAT = 1000
MAX_NAME = 255
MAX_STEPS = 1000
MAX_TEXT = 10_000
MAX_SEED = 2**64 - 1
DRAWN_SEED = -1  # asks for a new seed, even where a layer beneath states one

SAMPLERS = ["unipc", "euler", "euler-full", "dpm++", "lcm", "fastwan", "rcm"]
PRECISIONS = ["auto", "fp32", "bf16", "fp16", "fp8", "int8"]
QUALITIES = ["exact", "fast", "turbo"]
CACHES = ["auto", "none", "teacache", "magcache"]
FORMATS = ["mp4", "png"]
EXPERTS = ["high", "low"]

SOURCE = "source"  # as `seconds` or `audio`: that of an input video
NONE = "none"
AUDIO_NAMES = [SOURCE, NONE]
INTERPOLATORS = ["auto", "rife", "ffmpeg"]
UPSCALERS = ["lanczos", "esrgan"]
METADATA = ["full", "no-paths", "none"]
CONTROLS = [NONE, "pose", "depth", "edges", "grey", "inpaint"]
BACKGROUNDS = [NONE, "all", "all-but-first"]  # which reference images lose theirs


def _size(text: str) -> str:
    """Validates a size, and returns it in the form 832x480."""
    match = re.fullmatch(r"(\d{1,9}) *[xX*\u00d7] *(\d{1,9})", text)
    if not match:
        raise ValueError(f"{text[:40]!r} is not a width and a height. Write it like 832x480.")
    width, height = map(int, match.groups())
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE and width * height <= MAX_PIXELS):
        raise ValueError(f"{text} is out of range. Keep each side within 1 to {MAX_SIDE}, and {MAX_PIXELS:,} pixels.")
    return f"{width}x{height}"


def sides_of(size: str) -> tuple[int, int]:
    """The width and height of a valid size, like 832x480."""
    width, height = size.split("x")
    return int(width), int(height)


def _attention(value: str) -> str:
    if reason := refusal(value.lower()):
        raise ValueError(reason)
    return one_of(value, mode_names())


def _presets(value: Any) -> str | tuple[str, ...]:
    """Validates a preset, or a list of them. A list of one becomes that one."""
    items = listed(value)
    names = tuple(map(checked_path, items)) if isinstance(items, list | tuple) else (items,)
    if len(names) > MAX_PRESETS or not all(isinstance(name, str) and 0 < len(name) <= MAX_PATH for name in names):
        raise ValueError(f"Give a preset's name or file, or a list of up to {MAX_PRESETS}.")
    return names[0] if len(names) == 1 else names


def _numbers(value: Any) -> Any:
    """Turns one number, or text like "9,10", into a list."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


def per_step(value: Any, low: float, high: float, example: str) -> float | tuple[float, ...]:
    """Validates one number, or a list of numbers to spread over the steps."""
    try:
        numbers = tuple(map(float, _numbers(value)))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if not 0 < len(numbers) <= MAX_STEPS or not all(low <= number <= high for number in numbers):
        raise ValueError(f"Give a finite number from {low} to {high}, or a list of up to {MAX_STEPS}, like {example}.")
    return numbers if len(numbers) > 1 else numbers[0]


def _guidance(value: Any) -> float | tuple[float, ...]:
    """Validates a guidance. A list of equal values becomes one number."""
    if isinstance(value, str) and (parts := re.fullmatch(r"\s*(\d{1,3}),(\d{1,3})\s*", value)):
        first, second = parts.groups()
        raise ValueError(f"{value} could be one number or two. Write {first}.{second}, or {first}.0,{second}.0.")
    scales = per_step(value, 0, 100, "3.5 or 3.5,1,1,1")
    return scales[0] if isinstance(scales, tuple) and len(set(scales)) == 1 else scales


def value_at(values: float | tuple[float, ...], step: int, steps: int) -> float:
    """The value at `step` of `steps`, counted from 0. A list is spread evenly over the steps."""
    return values[step * len(values) // steps] if isinstance(values, tuple) else values


def _span(span: tuple[float, float]) -> tuple[float, float]:
    """Validates a range of steps, given as two fractions."""
    if span[0] >= span[1]:
        raise ValueError("It must start before it ends. Write it like 0.1,0.9.")
    return span


def _seconds(value: Any) -> float | str:
    """Validates a length in seconds, or the word "source"."""
    if isinstance(value, str) and value.strip().lower() == SOURCE:
        return SOURCE
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = 0
    if not 0 < seconds <= MAX_FRAMES:
        raise ValueError(f'Give a number above 0 and up to {MAX_FRAMES:,}, like 5 or 2.5, or "{SOURCE}".')
    return seconds


def _control(value: str) -> str:
    return "grey" if value.lower() == "gray" else one_of(value, CONTROLS)


def _name_or_file(names: list[str]) -> AfterValidator:
    """A validator that puts these names in lower case, and leaves any other text as it is."""
    return AfterValidator(lambda value: value.lower() if value.lower() in names else value)


Text = Annotated[str, Field(max_length=MAX_TEXT)]
Name = Annotated[str, Field(min_length=1, max_length=4096)]
Share = Annotated[float, Field(ge=0, le=1)]
Guidance = Annotated[float | tuple[float, ...], BeforeValidator(_guidance)]
Presets = Annotated[str | tuple[str, ...], BeforeValidator(_presets)]
Size = Annotated[str, AfterValidator(_size)]
Sampler = Annotated[str, AfterValidator(lambda value: one_of(value, SAMPLERS))]
Attention = Annotated[str, AfterValidator(_attention)]
Precision = Annotated[str, AfterValidator(lambda value: one_of(value, PRECISIONS))]
Quality = Annotated[str, AfterValidator(lambda value: one_of(value, QUALITIES))]
Cache = Annotated[str, AfterValidator(lambda value: one_of(value, CACHES))]
Format = Annotated[str, AfterValidator(lambda value: one_of(value, FORMATS))]
Expert = Annotated[str, AfterValidator(lambda value: one_of(value, EXPERTS))]
Seconds = Annotated[float | str, BeforeValidator(_seconds)]
Audio = Annotated[File, _name_or_file(AUDIO_NAMES)]
Interpolator = Annotated[File, _name_or_file(INTERPOLATORS)]
Upscaler = Annotated[File, _name_or_file(UPSCALERS)]
Metadata = Annotated[str, AfterValidator(lambda value: one_of(value, METADATA))]
Control = Annotated[str, AfterValidator(_control)]
Backgrounds = Annotated[str, AfterValidator(lambda value: one_of(value, BACKGROUNDS))]
Files = Annotated[tuple[ImageFile, ...], Field(max_length=MAX_REFERENCES), BeforeValidator(listed_images)]
Prompts = Annotated[tuple[Annotated[Text, Field(min_length=1)], ...], Field(max_length=1000), BeforeValidator(listed)]
Layers = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=100), BeforeValidator(_numbers)]
Span = Annotated[tuple[Share, Share], BeforeValidator(_numbers), AfterValidator(_span)]
