"""What the render pipeline asks of a model family: the half of the interface that needs torch.

`models/family.py` is the other half. The pipeline decides what is loaded when, and within how much memory. A family
decides what its models compute.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from shared.attention.sparse.sparsity import Sparsity
from shared.execution import Execution
from shared.kernels.plain import Kernels
from shared.memory.disk_cache import DiskCache
from shared.sampling.caches import StepCache
from shared.sampling.levels import Levels
from shared.sampling.phases import Step
from shared.streamed_model import StreamedModel
from shared.weights.precision import Precision

OnProgress = Callable[[int, int], None]  # gets how much is done, and the total


@dataclass(frozen=True)
class DrivingVideo:
    """One window of a video whose movement the clip follows."""

    frames: np.ndarray  # uint8, in a size of its own. Those beyond the window's are padding
    full_window: int  # how many frames the job's longest window may have
    area: int  # the pixels from which the sizes of both videos were rounded down


@dataclass(frozen=True)
class WindowInputs:
    """The images and videos that one window is given.

    Videos are uint8 [F, height, width, 3]. Images are as the user gave them.
    """

    frames: int
    height: int
    width: int
    lead: np.ndarray | None = None  # the frames that the window continues from
    lead_latents: Tensor | None = None  # [C, F, H, W]: those of `lead` but its first frame, if a window made them
    anchor: Image | None = None  # the picture that every window of a long take keeps to
    image: Image | None = None
    end_image: Image | None = None
    source_video: np.ndarray | None = None  # the video to restyle
    control_video: np.ndarray | None = None  # may end early
    control_mask: np.ndarray | None = None  # if it ends early, its last frame is repeated
    control_scale: float = 1.0
    references: Sequence[Image] = ()
    driving: DrivingVideo | None = None


@dataclass(frozen=True)
class Sampling:
    """How one window is sampled."""

    levels: Levels
    seed: int
    first_step: int = 0  # earlier steps are left out, to keep something of a source video
    nag_scale: float = 1.0
    cfg_zero_star: bool = False
    riflex: bool = False
    sparsity: Sparsity | None = None
    cache: StepCache | None = None


class Sound(NamedTuple):
    """Sound that a model has made."""

    samples: np.ndarray  # [channels, length], in -1 to 1
    rate: int  # samples a second


class TextEncoder(Protocol):
    """Turns prompts into embeddings."""

    def encode_all(
        self, prompts: Sequence[str], on_layer: OnProgress, images: Sequence[Image] = ()
    ) -> list[tuple[Tensor, int]]:
        """Each prompt's embeddings [tokens, width] on the CPU, and how many of its tokens did not fit.

        The weights are read once for all. An encoder that cannot do that returns the first prompt's result alone.
        A prompt's result does not depend on the others. `images` come from `Runtime.prompt_images`.
        """


class ImageEncoder(Protocol):
    """Turns images into embeddings."""

    def encode(self, images: Sequence[Image], on_layer: OnProgress) -> Tensor:
        """Returns the embeddings [images, tokens, width] on the CPU."""


class VideoVae(Protocol):
    """Turns frames into latents and back. It tiles each frame into horizontal `strips`; more take less memory."""

    stride: int  # pixels to a latent, along a side
    time_stride: int  # frames to a latent frame

    def encode(self, video: Iterable[Tensor], kernels: Kernels, strips: int, on_progress: OnProgress) -> Tensor:
        """Takes frames [height, width, 3] in -1 to 1, and may read them several times. Returns [C, F, H, W]."""

    def decode(
        self, latents: Tensor, kernels: Kernels, strips: int, scratch: Path, on_progress: OnProgress
    ) -> Iterator[np.ndarray]:
        """Yields uint8 frames [height, width, 3]. It may keep temporary files in `scratch`."""


class SoundVae(Protocol):
    """Turns latents into sound."""

    def decode(self, latents: Tensor) -> Sound:
        """Takes `Denoising.sound_latents`, and leaves nothing on the device."""


class MediaEncoders(Protocol):
    """The VAE and image encoders that the pipeline passes to a family. They load on demand, within the budget."""

    def encode_video(self, video: Iterable[Tensor]) -> Tensor:
        """As `VideoVae.encode`, with the result on the CPU."""

    def encode_images(self, images: Sequence[Image]) -> Tensor:
        """As `ImageEncoder.encode`."""


class Denoising(Protocol):
    """One window's denoising loop. It can stop after any step, and it can be pickled to go to other ranks."""

    step: int  # the next one to take
    skipped: set[int]  # the steps that a step cache skipped
    tally: list[int]  # sparse attention's counts: [blocks computed, total blocks]

    @property
    def latents(self) -> Tensor:
        """What `VideoVae.decode` takes, on the CPU."""

    @property
    def sound_latents(self) -> Tensor | None:
        """What `SoundVae.decode` takes, on the CPU. None if the model makes no sound."""

    @property
    def tokens(self) -> int:
        """The length of the sequence that ranks divide between them."""

    def run(self, model: Any, execution: Execution, steps: Sequence[Step], on_step: Callable[[Tensor], None]) -> None:
        """Takes those of `steps` that are still to come, and leaves nothing on the device.

        `model` is what `StreamedModel.running` yields. `on_step` gets the estimate of the clean latents.
        """

    def state(self) -> dict[str, Tensor]:
        """All that is needed to resume exactly. The names "latents" and "sound" are those of a finished window."""

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Goes back to a state, and moves it to the CPU."""


class Runtime(Protocol):
    """One model with its files, ready to load and run. It holds no weights, and it can be pickled."""

    @property
    def joined_weights(self) -> tuple[Path, ...]:
        """The files whose weights `open_transformer` adds to those of the checkpoint."""

    def load_text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder: ...

    def load_image_encoder(self, device: torch.device) -> ImageEncoder | None: ...

    def load_vae(self, device: torch.device, dtype: torch.dtype) -> VideoVae: ...

    def load_sound_vae(self, device: torch.device) -> SoundVae | None: ...

    def open_transformer(
        self, path: Path, precision: Precision, device: torch.device, cache: DiskCache, kernels: Kernels
    ) -> StreamedModel[Any, Any]:
        """Opens one expert's checkpoint, without loading its blocks."""

    def prompt_images(self, inputs: WindowInputs) -> Sequence[Image]:
        """The images that the text encoder reads together with the window's prompt."""

    def begin(
        self, inputs: WindowInputs, texts: list[Tensor], sampling: Sampling, encoders: MediaEncoders
    ) -> Denoising:
        """Encodes a window's inputs and draws its noise.

        `texts` holds the prompt's embeddings and, if the job needs them, the negative prompt's and the driving
        prompt's.
        """

    def fast_path_error(self, fast: Any, execution: Execution, exact: Any, text: Tensor) -> float:
        """The relative error of `fast`, run with `execution`, against `exact`. Both come from `open_transformer`."""
