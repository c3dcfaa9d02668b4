"""One job's way from prompt to frames, window by window."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from models.family import Files
from models.wan.conditioning import KINDS
from models.wan.denoise import Denoiser, Sampling
from models.wan.preview import picture
from reelwright.catalogue.model import Model
from reelwright.job.options import MAX_SEED, ResolvedJob
from reelwright.plan.planner import Plan
from reelwright.plan.schedule import Window, levels_of, phases_of, windows_of
from reelwright.plan.time_estimate import record_times
from reelwright.render.accuracy_check import AccuracyCheck
from reelwright.render.distributed import LeadingExperts
from reelwright.render.encoders import Workshop
from reelwright.render.inputs import Footage
from reelwright.render.model_cache import Loaded
from reelwright.render.resume import ResumeStore
from reelwright.render.transformers import Transformers
from shared.errors import UserError
from shared.media.colour import matched
from shared.monitor import Monitor


class Rendering:
    """Making one denoises the first window. Reading `frames` decodes it, and makes each later one in its turn."""

    def __init__(
        self, job: ResolvedJob, model: Model, files: Files, plan: Plan, loaded: Loaded, monitor: Monitor
    ) -> None:
        self._job, self._model, self._device, self._monitor = job, model, loaded.device, monitor
        self._windows, self._phases = windows_of(job), phases_of(job)
        self._first_step = self._phases[0].steps[0].index
        self._footage, self._saved = Footage(job), ResumeStore(job, files, monitor)
        self._shop = Workshop(files, plan, loaded, monitor)
        self._experts = (LeadingExperts if plan.machine.ranks else Transformers)(self._shop, model.config, self._phases)
        self._guard = AccuracyCheck(job, model, self._experts.paths.values(), monitor)
        # Now, or blocks that the last job left loaded would be let go.
        self._shop.plan = self._guard.recall(self._shop.plan)
        self._colour_map: Tensor | None = None
        self._tallies: list[list[int]] = []
        self.skipped_steps: list[int] = []  # counted from 0, on through the windows
        if self._device.type == "cuda":
            torch.cuda.init()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
        self.frames = self._frames(self._latents(self._windows[0], self._footage.lead))

    @property
    def plan(self) -> Plan:
        return self._shop.plan

    @property
    def attention(self) -> str:
        sparse = [str(self.plan.backends.sparse)] if self.density else []
        return "+".join([*sparse, *sorted(self._experts.ran)]) or self.plan.attention

    @property
    def density(self) -> float | None:
        """The share of blocks that the sparse calls computed."""
        total = sum(tally[1] for tally in self._tallies)
        return sum(tally[0] for tally in self._tallies) / total if total else None

    def peak_vram(self) -> int | None:
        return torch.cuda.max_memory_reserved(self._device) if self._device.type == "cuda" else None

    def finish(self) -> None:
        """For when the video is safely on disk."""
        self._saved.discard()
        if not self._saved.used:
            record_times(self.plan, self._monitor.seconds)

    def _frames(self, latents: Tensor) -> Iterator[np.ndarray]:
        recent = deque(() if self._footage.lead is None else self._footage.lead, self._job.overlap)
        yield from recent
        for window in self._windows:
            if window.index:
                latents = self._latents(window, np.stack(recent))
            frames: Iterator[np.ndarray] = islice(self._decode(latents), window.lead, None)
            for frame in matched(frames, recent[-1], self._job.colour_match) if window.lead else frames:
                recent.append(frame)
                yield frame

    def _decode(self, latents: Tensor) -> Iterator[np.ndarray]:
        try:
            yield from self._shop.decode(latents)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The card ran out of memory while decoding. The latents are kept: free some memory and run the same "
                f"job with --seed {self._job.seed} to decode them."
            ) from error

    def _latents(self, window: Window, lead: np.ndarray | None) -> Tensor:
        saved, part = self._saved.get(window), f" window {window.index + 1}" * (len(self._windows) > 1)
        if "latents" in saved:
            self._monitor.notice(f"An earlier run of this job had finished denoising{part}, so it is only decoded.")
            return saved["latents"]
        denoiser = self._shop.shrinking(partial(self._begin, window, lead))
        if saved:
            denoiser.restore(saved)
            self._monitor.notice(f"An earlier run of this job had denoised{part} to step {denoiser.step}: it goes on.")
        for phase in self._phases:
            if phase.steps[-1].index >= denoiser.step:
                report, on_step = (partial(call, window, denoiser) for call in (self._report, self._after_step))
                self._shop.shrinking(partial(self._experts.run, phase, denoiser, report, on_step))
        self._tallies.append(denoiser.tally)
        self.skipped_steps += [window.index * self._job.steps + step for step in sorted(denoiser.skipped)]
        self._saved.put(window, {"latents": denoiser.latents})
        return denoiser.latents

    def _begin(self, window: Window, lead: np.ndarray | None) -> Denoiser:
        job, model, shop = self._job, self._model, self._shop
        material, source = self._footage.material(window, lead), self._footage.source(window)
        self._experts.make_way(self._phases[0].expert)
        needs_negative = job.nag_scale != 1 or any(step.passes > 1 for phase in self._phases for step in phase.steps)
        texts = [shop.read(prompt) for prompt in (window.prompt, job.negative_prompt)[: 1 + needs_negative]]
        with self._monitor.timed("load"), shop.within_budget():
            shop.plan = self._guard.check(shop.plan, texts[0])
        if self._monitor.on_preview and self._colour_map is None:
            self._colour_map = shop.colour_map()
        conditioning = KINDS[model.definition.conditioning](material, shop, model.config)
        sampling = Sampling(
            levels_of(job),
            (job.seed + window.index) % (MAX_SEED + 1),
            self._first_step,
            job.nag_scale,
            job.cfg_zero_star,
            job.riflex,
            shop.plan.workload.approximations.sparsity,
            shop.plan.workload.approximations.cache,
        )
        shape = shop.plan.needs.vae.latent_shape(window.frames, job.height, job.width)
        return Denoiser(shape, texts, conditioning, sampling, None if source is None else shop.encode(source))

    def _after_step(self, window: Window, denoiser: Denoiser, estimate: Tensor) -> None:
        if self._saved.is_due:
            self._saved.put(window, denoiser.state())
        if self._monitor.on_preview and self._colour_map is not None:
            self._monitor.on_preview(picture(estimate, self._colour_map))
        self._report(window, denoiser)

    def _report(self, window: Window, denoiser: Denoiser) -> None:
        steps = self._job.steps - self._first_step
        done = window.index * steps + denoiser.step - self._first_step
        self._monitor.progress("denoise", done, len(self._windows) * steps)
