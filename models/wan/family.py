"""Wan 2.1 and 2.2 as a model family. The application reaches all other files of `models/wan` through this one."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from models.family import Contents, Files, LoraInfo, Match, SparseDefaults, Traits
from models.footprint import RunOptions, WindowSize
from models.svi_names import is_svi
from models.wan.animate import files as animate
from models.wan.animate.footprint import AnimateFootprint
from models.wan.checks import check_definition, check_part, require_conditionings
from models.wan.config import PATCH, TransformerConfig
from models.wan.contents import read_contents, variant_for
from models.wan.folders import REQUIRED_PARTS, find_parts
from models.wan.footprint import WanFootprint
from models.wan.lora import inspect_lora
from models.wan.vae.headers import expected_vae_config
from shared.attention.shield import attention_packages_hidden
from shared.attention.sparse.sparsity import Sparsity
from shared.errors import UserError
from shared.weights.header import read_json

if TYPE_CHECKING:
    from models.bench import Bench
    from models.runtime import Runtime

_RIFLEX_FROM = 181  # frames: a shorter window lies within the period that RIFLEx would stretch

# These follow the settings that each method's authors give for Wan.
_SPARSE_DENSITY = {"sol": 0.2, "sparge": 0.4}
_DENSE_SHARE = {"sol": 0.2, "sparge": 0.2, "radial": 0.25}

# For each kind of conditioning, the job keys of the images and videos that it takes.
_INPUTS = {
    "text": ("video",),
    "image": ("image", "end_image", "video", "continue_from"),
    "first_frame": ("image", "video", "continue_from"),
    "vace": ("image", "end_image", "video", "continue_from", "control_video", "control_mask", "reference_images"),
    **dict.fromkeys(animate.CONDITIONINGS, ("image", "driving_video")),
}
_SVI = "svi"  # a job's choice for a model whose own conditioning is "image"


@dataclass(frozen=True)
class WanSpec:
    """One Wan model. See `models.family.Spec`."""

    config: TransformerConfig
    conditioning: str

    @property
    def _is_animate(self) -> bool:
        return self.conditioning in animate.CONDITIONINGS

    @property
    def traits(self) -> Traits:
        config = self.config
        own_conditioning = "image" if self.conditioning == _SVI else self.conditioning
        return Traits(
            inputs=_INPUTS[own_conditioning],
            needs_first_frame=own_conditioning == "image" or self._is_animate,
            needs_last_frame=bool(config.image_positions),
            can_continue=self.conditioning != "text",
            has_control=self.conditioning == "vace",
            may_be_expert=not config.image_dim,
            layers=config.layers,
            heads=config.heads,
            head_width=config.dim // config.heads,
            trained_attention=config.trained_sparsity.mode if config.trained_sparsity else None,
            riflex_from=_RIFLEX_FROM,
            splits_among_ranks=not self._is_animate,
        )

    def multiples(self, vae: Path) -> tuple[int, int]:
        vae_config = expected_vae_config(vae, self.config.out_channels)
        return PATCH * vae_config.stride, vae_config.time_stride

    def anchored(self) -> Self | None:
        is_like_a14b = self.conditioning == "image" and not self.config.image_dim
        return replace(self, conditioning=_SVI) if is_like_a14b else None

    def same_task(self, other: Self) -> tuple[bool, ...]:
        same_clip = bool(self.config.image_dim) == bool(other.config.image_dim)
        same_last_frame = bool(self.config.image_positions) == bool(other.config.image_positions)
        return self.conditioning == other.conditioning, same_clip and same_last_frame

    def can_use_parts_of(self, other: Self) -> bool:
        return self.config.text_dim == other.config.text_dim and self.config.out_channels == other.config.out_channels

    def check_definition(self, id: str, parts: Collection[str]) -> None:
        check_definition(id, self.conditioning, parts, self.config)

    def check_part(self, part: str, path: Path) -> None:
        check_part(part, path, self.config)
        if part == "transformer":
            animate.check_kind(path, self.config, self.conditioning)

    def variant(self, part: str) -> str:
        return variant_for(part, self.config, self.conditioning)

    def inspect_lora(self, path: Path, transformer: Path | None = None) -> LoraInfo:
        if self._is_animate:
            animate.check_lora_name(path)
        info = inspect_lora(path, self.config)
        if info.left_out and self.conditioning == _SVI and is_svi(path):
            raise UserError(
                f'lora "{path.name}" does not fit this model whole: {info.left_out}. An SVI LoRA that loads in part '
                "gives noise after the first window. Use the official file, or Kijai's."
            )
        return info

    def sparse_defaults(self, mode: str) -> SparseDefaults:
        if trained := self.config.trained_sparsity:  # such a model runs no other mode, and has no dense warm-up
            return SparseDefaults(trained.density, dense_share=0.0, dense_layers=0)
        density = _SPARSE_DENSITY.get(mode, Sparsity.density)
        return SparseDefaults(density, _DENSE_SHARE[mode], dense_layers=1 if self.config.layers > 1 else 0)

    def footprint(self, files: Files, window: WindowSize, options: RunOptions) -> WanFootprint:
        kind = AnimateFootprint if self._is_animate else WanFootprint
        return kind.of(self.config, files, window, options)

    def runtime(self, files: Files) -> "Runtime":
        with attention_packages_hidden():
            from models.wan.runtime import WanRuntime

        return WanRuntime(self.config, self.conditioning, files)

    def bench(self) -> "Bench":
        with attention_packages_hidden():
            from models.wan.bench import WanBench

        return WanBench(self.config, self.conditioning)


class Wan:
    """The Wan family. See `models.family.Family`."""

    parts: tuple[str, ...] = ("transformer", "text_encoder", "tokenizer", "vae", "transformer_low", "image_encoder")
    required_parts: tuple[str, ...] = REQUIRED_PARTS
    conditionings: tuple[str, ...] = tuple(_INPUTS)
    config_type: type[Any] = TransformerConfig
    default_boundary = 875.0

    def identify(self, path: Path) -> Match:
        parts = find_parts(path) if path.is_dir() else {"transformer": path}
        config = TransformerConfig.from_path(parts["transformer"])
        possible = require_conditionings(path, config)
        if not config.image_dim:
            parts.pop("image_encoder", None)
        index = _model_index(path)
        # Diffusers' `expand_timesteps` marks a model that takes its first frame as a clean latent.
        conditioning = "first_frame" if index.get("expand_timesteps") and "first_frame" in possible else possible[0]
        conditioning = animate.require_known_kind(parts["transformer"], config) or conditioning
        ratio = index.get("boundary_ratio")
        boundary = round(ratio * 1000, 6) if isinstance(ratio, int | float) else None
        return Match(WanSpec(config, conditioning), parts, boundary)

    def read_contents(self, path: Path) -> tuple[Contents, ...]:
        return read_contents(path)

    def find_parts(self, folder: Path) -> dict[str, Path]:
        return find_parts(folder)

    def read_config(self, transformer: Path) -> TransformerConfig:
        return TransformerConfig.from_path(transformer)

    def inputs(self, conditioning: str) -> tuple[str, ...]:
        return _INPUTS[conditioning]

    def spec(self, config: TransformerConfig, conditioning: str) -> WanSpec:
        return WanSpec(config, conditioning)

    def import_runtime(self) -> None:
        with attention_packages_hidden():
            from models.wan.runtime import import_libraries

        import_libraries()


def _model_index(path: Path) -> dict[str, Any]:
    """The contents of a Diffusers folder's model_index.json, or nothing for any other path."""
    file = path / "model_index.json"
    index = read_json(file) if file.is_file() else {}
    if not isinstance(index, dict):
        raise UserError(f'"{file}" is damaged. Download the model again.')
    return index
