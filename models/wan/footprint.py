"""The bytes and operations that a Wan job takes, from shapes alone.

These follow the tensors that `block`, `text` and `vae` keep alive; a change there needs one here.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from models.wan.config import PATCH, TEXT_ROWS, TransformerConfig
from models.wan.vae.config import VaeConfig
from shared.memory.plan import MIB

WORKSPACE = 96 * MIB  # cuBLAS and cuDNN scratch, and the allocator's rounding
FRAGMENTATION = 1.14  # of the decoder, whose frames of many sizes come and go
GUARD_LATENT = 2, 32, 48  # frames, rows and columns on which a new checkpoint's fast path is checked
SOLVER_LATENTS = 8  # copies of the latents that guidance and UniPC hold at once


@dataclass(frozen=True)
class Footprint:
    transformer: TransformerConfig
    vae: VaeConfig
    latent: tuple[int, int, int, int]
    passes: int
    steps: int
    linear_bytes: int  # per weight and per input of a block's linears
    compute_bytes: int
    text_bytes: int
    vae_bytes: int
    attention: str
    fused: bool
    fp8: bool  # the card has it
    graphs: bool = False

    @cached_property
    def tokens(self) -> int:
        return prod(self.latent[1:]) // PATCH**2

    @cached_property
    def blocks(self) -> int:
        return len(self.transformer.block_names())

    @cached_property
    def block_bytes(self) -> int:
        def size(shape: tuple[int, ...]) -> int:
            return prod(shape) * self.linear_bytes + 4 * shape[0] if len(shape) == 2 else 4 * prod(shape)

        config = self.transformer
        return max(
            sum(size(shape) + 512 for shape in config.block_shapes(name).values()) for name in config.block_names()[:2]
        )

    @property
    def block_operations(self) -> int:
        dim = self.transformer.dim
        return self.tokens * dim * (12 * dim + 4 * self.transformer.ffn_dim + 4 * (self.tokens + TEXT_ROWS))

    @property
    def decode_operations(self) -> int:
        """In proportion to the true count, which is enough to scale a time."""
        return prod(self.latent[1:]) * (self.vae.decoder_base_dim or self.vae.base_dim) ** 2

    def to_prepare(self) -> int:
        """The largest of: converting or checking blocks, a layer of the text encoder, the time projection in fp32."""
        dim, text_dim = self.transformer.dim, self.transformer.text_dim
        converting = 2 * self.block_bytes * self.compute_bytes // self.linear_bytes + 6 * dim * self.transformer.ffn_dim
        text_layer = 14 * text_dim**2 * self.text_bytes + 64 * text_dim * TEXT_ROWS
        return WORKSPACE + self._stem + max(converting, text_layer, 36 * dim**2)

    def to_denoise(self, chunk: int, lanes: int) -> int:
        config, tokens, compute = self.transformer, self.tokens, self.compute_bytes
        streams = 4 * tokens * config.dim * (2 if config.vace_layers else 1)
        small = 4 * SOLVER_LATENTS * prod(self.latent) + 8 * tokens * config.dim // config.heads
        small += config.dim * (28 * self.steps + 8 * TEXT_ROWS * compute)
        k_and_v = 2 * tokens * config.dim * compute
        temporaries = 0 if self.fused else 12  # the PyTorch twins work in fp32
        feed_forward = config.dim * self.linear_bytes + config.ffn_dim * (compute + self.linear_bytes + temporaries)
        working = chunk * max(feed_forward, config.dim * (self.linear_bytes + 3 * compute + temporaries))
        if self.attention == "int8":
            # Quantised K and V replace the others, whose memory serves a chunk if that fits in it.
            working = tokens * config.dim * (2 if self.fp8 else 3) + (0 if working <= 0.9 * k_and_v else working)
        elif self.attention != "sdpa":
            working += k_and_v  # a package's own copies
        eager = lanes * streams + k_and_v + working
        return WORKSPACE + self._stem + small + (2 * eager if self.graphs else eager)

    def to_decode(self, strips: int) -> int:
        vae, (_, _, rows, columns) = self.vae, self.latent
        widths = [(vae.decoder_base_dim or vae.base_dim) * factor for factor in reversed(vae.dim_mult)]
        strip_rows = max(len(computed) for _, computed in vae.strips(rows, strips))
        convolutions = 2 * vae.num_res_blocks + 2
        # Every causal convolution remembers two frames; up to 2.2 a level enters at half the width before it.
        remembered = 2 * (convolutions + 5) * widths[0] * rows * columns
        working = 8 * 4 * widths[0] * rows * columns
        for level in range(1, len(widths)):
            pixels, width = strip_rows * columns * 4**level, widths[level]
            entering = widths[level - 1] if vae.is_residual else widths[level - 1] // 2
            remembered += pixels * (2 * (convolutions * width + entering) + 2 * width)
            working = max(working, pixels * (5 * max(width, entering) + (0 if self.fused else 4 * width)))
        weights = 500 * widths[0] ** 2
        return int(FRAGMENTATION * (WORKSPACE + self._stem + self.vae_bytes * (weights + remembered + working)))

    @cached_property
    def _stem(self) -> int:
        shapes = self.transformer.stem_shapes()
        return 4 * sum(prod(shape) for name, shape in shapes.items() if not name.startswith(ONCE_A_JOB))


ONCE_A_JOB = ("time_", "text_", "img_")  # stem layers that stay in the file
