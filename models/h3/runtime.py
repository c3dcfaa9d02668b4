"""H3's models, as the render pipeline loads and runs them. See `models/runtime.py` for each method's contract.

What needs diffusers or transformers is imported late, so that the transformer can load while those libraries import.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from PIL.Image import Image
from torch import Tensor

from models.family import Files
from models.h3.attention import SparseMethod
from models.h3.config import TransformerConfig
from models.h3.fidelity import difference
from models.h3.keyframes import keyframes_of, pixels_of
from models.h3.lengths import audio_latents, grid_of
from models.h3.loading import LoadedTransformer
from models.h3.sequence import Layout, Prompt
from models.h3.sparse import SolAttention, VedaAttention
from models.h3.vdn import VdnWindows
from models.h3.vdn_files import ADAPTERS, BRANCH
from models.h3.veda_files import PART as PREDICTOR
from models.runtime import MediaEncoders, OnProgress, Sampling, Sound, VideoVae, WindowInputs
from shared.attention.shield import attention_packages_hidden
from shared.attention.sparse.sparsity import Sparsity
from shared.execution import Execution
from shared.kernels.plain import Kernels
from shared.memory.disk_cache import DiskCache
from shared.weights.precision import Precision

if TYPE_CHECKING:
    from models.h3.denoise import Denoiser
    from models.h3.text import TextEncoder


def import_libraries() -> None:
    """Imports the modules that need diffusers or transformers. Call it before any other import of one of them."""
    with attention_packages_hidden():
        for module in ("denoise", "text", "vae", "vae_audio"):
            import_module(f"models.h3.{module}")


@dataclass(frozen=True)
class H3Runtime:
    """One H3 model with its files. See `models.runtime.Runtime`."""

    config: TransformerConfig
    files: Files

    @property
    def joined_weights(self) -> tuple[Path, ...]:
        """VDN's files. A job has them only if that is its attention."""
        return tuple(self.files[part] for part in (BRANCH, *ADAPTERS) if part in self.files)

    def load_text_encoder(self, device: torch.device, dtype: torch.dtype) -> "PromptEncoder":
        import_libraries()
        from models.h3.text import TextEncoder

        return PromptEncoder(TextEncoder(self.files["text_encoder"], self.files["tokenizer"], device, dtype))

    def load_image_encoder(self, device: torch.device) -> None:
        """There is none: the text encoder reads the images."""

    def load_vae(self, device: torch.device, dtype: torch.dtype) -> VideoVae:
        import_libraries()
        from models.h3 import vae

        return vae.VideoVae(self.files["vae"], device, dtype)

    def load_sound_vae(self, device: torch.device) -> "SoundVae":
        return SoundVae(self.files["audio_vae"], device)

    def open_transformer(
        self, path: Path, precision: Precision, device: torch.device, cache: DiskCache, kernels: Kernels
    ) -> LoadedTransformer:
        adapters = [self.files[part] for part in ADAPTERS if part in self.files]
        return LoadedTransformer(path, self.config, precision, device, cache, kernels, self.files.get(BRANCH), adapters)

    def prompt_images(self, inputs: WindowInputs) -> list[Image]:
        return list(keyframes_of(inputs).values())

    def begin(
        self, inputs: WindowInputs, texts: list[Tensor], sampling: Sampling, encoders: MediaEncoders
    ) -> "Denoiser":
        import_libraries()
        from models.h3.denoise import Denoiser

        prompt = Prompt.unpacked(texts[0])
        keyframes = keyframes_of(inputs)
        encoded = [encoders.encode_video([pixels_of(image)]) for image in keyframes.values()]
        grid = grid_of(inputs.frames, inputs.height, inputs.width)
        layout = Layout(len(prompt.rows), tuple(keyframes), audio_latents(inputs.frames), grid)
        clean = torch.cat(encoded, 1) if encoded else None
        return Denoiser(self.config, layout, prompt, clean, sampling, self.load_sparse)

    def load_sparse(self, sparsity: Sparsity, layout: Layout, device: torch.device) -> SparseMethod:
        """The job's sparse mode, set up for a sequence."""
        if sparsity.mode == "vdn":
            return VdnWindows(sparsity, layout, device)
        arguments = sparsity, layout.grid, layout.video_rows.start, device
        if sparsity.mode == "veda":
            return VedaAttention(*arguments, self.files[PREDICTOR])
        return SolAttention(*arguments)

    def fast_path_error(
        self, fast: LoadedTransformer, execution: Execution, exact: LoadedTransformer, text: Tensor
    ) -> float:
        return difference(fast, execution, exact, Prompt.unpacked(text))


@dataclass(frozen=True)
class PromptEncoder:
    """See `models.runtime.TextEncoder`. The embeddings are a packed `Prompt`."""

    encoder: "TextEncoder"

    def encode_all(
        self, prompts: Sequence[str], on_layer: OnProgress, images: Sequence[Image] = ()
    ) -> list[tuple[Tensor, int]]:
        """Encodes only the first prompt. A later one may come with other images, and would read the weights again."""
        return [(Prompt(*self.encoder.encode(prompts[0], images, on_layer)).packed(), 0)]


@dataclass(frozen=True)
class SoundVae:
    """See `models.runtime.SoundVae`. Its weights are on the device only while it decodes."""

    path: Path
    device: torch.device

    def decode(self, latents: Tensor) -> Sound:
        import_libraries()
        from models.h3.vae_audio import SAMPLE_RATE, decode_sound

        return Sound(decode_sound(self.path, latents, self.device).numpy(), SAMPLE_RATE)
