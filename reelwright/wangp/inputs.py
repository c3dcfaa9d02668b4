"""Imports a task's images, videos and sound track, and works out the video's size from them.

WanGP switches them on with letters. In `image_prompt_type`:
    S   a start image                E   an end image
    V   a video to continue          L   the last video, to continue
In `video_prompt_type`:
    V   a guide video                G   restyle the guide video
    A   a mask, ignored with U       N   invert the mask
    I   references, or anchors       K   the first reference is the background
    F   the references are frames
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelwright.job.options import Job
from reelwright.job.values import NONE, SOURCE
from reelwright.resolve.media import examine
from reelwright.wangp.architectures import Architecture
from reelwright.wangp.control import background_keys, extraction_keys, mask_keys
from reelwright.wangp.options import WangpOptions
from reelwright.wangp.report import ImportReport
from reelwright.wangp.shortened import shortened
from shared.errors import UserError

# By job key: WanGP's key, and what an error calls the input.
_SOURCES = {
    "image": ("image_start", "A start image"),
    "end_image": ("image_end", "An end image"),
    "continue_from": ("video_source", "A video to continue"),
    "video": ("video_guide", "A video to restyle"),
    "control_video": ("video_guide", "A control video"),
    "driving_video": ("video_guide", "A driving video"),
    "control_mask": ("video_mask", "A mask"),
    "reference_images": ("image_refs", "A reference image"),
    "audio": ("audio_source", "A sound track"),
}


@dataclass
class Inputs:
    """Collects one task's images and videos. The user's own take priority: exported settings name no files."""

    options: WangpOptions
    attachment: Callable[[str], Path]
    given: Job  # the options that the user gave along with the file
    report: ImportReport
    files: dict[str, list[str]] = field(default_factory=dict)  # by job key
    keys: dict[str, Any] = field(default_factory=dict)  # the job's other keys that go with them
    _shape_files: list[str] = field(default_factory=list)  # inputs that can set the aspect ratio; the first wins

    def read(self, architecture: Architecture) -> None:
        """Fills `files` and `keys` with what the task's letters ask for."""
        letters = self.options.video_prompt_type
        if architecture.is_driven:
            self._read_sound()
            self._read_driving(letters)
            return
        self._read_start(architecture)
        self._read_sound()
        if architecture.is_svi and "I" in letters:
            self._read_anchor()
            letters = letters.replace("I", "")
        if "G" in letters and "V" in letters:
            self._read_restyling(letters)
        elif architecture.is_vace:
            self._read_control(letters)
        elif set(letters) & set("VI"):
            self.report.unsupported("video_prompt_type", f'"{letters}" is left out: it needs a VACE model.')

    def guide_rate(self, usual: int) -> int | None:
        """The frames a second of the control video or the driving video, rounded. A still has the `usual` rate."""
        for key in ("driving_video", "control_video"):
            if key in self.files:
                return max(round(examine(key, self.files[key][-1], usual).rate), 1)
        return None

    def shorten_source(self, fps: int) -> None:
        """Ends the video to continue where `keep_frames_video_source` says, counted in frames at `fps`."""
        keep = self.options.keep_frames_video_source
        if not (keep and "continue_from" in self.files):
            return
        self.report.applied("keep_frames_video_source")
        if copy := shortened(self.files["continue_from"][-1], keep, fps):
            self.files["continue_from"] = [str(copy)]

    def size(self, multiple: int, start_image: str | None) -> str:
        """The job's size, by WanGP's default rule: the resolution sets the area, an input the aspect ratio."""
        width, height = (max(int(side) // multiple, 1) * multiple for side in self.options.resolution.split("x"))
        why = f"sides are multiples of {multiple}"
        if "continue_from" in self.files:
            start_image = None  # it is only SVI's anchor
        if shape_file := start_image or next(iter(self._shape_files), None):
            from shared.media.inputs import media_size  # slow to import

            sides = media_size(shape_file)
            scale = math.sqrt(width * height / math.prod(sides))
            width, height = (max(round(side * scale / multiple), 1) * multiple for side in sides)
            why = f'the same area in the shape of "{Path(shape_file).name}"'
        self.report.applied("resolution")
        size = f"{width}x{height}"
        if size != self.options.resolution and not self.given.size:
            self.report.changed("resolution", f"{self.options.resolution} became {size}, as in WanGP: {why}.")
        return size

    def _read_start(self, architecture: Architecture) -> None:
        """Reads the start image or the video to continue, and the end image."""
        asked = set(self.options.image_prompt_type)
        letters = asked & set(architecture.start_letters)
        if dropped := "".join(sorted((asked & set("SEVL")) - letters)):
            self.report.unsupported("image_prompt_type", f'"{dropped}" is left out, as in WanGP: the model lacks it.')
        if letters & {"V", "L"}:
            self._shape_files += self._take("continue_from")
            if not self.options.image_mode:
                self.keys["keep_source"] = True
        elif "S" in letters or self.given.image:
            self._take("image")
        if "E" in letters and architecture.is_svi:
            self.report.unsupported("image_end", "SVI was not trained to end on an image, so the video runs freely.")
        elif "E" in letters and letters & set("SVL"):
            end_images = self._take("end_image")
            if len(end_images) > 1:
                self.report.changed("image_end", "there is one end image, for the last window: the last of the list.")

    def _read_anchor(self) -> None:
        """Reads SVI's anchor. A job has one, which is its start image if it has that."""
        if "image" in self.files:
            self.report.unsupported("image_refs", "the start image is the anchor of every window.")
        elif len(anchors := self._take("image", ("image_refs", "An anchor image"))) > 1:
            self.files["image"] = anchors[:1]
            self.report.changed("image_refs", "the first image is the anchor of every window.")

    def _read_sound(self) -> None:
        """Reads the sound track: a file, or the guide video's own."""
        method = self.options.postprocess_audio
        if self.given.audio or self.options.image_mode:
            return
        if method == "custom":
            self._take("audio")
            self.report.applied("postprocess_audio")
        elif method == "control":
            self.keys["audio"] = SOURCE
            self.report.applied("postprocess_audio")
        elif method:
            self.report.unsupported("postprocess_audio", f'"{method[:40]}" is left out: no sound is generated.')
        elif self.options.audio_source:
            self.report.unsupported("audio_source", 'it is left out, because postprocess_audio is not "custom".')

    def _read_restyling(self, letters: str) -> None:
        """Reads the video to restyle, and the strength."""
        self._shape_files += self._take("video")
        steps = self.options.num_inference_steps
        # WanGP rounds the number of skipped steps down, whereas we round down the number of steps that run.
        skipped = int(steps * (1 - self.options.denoising_strength))
        self.keys["strength"] = (steps - skipped) / steps
        self.report.applied("denoising_strength")
        if "A" in letters:
            self.report.unsupported("video_mask", "the whole frame is restyled, and the mask's settings are left out.")

    def _read_control(self, letters: str) -> None:
        """Reads VACE's inputs: the control video, its mask and the reference images."""
        if "V" in letters:
            self._shape_files += self._take("control_video")
            has_mask = "A" in letters and "U" not in letters
            self.keys |= extraction_keys(letters, has_mask, self.given, self.report)
            if has_mask:
                self._take("control_mask")
                self.keys |= mask_keys(self.options, self.given, self.report)
        if "I" in letters:
            references = self._take("reference_images")
            if "K" in letters or "F" in letters:
                self._shape_files += references[:1]
            if "F" in letters:
                self.report.changed("image_refs", "they are references, not frames of the video.")
            self.keys |= background_keys(self.options, len(references), self.report)
        self.keys["control_scale"] = self.options.control_net_weight
        self.report.applied("control_net_weight")

    def _read_driving(self, letters: str) -> None:
        """Reads Animate 2's inputs: the character, the driving video and its prompt."""
        if set(self.options.image_prompt_type) & set("VL"):
            self.report.errors.append("A task that continues a video is not imported for Animate 2. Start a new one.")
        self._take("image")
        self._take("driving_video")
        if left_out := "".join(letter for letter in letters if letter not in "UV"):
            self.report.unsupported("video_prompt_type", f'"{left_out}" is left out: the video drives as it is.')
        if prompt := self.options.alt_prompt.strip():
            self.keys["driving_prompt"] = prompt
            self.report.applied("alt_prompt")
        if "audio" not in self.files:
            self.keys.setdefault("audio", NONE)  # the model's own default would keep the driving video's sound

    def _take(self, key: str, source: tuple[str, str] | None = None) -> list[str]:
        """Adds the files for one job key to `files`, and returns them. A missing one is reported as an error.

        `source` takes the place of the key's entry in `_SOURCES`.
        """
        wangp_key, description = source or _SOURCES[key]
        advice = f"Give it with --{key.replace('_', '-')}."
        if given := getattr(self.given, key):
            self.files[key] = [given] if isinstance(given, str) else list(given)
            return self.files[key]
        names = getattr(self.options, wangp_key)
        if not names:
            self.report.errors.append(f"{description} is needed, and the file names none. {advice}")
        for name in names:
            file, _, frames = name.partition("|")
            if frames:
                self.report.unsupported(wangp_key, f'"{frames}" is left out, so the whole file is used.')
            try:
                path = self.attachment(file)
            except UserError as error:
                self.report.errors.append(f"{description} is needed: {error} {advice}")
            else:
                self.files.setdefault(key, []).append(str(path))
                self.report.applied(wangp_key)
        return self.files.get(key, [])
