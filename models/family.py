"""What the application asks of a family of models, such as Wan. Nothing here imports torch, so a dry run can use it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

# Where each part of a model is, such as "transformer" or "vae". The keys follow the order of `Family.parts`.
Files = Mapping[str, Path]


@dataclass(frozen=True)
class Traits:
    """The facts about a model that decide which jobs it can run."""

    inputs: tuple[str, ...]  # the job keys of the images and videos that it takes
    needs_first_frame: bool
    needs_last_frame: bool
    can_continue: bool  # it can start from given frames, so a long video can be made window by window
    has_control: bool  # it has a control branch, which runs even when the job gives no control video
    layers: int
    heads: int
    head_width: int
    trained_attention: str | None  # the sparse attention mode that it was trained with, and must run with
    vsa_density: float  # the share of tiles that the attention mode vsa keeps


@dataclass(frozen=True)
class LoraInfo:
    """What a LoRA's header says about using it with one model."""

    notices: tuple[str, ...]
    block_bytes: int  # the most that it adds to one block, at 16 bits


class Spec(Protocol):
    """One model of a family, as far as its definition and its files' headers describe it. It can be pickled."""

    @property
    def traits(self) -> Traits: ...

    def check_part(self, part: str, path: Path) -> None:
        """Raises `UserError` unless the file or folder is whole, and fits the model as that part."""

    def inspect_lora(self, path: Path) -> LoraInfo:
        """Raises `UserError` if the LoRA was made for another model."""


class Family(Protocol):
    """Models that share their code. `models/registry.py` lists the families."""

    parts: tuple[str, ...]  # saved latents are keyed by the files in this order, so it must not change

    def inputs(self, conditioning: str) -> tuple[str, ...]:
        """The job keys of the images and videos that a model with this conditioning takes."""

    def spec(self, config: Any, conditioning: str) -> Spec:
        """The model whose transformer has these dimensions."""
