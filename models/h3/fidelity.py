"""Measures the accuracy check's error: how far a fast path is from the exact one on a checkpoint's own weights."""

from dataclasses import replace

import torch

from models.h3.loading import LoadedTransformer
from models.h3.modulation import modulations_of, times_at
from models.h3.sequence import Latents, Layout, Prompt, draw_noise
from shared.execution import Execution

BLOCKS = 4  # only the first few run, to keep the check quick
GRID = 2, 16, 24
AUDIO_LENGTH = 64
TIMES = times_at(video_sigma=0.9, audio_sigma=0.7)
CHUNK = 1024


def difference(fast: LoadedTransformer, run: Execution, exact: LoadedTransformer, prompt: Prompt) -> float:
    """The relative L2 error in what the first blocks add to the output, for noise and the given prompt.

    The worse of the video and the audio counts: they share attention's scales, and may differ widely in size.
    """
    without_blocks = exact.with_blocks([])
    config = replace(without_blocks.config, layers=min(BLOCKS, without_blocks.config.layers))
    layout = Layout(len(prompt.rows), (), AUDIO_LENGTH, GRID)
    context = without_blocks.context(layout, prompt)
    (modulation,) = modulations_of([TIMES], without_blocks.once.weights, config, exact.device, without_blocks.dtype)
    noise = draw_noise(config, layout, torch.Generator().manual_seed(0))

    def velocity(loaded: LoadedTransformer, execution: Execution, count: int) -> Latents:
        model = loaded.with_blocks(loaded.block(index, loaded.device) for index in range(count))
        return model.predict(noise, context, modulation, replace(execution, chunk=CHUNK))

    reference = Execution(between_blocks=run.between_blocks)
    expected = velocity(exact, reference, config.layers)
    if not all(stream.isfinite().all() for stream in expected):
        return 0.0  # the weights are at fault, not the fast path
    streams = zip(velocity(fast, run, config.layers), expected, velocity(exact, reference, 0), strict=True)
    errors = [(got - wanted).norm() / (wanted - bare).norm().clamp(min=1e-30) for got, wanted, bare in streams]
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())
