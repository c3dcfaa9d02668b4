"""WanGP's Wan models: our id for each, and the default settings that WanGP's files omit."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """One of WanGP's model types, such as t2v."""

    model: str  # our id for it
    start_letters: str  # the letters of `image_prompt_type` that it accepts
    lora_folder: str  # within WanGP's loras/
    weights: tuple[str, ...]  # how the names of WanGP's files for it begin, one for each expert
    defaults: dict[str, Any] = field(default_factory=dict)  # settings that its finetunes inherit
    stock_defaults: dict[str, Any] = field(default_factory=dict)  # settings of the stock model alone
    module: str = ""  # how the names of VACE's extra weights begin
    fps: int = 16
    multiple: int = 16  # a video's width and height are multiples of this
    is_svi: bool = False  # it has the conditioning of SVI 2 Pro
    loras: tuple[str, ...] = ()  # the stock model's own, one for each expert

    @property
    def experts(self) -> int:
        return len(self.weights)

    @property
    def is_vace(self) -> bool:
        return "vace" in self.model

    @property
    def is_driven(self) -> bool:
        """Whether it takes a driving video."""
        return "animate2" in self.model

    @property
    def conditioning(self) -> tuple[bool, ...]:
        """What tells apart the model types that may have the same weights."""
        return self.is_vace, self.is_svi, self.is_driven

    @property
    def multipliers(self) -> list[str]:
        """Those of `loras`, which give each to its expert."""
        return ["1;0", "0;1"] if self.loras else []

    @property
    def starts_from_images(self) -> bool:
        return "S" in self.start_letters


_I2V = {"image_prompt_type": "S", "sliding_window_overlap": 1}
_I2V_SHIFTED = _I2V | {"flow_shift": 7}
_720P = {"resolution": "1280x720"}
_TWO_PHASES = {"guidance_phases": 2}
_T2V_14B = ("wan2.1_text2video_14B",)
_T2V_1_3B = ("wan2.1_text2video_1.3B",)
_I2V_A14B = ("wan2.2_image2video_14B_high", "wan2.2_image2video_14B_low")
_I2V_A14B_STEPS = _TWO_PHASES | {
    "switch_threshold": 900,
    "guidance_scale": 3.5,
    "guidance2_scale": 3.5,
    "flow_shift": 5,
}
_VACE_A14B_STEPS = _TWO_PHASES | {"switch_threshold": 875, "guidance_scale": 1, "guidance2_scale": 1, "flow_shift": 2}
_ANIMATE = _I2V | {"video_prompt_type": "UV", "sliding_window_size": 81}
_ANIMATE_STOCK = {"video_length": 65, "force_fps": "control"}

ARCHITECTURES = {
    "t2v": Architecture("wan2.1-t2v-14b", "TVL", "wan", _T2V_14B),
    "t2v_1.3B": Architecture("wan2.1-t2v-1.3b", "", "wan_1.3B", _T2V_1_3B),
    "i2v": Architecture("wan2.1-i2v-14b-480p", "SEVL", "wan_i2v", ("wan2.1_image2video_480p_14B",), _I2V_SHIFTED),
    "i2v_720p": Architecture(
        "wan2.1-i2v-14b-720p", "SEVL", "wan_i2v", ("wan2.1_image2video_720p_14B",), _I2V_SHIFTED, _720P
    ),
    "flf2v_720p": Architecture("wan2.1-flf2v-14b", "SEVL", "wan_i2v", ("wan2.1_FLF2V_720p_14B",), _I2V, _720P),
    "t2v_2_2": Architecture(
        "wan2.2-t2v-a14b",
        "TVL",
        "wan",
        ("wan2.2_text2video_14B_high", "wan2.2_text2video_14B_low"),
        {},
        _TWO_PHASES | {"switch_threshold": 875, "guidance_scale": 4, "guidance2_scale": 3, "flow_shift": 12},
    ),
    "i2v_2_2": Architecture(
        "wan2.2-i2v-a14b",
        "SEVL",
        "wan",
        _I2V_A14B,
        _I2V_SHIFTED,
        _I2V_A14B_STEPS | {"denoising_strength": 0.9},
    ),
    "i2v_2_2_svi2pro": Architecture(
        "wan2.2-i2v-a14b",
        "SEVL",
        "wan",
        _I2V_A14B,
        _I2V_SHIFTED | {"sliding_window_size": 81, "sliding_window_overlap": 5},
        _I2V_A14B_STEPS,
        is_svi=True,
        loras=tuple(f"SVI_Wan2.2-I2V-A14B_{expert}_noise_lora_v2.0_pro.safetensors" for expert in ("high", "low")),
    ),
    "ti2v_2_2": Architecture(
        "wan2.2-ti2v-5b",
        "TSVL",
        "wan_5B",
        ("wan2.2_text2video_5B",),
        {"sliding_window_size": 121, "sliding_window_overlap": 1},
        _720P | {"video_length": 121, "num_inference_steps": 50},
        fps=24,
        multiple=32,
    ),
    "vace_1.3B": Architecture("wan2.1-vace-1.3b", "TVL", "wan_1.3B", _T2V_1_3B, module="wan2.1_Vace_1_3B_module"),
    "vace_14B": Architecture("wan2.1-vace-14b", "TVL", "wan", _T2V_14B, module="wan2.1_Vace_14B_module"),
    "vace_fun_14B_2_2": Architecture(
        "wan2.2-fun-vace-a14b",
        "TVL",
        "wan",
        ("Wan2_2_Fun_VACE_A14B_HIGH", "Wan2_2_Fun_VACE_A14B_LOW"),
        {},
        _VACE_A14B_STEPS,
    ),
    "fun_inp": Architecture("wan2.1-fun-inp-14b", "SEVL", "wan_i2v", ("wan2.1_Fun_InP_14B",), _I2V),
    "fun_inp_1.3B": Architecture("wan2.1-fun-inp-1.3b", "SEVL", "wan_1.3B", ("wan2.1_Fun_InP_1.3B",), _I2V),
    "animate2": Architecture(
        "wan2.2-animate2-14b",
        "S",
        "wan_i2v",
        ("wan2.2_animate2_14B",),
        _ANIMATE,
        _ANIMATE_STOCK | {"num_inference_steps": 40, "sample_solver": "dpm++", "guidance_scale": 3},
        fps=24,
    ),
    "animate2_distilled": Architecture(
        "wan2.2-animate2-14b-distilled",
        "S",
        "wan_i2v",
        ("wan2.2_animate2_14B_distilled",),
        _ANIMATE,
        _ANIMATE_STOCK | {"num_inference_steps": 10, "sample_solver": "euler", "guidance_scale": 1},
        fps=24,
    ),
}

