"""The bytes and operations that a Wan job takes, from shapes alone.

These follow the tensors that `block`, `text`, `clip` and `vae` keep alive; a change there needs one here.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from models.wan.config import PATCH, TEXT_ROWS, TransformerConfig
from models.wan.vae.config import VaeConfig
from shared.attention.sparse.sparsity import slots
from shared.memory.plan import MIB

WORKSPACE = 96 * MIB  # cuBLAS and cuDNN scratch, and the allocator's rounding
FRAGMENTATION = 1.14  # of the decoder, whose frames of many sizes come and go
GUARD_LATENT = 2, 32, 48  # frames, rows and columns on which a new checkpoint's fast path is checked
CLIP_TOKENS = 514  # of two images
SOLVER_LATENTS = 8  # copies of the latents that guidance and UniPC hold at once


@dataclass(frozen=True)
class Footprint:
    transformer: TransformerConfig
    vae: VaeConfig
    latent: tuple[int, int, int, int]  # of the longest window, with its reference frames
    passes: int  # the most in a step
    steps: int
    linear_bytes: int  # per weight and per input of a block's linears
    compute_bytes: int
    text_bytes: int
    vae_bytes: int
    attention: str
    fused: bool
    graphs: bool = False
    experts: int = 1  # that stay loaded side by side
    encodes: bool = False  # images or video pass through the VAE
    nag: bool = False
    packed_bytes: int | None = None  # of a block whose weights stay packed
    exact_packed_bytes: int | None = None  # the same, with its other weights in the compute type
    lora_bytes: int = 0  # beside each block
    footage_bytes: int = 0  # in RAM
    sparse: str | None = None  # the mode
    cached: bool = False

    @cached_property
    def all_tokens(self) -> int:
        _, frames, rows, columns = self.latent
        return slots(self.sparse, (frames, rows // PATCH, columns // PATCH))

    @cached_property
    def tokens(self) -> int:
        """Those that this process computes."""
        return self.all_tokens

    @cached_property
    def blocks(self) -> int:
        return self.experts * len(self.transformer.block_names())

    @cached_property
    def block_bytes(self) -> int:
        return (self.packed_bytes or self._converted_bytes) + self.lora_bytes

    @cached_property
    def _converted_bytes(self) -> int:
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

    @property
    def text_keys_bytes(self) -> int:
        """For the longest prompts, as the plan is made before they are encoded."""
        rows = TEXT_ROWS * (1 + self.nag) + (CLIP_TOKENS if self.transformer.image_dim else 0)
        return self.passes * self.blocks // self.experts * 2 * rows * self.transformer.dim * self.compute_bytes

    def to_prepare(self) -> int:
        """The largest of: converting or checking blocks, a layer of either encoder, the time projection in fp32."""
        dim, text_dim = self.transformer.dim, self.transformer.text_dim
        exact_block = self.exact_packed_bytes or self._converted_bytes * self.compute_bytes // self.linear_bytes
        converting = 2 * exact_block + max(6 * dim * self.transformer.ffn_dim, self._unpacking)
        text_layer = 14 * text_dim**2 * self.text_bytes + 64 * text_dim * TEXT_ROWS
        image_dim = self.transformer.image_dim or 0
        image_layer = 96 * image_dim**2 + 64 * image_dim * CLIP_TOKENS
        return WORKSPACE + self._stem + max(converting, text_layer, image_layer, 36 * dim**2)

    def to_denoise(self, chunk: int, lanes: int) -> int:
        config, tokens, compute = self.transformer, self.tokens, self.compute_bytes
        streams = 4 * tokens * config.dim * (2 if config.vace_layers else 1)
        small = 4 * SOLVER_LATENTS * prod(self.latent) + 8 * tokens * config.dim // config.heads
        small += config.dim * (28 * self.steps + 8 * TEXT_ROWS * compute)
        k_and_v = 2 * tokens * config.dim * compute
        temporaries = 0 if self.fused else 12  # the PyTorch twins work in fp32
        feed_forward = config.dim * self.linear_bytes + config.ffn_dim * (compute + self.linear_bytes + temporaries)
        working = chunk * max(feed_forward, config.dim * (self.linear_bytes + 3 * compute + temporaries))
        # Quantised K and V replace the others, whose memory serves a chunk if that fits in it.
        quantised = 2 * tokens * config.dim + (0 if working <= 0.9 * k_and_v else working)
        if self.attention == "int8":
            working = quantised
        elif self.attention not in ("sdpa", "cudnn"):
            working += k_and_v  # a package's own copies
        if self.sparse:
            working = max(working, quantised + self._choosing(chunk))
        small += self._cached if self.cached else 0
        waiting = (lanes - 1) * chunk * config.dim * self.linear_bytes  # after the self-attention that lanes share
        eager = lanes * streams + waiting + k_and_v + working + self._unpacking
        return WORKSPACE + self._stem + small + self._conditioning + (2 * eager if self.graphs else eager)

    def _choosing(self, chunk: int) -> int:
        """Scores, choices and lists for a chunk's blocks; the means of K and V; the order of tokens; vsa's gate."""
        config, blocks = self.transformer, -(-self.tokens // 64)
        pairs = config.heads * -(-chunk // 64) * blocks
        gate = chunk * config.dim * self.compute_bytes * config.gated
        return 16 * pairs + blocks * (blocks + 24 * config.dim) + 32 * self.tokens + gate

    @property
    def _cached(self) -> int:
        """One pass's residual waits while the next runs, as do the latents to go back to. Others replace K and V."""
        return self.tokens * self.transformer.dim * self.compute_bytes + 4 * SOLVER_LATENTS * prod(self.latent)

    def to_decode(self, strips: int) -> int:
        """Encoding runs in the same strips, so they must serve both."""
        half = max(self._decoder(strips), self._encoder(strips) if self.encodes else 0)
        return int(FRAGMENTATION * (WORKSPACE + self._stem + self.vae_bytes * half))

    def _decoder(self, strips: int) -> int:
        """How many numbers it holds at once."""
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
            working = max(working, pixels * (5 * max(width, entering) + (0 if self.fused else 5 * width)))
        weights = 500 * widths[0] ** 2
        return weights + remembered + working

    def _encoder(self, strips: int) -> int:
        vae, (_, _, rows, columns) = self.vae, self.latent
        widths = [vae.base_dim * factor for factor in reversed(vae.dim_mult)]
        strip_rows = max(len(computed) for _, computed in vae.strips(rows, strips))
        # Two frames for each causal convolution, and what waits for a downsampling or for the shortcut around it.
        held, working = 4 * vae.num_res_blocks + (10 if vae.is_residual else 3), 5 if self.fused else 9
        sizes = [width * strip_rows * columns * 4**level for level, width in enumerate(widths)][1:]
        whole_frames = (4 * vae.num_res_blocks + 42) * widths[0] * rows * columns  # the last level and the attention
        return 400 * widths[0] ** 2 + max(held * sum(sizes) + working * max(sizes), whole_frames)

    @property
    def _conditioning(self) -> int:
        """What images, control video and NAG add while denoising."""
        config, compute = self.transformer, self.compute_bytes
        channels = config.in_channels - config.out_channels + (config.control_channels or 0)
        context_rows = (CLIP_TOKENS if config.image_dim else 0) + (TEXT_ROWS if self.nag else 0)
        frame_times = 4 * 24 * self.latent[1] if self.encodes else 0
        return 12 * channels * prod(self.latent[1:]) + config.dim * (4 * compute * context_rows + frame_times)

    @property
    def _unpacking(self) -> int:
        """The largest matrix of a packed block, as it runs and in the forms on the way there."""
        each = self.compute_bytes + max(self.linear_bytes, 2) + (0 if self.fused else 12)
        return each * self.transformer.dim * self.transformer.ffn_dim if self.packed_bytes else 0

    @cached_property
    def _stem(self) -> int:
        shapes = self.transformer.stem_shapes()
        return 4 * self.experts * sum(prod(shape) for name, shape in shapes.items() if not name.startswith(ONCE_A_JOB))


ONCE_A_JOB = ("time_", "text_", "img_")  # stem layers that stay in the file
