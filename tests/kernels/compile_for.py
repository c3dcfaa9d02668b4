"""Compiles every kernel for one card without a GPU, through the real launchers, and describes each in JSON."""

import json
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from shared.kernels.fused import FusedKernels
from shared.kernels.int8_attention import launch
from shared.kernels.int8_attention.scheme import variant_for
from shared.kernels.plain import FP8, Context, Encoding, LowRank, quantise
from shared.kernels.target import RTX_20, RTX_30, RTX_40, attention_shapes, matmul_shapes
from tests.kernels.machine_code import matrix_loops


def compile_only(architecture):
    class NoCard:
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", architecture, 32))

    driver.set_active(NoCard())
    run, compiled = JITFunction.run, []
    JITFunction.run = lambda *args, warmup, **options: compiled.append(run(*args, warmup=True, **options))
    return compiled


def launch_attention(capability, everything):
    shapes = attention_shapes(capability) or [None]
    variant = variant_for(capability)
    out_type = FP8 if variant.fp8 else torch.int8
    for width in (128, 64, 80) if everything else (128,):
        q = torch.zeros(1, 300, 2, width, dtype=torch.bfloat16)
        long, gain, rope = q.repeat(1, 4, 1, 1), torch.ones(2 * width), torch.ones(300, width // 2, 2)
        if everything or variant.warpgroups:
            launch.attend(q, launch.prepare(q, q, variant), 1.0)
        for shape in shapes if everything else shapes[:1]:
            launch.attend_raw(q, launch.prepare(long, long, variant_for(capability, shape)), 1.0, gain, rope, out_type)
        if variant.warpgroups:
            chosen, sizes = torch.ones(5, 19, dtype=torch.bool), torch.full((19,), 64, dtype=torch.int32)
            blocks = launch.with_means(launch.prepare(long, long, variant.sparse), q[:, :19], q[:, :19])
            launch.attend_blocks(q, blocks, 1.0, chosen, sizes)
        chosen, sizes = torch.ones(1, 2, 5, 5, dtype=torch.bool), torch.full((5,), 64, dtype=torch.int32)
        blocks, means = launch.prepare(q, q, variant.sparse, sums=torch.zeros(2, 1, 2, 5, width)), q[:, :5].float()
        launch.attend_blocks(q, launch.with_means(blocks, means, means), 1.0, chosen, sizes)
        if everything and width == 128:
            launch.attend_blocks(q, launch.prepare(q, q, variant.sparse, seen=q[0, :, 0, 0] == 0), 1.0, chosen, sizes)
        if everything or capability == RTX_30:
            mask = torch.ones(1, 2, 300, 300, dtype=torch.bool)
            keys = launch.prepare(q, q, variant, torch.tensor([7], dtype=torch.int32), mask.any(2))
            launch.attend(q, keys, 1.0, mask, return_lse=True)


def launch_block_operations(capability, everything):
    half = torch.float16 if capability == RTX_20 else torch.bfloat16
    kernels, x, table = FusedKernels(capability=capability), torch.zeros(4, 5120), torch.zeros(1, 5120)
    encodings = [Encoding(FP8) if variant_for(capability).fp8 else Encoding(torch.int8, 256)]
    if everything:
        encodings = [Encoding(half), Encoding(torch.int8), Encoding(torch.int8, 256)]
        encodings += [Encoding(FP8)] if capability >= RTX_40 else []
    for encoding in encodings:
        kernels.norm(x, table, table, None, encoding, x.to(half), table)
        kernels.gelu(torch.zeros(4, 13824, dtype=half), encoding)
    if everything:
        hidden, groups = torch.zeros(4, 14336, dtype=half), torch.zeros(4, dtype=torch.int64)
        kernels.norm(x, x, x, groups, encodings[-1], x.to(half), x, rms_epsilon=1e-5)
        frames = torch.zeros(6, 20, 8, 128, dtype=half)
        kernels.silu_heads(frames, True, frames[0, :5], frames[..., 0].contiguous())
        kernels.gated_head_rms(x.to(half), torch.ones(128), x.to(half), encodings[-1])
        kernels.swiglu(hidden, hidden, encodings[-1])
        kernels.head_rms_rope(torch.zeros(4, 7168, dtype=half), torch.ones(128), torch.zeros(4, 48, 2), 1e-5)
    kernels.rms_rope(x.to(half), table, torch.zeros(4, 64, 2))
    kernels.sum_rms_silu([x.view(-1, 160).to(half)], table[0, :160], None, keep=True)
    if capability != RTX_20:
        text = Context(*[x.view(4, 40, 128).to(half)] * 2)
        for contexts in ([text], [text, text]) if everything else ([text, text],):
            kernels.attend_contexts(x.to(half), table, contexts, encodings[-1])
    narrow, out = torch.zeros(256, 64, dtype=half), torch.zeros(256, 256, dtype=half)
    kernels.add_low_rank(out, narrow, narrow)
    shapes = matmul_shapes(capability) or [None]
    for shape in shapes if everything else shapes[:1]:
        for storage in (torch.int8, FP8) if capability in (RTX_40, (12, 0)) else (torch.int8,):
            rows = quantise(torch.zeros(256, 5120), storage)
            for lora in (None, LowRank(narrow, narrow)) if everything else (LowRank(narrow, narrow),):
                FusedKernels(shape, capability).scaled_matmul(rows, rows, table.to(half), out, lora)


def describe(kernel):
    """`loops` is given for the kernels that take a pass's time: attention and the INT8 matmul."""
    is_main = kernel.name in ("attention", "block_attention", "scaled_matmul")
    is_main &= kernel.src.signature.get("X") != "*fp8e4nv"
    return {"name": kernel.name, "shared": kernel.metadata.shared, "loops": matrix_loops(kernel) if is_main else None}


if __name__ == "__main__":
    architecture, everything = int(sys.argv[1]), sys.argv[2] == "all"
    compiled, capability = compile_only(architecture), divmod(architecture, 10)
    if capability != RTX_20:
        launch_attention(capability, everything)
    launch_block_operations(capability, everything)
    print(json.dumps([describe(kernel) for kernel in compiled]))
