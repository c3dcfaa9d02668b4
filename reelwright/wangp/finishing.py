"""Imports what WanGP does after sampling: interpolation and upscaling. `inputs.py` reads the sound track."""

import re
from typing import Any

from reelwright.job.values import MAX_PIXELS, MAX_SIDE, sides_of
from reelwright.wangp.options import WangpOptions
from reelwright.wangp.report import ImportReport

# A method and its factor, as in rife2, lanczos1.5 or, in later versions, rife*2.
_METHOD = re.compile(r"([a-z][\w-]*?)\*?(\d{1,2}(?:\.\d{1,4})?)")


def interpolation_keys(options: WangpOptions, fps: int, report: ImportReport) -> dict[str, Any]:
    """The job keys for `temporal_upsampling`, of a video that is sampled at `fps`."""
    key, value = "temporal_upsampling", options.temporal_upsampling
    if not value or options.image_mode:
        return {}
    method, factor = _method_and_factor(value)
    if factor <= 1:
        report.unsupported(key, f'"{value[:40]}" is left out, so no frames are interpolated.')
        return {}
    if method == "rife":
        report.applied(key)
        return {"output_fps": fps * factor, "interpolator": "rife"}
    report.changed(key, f'"{value[:40]}" is not offered, so the default interpolator makes {fps * factor:g} fps.')
    return {"output_fps": fps * factor}


def upscaling_keys(options: WangpOptions, size: str | None, report: ImportReport) -> dict[str, Any]:
    """The job keys for `spatial_upsampling`, of a video that is sampled at `size`. None is a size not yet known."""
    key, value = "spatial_upsampling", options.spatial_upsampling
    if not value:
        return {}
    method, factor = _method_and_factor(value)
    if factor <= 1:
        report.unsupported(key, f'"{value[:40]}" is left out, so the frames stay as they are decoded.')
        return {}
    if size is None:
        report.unsupported(key, f'"{value[:40]}" is left out, as the file states no size. Give --output-size.')
        return {}
    width, height = (round(side * factor / 2) * 2 for side in sides_of(size))  # H.264 needs even sides
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        report.unsupported(key, f"{width}x{height} is past the limit, so the video is not enlarged.")
        return {}
    if method == "lanczos":
        report.applied(key)
    else:
        report.changed(key, f'"{value[:40]}" became Lanczos, to {width}x{height}. --upscaler esrgan is sharper.')
    return {"output_size": f"{width}x{height}", "upscaler": "lanczos"}


def _method_and_factor(value: str) -> tuple[str, float]:
    """A value's method and factor. A value of another form has the factor 1."""
    match = _METHOD.fullmatch(value)
    return (match[1], float(match[2])) if match else (value, 1)
