"""Loading a 14B file of scaled fp8, as stored and converted to int8: python -m benchmarks.loading

Ten blocks go to the card and thirty to pinned RAM, as on a 12 GB card. The file takes 14 GB in the temporary folder,
and its pages are cached. Each load maps it anew.
"""

import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.timing import report
from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from reelwright.render.disk_caches import block_cache
from shared.kernels.plain import Encoding
from shared.kernels.rotation import group_for
from shared.kernels.select import load_kernels
from shared.monitor import Monitor
from shared.weights.precision import DTYPES, Precision
from tools.random_weights import random_scaled_fp8

CONFIG = TransformerConfig(dim=5120, ffn_dim=13824, heads=40, layers=40)
RESIDENT = 10


def load(path: Path, linears: str) -> LoadedTransformer:
    precision, device = Precision(DTYPES[linears], torch.bfloat16), torch.device("cuda", 0)
    transformer = LoadedTransformer(path, CONFIG, precision, device, block_cache(), load_kernels(fused=True))
    transformer.store.arrange(RESIDENT, CONFIG.layers - RESIDENT, Monitor())
    return transformer


def write_file(path: Path) -> None:
    save_file(random_scaled_fp8(CONFIG.shapes(), "cuda"), path)


def compare(path: Path) -> None:
    """Times one load as fp8 and one as int8. The quantisation kernel is compiled first, so that is not timed."""
    for inputs in (CONFIG.dim, CONFIG.ffn_dim):
        rows = torch.ones(1, inputs, dtype=torch.bfloat16, device="cuda")
        load_kernels(fused=True).quantise(rows, Encoding(torch.int8, group_for(inputs)))
    for linears in ("fp8", "int8"):
        start = time.perf_counter()
        transformer = load(path, linears)
        torch.cuda.synchronize()
        report(f"loading an fp8 file at {linears}", seconds=time.perf_counter() - start)
        del transformer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_file(Path(folder, "fp8.safetensors"))
        compare(Path(folder, "fp8.safetensors"))
