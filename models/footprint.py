"""What a model family tells the planner about one job: the bytes and operations that it takes. Imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from shared.attention.sparse.sparsity import Grid
from shared.memory.driving_cache import DrivingCache
from shared.parallel.layout import Layout


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a job runs, as far as that decides its memory. These are the same for every family."""

    passes: int  # the most passes of the transformer in one step
    steps: int
    linear_bytes: int  # per weight and per input of a block's linears
    compute_bytes: int  # per number of their outputs, and of attention
    text_bytes: int  # per number in the text encoder
    vae_bytes: int  # per number in the VAE
    attention: str  # the dense mode
    fused: bool  # the Triton kernels run, instead of plain PyTorch
    sparse: str | None = None  # the sparse mode
    graphs: bool = False  # blocks are recorded in CUDA graphs
    experts: int = 1  # how many stay loaded side by side
    encodes: bool = False  # images or video pass through the VAE
    nag: bool = False  # normalised attention guidance is on
    cached: bool = False  # a step cache is on
    lora_bytes: int = 0  # of the LoRAs beside each block
    lora_working_bytes: int = 0  # of the temporaries of a LoKr or LoHa
    footage_bytes: int = 0  # the RAM for the frames of input videos
    layout: Layout = field(default_factory=Layout)  # how several ranks share the job


class WindowSize(NamedTuple):
    """The pixels of one window."""

    frames: int
    height: int
    width: int
    reference_images: int = 0


class BlockWork(NamedTuple):
    """One pass through one block, by kind of work."""

    self_attention: int  # operations
    cross_attention: int
    linears: int
    traffic: int  # bytes moved by memory-bound kernels


class DecodeWork(NamedTuple):
    """The decoding of one window."""

    operations: float
    traffic: float  # bytes moved by memory-bound kernels


class Footprint(RunOptions, ABC):
    """An estimate, from shapes alone, of the memory and operations of a job's longest window on the busiest rank.

    A family's subclass is a frozen dataclass, so the planner tries other options with `dataclasses.replace`.
    It satisfies `shared.memory.plan.Needs`. The methods named `to_...` give peak bytes on the device, besides blocks.
    """

    driving_cache = DrivingCache()  # only a model with a driving video has a choice

    def alternatives(self) -> Sequence[Self]:
        """The same job with each choice of `driving_cache`, the fastest first."""
        return [self]

    @property
    def host_bytes(self) -> int:
        """The RAM that the job holds besides blocks and input frames."""
        return 0

    def details(self) -> list[str]:
        """The lines that the family adds to the description of a plan."""
        return []

    @abstractmethod
    def resized(self, window: WindowSize) -> Self:
        """The same job with another size of window."""

    @abstractmethod
    def video_tokens(self, window: WindowSize) -> int:
        """The tokens of a window's own frames, without reference images or padding."""

    @property
    @abstractmethod
    def grid(self) -> Grid:
        """The window's tokens along frames, rows and columns."""

    @property
    @abstractmethod
    def tokens(self) -> int:
        """The tokens that this rank computes."""

    @property
    @abstractmethod
    def blocks(self) -> int:
        """The number of blocks, of all the experts that stay loaded."""

    @property
    @abstractmethod
    def block_bytes(self) -> int:
        """The size of the largest block, with its LoRAs."""

    @property
    @abstractmethod
    def text_keys_bytes(self) -> int:
        """The bytes to cache every block's cross-attention K and V across steps."""

    @abstractmethod
    def to_prepare(self) -> int:
        """Peak device bytes while encoding the prompts and loading the blocks."""

    @abstractmethod
    def to_denoise(self, chunk: int, lanes: int) -> int:
        """Peak device bytes in a step, with `chunk` tokens at a time and `lanes` CFG passes in memory at once."""

    @abstractmethod
    def to_decode(self, strips: int) -> int:
        """Peak device bytes in the VAE, with each frame tiled into that many horizontal strips."""

    @property
    @abstractmethod
    def block_operations(self) -> int:
        """The operations of one pass through one block, on this rank."""

    @property
    @abstractmethod
    def decode_operations(self) -> int:
        """A number in proportion to the operations of decoding, which is enough to scale a measured time."""

    @abstractmethod
    def block_work(self) -> BlockWork:
        """The operations and memory traffic of one block, to estimate the time on a card named by --card."""

    @abstractmethod
    def decode_work(self, strips: int) -> DecodeWork:
        """The operations and memory traffic of decoding one window, for the same estimate."""
