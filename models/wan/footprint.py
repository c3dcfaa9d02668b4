"""The bytes and operations that a Wan job takes, from shapes alone.

The sums follow the tensors that `block`, `text`, `clip`, `vae` and `shared.parallel` keep alive. A change there needs
one here.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import Self

from models.family import Files
from models.footprint import BlockWork, DecodeWork, Footprint, RunOptions, WindowSize
from models.wan.config import PATCH, TEXT_ROWS, TransformerConfig
from models.wan.vae.config import VaeConfig
from models.wan.vae.headers import expected_vae_config
from shared.attention.sparse.sparsity import LINEAR_PIECE, Grid, slots
from shared.memory.plan import MIB
from shared.weights.header import packed_block_bytes

FP32 = 4  # bytes
WORKSPACE = 96 * MIB  # cuBLAS and cuDNN scratch, and the allocator's rounding
FRAGMENTATION = 1.14  # the allocator's overhead in the decoder, whose tensors have many sizes
TWIN_TEMPORARIES = 3 * FP32  # bytes per element: the plain PyTorch kernels work on fp32 copies
ACCURACY_CHECK_LATENT = 2, 32, 48  # the latent frames, rows and columns on which the accuracy check runs
CLIP_TOKENS = 514  # of two images
SOLVER_LATENTS = 8  # copies of the latents that guidance and UniPC hold at once
SPARSE_BLOCK = 64  # tokens in a block of sparse attention
ONCE_A_JOB = ("time_", "text_", "img_")  # layers outside the blocks that run once, so their weights stay in the file

# Memory-bound work, in bytes. Each figure is the time measured on an H100, times that card's bandwidth.
ROW_TRAFFIC = 90  # bytes for each token and channel of a block: norms, quantisation and activations
LORA_TRAFFIC = 65  # likewise, for the LoRAs' branches
DECODE_TRAFFIC = 750  # bytes for each unit of `decode_operations`
DECODE_OPERATIONS = 250_000  # per unit too. Counted: 236,000 in Wan 2.1's VAE, and 288,000 in 2.2's


@dataclass(frozen=True)
class WanFootprint(Footprint):
    """The needs of one Wan job. See `models.footprint.Footprint`."""

    transformer: TransformerConfig
    vae: VaeConfig
    latent: tuple[int, int, int, int]  # channels, frames (with reference images), rows and columns
    packed_bytes: int | None = None  # a block's size, if some weights stay in a packed format such as GGUF
    exact_packed_bytes: int | None = None  # the same, with its other weights in the compute type

    @classmethod
    def of(cls, config: TransformerConfig, files: Files, window: WindowSize, options: RunOptions) -> Self:
        """Reads the headers of those files that are on disk, for the VAE's shape and for packed weights."""
        vae = expected_vae_config(files["vae"], config.out_channels)
        footprint = cls(config, vae, _latent_shape(vae, window), **vars(options))
        packed_bytes = footprint._largest_packed_block(files, options.linear_bytes)
        if not packed_bytes:
            return footprint
        exact_packed_bytes = footprint._largest_packed_block(files, options.compute_bytes)
        return replace(footprint, packed_bytes=packed_bytes, exact_packed_bytes=exact_packed_bytes)

    # Tokens

    def resized(self, window: WindowSize) -> Self:
        return replace(self, latent=_latent_shape(self.vae, window))

    def video_tokens(self, window: WindowSize) -> int:
        _, frames, rows, columns = self.vae.latent_shape(window.frames, window.height, window.width)
        return frames * rows * columns // PATCH**2

    @property
    def grid(self) -> Grid:
        _, frames, rows, columns = self.latent
        return frames, rows // PATCH, columns // PATCH

    @cached_property
    def all_tokens(self) -> int:
        """The tokens of all ranks together."""
        return slots(self.sparse, self.grid)

    @cached_property
    def tokens(self) -> int:
        smallest_team = self.layout.members[-1]
        return ceil(self.all_tokens / len(smallest_team))

    # Weights

    @cached_property
    def blocks(self) -> int:
        return self.experts * len(self.transformer.block_names())

    @cached_property
    def block_bytes(self) -> int:
        return (self.packed_bytes or self._converted_bytes) + self.lora_bytes

    @cached_property
    def _converted_bytes(self) -> int:
        """The largest block in the job's precision. The first two blocks include every kind."""

        def tensor_bytes(shape: tuple[int, ...]) -> int:
            alignment = 512
            if len(shape) == 2:  # a matrix, with a scale for each row
                return prod(shape) * self.linear_bytes + FP32 * shape[0] + alignment
            return FP32 * prod(shape) + alignment

        config = self.transformer
        return max(sum(map(tensor_bytes, config.block_shapes(name).values())) for name in config.block_names()[:2])

    def _largest_packed_block(self, files: Files, linear_bytes: int) -> int | None:
        """The largest block of either expert, or None if no weights stay packed."""
        experts = [files[part] for part in ("transformer", "transformer_low") if part in files]
        sizes = [packed_block_bytes(path, linear_bytes) for path in experts if path.is_file()]
        if not any(sizes):
            return None
        converted = replace(self, linear_bytes=linear_bytes)._converted_bytes
        return max(size or converted for size in sizes)

    @cached_property
    def _stem_bytes(self) -> int:
        """The weights outside the blocks that stay on the device."""
        shapes = self.transformer.stem_shapes()
        numbers = sum(prod(shape) for name, shape in shapes.items() if not name.startswith(ONCE_A_JOB))
        return FP32 * self.experts * numbers

    @property
    def _unpacking_bytes(self) -> int:
        """The bytes to dequantise a packed block's largest matrix, including temporaries."""
        if not self.packed_bytes:
            return 0
        bytes_a_weight = self.compute_bytes + max(self.linear_bytes, 2) + self._temporaries
        return bytes_a_weight * self.transformer.dim * self.transformer.ffn_dim

    @property
    def _temporaries(self) -> int:
        return 0 if self.fused else TWIN_TEMPORARIES

    # Before denoising

    def to_prepare(self) -> int:
        """The largest of: converting or checking blocks, a layer of either encoder, the time projection in fp32."""
        config = self.transformer
        exact_block = self.exact_packed_bytes or self._converted_bytes * self.compute_bytes // self.linear_bytes
        converting = 2 * exact_block + max(6 * config.dim * config.ffn_dim, self._unpacking_bytes)
        text_layer = 14 * config.text_dim**2 * self.text_bytes + 64 * config.text_dim * TEXT_ROWS
        image_dim = config.image_dim or 0
        image_layer = 96 * image_dim**2 + 64 * image_dim * CLIP_TOKENS
        time_projection = 36 * config.dim**2
        return WORKSPACE + self._stem_bytes + max(converting, text_layer, image_layer, time_projection)

    # Denoising

    @property
    def text_keys_bytes(self) -> int:
        """For the longest prompts, as the plan is made before they are encoded."""
        rows = 2 * TEXT_ROWS if self.nag else TEXT_ROWS
        if self.transformer.image_dim:
            rows += CLIP_TOKENS
        k_and_v = 2 * rows * self.transformer.dim * self.compute_bytes
        # A second team takes the positive prompt in steps without guidance, so it may come to keep both prompts.
        prompts = self.passes * self.layout.teams
        return prompts * (self.blocks // self.experts) * k_and_v

    def to_denoise(self, chunk: int, lanes: int) -> int:
        config = self.transformer
        streams = 2 if config.vace_layers else 1  # VACE has a residual stream of its own
        residuals = lanes * streams * FP32 * self.tokens * config.dim
        # The CFG passes share the first self-attention. While one goes on, the others hold their normed chunk.
        waiting = (lanes - 1) * chunk * config.dim * self.linear_bytes
        in_a_block = residuals + waiting + self._k_and_v_bytes + self._working_bytes(chunk)
        in_a_block += max(self._unpacking_bytes, self.lora_working_bytes)  # a layer's two come one after the other
        if self.graphs:  # a graph allocates from a pool of its own
            in_a_block *= 2
        exchange = max(self.to_exchange(chunk, len(team)) for team in self.layout.members)
        return WORKSPACE + self._stem_bytes + self._lasting_bytes + self._conditioning_bytes + in_a_block + exchange

    @property
    def _k_and_v_bytes(self) -> int:
        return 2 * self.tokens * self.transformer.dim * self.compute_bytes

    def _working_bytes(self, chunk: int) -> int:
        """What a block takes for one chunk, besides the residual stream and the 16-bit K and V."""
        config = self.transformer
        feed_forward = config.dim * self.linear_bytes
        feed_forward += config.ffn_dim * (self.compute_bytes + self.linear_bytes + self._temporaries)
        attention = config.dim * (self.linear_bytes + 3 * self.compute_bytes + self._temporaries)
        activations = chunk * max(feed_forward, attention)

        # 8-bit K and V replace the 16-bit ones, whose memory then holds the activations if they fit in it.
        when_quantised = 2 * self.tokens * config.dim
        if activations > 0.9 * self._k_and_v_bytes:
            when_quantised += activations

        if self.attention == "int8":
            dense = when_quantised
        elif self.attention in ("sdpa", "cudnn"):
            dense = activations
        else:
            dense = activations + self._k_and_v_bytes  # another package makes its own copies
        if self.sparse:
            return max(dense, when_quantised + self._sparse_selection_bytes(chunk) + self._linear_branch_bytes)
        return dense

    def _sparse_selection_bytes(self, chunk: int) -> int:
        """What sparse attention takes to choose the key blocks for one chunk of queries."""
        config = self.transformer
        key_blocks = ceil(self.tokens / SPARSE_BLOCK)
        query_blocks = ceil(chunk / SPARSE_BLOCK)
        scores_and_lists = 16 * config.heads * query_blocks * key_blocks
        mask_and_means = key_blocks * (key_blocks + 24 * config.dim)
        token_order = 32 * self.tokens
        vsa_gate = chunk * config.dim * self.compute_bytes if config.gated else 0
        return scores_and_lists + mask_and_means + token_order + vsa_gate

    @property
    def _linear_branch_bytes(self) -> int:
        """What the linear branch of sla takes: two copies of a piece of tokens, and a few matrices for each head."""
        config = self.transformer
        if not config.sla_width:
            return 0
        return FP32 * config.dim * (2 * min(LINEAR_PIECE, self.tokens) + 4 * config.sla_width)

    @property
    def _lasting_bytes(self) -> int:
        """The small tensors that live through all steps."""
        config = self.transformer
        solver = FP32 * SOLVER_LATENTS * prod(self.latent)
        rope = 8 * self.tokens * config.dim // config.heads
        rope += 8 * (self.all_tokens - self.tokens) * config.dim // config.heads  # a rank holds the others' too
        time_embeddings = 28 * self.steps * config.dim
        text_embeddings = 8 * TEXT_ROWS * config.dim * self.compute_bytes
        total = solver + rope + time_embeddings + text_embeddings
        if self.cached:
            # One pass's cached residual waits while the next pass runs; the others are made once K and V are freed.
            # The solver's state is kept a second time, to resume from.
            total += self.tokens * config.dim * self.compute_bytes + solver
        return total

    @property
    def _conditioning_bytes(self) -> int:
        """What images, a control video and NAG add while denoising."""
        config = self.transformer
        extra_channels = config.in_channels - config.out_channels + (config.control_channels or 0)
        extra_latents = 12 * extra_channels * prod(self.latent[1:])
        context_rows = (CLIP_TOKENS if config.image_dim else 0) + (TEXT_ROWS if self.nag else 0)
        contexts = 4 * self.compute_bytes * context_rows * config.dim
        time_of_each_frame = FP32 * 24 * self.latent[1] * config.dim if self.encodes else 0
        return extra_latents + contexts + time_of_each_frame

    def to_exchange(self, chunk: int, ranks: int) -> int:
        """The extra bytes that Ulysses or ring attention needs for its exchanges among that many ranks."""
        if ranks == 1:
            return 0
        config = self.transformer
        tokens = ceil(self.all_tokens / ranks)
        chunk = min(chunk, tokens)
        row = config.dim * self.compute_bytes
        if self.layout.ring:
            pieces = min(ranks - 1, 2)  # of other ranks' K and V: the one in use and the one that is arriving
            return 2 * pieces * tokens * row + FP32 * chunk * config.dim
        # Ulysses trades tokens for heads. A row grows for the rank that gets the most heads.
        traded_row = ceil(config.heads / ranks) * ranks * row // config.heads
        while_trading_k_and_v = tokens * (4 * traded_row - row)
        while_attending = 2 * tokens * (traded_row - row) + 3 * chunk * traded_row
        return max(while_trading_k_and_v, while_attending)

    # The VAE

    def to_decode(self, strips: int) -> int:
        """Encoding runs in the same strips, so they must serve both."""
        numbers = self._decoder_numbers(strips)
        if self.encodes:
            numbers = max(numbers, self._encoder_numbers(strips))
        return int(FRAGMENTATION * (WORKSPACE + self._stem_bytes + self.vae_bytes * numbers))

    def _decoder_numbers(self, strips: int) -> int:
        """How many numbers the decoder holds at once."""
        vae = self.vae
        _, _, rows, columns = self.latent
        widths = [(vae.decoder_base_dim or vae.base_dim) * factor for factor in reversed(vae.dim_mult)]
        strip_rows = max(self._computed_rows(strips))
        convolutions = 2 * vae.num_res_blocks + 2  # in each level

        # Every causal convolution remembers two frames. The first level runs on whole frames, the others on strips.
        remembered = 2 * (convolutions + 5) * widths[0] * rows * columns
        working = 8 * 4 * widths[0] * rows * columns
        for level in range(1, len(widths)):
            pixels = strip_rows * columns * 4**level
            width = widths[level]
            # In the Wan 2.1 VAE, upsampling halves the channels.
            entering = widths[level - 1] if vae.is_residual else widths[level - 1] // 2
            remembered += pixels * (2 * (convolutions * width + entering) + 2 * width)
            temporaries = 0 if self.fused else 5 * width
            working = max(working, pixels * (5 * max(width, entering) + temporaries))
        weights = 500 * widths[0] ** 2
        return weights + remembered + working

    def _encoder_numbers(self, strips: int) -> int:
        """How many numbers the encoder holds at once."""
        vae = self.vae
        _, _, rows, columns = self.latent
        widths = [vae.base_dim * factor for factor in reversed(vae.dim_mult)]
        strip_rows = max(self._computed_rows(strips))
        frame_sizes = [widths[level] * strip_rows * columns * 4**level for level in range(1, len(widths))]

        # Two frames for each causal convolution, and those that wait for a downsampling or for the shortcut around it.
        remembered_frames = 4 * vae.num_res_blocks + (10 if vae.is_residual else 3)
        working_frames = 5 if self.fused else 9
        in_strips = remembered_frames * sum(frame_sizes) + working_frames * max(frame_sizes)
        on_whole_frames = (4 * vae.num_res_blocks + 42) * widths[0] * rows * columns  # the last level and attention
        weights = 400 * widths[0] ** 2
        return weights + max(in_strips, on_whole_frames)

    def _computed_rows(self, strips: int) -> list[int]:
        """The latent rows that each strip computes, with its overlap."""
        return [len(computed) for _, computed in self.vae.strips(self.latent[2], strips)]

    # Time

    @property
    def block_operations(self) -> int:
        work = self.block_work()
        return work.self_attention + work.cross_attention + work.linears

    @property
    def decode_operations(self) -> int:
        return prod(self.latent[1:]) * (self.vae.decoder_base_dim or self.vae.base_dim) ** 2

    def block_work(self) -> BlockWork:
        config = self.transformer
        numbers = self.tokens * config.dim
        return BlockWork(
            self_attention=4 * numbers * self.all_tokens,
            cross_attention=4 * numbers * TEXT_ROWS,
            linears=numbers * (12 * config.dim + 4 * config.ffn_dim),
            traffic=numbers * (ROW_TRAFFIC + (LORA_TRAFFIC if self.lora_bytes else 0)),
        )

    def decode_work(self, strips: int) -> DecodeWork:
        overlap = sum(self._computed_rows(strips)) / self.latent[2]
        units = self.decode_operations * overlap
        return DecodeWork(operations=units * DECODE_OPERATIONS, traffic=units * DECODE_TRAFFIC)


def _latent_shape(vae: VaeConfig, window: WindowSize) -> tuple[int, int, int, int]:
    """A window's latents. Each reference image adds a frame."""
    channels, frames, rows, columns = vae.latent_shape(window.frames, window.height, window.width)
    return channels, frames + window.reference_images, rows, columns
