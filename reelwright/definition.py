"""What a model's JSON file in `defaults/models` says."""

from pydantic import Field

from models.wan.config import TransformerConfig
from reelwright.documents import blaming, read_document
from reelwright.folders import DEFAULTS
from reelwright.job import Job
from reelwright.schema import Schema
from shared.weights.hub import Source


class Definition(Schema):
    """A hub model states `transformer` and `sources`; a bundled one states `folder`."""

    name: str
    defaults: Job
    fps: int = Field(gt=0)
    size_multiple: int = Field(default=16, gt=0)
    frame_multiple: int = Field(default=4, gt=0)  # a clip has a multiple of this many frames, plus one
    transformer: TransformerConfig | None = None
    sources: dict[str, Source] = Field(default_factory=dict)  # by component
    folder: str | None = None  # within `defaults`
    notice: str | None = None  # shown with every job, and recorded in its video
    vocabulary: tuple[str, ...] | None = None


def read_definitions() -> dict[str, Definition]:
    definitions = {}
    for path in sorted((DEFAULTS / "models").glob("*.json")):
        with blaming(path):
            definitions[path.stem] = Definition.parse(read_document(path))
    return definitions
