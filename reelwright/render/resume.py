"""Saves a job's work as it goes, so that the same job, run again, resumes from there."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from models.family import Files, Spec
from models.runtime import Denoising
from reelwright.job.options import ResolvedJob
from reelwright.plan.schedule import Window, windows_of
from reelwright.render.disk_caches import latent_cache
from shared.errors import UserError
from shared.files import stamp
from shared.monitor import Monitor
from shared.weights.lora_keys import config_stamps

SAVE_EVERY = 30.0  # seconds


class Denoised(NamedTuple):
    """A finished window's latents."""

    video: Tensor
    sound: Tensor | None = None


class ResumeStore:
    """One job's saved work. Each window has one entry: the denoiser's state at first, and in the end only its latents.

    The key covers the job's options, the model's description, and each file's size and modification time. So a job
    whose inputs or weights have changed starts afresh.
    """

    def __init__(self, job: ResolvedJob, spec: Spec, files: Files, monitor: Monitor) -> None:
        self.was_used = False  # whether an earlier run had left anything
        self._windows = windows_of(job)
        self._monitor = monitor
        self._saved_at = time.monotonic()
        stamped = job.without_finishing().with_paths(lambda path: repr(stamp(Path(path))))
        self._key = (
            stamped.model_dump(exclude={"format", "preset", "name"}),
            [config_stamps(Path(lora.path)) for lora in job.loras],
            repr(spec),
            [(part, stamp(path)) for part, path in files.items()],
        )

    def load(self, window: Window) -> tuple[Denoised | None, dict[str, Tensor] | None]:
        """What an earlier run left of the window: its finished latents, or else its denoiser's state, or neither."""
        with self._monitor.timed("resume"):
            entry = latent_cache().get((self._key, window.index))
        if not entry:
            return None, None
        self.was_used = True
        if "latents" not in entry:
            return None, entry
        self._monitor.notice(
            f"An earlier run of this job had finished denoising{self._which(window)}, so it is only decoded."
        )
        return Denoised(entry["latents"], entry.get("sound")), None

    def resume(self, window: Window, denoiser: Denoising, state: Mapping[str, Tensor]) -> None:
        """Puts the denoiser into a state that `load` gave, and tells the user."""
        denoiser.restore(state)
        self._monitor.notice(
            f"An earlier run of this job had denoised{self._which(window)} to step {denoiser.step}: it goes on."
        )

    def save_state_if_due(self, window: Window, denoiser: Denoising) -> None:
        if time.monotonic() - self._saved_at >= SAVE_EVERY:
            self._save(window, denoiser.state())

    def save_latents(self, window: Window, latents: Denoised) -> None:
        if window.index + 1 < len(self._windows):
            # An earlier run's next window continued other latents than these. Once it is made again, so is the next.
            latent_cache().discard((self._key, window.index + 1))
        sound = {} if latents.sound is None else {"sound": latents.sound}
        self._save(window, {"latents": latents.video, **sound})

    def discard(self) -> None:
        """Deletes the saved work. Call it only once the video is safe."""
        for window in self._windows:
            latent_cache().discard((self._key, window.index))

    def _save(self, window: Window, tensors: Mapping[str, Tensor]) -> None:
        try:
            with self._monitor.timed("resume"):
                latent_cache().put((self._key, window.index), tensors)
        except UserError as error:  # the disk is full, but the video's space is reserved, so the job can go on
            self._monitor.notice(str(error))
        self._saved_at = time.monotonic()

    def _which(self, window: Window) -> str:
        """The words that name the window in a notice. A job with one window needs none."""
        return f" window {window.index + 1}" if len(self._windows) > 1 else ""
