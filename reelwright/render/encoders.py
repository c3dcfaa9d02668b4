"""Runs the models around the transformer: the text encoder, the image encoder, and the VAEs."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from models.family import Files
from models.runtime import Runtime, VideoVae
from reelwright.render.budget import Budget
from reelwright.render.disk_caches import preview_cache, prompt_cache
from reelwright.render.model_cache import ModelCache
from reelwright.render.picture_cache import clip_contents, image_contents
from shared.errors import UserError
from shared.folders import data_folder
from shared.kernels.plain import Kernels
from shared.kernels.select import load_kernels
from shared.media.preview import fit_colours
from shared.media.wav import wav_bytes
from shared.memory.plan import MOST_STRIPS
from shared.monitor import Monitor
from shared.weights.header import identity
from shared.weights.precision import DTYPES

PROMPTS_AT_ONCE = 16  # so many of the longest take half of the prompt cache


class Encoders:
    """One job's encoders and decoder. Each is loaded when first needed, and runs within the budget.

    If the VAE runs out of memory, it tries again with the picture cut into twice as many strips.
    """

    def __init__(self, runtime: Runtime, files: Files, models: ModelCache, budget: Budget, monitor: Monitor) -> None:
        self._runtime = runtime
        self._files = files
        self._models = models
        self._budget = budget
        self._monitor = monitor
        self._fewest_strips = 1

    def encode_text(self, prompt: str, later_prompts: Iterable[str] = (), images: Sequence[Image] = ()) -> Tensor:
        """A prompt's embeddings [tokens, width], from the disk cache if they are there.

        Otherwise some of `later_prompts` are encoded into the cache with it: reading the weights is most of the work.
        `images` are those that the encoder reads with the prompt.
        """
        with self._monitor.timed("text"):
            cached = prompt_cache().get(self._text_key(prompt, images))
            encoded = cached or self._encode_prompts(prompt, later_prompts, images)
        if dropped := int(encoded["dropped"]):
            self._monitor.notice(f"A prompt is too long for the model: its last {dropped} tokens have no effect.")
        return encoded["rows"]

    def encode_images(self, images: Sequence[Image]) -> Tensor:
        """The images' embeddings [images, tokens, width]."""
        weights = identity(self._files["image_encoder"])

        def encode() -> Tensor:
            with self._budget.enforced():
                load = partial(self._runtime.load_image_encoder, self._models.device)
                encoder = self._models.get("image_encoder", weights, load)
                assert encoder, "only a family that has an image encoder asks for it"
                return encoder.encode(images, partial(self._monitor.progress, "image"))

        with self._monitor.timed("image"):
            return self._models.pictures.get((weights, image_contents(images)), encode)

    def encode_video(self, video: Iterable[Tensor]) -> Tensor:
        """The latents [C, F, H, W], on the CPU, of frames [height, width, 3] in -1 to 1."""
        with self._monitor.timed("encode"):
            contents = clip_contents(video)
            if contents is None:
                return self._encode_frames(video)
            backends = self._budget.plan.backends
            rounding = (backends.vae, backends.fused, backends.matmul_shape, self._strips())
            key = (identity(self._files["vae"]), rounding, contents)
            return self._models.pictures.get(key, partial(self._encode_frames, video))

    def decode(self, latents: Tensor) -> Generator[np.ndarray, None, None]:
        """Yields uint8 frames. Raises `torch.OutOfMemoryError` if even the narrowest strips do not fit."""
        yielded = 0  # a retry starts again from the first frame, so it must skip this many
        while True:
            try:
                with (
                    self._monitor.timed("decode"),
                    self._budget.enforced(),
                    closing(self._decode_once(latents)) as frames,
                ):
                    for frame in islice(frames, yielded, None):
                        yielded += 1
                        yield frame
                return
            except torch.OutOfMemoryError:
                if self._strips() >= MOST_STRIPS:
                    raise
            self._use_less_memory("decoding")

    def decode_sound(self, latents: Tensor) -> bytes:
        """The sound, as a WAV file."""
        with self._monitor.timed("decode"), self._budget.enforced():
            vae = self._runtime.load_sound_vae(self._models.device)
            assert vae, "only a family that has a sound VAE makes its latents"
            with suppress(torch.OutOfMemoryError):
                return wav_bytes(*vae.decode(latents))
            self._models.evict_blocks()
            return wav_bytes(*vae.decode(latents))

    def colour_map(self) -> Tensor:
        """The map from this VAE's latents to RGB, for previews. It is fitted once, and cached on disk."""
        key = identity(self._files["vae"])
        if cached := preview_cache().get(key):
            return cached["map"]
        with self._monitor.timed("load"), self._budget.enforced():
            vae = self._vae()

            def encode(video: Tensor) -> Tensor:
                return vae.encode(video, self._kernels(), 1, lambda done, total: self._monitor.check()).cpu()

            fitted = fit_colours(encode, vae.stride, vae.time_stride)
        with suppress(UserError):  # ignore a full disk: the map is quick to fit again
            preview_cache().put(key, {"map": fitted})
        return fitted

    def _text_key(self, prompt: str, images: Sequence[Image] = ()) -> tuple[object, ...]:
        plan = self._budget.plan
        weights = identity(self._files["text_encoder"])
        key = prompt, weights, str(self._files["tokenizer"]), plan.backends.text, plan.machine.name
        return (*key, image_contents(images)) if images else key

    def _encode_prompts(self, prompt: str, later_prompts: Iterable[str], images: Sequence[Image]) -> dict[str, Tensor]:
        """Encodes a prompt and some later ones into the cache, and returns the entry of the first."""
        later = list(islice(self._uncached(later_prompts, but=prompt), PROMPTS_AT_ONCE - 1))
        dtype = self._budget.plan.backends.text
        key = (identity(self._files["text_encoder"]), self._files["tokenizer"], dtype)
        with self._budget.enforced():
            load = partial(self._runtime.load_text_encoder, self._models.device, DTYPES[dtype])
            encoder = self._models.get("text_encoder", key, load)
            encodings = encoder.encode_all([prompt, *later], partial(self._monitor.progress, "text"), images)
        entries = {}
        for text, (rows, dropped) in zip([prompt, *later], encodings, strict=False):
            if rows.isfinite().all():  # a later prompt that fails does so again in its own job
                entry = {"rows": rows, "dropped": torch.tensor(dropped)}
                entries[text] = prompt_cache().put(self._text_key(text, images), entry)
        if prompt not in entries:
            raise UserError("The text encoder gave NaN. Its files may be damaged: download them again.")
        return entries[prompt]

    def _uncached(self, prompts: Iterable[str], but: str) -> Iterator[str]:
        """The prompts that the cache lacks, each once."""
        seen = {but}
        for prompt in prompts:
            if prompt not in seen and not prompt_cache().get(self._text_key(prompt)):
                yield prompt
            seen.add(prompt)

    def _encode_frames(self, video: Iterable[Tensor]) -> Tensor:
        on_progress = partial(self._monitor.progress, "encode")
        while True:
            try:
                with self._budget.enforced():
                    return self._vae().encode(video, self._kernels(), self._strips(), on_progress).cpu()
            except torch.OutOfMemoryError:
                if self._strips() >= MOST_STRIPS:
                    raise
            self._use_less_memory("encoding")

    def _decode_once(self, latents: Tensor) -> Generator[np.ndarray, None, None]:
        on_progress = partial(self._monitor.progress, "decode")
        yield from self._vae().decode(latents, self._kernels(), self._strips(), data_folder(), on_progress)

    def _use_less_memory(self, activity: str) -> None:
        self._fewest_strips = 2 * self._strips()
        self._monitor.notice(f"The card ran out of memory while {activity}, so it goes on in strips.")
        self._models.evict_blocks()

    def _vae(self) -> VideoVae:
        dtype = self._budget.plan.backends.vae
        load = partial(self._runtime.load_vae, self._models.device, DTYPES[dtype])
        return self._models.get("vae", (identity(self._files["vae"]), dtype), load)

    def _kernels(self) -> Kernels:
        backends = self._budget.plan.backends
        return load_kernels(backends.fused, backends.matmul_shape)

    def _strips(self) -> int:
        return max(self._budget.plan.memory.strips, self._fewest_strips)
