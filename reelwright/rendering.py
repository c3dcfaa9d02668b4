"""One job's way from prompt to frames. Running out of memory costs it no finished work."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from models.wan.files import WanFiles
from models.wan.loading import LoadedTransformer
from models.wan.pipeline import Denoiser, Sampling
from models.wan.state import Execution
from models.wan.vae.decode import decode
from reelwright.caches import latent_cache, prompt_cache
from reelwright.catalogue import Model
from reelwright.folders import data_folder
from reelwright.guard import guarded
from reelwright.job import ResolvedJob
from reelwright.loaded import Loaded
from reelwright.plan import Plan
from shared.attention.router import Attention
from shared.errors import UserError
from shared.kernels.select import load_kernels
from shared.memory.device import capped, paced, release
from shared.memory.graphs import Eager, Graphs
from shared.memory.plan import MOST_STRIPS
from shared.monitor import Monitor
from shared.weights.header import identity


class Rendering:
    """Making one runs the job as far as its latents; `frames` decodes them as it is read."""

    def __init__(
        self, job: ResolvedJob, model: Model, files: WanFiles, plan: Plan, loaded: Loaded, monitor: Monitor
    ) -> None:
        self.plan, self._job, self._model, self._files = plan, job, model, files
        self._loaded, self._device, self._monitor = loaded, loaded.device, monitor
        self._attention = Attention(plan.attention, monitor.notice)
        self._key = job.model_dump(exclude={"format", "preset"}), identity(files.transformer)
        if self._device.type == "cuda":
            torch.cuda.init()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
        if saved := latent_cache().get(self._key):
            monitor.notice("An earlier run of this job had finished denoising, so it is only decoded.")
            self._latents = saved["latents"]
        else:
            self._latents = self._denoise()
            self._keep_latents()
        self.frames = self._decode()

    @property
    def attention(self) -> str:
        return "+".join(sorted(self._attention.ran)) or self.plan.attention

    def peak_vram(self) -> int | None:
        return torch.cuda.max_memory_reserved(self._device) if self._device.type == "cuda" else None

    def finish(self) -> None:
        """For when the video is safely on disk."""
        del self._latents
        latent_cache().discard(self._key)
        if "denoise" in self._monitor.seconds:
            self.plan.record_times(self._monitor.seconds)

    def _within_budget(self) -> AbstractContextManager[None]:
        budget = self.plan.machine.budget
        return capped(self._device, budget.vram - budget.context)

    def _transformer(self) -> LoadedTransformer:
        return self._loaded.transformer(self._files, self._model.config, self.plan.choices)

    def _denoise(self) -> Tensor:
        denoiser = None
        while True:
            try:
                denoiser = denoiser or self._begin()
                self._load()
                self._step_through(denoiser)
                return denoiser.latents[0].cpu()
            except torch.OutOfMemoryError as error:
                if not (smaller := self.plan.smaller()):
                    raise UserError(
                        "The card ran out of memory even on the smallest plan. Close other programs that use it, or "
                        "choose a smaller size or fewer frames."
                    ) from error
            self.plan = smaller
            self._monitor.notice("The card ran out of memory, so the job goes on from its last step with less.")
            release(self._device)

    def _begin(self) -> Denoiser:
        job = self._job
        self._transformer()  # lets go of another model's blocks
        texts = [self._encode(text) for text in (job.prompt, job.negative_prompt)[: self.plan.needs.passes]]
        with self._monitor.timed("load"), self._within_budget():
            self.plan = guarded(self.plan, job, self._model, self._files.transformer, texts[0], self._monitor)
        self._attention = Attention(self.plan.attention, self._monitor.notice)
        sampling = Sampling(job.sampler, job.steps, job.shift, job.guidance, job.seed)
        return Denoiser(self.plan.needs.latent, texts, sampling, self._device)

    def _load(self) -> None:
        if self.plan.machine.offload != "mmgp":
            with self._monitor.timed("load"), self._within_budget():
                self._transformer().store.arrange(self.plan.memory.resident, self.plan.memory.pinned, self._monitor)

    def _encode(self, prompt: str) -> Tensor:
        files, choices = self._files, self.plan.choices
        key = prompt, identity(files.text_encoder), str(files.tokenizer), choices.text, self.plan.machine.name
        with self._monitor.timed("text"), self._within_budget():
            if not (encoded := prompt_cache().get(key)):
                encoder = self._loaded.text_encoder(files, choices)
                rows, dropped = encoder.encode(prompt, partial(self._monitor.progress, "text"))
                encoded = prompt_cache().put(key, {"rows": rows, "dropped": torch.tensor(dropped)})
        if dropped := int(encoded["dropped"]):
            self._monitor.notice(f"A prompt is too long for the model: its last {dropped} tokens have no effect.")
        return encoded["rows"]

    def _step_through(self, denoiser: Denoiser) -> None:
        transformer, machine, memory = self._transformer(), self.plan.machine, self.plan.memory
        running = (
            transformer.running_under_mmgp(machine.profile) if machine.offload == "mmgp" else transformer.running()
        )
        with self._within_budget(), running as model, self._monitor.timed("denoise"):
            execution = Execution(
                load_kernels(self.plan.choices.fused),
                self._attention,
                self._graphs(),
                memory.chunk,
                memory.together,
                paced(transformer.store.link, self._monitor.check),
            )
            denoiser.run(model, execution, self._monitor)

    def _graphs(self) -> Eager:
        if not self.plan.needs.graphs:
            return Eager()
        if not self._attention.graph_safe(self._device):
            self._monitor.notice(f'Graphs are off, because attention "{self.plan.attention}" is not safe to record.')
            return Eager()
        return Graphs()

    def _keep_latents(self) -> None:
        try:
            latent_cache().put(self._key, {"latents": self._latents})
        except UserError as error:  # the video may still have room
            self._monitor.notice(str(error))

    def _decode(self) -> Iterator[np.ndarray]:
        strips, given = self.plan.memory.strips, 0
        while True:
            try:
                with self._within_budget(), closing(self._decode_in(strips)) as frames:
                    for frame in islice(frames, given, None):
                        given += 1
                        yield frame
                return
            except torch.OutOfMemoryError as error:
                if strips >= MOST_STRIPS:
                    raise UserError(
                        "The card ran out of memory while decoding. The latents are kept: free some memory and run "
                        f"the same job with --seed {self._job.seed} to decode them."
                    ) from error
            strips *= 2
            self._monitor.notice("The card ran out of memory while decoding, so it goes on in strips.")
            self._transformer().store.evict()
            release(self._device)

    def _decode_in(self, strips: int) -> Generator[np.ndarray, None, None]:
        done, total = 0, self._job.frames * min(strips, self._latents.shape[2])

        def on_frame() -> None:
            nonlocal done
            done += 1
            self._monitor.progress("decode", done, total)

        with self._monitor.timed("decode"):
            vae, kernels = self._loaded.vae(self._files, self.plan.choices), load_kernels(self.plan.choices.fused)
            yield from decode(vae, self._latents, kernels, strips, data_folder(), on_frame)