# The folders within WanGP's profiles/ that serve our models, and the model types that each serves.
PROFILE_FOLDERS = {
    "wan": ("t2v", "vace_14B"),
    "wan_1.3b": ("t2v_1.3B", "vace_1.3B", "fun_inp_1.3B"),
    "wan_i2v": ("i2v", "i2v_720p", "flf2v_720p", "fun_inp", "animate2"),
    "wan_2_2": ("t2v_2_2", "i2v_2_2", "vace_fun_14B_2_2"),
    "wan_2_2_5b": ("ti2v_2_2",),
}
_PRECISIONS = (
    *("_mbf16", "_quanto_mbf16_int8", "_quanto_mfp16_int8", "_mfp16", ""),
    *("_bf16", "_quanto_int8", "_quanto_fp16_int8", "_int8_convrot"),
)


def architecture_named(name: str) -> str:
    """The key of `ARCHITECTURES` that a name means in any case, or "" if there is none."""
    return next((id for id in ARCHITECTURES if id.lower() == name.strip().lower()), "")


def stock_files(stem: str) -> list[str]:
    """The names that WanGP gives to one stock model's file, in each precision."""
    return [f"{stem}{precision}.safetensors" for precision in _PRECISIONS]


def _distilled(architecture: str, steps: int, shift: int) -> tuple[str, dict[str, Any]]:
    """An entry of `VARIANTS` for a few-step finetune, which runs without guidance."""
    return architecture, {"num_inference_steps": steps, "flow_shift": shift, "guidance_scale": 1, "guidance2_scale": 1}


# WanGP's own finetunes, by id: the architecture and the defaults.
VARIANTS = {
    "t2v_sf": _distilled("t2v", 4, 3),
    "t2v_fusionix": _distilled("t2v", 8, 5),
    "t2v_nexus_1.3B": _distilled("t2v_1.3B", 6, 5),
    "t2v_1.3B_nvfp4": _distilled("t2v_1.3B", 4, 1),
    "i2v_nvfp4": _distilled("i2v", 4, 1),
    "i2v_fusionix": ("i2v", {}),
    "ti2v_2_2_fastwan": _distilled("ti2v_2_2", 3, 3),
    "i2v_2_2_Enhanced_Lightning_v2": _distilled("i2v_2_2", 4, 5),
    "i2v_2_2_Enhanced_Lightning_v2_svi2pro": _distilled("i2v_2_2_svi2pro", 8, 5),
    "moviigen": ("t2v", _720P),
    "vace_14B_sf": _distilled("vace_14B", 4, 3),
    "vace_14B_fusionix": _distilled("vace_14B", 10, 2),
    "vace_14B_cocktail": _distilled("vace_14B", 10, 2),
    "vace_fun_14B_cocktail_2_2": _distilled("vace_fun_14B_2_2", 10, 2),
}
# The finetunes of WanGP for which we bundle an equivalent model.
COUNTERPARTS = {"ti2v_2_2_fastwan": "wan2.2-fastwan-5b"}

# Old settings have no `model_type`, so the model is recognised by a part of its weights' file name.
BY_FILE_NAME = {
    "text2video_14B": "t2v",
    "text2video_1.3B": "t2v_1.3B",
    "image2video_480p": "i2v",
    "image2video_720p": "i2v_720p",
    "Vace_1.3B": "vace_1.3B",
    "Vace_14B": "vace_14B",
}
