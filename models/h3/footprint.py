"""The bytes and operations that an H3 job takes, from shapes alone.

The sums follow the tensors that `block`, `attention`, `transformer` and `modulation` keep alive. A change there needs
one here.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, prod
from typing import Self

from models.family import Files
from models.footprint import BlockWork, DecodeWork, Footprint, RunOptions, WindowSize
from models.h3.config import MODALITIES, PATCH, ROPE_FREQUENCIES, TimePath, TransformerConfig
from models.h3.lengths import SPEAKERS, audio_latents, grid_of
from models.h3.lora import inspect_lora
from models.h3.part_sizes import predictor_bytes, text_encoder_bytes, vae_peak_bytes, veda_working_bytes
from models.h3.transformer_files import read_time_path
from models.h3.vdn_files import ADAPTERS, HEADS_AT_ONCE, joined_shapes, require_unpruned
from shared.attention.sparse.sparsity import Grid
from shared.memory.plan import CHUNK_MULTIPLE, MIB
from shared.weights.header import Shapes, packed_block_bytes

FP32 = 4  # bytes
WORKSPACE = 192 * MIB  # cuBLAS scratch, and the allocator's rounding
TWIN_TEMPORARIES = 3 * FP32  # bytes per element: the plain PyTorch kernels work on fp32 copies
PROMPT_ROWS = 1024  # assumed, as the plan is made before the prompt is encoded
GROUPS = MODALITIES + 1  # of rows that share their modulation
REFINER_CHUNK = 1024  # rows
SOLVER_LATENTS = 8  # copies of the latents that a multistep solver holds at once
ADAPTER_BYTES = 24 * MIB  # what VDN's published LoRAs add to a block, at most
SPARSE_BLOCK = 64  # rows in a block of sparse attention

# Memory-bound work, counted from the kernels' reads and writes. No card has measured it.
ROW_TRAFFIC = 70  # bytes for each row and channel of a block's residual stream
LORA_TRAFFIC = 50  # likewise, for the LoRAs' branches
DECODE_OPERATIONS = 51 * 10**9  # for each token of the transformer: 1.9 PFLOP at 1344x768x124


@dataclass(frozen=True)
class H3Footprint(Footprint):
    """The needs of one H3 job. See `models.footprint.Footprint`."""

    transformer: TransformerConfig
    window: WindowSize
    files: Files = field(compare=False)
    time: TimePath = field(default_factory=TimePath)  # a file that is still to be downloaded counts as a full one
    packed_bytes: int | None = None  # a block's size, if some weights stay in a packed format such as GGUF

    @classmethod
    def of(cls, config: TransformerConfig, files: Files, window: WindowSize, options: RunOptions) -> Self:
        """Reads the transformer's header, if it is on disk."""
        footprint = cls(config, window, files, **vars(options))
        path = files["transformer"]
        if options.sparse == "vdn":
            require_unpruned(path)
            footprint = replace(footprint, lora_bytes=options.lora_bytes + footprint._adapter_bytes)
        if not path.exists():
            return footprint
        packed_bytes = packed_block_bytes(path, options.linear_bytes, without="adaln") if path.is_file() else None
        return replace(footprint, time=read_time_path(path), packed_bytes=packed_bytes)

    # Rows

    def resized(self, window: WindowSize) -> Self:
        return replace(self, window=window)

    def video_tokens(self, window: WindowSize) -> int:
        return prod(grid_of(window.frames, window.height, window.width))

    @property
    def grid(self) -> Grid:
        return grid_of(self.window.frames, self.window.height, self.window.width)

    @cached_property
    def _keyframe_rows(self) -> int:
        """Those of two keyframes, if the job has any."""
        return 2 * prod(self.grid[1:]) if self.encodes else 0

    @property
    def _text_rows(self) -> int:
        """The text encoder makes as many rows of a keyframe as the VAE does."""
        return PROMPT_ROWS + self._keyframe_rows

    @cached_property
    def tokens(self) -> int:
        """Rounded up, so that a chunk of this size suits the kernels even if a long prompt makes two of them."""
        rows = self._text_rows + self._keyframe_rows + SPEAKERS * audio_latents(self.window.frames) + prod(self.grid)
        return ceil(rows / CHUNK_MULTIPLE) * CHUNK_MULTIPLE

    # Weights

    @property
    def blocks(self) -> int:
        return self.transformer.layers

    @cached_property
    def block_bytes(self) -> int:
        plain = self.packed_bytes or _converted_bytes(self.transformer.block_shapes(), self.linear_bytes)
        return plain + _converted_bytes(self._branch_shapes, self.linear_bytes) + self.lora_bytes

    @property
    def _branch_shapes(self) -> Shapes:
        return joined_shapes(self.transformer) if self.sparse == "vdn" else {}

    @property
    def _adapter_bytes(self) -> int:
        """What VDN's LoRAs add to a block."""
        paths = [self.files[part] for part in ADAPTERS]
        is_there = all(path.is_file() for path in paths)
        in_16_bits = (
            sum(inspect_lora(path, self.transformer).block_bytes for path in paths) if is_there else ADAPTER_BYTES
        )
        return in_16_bits * self.compute_bytes // 2

    @property
    def _exact_block_bytes(self) -> int:
        return _converted_bytes(self.transformer.block_shapes() | self._branch_shapes, self.compute_bytes)

    @cached_property
    def _stem_bytes(self) -> int:
        return FP32 * sum(map(prod, self.transformer.stem_shapes().values()))

    @property
    def _largest_matrix(self) -> int:
        return self.transformer.dim * max(self.transformer.ffn_dim, self.transformer.attention_dim)

    @property
    def _temporaries(self) -> int:
        return 0 if self.fused else TWIN_TEMPORARIES

    @property
    def _step_modulation_bytes(self) -> int:
        return self.blocks * 6 * GROUPS * self.transformer.dim * self.compute_bytes

    @property
    def host_bytes(self) -> int:
        """Every step's modulation."""
        return self.steps * self._step_modulation_bytes

    # Before denoising

    def to_prepare(self) -> int:
        """The largest of: converting or checking blocks, a layer of the text encoder, and the layers that run once."""
        checking = 2 * self._exact_block_bytes + 6 * self._largest_matrix
        text = text_encoder_bytes(self.files, self.transformer, self.text_bytes, self._text_rows)
        return WORKSPACE + self._stem_bytes + max(checking, text, self._once_bytes)

    @cached_property
    def _once_bytes(self) -> int:
        """The larger of a refiner block, and one block's modulation layer, into which a LoRA is merged in fp32."""
        config = self.transformer
        text = self._text_rows * (FP32 * config.dim + 2 * self.compute_bytes * config.attention_dim)
        chunk = REFINER_CHUNK * config.ffn_dim * 4 * self.compute_bytes
        refiner = self._exact_block_bytes + max(6 * self._largest_matrix, text + chunk)
        bytes_a_weight = 2 + self.compute_bytes + (FP32 if self.lora_bytes else 0)
        modulation = MODALITIES * 6 * config.dim * (self.time.width * bytes_a_weight + self.steps * GROUPS * FP32)
        return max(refiner + self.lora_bytes, modulation)

    # Denoising

    @property
    def text_keys_bytes(self) -> int:
        """The text's rows change in every block, so nothing of them can be kept."""
        return 0

    def to_denoise(self, chunk: int, lanes: int) -> int:
        in_a_block = FP32 * self.tokens * self.transformer.dim + self._k_and_v_bytes + self._working_bytes(chunk)
        unpacking = (self.compute_bytes + 2 + self._temporaries) * self._largest_matrix if self.packed_bytes else 0
        in_a_block += max(unpacking, self.lora_working_bytes)
        if self.graphs:  # a graph allocates from a pool of its own
            in_a_block *= 2
        return WORKSPACE + self._stem_bytes + self._lasting_bytes + max(in_a_block, self._once_bytes)

    @property
    def _k_and_v_bytes(self) -> int:
        return 2 * self.tokens * self.transformer.attention_dim * self.compute_bytes

    def _working_bytes(self, chunk: int) -> int:
        """What a block takes for one chunk, besides the residual stream and the 16-bit K and V."""
        config = self.transformer
        normed = config.dim * (self.linear_bytes + self.compute_bytes)
        feed_forward = config.ffn_dim * (2 * self.compute_bytes + self.linear_bytes + self._temporaries)
        attention = config.attention_dim * (self.linear_bytes + 3 * self.compute_bytes + self._temporaries)
        activations = chunk * (normed + max(feed_forward, attention))
        quantised = 2 * self.tokens * config.attention_dim  # K and V in 8 bits

        if self.attention in ("sdpa", "cudnn"):
            dense = activations
        elif self.attention == "int8":
            dense = quantised + activations
        else:
            dense = self._k_and_v_bytes + activations  # another package makes its own copies
        if self.sparse == "veda":
            sparse = veda_working_bytes(self.files, config, self.grid, self.tokens, self.compute_bytes)
        elif self.sparse == "vdn":
            return self._vdn_working_bytes(chunk, activations)
        else:
            choice = 16 * config.heads * ceil(chunk / SPARSE_BLOCK) * ceil(self.tokens / SPARSE_BLOCK)
            sparse = quantised + choice
        return max(dense, sparse + activations) if self.sparse else dense

    def _vdn_working_bytes(self, chunk: int, activations: int) -> int:
        """The largest of: the scans, padding K and V and rounding them to 8 bits, and a chunk's work."""
        config = self.transformer
        frames = self.grid[0]
        matrices = frames * config.attention_dim * config.head_width  # values in one matrix for each frame and head
        narrow = self.tokens * (4 * config.heads + 2 * config.head_width) * self.compute_bytes
        lasting = narrow + matrices * self.compute_bytes

        a_group = self.tokens * HEADS_AT_ONCE * config.head_width * (3 * self.compute_bytes + FP32 + self._temporaries)
        scans = 3 * FP32 * matrices + a_group
        padding = SPARSE_BLOCK * frames * config.attention_dim * self.compute_bytes
        a_copy = self._k_and_v_bytes // 2 + padding
        quantised = 2 * self.tokens * config.attention_dim
        # A chunk runs once K and V are freed, with the linear branch's answers and gates beside its own tensors.
        in_a_chunk = quantised + activations + 3 * chunk * config.attention_dim * self.compute_bytes
        projecting = chunk * config.dim * (self.compute_bytes + self._temporaries)
        return lasting + max(projecting + max(scans, a_copy, quantised + padding), in_a_chunk - self._k_and_v_bytes)

    @property
    def _lasting_bytes(self) -> int:
        """The small tensors that live through all steps."""
        config = self.transformer
        solver = FP32 * SOLVER_LATENTS * self.tokens * config.video_channels * PATCH**2
        rope_and_groups = self.tokens * (2 * FP32 * 3 * ROPE_FREQUENCIES + 8)
        conditions = FP32 * (self._text_rows + self._keyframe_rows) * config.dim
        predictor = predictor_bytes(self.files, config) if self.sparse == "veda" else 0
        return solver + rope_and_groups + conditions + predictor + self._step_modulation_bytes

    # The VAEs

    def to_decode(self, strips: int) -> int:
        _, height, width, _ = self.window
        vae = vae_peak_bytes(self.files, self.transformer, height, width, self.vae_bytes, strips, self.encodes)
        return WORKSPACE + self._stem_bytes + vae

    # Time

    @property
    def block_operations(self) -> int:
        work = self.block_work()
        return work.self_attention + work.linears

    @property
    def decode_operations(self) -> int:
        return prod(self.grid) * DECODE_OPERATIONS

    def block_work(self) -> BlockWork:
        config = self.transformer
        return BlockWork(
            self_attention=4 * self.tokens**2 * config.attention_dim,
            cross_attention=0,
            linears=2 * self.tokens * config.dim * (4 * config.attention_dim + 3 * config.ffn_dim),
            traffic=self.tokens * config.dim * (ROW_TRAFFIC + (LORA_TRAFFIC if self.lora_bytes else 0)),
        )

    def decode_work(self, strips: int) -> DecodeWork:
        """The decoder is a transformer, whose time is in its matmuls."""
        return DecodeWork(operations=self.decode_operations, traffic=0)


def _converted_bytes(shapes: Shapes, linear_bytes: int) -> int:
    """The bytes of a block's tensors as they run."""

    def tensor_bytes(shape: tuple[int, ...]) -> int:
        alignment = 1024
        if len(shape) == 2:  # a matrix, with a scale and a bias for each row
            return prod(shape) * linear_bytes + 2 * FP32 * shape[0] + alignment
        return FP32 * prod(shape) + alignment

    return sum(map(tensor_bytes, shapes.values()))
