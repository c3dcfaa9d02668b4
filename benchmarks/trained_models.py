"""Two small trained transformers, each with a real input. Neither is a diffusion model, but their activations have the
outliers that random weights lack.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel, AutoTokenizer

VISION, LANGUAGE = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
PHOTO_SIDE, TOKENS = 644, 768
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PROSE = Path(__file__).parents[1] / "LICENSE.txt"

Attend = Callable[[Tensor, Tensor, Tensor, float, bool], Tensor]  # q, k and v as [1, tokens, heads, width]


@dataclass(frozen=True)
class Trained:
    name: str
    model: nn.Module
    blocks: nn.ModuleList
    inputs: dict[str, Tensor]

    def linears(self) -> list[nn.Linear]:
        return [module for module in self.blocks.modules() if isinstance(module, nn.Linear)]

    def run(self, attend: Attend) -> Tensor:
        """One pass in fp32, in which `attend(q, k, v, scale, causal)` computes attention."""
        AttentionInterface.register("replaced", partial(_replaced, attend))
        out: Tensor = self.model(**self.inputs).last_hidden_state
        return out


def _replaced(
    attend: Attend, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return attend(q, k, v, scaling, bool(module.is_causal)), None


def sample_photo() -> Path:
    """The path of a photo that comes with Gradio."""
    gradio = find_spec("gradio")
    assert gradio and gradio.origin
    return Path(gradio.origin).parent / "media_assets" / "images" / "tower.jpg"


def vision_model(photo: Path) -> Trained:
    square = ImageOps.fit(Image.open(photo).convert("RGB"), (PHOTO_SIDE, PHOTO_SIDE))
    pixels = (np.asarray(square) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    model = _load(VISION)
    inputs = {"pixel_values": torch.from_numpy(pixels).float().permute(2, 0, 1)[None]}
    return Trained(VISION, model, model.encoder.layer, inputs)


def language_model() -> Trained:
    words = " ".join(PROSE.read_text(encoding="utf-8").split())
    tokens = AutoTokenizer.from_pretrained(LANGUAGE)(words, return_tensors="pt").input_ids[:, :TOKENS]
    model = _load(LANGUAGE)
    return Trained(LANGUAGE, model, model.layers, {"input_ids": tokens})


def _load(name: str) -> Any:
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    model.config._attn_implementation = "replaced"
    return model
