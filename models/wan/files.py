"""Where one model's components lie on disk."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class WanFiles:
    transformer: Path  # a single file or a Diffusers component folder
    text_encoder: Path
    tokenizer: Path
    vae: Path
