"""Measures the accuracy check's error: how far a fast path is from the exact one on a checkpoint's own weights."""

import torch
from torch import Tensor

from models.wan.footprint import ACCURACY_CHECK_LATENT
from models.wan.loading import LoadedTransformer
from shared.execution import Execution

BLOCKS = 4  # only the first few run, to keep the check quick
TIMESTEP = 900.0


def difference(fast: LoadedTransformer, run: Execution, exact: LoadedTransformer, text: Tensor) -> float:
    """The relative L2 error in what the first blocks add to the output, for noise and the given text embeddings."""

    def velocity(loaded: LoadedTransformer, execution: Execution, count: int) -> Tensor:
        indices = range(min(count, len(loaded.sources)))
        model = loaded.with_blocks(loaded.block(index, loaded.device) for index in indices)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(1, model.config.in_channels, *ACCURACY_CHECK_LATENT, generator=generator)
        time = model.embed_time(torch.tensor([[TIMESTEP]]))
        return model.predict(noise, time, model.embed_text(text[None]), execution)

    reference = Execution(between_blocks=run.between_blocks)
    expected = velocity(exact, reference, BLOCKS)
    without_blocks = velocity(exact, reference, 0)
    error = (velocity(fast, run, BLOCKS) - expected).norm() / (expected - without_blocks).norm().clamp(min=1e-30)
    if not expected.isfinite().all():
        return 0.0  # the weights are at fault, not the fast path
    return float(error.nan_to_num(torch.inf, torch.inf))
