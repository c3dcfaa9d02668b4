"""The letters that switch images and videos on, and the size that follows from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelwright.job.options import Job
from reelwright.wangp.architectures import Architecture
from reelwright.wangp.options import WangpOptions
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

# By job key: WanGP's key, and the words for it.
_SOURCES = {
    "image": ("image_start", "A start image"),
    "end_image": ("image_end", "An end image"),
    "continue_from": ("video_source", "A video to continue"),
    "video": ("video_guide", "A video to restyle"),
    "control_video": ("video_guide", "A control video"),
    "control_mask": ("video_mask", "A mask"),
    "reference_images": ("image_refs", "A reference image"),
}
_EXTRACTED = {"P": "poses", "O": "poses", "D": "depth", "S": "scribbles", "E": "edges", "L": "flow", "C": "grey frames"}


@dataclass
class Inputs:
    """Collects one task's media. What the user gave beside the file wins, since WanGP's exports name none."""

    options: WangpOptions
    attachment: Callable[[str], Path]
    given: Job
    report: ImportReport
    files: dict[str, list[str]] = field(default_factory=dict)  # by job key
    keys: dict[str, Any] = field(default_factory=dict)  # the job's other keys that go with them
    _shapes: list[str] = field(default_factory=list)  # the files whose shape the video takes, in order of rank

    def read(self, architecture: Architecture) -> None:
        self._read_start(architecture)
        letters = self.options.video_prompt_type
        if "G" in letters and "V" in letters:
            self._read_restyling(letters)
        elif architecture.is_vace:
            self._read_control(letters)
        elif set(letters) & set("VI"):
            self.report.unsupported("video_prompt_type", f'"{letters}" is left out: it needs a VACE model.')

    def size(self, multiple: int, start_image: str | None) -> str:
        """WanGP's default rule: the resolution is an area, and an input gives the shape."""
        width, height = (max(int(side) // multiple, 1) * multiple for side in self.options.resolution.split("x"))
        why = f"sides are multiples of {multiple}"
        if shape := start_image or next(iter(self._shapes), None):
            from shared.media.inputs import media_size  # slow to import

            sides = media_size(shape)
            scale = math.sqrt(width * height / math.prod(sides))
            width, height = (max(round(side * scale / multiple), 1) * multiple for side in sides)
            why = f'the same area in the shape of "{Path(shape).name}"'
        self.report.applied("resolution")
        if (size := f"{width}x{height}") != self.options.resolution and not self.given.size:
            self.report.changed("resolution", f"{self.options.resolution} became {size}, as in WanGP: {why}.")
        return size

    def _read_start(self, architecture: Architecture) -> None:
        letters = set(self.options.image_prompt_type) & set(architecture.letters)
        if dropped := "".join(sorted(set(self.options.image_prompt_type) & set("SEVL") - letters)):
            self.report.unsupported("image_prompt_type", f'"{dropped}" is left out, as in WanGP: the model lacks it.')
        if letters & {"V", "L"}:
            self._shapes += self._take("continue_from")
            self.report.changed("video_source", "the output starts with the overlap, not with the whole source video.")
        elif "S" in letters or self.given.image:
            self._take("image")
        if "E" in letters and letters & set("SVL") and len(self._take("end_image")) > 1:
            self.report.changed("image_end", "there is one end image, for the last window: the last of the list.")

    def _read_restyling(self, letters: str) -> None:
        self._shapes += self._take("video")
        steps = self.options.num_inference_steps
        skipped = int(steps * (1 - self.options.denoising_strength))  # WanGP rounds these down, we those that run
        self.keys["strength"] = (steps - skipped) / steps
        self.report.applied("denoising_strength")
        if "A" in letters:
            self.report.unsupported("video_mask", "the whole frame is restyled, and masking_strength is left out.")

    def _read_control(self, letters: str) -> None:
        if "V" in letters:
            self._shapes += self._take("control_video")
            if (
                kinds := [kind for letter, kind in _EXTRACTED.items() if letter in letters]
            ) and not self.given.control_video:
                self.report.unsupported("video_prompt_type", f"{' and '.join(kinds)} are not extracted from a video.")
                self.report.faults.append(f"Give a video that already shows the {kinds[0]} with --control-video.")
            if "A" in letters and "U" not in letters:
                self._read_mask(letters)
            if odd := "".join(letter for letter in letters if letter in "MXYWZT|"):
                self.report.unsupported(
                    "video_prompt_type", f'"{odd}" is left out: the control video is used as it is.'
                )
        if "I" in letters:
            references = self._take("reference_images")
            self._shapes += references[:1] if set(letters) & set("KF") else []
            if "F" in letters:
                self.report.changed("image_refs", "they are references, not frames of the video.")
            if self.options.remove_background_images_ref and len(references) > ("K" in letters):
                self.report.unsupported("remove_background_images_ref", "references keep their backgrounds.")
        self.keys["control_scale"] = self.options.control_net_weight
        self.report.applied("control_net_weight")

    def _read_mask(self, letters: str) -> None:
        self._take("control_mask")
        if "N" in letters and not self.given.control_mask:
            self.report.unsupported("video_prompt_type", "a mask is not inverted.")
            self.report.faults.append("Give a mask that is white where the video is made anew with --control-mask.")

    def _take(self, key: str) -> list[str]:
        source, words = _SOURCES[key]
        way_out = f"Give it with --{key.replace('_', '-')}."
        if given := getattr(self.given, key):
            self.files[key] = [given] if isinstance(given, str) else list(given)
            return self.files[key]
        if not (names := getattr(self.options, source)):
            self.report.faults.append(f"{words} is needed, and the file names none. {way_out}")
        for name in names:
            file, _, frames = name.partition("|")
            if frames:
                self.report.unsupported(source, f'"{frames}" is left out, so the whole video is used.')
            try:
                path = self.attachment(file)
            except UserError as error:
                self.report.faults.append(f"{words} is needed: {error} {way_out}")
            else:
                self.files.setdefault(key, []).append(str(path))
                self.report.applied(source)
        return self.files.get(key, [])
