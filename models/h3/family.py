"""MiniMax H3 as a model family. The application reaches all other files of `models/h3` through this one."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from models.family import Contents, Files, Licence, Limit, LoraInfo, Match, SparseDefaults, Traits
from models.footprint import RunOptions, WindowSize
from models.h3 import vdn_files
from models.h3.config import PATCH, STRIDE, TransformerConfig
from models.h3.contents import REQUIRED_PARTS, check_part, find_parts, identify_parts, read_contents, variant_for
from models.h3.footprint import H3Footprint
from models.h3.lengths import FPS, FRAME_STEP, TRAINED_FRAMES
from models.h3.lora import inspect_lora
from models.h3.transformer_files import expected_time_path, read_config
from models.h3.veda_files import PART as PREDICTOR
from shared.attention.modes import SPARSE, mode_names
from shared.attention.shield import attention_packages_hidden

if TYPE_CHECKING:
    from models.bench import Bench
    from models.runtime import Runtime

LICENCE = Licence(
    id="minimax-h3",
    warning=(
        "MiniMax H3's licence reportedly grants no rights in the USA, the EU, the UK or South Korea, to the model or "
        "to what it makes, unless MiniMax has agreed. It restricts commercial use elsewhere too."
    ),
    url="https://huggingface.co/MiniMaxAI/MiniMax-H3/blob/main/LICENSE",
)
CONDITIONING = "keyframes"
_INPUTS = "image", "end_image", "continue_from"
_ATTENTION_PARTS = {"veda": (PREDICTOR,), "vdn": vdn_files.PARTS}
# These follow the settings that each method's authors give for H3. A density of 0.16 is sol's threshold of 1.
_SPARSE_DEFAULTS = {
    "sol": SparseDefaults(density=0.16, dense_share=0.2, dense_layers=2),
    "veda": SparseDefaults(density=0.1, dense_share=0.0, dense_layers=0),
    "vdn": SparseDefaults(density=1.0, dense_share=0.0, dense_layers=0, only_steps=vdn_files.STEPS),
}


@dataclass(frozen=True)
class H3Spec:
    """One H3 model. See `models.family.Spec`."""

    config: TransformerConfig

    @property
    def traits(self) -> Traits:
        return Traits(
            inputs=_INPUTS,
            needs_first_frame=False,
            needs_last_frame=False,
            can_continue=True,
            has_control=False,
            may_be_expert=False,
            layers=self.config.layers,
            heads=self.config.heads,
            head_width=self.config.head_width,
            trained_attention=None,
            riflex_from=0,
            makes_sound=True,
            clip_frames=TRAINED_FRAMES,
            limits=_limits(),
            attention_parts=_ATTENTION_PARTS,
            splits_among_ranks=False,
            overflows_fp16=True,
            keeps_short_side=True,
            licence=LICENCE,
        )

    def multiples(self, vae: Path) -> tuple[int, int]:
        return PATCH * STRIDE, FRAME_STEP

    def anchored(self) -> None:
        return None

    def same_task(self, other: Self) -> tuple[bool, ...]:
        return ()

    def can_use_parts_of(self, other: Self) -> bool:
        shared_sizes = "text_dim", "video_channels", "audio_channels"
        return all(getattr(self.config, size) == getattr(other.config, size) for size in shared_sizes)

    def check_definition(self, id: str, parts: Collection[str]) -> None:
        """There is one conditioning, and it needs no part of its own, so nothing can contradict it."""

    def check_part(self, part: str, path: Path) -> None:
        check_part(part, path, self.config)

    def variant(self, part: str) -> str:
        return variant_for(part, self.config)

    def inspect_lora(self, path: Path, transformer: Path | None = None) -> LoraInfo:
        return inspect_lora(path, self.config, expected_time_path(transformer) if transformer else None)

    def sparse_defaults(self, mode: str) -> SparseDefaults:
        usual = _SPARSE_DEFAULTS[mode]
        return replace(usual, dense_layers=min(usual.dense_layers, self.config.layers - 1))

    def footprint(self, files: Files, window: WindowSize, options: RunOptions) -> H3Footprint:
        return H3Footprint.of(self.config, files, window, options)

    def runtime(self, files: Files) -> "Runtime":
        with attention_packages_hidden():
            from models.h3.runtime import H3Runtime

        return H3Runtime(self.config, files)

    def bench(self) -> "Bench":
        with attention_packages_hidden():
            from models.h3.bench import H3Bench

        return H3Bench(self.config)


class H3:
    """The MiniMax H3 family. See `models.family.Family`."""

    parts: tuple[str, ...] = (*REQUIRED_PARTS, PREDICTOR, *vdn_files.PARTS)
    required_parts: tuple[str, ...] = REQUIRED_PARTS
    conditionings: tuple[str, ...] = (CONDITIONING,)
    config_type: type[Any] = TransformerConfig
    default_boundary = 0.0  # there is one transformer

    def identify(self, path: Path) -> Match:
        parts = identify_parts(path)
        return Match(H3Spec(read_config(parts["transformer"])), parts, boundary=None)

    def read_contents(self, path: Path) -> tuple[Contents, ...]:
        return read_contents(path)

    def find_parts(self, folder: Path) -> dict[str, Path]:
        return find_parts(folder)

    def read_config(self, transformer: Path) -> TransformerConfig:
        return read_config(transformer)

    def inputs(self, conditioning: str) -> tuple[str, ...]:
        return _INPUTS

    def spec(self, config: TransformerConfig, conditioning: str) -> H3Spec:
        return H3Spec(config)

    def import_runtime(self) -> None:
        with attention_packages_hidden():
            from models.h3.runtime import import_libraries

        import_libraries()


def _limits() -> tuple[Limit, ...]:
    distilled = "has its guidance distilled in, and runs no negative pass."
    modes = tuple(mode for mode in mode_names() if mode not in SPARSE or mode in _SPARSE_DEFAULTS)
    sparse_modes = ", ".join(f'"{mode}"' for mode in ("auto", *_SPARSE_DEFAULTS))
    return (
        Limit("guidance", (1,), f"{distilled} Use guidance 1."),
        Limit("nag_scale", (1,), f"{distilled} Leave nag_scale out."),
        Limit("cfg_zero_steps", (0,), f"{distilled} Leave cfg_zero_steps out."),
        Limit("sampler", ("euler", "dpm++", "unipc"), "was not trained for that sampler. Use euler, dpm++ or unipc."),
        Limit("fps", (FPS,), f"makes its sound for {FPS} frames a second. For another rate, set output_fps."),
        Limit("overlap", (1,), "continues a clip from its last frame alone. Leave overlap out."),
        Limit("riflex", (False,), "has no RIFLEx. Leave riflex out."),
        Limit("cache", ("auto", "none"), "has no step cache. For fewer steps, use the preset h3-turbo."),
        Limit("attention", modes, f"cannot run that mode, which is made for Wan. Use one of {sparse_modes}."),
        Limit(
            "reference_images",
            ((),),
            "takes references only as its Ref2VA checkpoint, which Reelwright does not run. Give image or end_image.",
        ),
    )
