"""What the application asks of a family of models, such as Wan. Nothing here imports torch, so a dry run can use it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from models.footprint import Footprint, RunOptions, WindowSize
from shared.errors import UserError
from shared.weights.storage import Storage

if TYPE_CHECKING:
    from models.bench import Bench
    from models.runtime import Runtime

# Where each part of a model is, such as "transformer" or "vae". The keys follow the order of `Family.parts`.
Files = Mapping[str, Path]
# A transformer's dimensions, as a frozen dataclass of the family's own. The application only compares these.
Config = Any
LORA = "lora"  # in `Contents.part` and `Spec.variant`, beside the names of a model's parts


class ForeignFile(UserError):
    """A family's answer to a file or folder that is plainly not one of its own, so another's refusal says more."""


@dataclass(frozen=True)
class Licence:
    """A licence that restricts who may use a model. The user must accept it before anything is fetched or run."""

    id: str  # what the setting `accept_licences` holds
    warning: str  # the restriction, in whole sentences
    url: str


@dataclass(frozen=True)
class Limit:
    """The only values of a job key that a model can run with."""

    key: str
    allowed: tuple[object, ...]
    reason: str  # follows the model's name, and ends with the way out


@dataclass(frozen=True)
class Traits:
    """The facts about a model that decide which jobs it can run."""

    inputs: tuple[str, ...]  # the job keys of the images and videos that it takes
    needs_first_frame: bool
    needs_last_frame: bool
    can_continue: bool  # it can start from given frames, so a long video can be made window by window
    has_control: bool  # it has a control branch, which runs even when the job gives no control video
    may_be_expert: bool  # a transformer of this shape can be the high- or low-noise expert of a pair
    layers: int
    heads: int
    head_width: int
    trained_attention: str | None  # the sparse attention mode that it was trained with, and must run with
    riflex_from: int  # frames: RIFLEx changes nothing in a shorter window
    makes_sound: bool = False
    clip_frames: range | None = None  # the lengths that it knows, if it makes every clip or shot as one window
    limits: tuple[Limit, ...] = ()
    # The sparse attention modes that it has separate weights for, each with the parts that only that mode needs.
    attention_parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    splits_among_ranks: bool = True  # several GPUs can share one clip
    overflows_fp16: bool = False
    # In a picture's shape, it keeps the short side of its usual size, and not the area. It stretches a picture of
    # another shape, so a preset's size follows the picture too.
    keeps_short_side: bool = False
    licence: Licence | None = None

    @property
    def has_windows(self) -> bool:
        """Whether a long clip is made window by window."""
        return self.can_continue and self.clip_frames is None

    def is_limited(self, key: str) -> bool:
        """Whether the model refuses some values of that job key."""
        return any(limit.key == key for limit in self.limits)


@dataclass(frozen=True)
class SparseDefaults:
    """The settings of one sparse attention mode that suit a model, for a job that gives none."""

    density: float  # the share of attention blocks to compute
    dense_share: float  # the share of the steps, from the first on, that stay dense
    dense_layers: int  # how many of the first layers stay dense
    only_steps: int | None = None  # if its weights were distilled for that many, with a mask that nothing can change


@dataclass(frozen=True)
class LoraInfo:
    """What a LoRA's header says about using it with one model."""

    notices: tuple[str, ...]
    block_bytes: int  # the most that it adds to one block, at 16 bits
    working_bytes: int = 0  # what applying it takes on the device for a moment, at 16 bits
    left_out: str = ""  # its tensors that fit nothing, in words


@dataclass(frozen=True)
class Contents:
    """A part of a model that a file holds, as its header shows."""

    part: str  # one of `Family.parts`, or `LORA`. Either expert is a "transformer"
    variant: str  # the file fits the models whose `Spec.variant` for that part is equal to this
    title: str  # what it is, in words for a listing
    storage: Storage


class Spec(Protocol):
    """The description of one model, from its definition and file headers. It holds no weights, and can be pickled."""

    @property
    def config(self) -> Config: ...

    @property
    def traits(self) -> Traits: ...

    def multiples(self, vae: Path) -> tuple[int, int]:
        """Returns (s, t) for this VAE: width and height must be multiples of s, and frame counts go up by t."""

    def anchored(self) -> Self | None:
        """The same model with the conditioning of SVI 2 Pro, or None if that is not made for it."""

    def same_task(self, other: Self) -> tuple[bool, ...]:
        """A sort key for how closely the other model's inputs match: a bool for each aspect, most important first."""

    def can_use_parts_of(self, other: Self) -> bool:
        """Whether the other model's text encoder and VAE would fit this one."""

    def check_definition(self, id: str, parts: Collection[str]) -> None:
        """Raises `UserError` if the transformer contradicts the conditioning or the parts that its definition names."""

    def check_part(self, part: str, path: Path) -> None:
        """Raises `UserError` unless the file or folder is whole, and fits the model as that part."""

    def variant(self, part: str) -> str:
        """The `Contents.variant` of the files that fit the model as that part, or as a `LORA`."""

    def inspect_lora(self, path: Path, transformer: Path | None = None) -> LoraInfo:
        """Raises `UserError` if the LoRA was made for another model, or cannot be used with that transformer file.

        The transformer may be still to be downloaded.
        """

    def sparse_defaults(self, mode: str) -> SparseDefaults: ...

    def footprint(self, files: Files, window: WindowSize, options: RunOptions) -> Footprint:
        """The bytes and operations of a job whose longest window has that size. The files need not be there yet."""

    def runtime(self, files: Files) -> "Runtime":
        """The model with these files, ready to load and run. This imports torch."""

    def bench(self) -> "Bench":
        """What the `bench` command needs of the model. This imports torch."""


@dataclass(frozen=True)
class Match:
    """What a family recognised in a user's folder or transformer file."""

    spec: Spec
    parts: dict[str, Path]  # those that the folder holds, or the one file as "transformer"
    boundary: float | None  # the timestep at which the experts switch, if the folder states it


class Family(Protocol):
    """Models that share their code. `models/registry.py` lists the families."""

    parts: tuple[str, ...]  # saved latents are keyed by the files in this order, so it must not change
    required_parts: tuple[str, ...]
    conditionings: tuple[str, ...]  # the values that a definition's "conditioning" can have
    config_type: type[Config]  # what a definition's "transformer" is read as
    default_boundary: float  # the timestep at which two experts switch, where nothing else states it

    def identify(self, path: Path) -> Match:
        """Reads a user's folder or transformer file. Raises `UserError` if it is no model of this family."""

    def read_contents(self, path: Path) -> tuple[Contents, ...]:
        """What a weights file, a checkpoint's folder or a tokenizer.json holds. Empty if it is not of this family.

        Raises `UserError` if it is damaged, or is of a kind that cannot be run.
        """

    def find_parts(self, folder: Path) -> dict[str, Path]:
        """The path of each part that a model's folder holds. Raises `UserError` if it is no such folder."""

    def read_config(self, transformer: Path) -> Config:
        """A transformer's dimensions, from the headers of its file or folder."""

    def inputs(self, conditioning: str) -> tuple[str, ...]:
        """The job keys of the images and videos that a model with this conditioning takes."""

    def spec(self, config: Config, conditioning: str) -> Spec:
        """The model whose transformer has these dimensions."""

    def import_runtime(self) -> None:
        """Imports what `Spec.runtime` needs, which takes seconds, with `attention_packages_hidden`."""
