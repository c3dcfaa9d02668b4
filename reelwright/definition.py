"""What a model's JSON file in `defaults/models` says."""

from typing import Literal

from pydantic import Field

from models.wan.config import TransformerConfig
from reelwright.documents import blaming, read_document
from reelwright.folders import DEFAULTS
from reelwright.job import Job
from reelwright.schema import Schema
from shared.weights.hub import Source

Conditioning = Literal["text", "image", "first_frame", "vace"]

_INPUTS = {
    "text": ("video",),
    "image": ("image", "end_image", "video", "continue_from"),
    "first_frame": ("image", "video", "continue_from"),
    "vace": ("image", "end_image", "video", "continue_from", "control_video", "control_mask", "reference_images"),
}


class Definition(Schema):
    """A hub model states `transformer` and `sources`; a bundled one states `folder`."""

    name: str
    defaults: Job
    conditioning: Conditioning = "text"
    fps: int = Field(gt=0)
    size_multiple: int = Field(default=16, gt=0)
    frame_multiple: int = Field(default=4, gt=0)  # a clip has a multiple of this many frames, plus one
    transformer: TransformerConfig | None = None
    sources: dict[str, Source] = Field(default_factory=dict)  # by component
    folder: str | None = None  # within `defaults`
    notice: str | None = None  # shown with every job, and recorded in its video
    vocabulary: tuple[str, ...] | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The job keys of the media that the model takes."""
        return _INPUTS[self.conditioning]


def read_definitions() -> dict[str, Definition]:
    definitions = {}
    for path in sorted((DEFAULTS / "models").glob("*.json")):
        with blaming(path):
            definitions[path.stem] = Definition.parse(read_document(path))
    return definitions
