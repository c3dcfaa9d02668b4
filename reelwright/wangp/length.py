"""Imports the number of frames, the frame rate and the sliding windows."""

import math
import re
import reprlib
from typing import Any

from reelwright.wangp.architectures import Architecture
from reelwright.wangp.inputs import Inputs
from reelwright.wangp.options import WangpOptions
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

_RIFLEX_SECONDS = 6
_FEWEST_VACE_FRAMES = 17


def length_keys(
    options: WangpOptions, architecture: Architecture, inputs: Inputs, report: ImportReport
) -> dict[str, Any]:
    """The job keys for the video's length."""
    continues = "continue_from" in inputs.files
    follows_guide = options.force_fps == "control" or (options.force_fps == "auto" and not continues)
    keys: dict[str, Any] = {}
    if re.fullmatch(r"[1-9][0-9]{0,3}", options.force_fps):
        keys["fps"] = int(options.force_fps)
        report.applied("force_fps")
    elif follows_guide and (rate := inputs.guide_rate(architecture.fps)):
        keys["fps"] = rate
        report.applied("force_fps")
    elif options.force_fps:
        report.changed(
            "force_fps", f'"{options.force_fps}" became the model\'s {architecture.fps} fps. Set it with --fps.'
        )
    if options.image_mode:
        report.applied("image_mode")
        return keys | {"frames": 1, "format": "png"}
    frames = _frames(options.video_length, keys.get("fps", architecture.fps), architecture, report)
    keys["frames"] = frames
    if architecture.is_vace or architecture.starts_from_images:
        keys |= _windows(options, architecture, frames, continues, report)
    elif architecture.start_letters and frames > options.sliding_window_size:
        report.unsupported("sliding_window_size", "a text-to-video model makes all its frames in one window.")
    is_long = min(frames, keys.get("window", frames)) > _RIFLEX_SECONDS * architecture.fps + 1
    if options.RIFLEx_setting == 1 or (options.RIFLEx_setting == 0 and is_long):  # 1: on; 0: automatic
        keys["riflex"] = True
        report.applied("RIFLEx_setting")
    return keys


def _frames(length: str, fps: int, architecture: Architecture, report: ImportReport) -> int:
    """The number of frames, from a length such as 81 or "5s". It is always 4n + 1."""
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s?)", length)):
        raise UserError(f'video_length {reprlib.repr(length)} is not a length. Write it like 81 or "5s".')
    number = float(match[1])
    in_seconds = bool(match[2])
    frames = math.ceil((number * fps - 1) / 4 - 0.5) * 4 + 1 if in_seconds else _rounded_down(int(number))
    frames = max(frames, _FEWEST_VACE_FRAMES if architecture.is_vace else 1)
    report.applied("video_length")
    if frames != number and not in_seconds:
        report.changed("video_length", f"{number:g} frames became {frames}, as in WanGP.")
    return frames


def _windows(
    options: WangpOptions, architecture: Architecture, frames: int, continues: bool, report: ImportReport
) -> dict[str, Any]:
    """The job keys for sliding windows."""
    window = _rounded_down(options.sliding_window_size)
    overlap = _overlap(options, architecture, window)
    if continues:
        frames += overlap - 1  # our count includes the frames that are taken from the source video
    keys: dict[str, Any] = {"window": window, "overlap": overlap, "frames": frames}
    has_several_windows = frames > window
    if not (has_several_windows or continues):
        return keys
    keys["colour_match"] = options.sliding_window_color_correction_strength
    report.applied("sliding_window_size", "sliding_window_overlap", "sliding_window_color_correction_strength")
    if overlap != options.sliding_window_overlap:
        report.changed("sliding_window_overlap", f"{options.sliding_window_overlap} became {overlap}.")
    discard = options.sliding_window_discard_last_frames // 4 * 4
    if has_several_windows and discard:
        keys["window"] = max(window - discard, overlap + 4)
        report.changed(
            "sliding_window_discard_last_frames",
            f"a window makes {keys['window']} frames, not {window} less {discard} discarded, so joins stay in place.",
        )
    if options.sliding_window_overlap_noise and architecture.is_vace:
        report.unsupported("sliding_window_overlap_noise", "no noise is added to the overlap.")
    return keys


def _overlap(options: WangpOptions, architecture: Architecture, window: int) -> int:
    """The frames that a window takes from the one before."""
    if architecture.is_svi:  # one motion latent for every four frames, after the anchor's frame
        return max(options.sliding_window_overlap // 4, 1) * 4 + 1
    if architecture.starts_from_images:
        return 1
    return min(_rounded_down(options.sliding_window_overlap), window - 4)


def _rounded_down(frames: int) -> int:
    """Rounded down to 4n + 1."""
    return max(frames - 1, 0) // 4 * 4 + 1
