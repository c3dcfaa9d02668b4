"""How far a fast path strays from the exact one on a checkpoint's own weights."""

import torch
from torch import Tensor

from models.wan.footprint import GUARD_LATENT
from models.wan.loading import LoadedTransformer
from shared.execution import Execution

BLOCKS = 4
TIMESTEP = 900.0


def difference(fast: LoadedTransformer, run: Execution, exact: LoadedTransformer, text: Tensor) -> float:
    """The relative L2 error in what the first blocks add to the output, for noise and the given text rows."""

    def velocity(loaded: LoadedTransformer, execution: Execution, count: int) -> Tensor:
        device = loaded.store.link.device
        model = loaded.with_blocks(loaded.block(index, device) for index in range(min(count, len(loaded.sources))))
        noise = torch.randn(1, model.config.in_channels, *GUARD_LATENT, generator=torch.Generator().manual_seed(0))
        time = model.embed_time(torch.tensor([[TIMESTEP]]))
        return model.predict(noise, time, model.embed_text(text[None]), execution)

    reference = Execution(between_blocks=run.between_blocks)
    expected, without_blocks = velocity(exact, reference, BLOCKS), velocity(exact, reference, 0)
    error = (velocity(fast, run, BLOCKS) - expected).norm() / (expected - without_blocks).norm().clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf)) if expected.isfinite().all() else 0.0
