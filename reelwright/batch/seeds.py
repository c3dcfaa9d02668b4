"""Remembers the seeds that a batch drew for jobs it has not finished, so that the same command resumes them."""

from collections.abc import Container
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from reelwright.task import Task
from shared.files import days_unchanged, remove
from shared.folders import data_folder

_NOTES = "*.seed"


class UnfinishedSeeds:
    """One batch's notes of its seeds, each an empty file named MARK-SEED.seed. Use it as a context manager.

    A batch takes over the notes of batches that have ended, but never of one that still runs: two that run at once
    make different videos. A note that cannot be written only costs a resume, so nothing here raises.
    """

    def __init__(self) -> None:
        self._parent = data_folder() / "cache" / "seeds"
        self._ownership = ExitStack()
        self._left: dict[str, list[tuple[int, Path]]] = {}  # by mark: each seed, and its note

    def __enter__(self) -> Self:
        for note in self._tidy():
            mark, _, seed = note.stem.partition("-")
            if seed.isdecimal():
                self._left.setdefault(mark, []).append((int(seed), note))
        return self

    def __exit__(self, *_: object) -> None:
        self._ownership.close()
        self._tidy()

    def has(self, mark: str) -> bool:
        return mark in self._left

    def drop(self, mark: str, finished: Container[int]) -> None:
        """Deletes the notes of seeds that have a video, which a batch leaves if it is killed just after saving one."""
        for seed, note in self._left.get(mark, []):
            if seed in finished:
                remove(note)

    def take(self, mark: str) -> int | None:
        """The seed of an unfinished run of this job, if there was one."""
        while self._left.get(mark):
            seed, note = self._left[mark].pop()
            with suppress(OSError):  # it was dropped, or another batch was quicker
                note.rename(self._folder / note.name)
                return seed
        return None

    def keep(self, task: Task) -> None:
        """Notes a task's seed, before it starts."""
        with suppress(OSError):
            self._note(task).touch()

    def forget(self, task: Task) -> None:
        """Deletes a task's note, once its video is saved."""
        with suppress(OSError):
            self._note(task).unlink()

    def _note(self, task: Task) -> Path:
        return self._folder / f"{task.mark}-{task.job.seed}.seed"

    @cached_property
    def _folder(self) -> Path:
        from shared.owned_folders import owned_folder  # filelock would slow a dry run

        return self._ownership.enter_context(owned_folder(self._parent))

    def _tidy(self) -> list[Path]:
        """Returns the recent notes of batches that have ended, and deletes the folders that hold none."""
        from reelwright.output.leftovers import RESUMABLE_DAYS
        from shared.owned_folders import abandoned_folders

        notes = []
        for folder in abandoned_folders(self._parent):
            with suppress(OSError):  # another batch has just deleted it
                recent = [note for note in folder.glob(_NOTES) if days_unchanged(note) <= RESUMABLE_DAYS]
                notes += recent
                if not recent:
                    remove(folder)
        return notes
