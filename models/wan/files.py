"""Where one model's components lie on disk."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class WanFiles:
    """Each is a single file or a component's folder."""

    transformer: Path  # the high-noise expert, where there are two
    text_encoder: Path
    tokenizer: Path  # always a folder
    vae: Path
    transformer_low: Path | None = None
    image_encoder: Path | None = None  # CLIP
