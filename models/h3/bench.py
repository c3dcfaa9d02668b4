"""H3's part of the `bench` command. See `models/bench.py` for each method's contract."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from models.family import Files
from models.h3.block import Block, Pass, zero_biases
from models.h3.config import TransformerConfig
from models.h3.keyframes import pixels_of
from models.h3.lengths import audio_latents, first_frames, frames_of, grid_of
from models.h3.modulation import audio_levels, times_at
from models.h3.sequence import GROUP_MODALITIES, Latents, Layout, Prompt, draw_noise
from models.h3.transformer import GATES, H3Transformer
from models.runtime import MediaEncoders, Sampling, WindowInputs
from shared.attention.sparse.sparsity import Grid
from shared.execution import Execution
from shared.weights.conversion import convert_block
from shared.weights.precision import Precision

PROMPT_ROWS = 500  # H3 expects long prompts
# The standard deviation of the attention logits.
# At 1, attention over a video's tokens averages to nearly zero, which would hide a faulty kernel.
LOGIT_DEVIATION = 3.0


@dataclass(frozen=True)
class H3Bench:
    """One H3 model. See `models.bench.Bench`."""

    config: TransformerConfig

    def block_names(self) -> Sequence[str]:
        return self.config.block_names()

    def random_block(self, precision: Precision, device: torch.device) -> Block:
        torch.manual_seed(0)
        shapes = self.config.block_shapes()
        weights = {name: torch.randn(shape, device=device, dtype=precision.compute) for name, shape in shapes.items()}
        for weight in weights.values():  # scaled so that activations stay near 1
            weight *= weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.1
            weight += 0 if weight.ndim == 2 else 1
        weights["attn.norm_q.weight"] *= LOGIT_DEVIATION
        return Block(convert_block(weights | zero_biases(shapes), precision.linears, precision.compute, device))

    def random_state(self, grid: Grid, dtype: torch.dtype, device: torch.device) -> Pass:
        torch.manual_seed(1)
        layout = Layout(PROMPT_ROWS, (), audio_latents(frames_of(grid[0])), grid)
        modulation = 0.1 * torch.randn(6, len(GROUP_MODALITIES), self.config.dim, device=device)
        modulation[GATES] += 1
        groups = layout.groups(is_picture=torch.zeros(PROMPT_ROWS, dtype=torch.bool))
        x = torch.randn(len(layout), self.config.dim, device=device)
        return Pass(x, groups.to(device), layout.rope().to(device), modulation)

    def streams(self, state: Pass) -> list[Tensor]:
        return [state.x]

    def copy(self, state: Pass) -> Pass:
        return state._replace(x=state.x.clone())

    def noised_window(
        self, files: Files, inputs: WindowInputs, text: Tensor, sampling: Sampling, encoders: MediaEncoders
    ) -> "NoisedClip":
        """The clip has no keyframes, and its sound is noise. Each latent frame is encoded from one still."""
        prompt = Prompt.unpacked(text)
        grid = grid_of(inputs.frames, inputs.height, inputs.width)
        layout = Layout(len(prompt.rows), (), audio_latents(inputs.frames), grid)
        if inputs.source_video is None:
            return NoisedClip(layout, prompt, sampling, None)
        stills = (Image.fromarray(inputs.source_video[frame]) for frame in first_frames(grid[0]))
        clean = torch.cat([encoders.encode_video([pixels_of(still)]) for still in stills], 1)
        return NoisedClip(layout, prompt, sampling, clean)


@dataclass(frozen=True)
class NoisedClip:
    """See `models.bench.NoisedWindow`."""

    layout: Layout
    prompt: Prompt
    sampling: Sampling
    clean: Tensor | None  # the video's latents

    def predict(self, model: H3Transformer, steps: Sequence[int], execution: Execution) -> None:
        config, layout = model.config, self.layout
        generator = torch.Generator().manual_seed(self.sampling.seed)
        video, audio = draw_noise(config, layout, generator)
        clean = video if self.clean is None else self.clean.float()

        context = model.context(layout, self.prompt)
        sigmas, audio_sigmas = self.sampling.levels.sigmas, audio_levels(self.sampling.levels).sigmas
        states = [model.embed(Latents(clean.lerp(video, sigmas[step]), audio), context, execution) for step in steps]
        modulations = model.once.modulations([times_at(sigmas[step], audio_sigmas[step]) for step in steps])
        model.run_blocks(states, modulations, execution)
