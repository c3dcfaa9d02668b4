"""Compiles every kernel for one card without a GPU, through the real launchers, and prints each one's shared memory."""

import json
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from shared.kernels.fused import FusedKernels
from shared.kernels.int8_attention import launch
from shared.kernels.int8_attention.scheme import variant_for
from shared.kernels.plain import FP8, Context, Encoding, quantise


def compile_only(architecture):
    class NoCard:
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", architecture, 32))

    driver.set_active(NoCard())
    run, compiled = JITFunction.run, []
    JITFunction.run = lambda *args, warmup, **options: compiled.append(run(*args, warmup=True, **options))
    return compiled


def launch_all(architecture, everything):
    variant = variant_for(divmod(architecture, 10))
    for width in (128, 64, 80) if everything else (128,):
        q = torch.zeros(1, 300, 2, width, dtype=torch.bfloat16)
        if everything or variant.warpgroups:
            launch.attend(q, launch.prepare(q, q, variant), 1.0)
        long, gain, rope = q.repeat(1, 4, 1, 1), torch.ones(2 * width), torch.ones(300, width // 2, 2)
        launch.attend_raw(q, launch.prepare(long, long, variant), 1.0, gain, rope, FP8 if variant.fp8 else torch.int8)
        if variant.warpgroups:
            chosen, sizes = torch.ones(5, 19, dtype=torch.bool), torch.full((19,), 64, dtype=torch.int32)
            blocks = launch.with_means(launch.prepare(long, long, variant.sparse), q[:, :19], q[:, :19])
            launch.attend_blocks(q, blocks, 1.0, chosen, sizes)
        chosen, sizes = torch.ones(1, 2, 5, 5, dtype=torch.bool), torch.full((5,), 64, dtype=torch.int32)
        blocks, means = launch.prepare(q, q, variant.sparse, sums=torch.zeros(2, 1, 2, 5, width)), q[:, :5].float()
        launch.attend_blocks(q, launch.with_means(blocks, means, means), 1.0, chosen, sizes)
        if everything and width == 128:
            launch.attend_blocks(q, launch.prepare(q, q, variant.sparse, seen=q[0, :, 0, 0] == 0), 1.0, chosen, sizes)
        if everything:
            mask = torch.ones(1, 2, 300, 300, dtype=torch.bool)
            keys = launch.prepare(q, q, variant, torch.tensor([7], dtype=torch.int32), mask.any(2))
            launch.attend(q, keys, 1.0, mask, return_lse=True)
    kernels, x, table = FusedKernels(), torch.zeros(4, 5120), torch.zeros(1, 5120)
    eight_bits = FP8 if variant.fp8 else torch.int8
    for dtype in {eight_bits, torch.int8, torch.bfloat16} if everything else {eight_bits}:
        kernels.norm(x, table, table, None, Encoding(dtype), x.bfloat16(), table)
        kernels.gelu(torch.zeros(4, 13824, dtype=torch.bfloat16), Encoding(dtype))
    kernels.rms_rope(x.bfloat16(), table, torch.zeros(4, 64, 2))
    kernels.sum_rms_silu([x.view(-1, 160).bfloat16()], table[0, :160], None, keep=True)
    text = Context(*[x.view(4, 40, 128).bfloat16()] * 2)
    for contexts in ([text], [text, text]) if everything else ([text, text],):
        kernels.attend_contexts(x.bfloat16(), table, contexts, Encoding(eight_bits))
    kernels.add_low_rank(*(torch.zeros(s, dtype=torch.bfloat16) for s in ((4, 5120), (4, 64), (5120, 64))))
    rows = quantise(torch.zeros(256, 5120), torch.int8)
    kernels.scaled_matmul(rows, rows, table.bfloat16(), torch.zeros(256, 256, dtype=torch.bfloat16))


if __name__ == "__main__":
    compiled = compile_only(int(sys.argv[1]))
    launch_all(int(sys.argv[1]), everything=sys.argv[2] == "all")
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compiled]))
