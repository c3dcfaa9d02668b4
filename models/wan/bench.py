"""Wan's part of the `bench` command. See `models/bench.py` for each method's contract."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from models.bench import NoisedWindow
from models.family import Files
from models.runtime import MediaEncoders, Sampling, WindowInputs
from models.wan.block import Block, build_block
from models.wan.conditioning import KINDS
from models.wan.conditioning.pixels import source_frames
from models.wan.config import TransformerConfig
from models.wan.rope import rope_table
from models.wan.state import Pass
from models.wan.vae.headers import expected_vae_config
from shared.attention.shield import attention_packages_hidden
from shared.attention.sparse.sparsity import Grid
from shared.weights.conversion import convert_block
from shared.weights.precision import Precision

PROMPT_ROWS = 128  # about as long as Wan's own negative prompt
# The standard deviation of the attention logits.
# At 1, attention over a video's tokens averages to nearly zero, which would hide a faulty kernel.
LOGIT_DEVIATION = 3.0
GATES = [2, 5]  # the rows of the modulation that scale self-attention and the feed-forward layer


@dataclass(frozen=True)
class WanBench:
    """One Wan model. See `models.bench.Bench`."""

    config: TransformerConfig
    conditioning: str

    def block_names(self) -> Sequence[str]:
        return self.config.block_names()

    def random_block(self, precision: Precision, device: torch.device) -> Block:
        torch.manual_seed(0)
        shapes = self.config.block_shapes("blocks.0")
        weights = {name: _random_weight(name, shape, precision.compute, device) for name, shape in shapes.items()}
        weights["self_attn.norm_q.weight"] *= LOGIT_DEVIATION
        weights["modulation"][:, GATES] += 1
        return build_block(convert_block(weights, precision.linears, precision.compute, device), self.config.heads)

    def random_state(self, grid: Grid, dtype: torch.dtype, device: torch.device) -> Pass:
        torch.manual_seed(1)
        dim = self.config.dim
        return Pass(
            x=torch.randn(prod(grid), dim, device=device),
            time=torch.zeros(6, 1, dim, device=device),
            groups=None,
            rope=rope_table(grid, dim // self.config.heads, device),
            text=torch.randn(1, PROMPT_ROWS, dim, device=device, dtype=dtype),
            image=None,
            control=None,
            control_gate=None,
        )

    def streams(self, state: Pass) -> list[Tensor]:
        return [state.x] if state.control is None else [state.x, state.control]

    def copy(self, state: Pass) -> Pass:
        return state._replace(x=state.x.clone(), control=None if state.control is None else state.control.clone())

    def noised_window(
        self, files: Files, inputs: WindowInputs, text: Tensor, sampling: Sampling, encoders: MediaEncoders
    ) -> NoisedWindow:
        # Imported late: it needs diffusers, which would slow the start of every process that only times a block.
        with attention_packages_hidden():
            from models.wan.noised_window import WanNoisedWindow

        conditioning = KINDS[self.conditioning](inputs, encoders, self.config)
        frames = source_frames(inputs)
        clean = None if frames is None else encoders.encode_video(frames)
        vae = expected_vae_config(files["vae"], self.config.out_channels)
        shape = vae.latent_shape(inputs.frames, inputs.height, inputs.width)
        return WanNoisedWindow(shape, text, conditioning, sampling, clean)


def _random_weight(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A random tensor, scaled so that activations stay near 1."""
    values = torch.randn(shape, device=device, dtype=dtype)
    if len(shape) == 2:
        return values.mul_(shape[1] ** -0.5)
    is_gain = name.endswith("weight")
    return 0.1 * values + (1 if is_gain else 0)
