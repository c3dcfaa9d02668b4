"""One job's use of the device and of the smaller models. Running out of memory costs it no finished work."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from itertools import count, islice
from typing import TypeVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from models.family import Files
from models.wan.preview import fit_colours
from models.wan.vae.decode import decode
from models.wan.vae.encode import encode
from models.wan.vae.model import Vae
from reelwright.plan.planner import Plan
from reelwright.render.disk_caches import preview_cache, prompt_cache
from reelwright.render.model_cache import Loaded
from shared.errors import UserError
from shared.folders import data_folder
from shared.kernels.plain import Kernels
from shared.kernels.select import load_kernels
from shared.memory.device import capped, recognising_oom, release
from shared.memory.pinning import PinningRefused, pinned_memory
from shared.memory.plan import MOST_STRIPS
from shared.monitor import Monitor
from shared.weights.header import identity

T = TypeVar("T")


class Workshop:
    def __init__(self, files: Files, plan: Plan, loaded: Loaded, monitor: Monitor) -> None:
        self.files, self.loaded, self.monitor = files, loaded, monitor
        self.plan = plan.pinning_at_most(pinned_memory.learned_limit)
        pinned_memory.planned_limit = plan.machine.budget.pinnable
        self._fewest_strips = 1

    @property
    def kernels(self) -> Kernels:
        return load_kernels(self.plan.backends.fused, self.plan.backends.matmul_shape)

    def within_budget(self) -> AbstractContextManager[None]:
        budget = self.plan.machine.budget
        return capped(self.loaded.device, budget.vram - budget.context)

    def shrinking(self, work: Callable[[], T]) -> T:
        """Does the work again under a smaller plan for as long as it runs out of memory."""
        while True:
            try:
                with recognising_oom():
                    return work()
            except PinningRefused:
                self.plan = self.plan.pinning_at_most(pinned_memory.learned_limit)
                self.monitor.notice("The system refused to pin more RAM, so the job goes on with less of it pinned.")
            except torch.OutOfMemoryError as error:
                if not (smaller := self.plan.smaller()):
                    raise UserError(
                        "The card ran out of memory even on the smallest plan. Close other programs that use it, or "
                        "choose a smaller size or fewer frames."
                    ) from error
                self.plan = smaller
                self.monitor.notice("The card ran out of memory, so the job goes on from its last step with less.")
            release(self.loaded.device)

    def read(self, prompt: str) -> Tensor:
        files, backends = self.files, self.plan.backends
        key = prompt, identity(files["text_encoder"]), str(files["tokenizer"]), backends.text, self.plan.machine.name
        with self.monitor.timed("text"), self.within_budget():
            if not (encoded := prompt_cache().get(key)):
                encoder = self.loaded.text_encoder(files, backends)
                rows, dropped = encoder.encode(prompt, partial(self.monitor.progress, "text"))
                encoded = prompt_cache().put(key, {"rows": rows, "dropped": torch.tensor(dropped)})
        if dropped := int(encoded["dropped"]):
            self.monitor.notice(f"A prompt is too long for the model: its last {dropped} tokens have no effect.")
        return encoded["rows"]

    def see(self, images: Sequence[Image]) -> Tensor:
        with self.monitor.timed("image"), self.within_budget():
            return self.loaded.image_encoder(self.files).encode(images, partial(self.monitor.progress, "image"))

    def encode(self, video: Iterable[Tensor]) -> Tensor:
        frames, rows = sum(1 for _ in video), len(next(iter(video))) // self.plan.needs.vae.stride
        while True:
            try:
                with self.monitor.timed("encode"), self.within_budget():
                    on_frame = self._counter("encode", frames * min(self._strips, rows))
                    return encode(self._vae(), video, self.kernels, self._strips, on_frame).cpu()
            except torch.OutOfMemoryError:
                if self._strips >= MOST_STRIPS:
                    raise
            self._make_room("encoding")

    def decode(self, latents: Tensor) -> Iterator[np.ndarray]:
        """Raises torch's error if even the narrowest strips do not fit."""
        given = 0
        while True:
            try:
                with self.within_budget(), closing(self._decoded(latents)) as frames:
                    for frame in islice(frames, given, None):
                        given += 1
                        yield frame
                return
            except torch.OutOfMemoryError:
                if self._strips >= MOST_STRIPS:
                    raise
            self._make_room("decoding")

    def colour_map(self) -> Tensor:
        """For previews."""
        key = identity(self.files["vae"])
        if saved := preview_cache().get(key):
            return saved["map"]
        with self.monitor.timed("load"), self.within_budget():
            vae = self._vae()
            fitted = fit_colours(
                lambda video: encode(vae, video, self.kernels, 1, self.monitor.check).cpu(), vae.config
            )
        with suppress(UserError):  # it is quick to fit again
            preview_cache().put(key, {"map": fitted})
        return fitted

    @property
    def _strips(self) -> int:
        return max(self.plan.memory.strips, self._fewest_strips)

    def _vae(self) -> Vae:
        return self.loaded.vae(self.files, self.plan.backends)

    def _make_room(self, doing: str) -> None:
        self._fewest_strips = 2 * self._strips
        self.monitor.notice(f"The card ran out of memory while {doing}, so it goes on in strips.")
        self.loaded.evict()

    def _decoded(self, latents: Tensor) -> Generator[np.ndarray, None, None]:
        frames = (latents.shape[1] - 1) * self.plan.needs.vae.time_stride + 1
        on_frame = self._counter("decode", frames * min(self._strips, latents.shape[2]))
        with self.monitor.timed("decode"):
            yield from decode(self._vae(), latents, self.kernels, self._strips, data_folder(), on_frame)

    def _counter(self, stage: str, total: int) -> Callable[[], None]:
        done = count(1)
        return lambda: self.monitor.progress(stage, next(done), total)
