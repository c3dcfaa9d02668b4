"""Wan 2.1 and 2.2 as a model family. The application reaches all other files of `models/wan` through this one."""

from dataclasses import dataclass
from pathlib import Path

from models.family import LoraInfo, Traits
from models.wan.checks import check_part
from models.wan.config import TransformerConfig
from models.wan.lora import inspect_lora

# For each kind of conditioning, the job keys of the images and videos that it takes.
_INPUTS = {
    "text": ("video",),
    "image": ("image", "end_image", "video", "continue_from"),
    "first_frame": ("image", "video", "continue_from"),
    "vace": ("image", "end_image", "video", "continue_from", "control_video", "control_mask", "reference_images"),
}


@dataclass(frozen=True)
class WanSpec:
    """One Wan model. See `models.family.Spec`."""

    config: TransformerConfig
    conditioning: str

    @property
    def traits(self) -> Traits:
        config = self.config
        return Traits(
            inputs=_INPUTS[self.conditioning],
            needs_first_frame=self.conditioning == "image",
            needs_last_frame=bool(config.image_positions),
            can_continue=self.conditioning != "text",
            has_control=self.conditioning == "vace",
            layers=config.layers,
            heads=config.heads,
            head_width=config.dim // config.heads,
            trained_attention="vsa" if config.gated else None,
            vsa_density=config.vsa_density,
        )

    def check_part(self, part: str, path: Path) -> None:
        check_part(part, path, self.config)

    def inspect_lora(self, path: Path) -> LoraInfo:
        return inspect_lora(path, self.config)


class Wan:
    """The Wan family. See `models.family.Family`."""

    parts: tuple[str, ...] = ("transformer", "text_encoder", "tokenizer", "vae", "transformer_low", "image_encoder")

    def inputs(self, conditioning: str) -> tuple[str, ...]:
        return _INPUTS[conditioning]

    def spec(self, config: TransformerConfig, conditioning: str) -> WanSpec:
        return WanSpec(config, conditioning)
