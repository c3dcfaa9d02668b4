"""Each sparse method at 1280x720x81, block choice included, against our dense kernel: python -m benchmarks.sparse

The inputs are random, so the densities are the ones asked for and say nothing of a real video's. `sla` is
timed without its projection; `benchmarks.trained_sparsity` times the whole of it.
"""

from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import report, seconds
from shared.attention.modes import REFUSED, SPARSE
from shared.attention.router import Attention
from shared.attention.sparse.method import Method, load_method
from shared.attention.sparse.sparsity import Sparsity, slots

GRID, HEADS, REPEATS = (21, 45, 80), 40, 7
DENSITY = 0.2
DECAY = 0.01  # radial's narrowest band, which leaves 25 %


def attend(how: Attention | Method, q: Tensor, k: Tensor, v: Tensor, *gate: Tensor) -> Tensor:
    return how.prepare(k, v)(q, 0, *gate)


def main() -> None:
    torch.manual_seed(0)
    device, tokens = torch.device("cuda"), slots(None, GRID)
    tensors = torch.randn(4, 1, slots("vsa", GRID), HEADS, 128, device=device, dtype=torch.bfloat16)
    dense = seconds(partial(attend, Attention("int8"), *tensors[:3, :, :tokens]), REPEATS)
    report(f"int8, {tokens} tokens", card=torch.cuda.get_device_name(), ms=dense * 1e3)
    for mode in (mode for mode in SPARSE if mode not in REFUSED):
        method = load_method(Sparsity(mode, DENSITY, DECAY), GRID, device)
        taken = seconds(partial(attend, method, *(tensors if mode == "vsa" else tensors[:3, :, :tokens])), REPEATS)
        computed, blocks = method.tally.tolist()
        figures = {"ms": taken * 1e3, "density": computed / blocks, "speedup": dense / taken}
        report(f"{mode}, {tokens} tokens", slots=slots(mode, GRID), **figures)


if __name__ == "__main__":
    main()
